"""The event log's lines as typed events."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from pxcache_addon.event_log import LOG_NAME, read_log, read_log_backwards
from pxcache_addon.files import UnreadableFile
from pxcache_core.diagnose.event import EVENT_VERSION, Event
from pxcache_core.jsonio import Json


def read_events(folder: Path) -> Iterator[Event]:
    """Oldest first, and without their layers, which are most of the work. Raises UnreadableFile."""
    return (_typed(record | {"layers": []}, folder) for record in read_log(folder))


def find_event(folder: Path, start_of_id: str = "") -> Event | None:
    """The newest event whose id starts so. Raises UnreadableFile."""
    found = (record for record in read_log_backwards(folder) if str(record.get("id")).startswith(start_of_id))
    record = next(found, None)
    return None if record is None else _typed(record, folder)


def _typed(record: Json, folder: Path) -> Event:
    try:
        return msgspec.convert(record, Event)
    except msgspec.ValidationError as error:
        is_newer = isinstance(version := record.get("version"), int) and version > EVENT_VERSION
        cause = "it is from a newer pxcache; upgrade to read it" if is_newer else f"not a pxcache event ({error})"
        raise UnreadableFile(folder / LOG_NAME, cause, f"event {record.get('id', 'without an id')!s:.40}") from None
