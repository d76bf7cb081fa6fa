"""The event log's lines as typed events."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from pxcache_addon.storage.event_log import LOG_NAME, read_log, read_log_backwards, records_in
from pxcache_addon.workspace.files import UnreadableFile
from pxcache_core.diagnostics.event import EVENT_VERSION, Event
from pxcache_core.prompt.jsonio import Json

_LATEST_S = 1e11


class _LazyEvent(Event, kw_only=True):
    layers: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


_decode_lazily = msgspec.json.Decoder(_LazyEvent).decode


def read_events(folder: Path) -> Iterator[Event]:
    """Yield events oldest first, without `layers`, which are slow to convert. Raises UnreadableFile."""
    return (_typed(record | {"layers": []}, folder / LOG_NAME) for record in read_log(folder))


def read_events_backwards(folder: Path) -> Iterator[Event]:
    """Yield whole events, newest first. Raises UnreadableFile."""
    return (_typed(record, folder / LOG_NAME) for record in read_log_backwards(folder))


def find_event(folder: Path, start_of_id: str = "") -> Event | None:
    """Return the newest event with this id prefix. Raises UnreadableFile."""
    records = read_log_backwards(folder, start_of_id.encode(errors="replace"))
    found = next((record for record in records if str(record.get("id")).startswith(start_of_id)), None)
    return None if found is None else _typed(found, folder / LOG_NAME)


def event_on_line(line: bytes) -> Event | None:
    """Return the event on a line as pxcache writes it, without parsing its `layers`; None for any other line."""
    try:
        lazy = _decode_lazily(line)
    except (ValueError, RecursionError):
        return None
    lazy.layers = []  # type: ignore[assignment]
    return lazy if lazy.version <= EVENT_VERSION and 0 <= lazy.time < _LATEST_S else None


def events_in(file: BinaryIO, name: str) -> Iterator[Event]:
    """Yield the events of one file in any layout and encoding, without `layers`. Raises UnreadableFile."""
    return (_typed(record | {"layers": []}, name) for record in records_in(file, name))


def _typed(record: Json, file: Path | str) -> Event:
    def unreadable(cause: str) -> UnreadableFile:
        return UnreadableFile(file, cause, f"event {record.get('id', 'without an id')!s:.40}")

    if isinstance(version := record.get("version"), int) and version > EVENT_VERSION:
        raise unreadable("it is from a newer pxcache; upgrade to read it")
    try:
        event = msgspec.convert(record, Event)
    except msgspec.ValidationError as error:
        raise unreadable(f"not a pxcache event ({error})") from None
    if not 0 <= event.time < _LATEST_S:
        raise unreadable("its time is not a date in seconds")
    return event
