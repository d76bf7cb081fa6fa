"""Fills the history from event logs, reading each line once."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pxcache_addon.history.store import EVENTS_PER_WRITE, Bookmark, History
from pxcache_addon.storage.event_log import LOG_NAME, listed, open_log_file
from pxcache_addon.storage.events import event_on_line, events_in
from pxcache_addon.workspace.files import UnreadableFile
from pxcache_core.diagnostics.event import Event

_SAMPLE_BYTES = 4096


class LogFollower:
    """Takes what is new in a folder's event log into the history.

    A file is known by its first line, which rotation and compression do not change. A bookmark is set only after its
    events are stored, and storing one twice does nothing, so a crash or a second follower loses and repeats none.
    """

    def __init__(self, history: History, folder: Path) -> None:
        self._history, self._folder = history, folder
        self._finished: set[str] = set()  # the stamps of the rotated files that have been read
        self._last_stored = ""  # the newest of those that has a bookmark

    def catch_up(self) -> int:
        """Return how many events were new. Raises HistoryError, or UnreadableFile once the other files are read."""
        return sum(self.batches())

    def batches(self) -> Iterator[int]:
        """Do the work of `catch_up` in short steps, and yield the number of new events after each."""
        faults: list[UnreadableFile] = []
        if self._last_stored and not self._history.bookmark(self._last_stored).bytes:  # the history was deleted
            self._finished.clear()
            self._last_stored = ""
        with listed(self._folder) as (rotated, current):
            for path in rotated:
                stamp = _stamp(path)
                if stamp.file not in self._finished:
                    yield from _noting(faults, self._read_rotated(path, stamp))
                    self._finished.add(stamp.file)
            yield from _noting(faults, read_file(self._history, current, self._folder / LOG_NAME))
        if faults:
            raise faults[0]

    def _read_rotated(self, path: Path, stamp: Bookmark) -> Iterator[int]:
        """Read a file that no longer grows. After that, its stamp spares decompressing it again."""
        if not self._history.bookmark(stamp.file).bytes:
            with open_log_file(path) as file:
                yield from read_file(self._history, file, path)
            if stamp.bytes:
                self._history.set_bookmark(stamp)
        if stamp.bytes:
            self._last_stored = stamp.file


def _stamp(path: Path) -> Bookmark:
    """Return a bookmark for all of a rotated file, under its name, size and date. A new folder uses old names again."""
    try:
        status = path.stat()
    except FileNotFoundError:  # it was compressed or deleted since it was listed
        return Bookmark(path.name)
    return Bookmark(f"{path.name} {status.st_size} {status.st_mtime_ns}", status.st_size)


def read_file(history: History, file: BinaryIO, path: Path) -> Iterator[int]:
    """Store one file's events from its bookmark on, and yield the number of new ones after each batch."""
    first_line = file.readline(_SAMPLE_BYTES)
    if not first_line:
        return
    name = sha256(first_line).hexdigest()
    bookmark, is_plain = history.bookmark(name), True
    position = bookmark.bytes if _ending(file, bookmark.bytes) == bookmark.ending else 0
    while (batch := _batch(file, position)).end > position:
        added, position, is_plain = history.add(batch.events), batch.end, is_plain and batch.is_plain
        if is_plain:
            history.set_bookmark(Bookmark(name, position, _ending(file, position)))
        yield added
    if not is_plain:  # torn, damaged, or saved by an editor: only the whole file can tell
        file.seek(0)
        added = history.add(events_in(file, str(path)))
        history.set_bookmark(Bookmark(name, position, _ending(file, position)))
        yield added


class _Batch(NamedTuple):
    events: list[Event]
    end: int
    is_plain: bool  # every line was an event as pxcache writes it


def _batch(file: BinaryIO, start: int) -> _Batch:
    """Read the next lines, up to one that is still being written."""
    end, is_plain = file.seek(start), True
    events = []
    for line in islice(file, EVENTS_PER_WRITE):
        if event := event_on_line(line):
            events.append(event)
        elif end and line.startswith(b"{") and not line.endswith(b"\n"):
            break
        elif not line.isspace():
            is_plain = False
        end += len(line)
    return _Batch(events, end, is_plain)


def _ending(file: BinaryIO, position: int) -> str:
    start = file.seek(max(position - _SAMPLE_BYTES, 0))
    return sha256(file.read(position - start)).hexdigest()


def _noting(faults: list[UnreadableFile], batches: Iterator[int]) -> Iterator[int]:
    try:
        yield from batches
    except UnreadableFile as fault:
        faults.append(fault)
