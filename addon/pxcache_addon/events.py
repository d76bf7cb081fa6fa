"""The event log's lines as typed events."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from pxcache_addon.event_log import LOG_NAME, read_log, read_log_backwards
from pxcache_addon.files import UnreadableFile
from pxcache_core.diagnose.event import EVENT_VERSION, Event
from pxcache_core.jsonio import Json

_LATEST_S = 1e11


def read_events(folder: Path) -> Iterator[Event]:
    """Oldest first, and without their layers, which are most of the work. Raises UnreadableFile."""
    return (_typed(record | {"layers": []}, folder) for record in read_log(folder))


def read_events_backwards(folder: Path) -> Iterator[Event]:
    """Newest first, with their layers. Raises UnreadableFile."""
    return (_typed(record, folder) for record in read_log_backwards(folder))


def find_event(folder: Path, start_of_id: str = "") -> Event | None:
    """The newest event whose id starts so. Raises UnreadableFile."""
    found = (record for record in read_log_backwards(folder) if str(record.get("id")).startswith(start_of_id))
    record = next(found, None)
    return None if record is None else _typed(record, folder)


def _typed(record: Json, folder: Path) -> Event:
    def unreadable(cause: str) -> UnreadableFile:
        return UnreadableFile(folder / LOG_NAME, cause, f"event {record.get('id', 'without an id')!s:.40}")

    if isinstance(version := record.get("version"), int) and version > EVENT_VERSION:
        raise unreadable("it is from a newer pxcache; upgrade to read it")
    try:
        event = msgspec.convert(record, Event)
    except msgspec.ValidationError as error:
        raise unreadable(f"not a pxcache event ({error})") from None
    if not 0 <= event.time < _LATEST_S:
        raise unreadable("its time is not a date in seconds")
    return event
