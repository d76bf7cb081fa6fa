"""Finds an event of a known time in the log, without reading the whole log."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec

from pxcache_addon.storage.event_log import listed, open_log_file
from pxcache_core.diagnostics.event import Event, LayerReport

_MOST_FILES = 3  # compression gives a file a later date, so the two before the event's own may look new enough
_ID_WITHIN_BYTES = 100  # of a line's start; further on, later events name this one
_DATE_ERROR_S = 2  # some file systems round dates down


def logged_layers(folder: Path, event: Event) -> list[LayerReport]:
    """Return the layers of an event from the history, or none if this log lacks it. Raises UnreadableFile."""
    wanted = msgspec.json.encode(event.id)
    for file in islice(_files_since(folder, event.time), _MOST_FILES):
        for line in file:
            if wanted in line[:_ID_WITHIN_BYTES]:
                with suppress(msgspec.DecodeError):  # a torn line
                    if (found := msgspec.json.decode(line, type=Event)).time == event.time:
                        return found.layers
    return []


def _files_since(folder: Path, since: float) -> Iterator[BinaryIO]:
    """Yield the log's files that were written to at that time or later, oldest first."""
    with listed(folder) as (rotated, current):
        for path in rotated:
            with suppress(FileNotFoundError):  # it was compressed or deleted since it was listed
                if path.stat().st_mtime >= since - _DATE_ERROR_S:
                    with open_log_file(path) as file:
                        yield file
        yield current
