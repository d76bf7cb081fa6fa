"""The event log: JSON Lines in `events.jsonl`, rotated to `events.1.jsonl`, `events.2.jsonl` and so on (newest)."""

import io
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor, unlock_descriptor

from pxcache_addon.files import UnreadableFile, json_values

LOG_NAME = "events.jsonl"

_ROTATED_NAME = re.compile(r"events\.([0-9]+)\.jsonl")
_LOCK_WAIT_S = 1.0
_LOCK_POLL_S = 0.001
_BLOCK_BYTES = 1 << 16


class EventLog:
    """Appends events, from any number of threads and processes. `keep` rotated files stay beside the current one."""

    def __init__(self, folder: Path, max_bytes: int = 32 << 20, keep: int = 8) -> None:
        self.path = folder / LOG_NAME
        self._max_bytes = max_bytes
        self._keep = keep
        self._lock_path = folder / "events.lock"

    def append(self, line: bytes) -> None:
        """Add one line of JSON, given without its newline. Raises `OSError` if it cannot be written."""
        with self._locked():
            self._make_room(len(line) + 1)
            # Opened anew each time, since another process may have rotated it, and Windows cannot rename an open file.
            with open(self.path, "a+b", opener=_open_owner_only) as file:
                file.write((b"\n" if _ends_torn(file) else b"") + line + b"\n")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A `FileLock` takes longer than the write."""
        try:
            lock = _open_owner_only(self._lock_path, os.O_RDWR | os.O_CREAT)
        except FileNotFoundError:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = _open_owner_only(self._lock_path, os.O_RDWR | os.O_CREAT)
        with ExitStack() as cleanup:
            cleanup.callback(os.close, lock)
            deadline = time.monotonic() + _LOCK_WAIT_S
            while not lock_descriptor(lock, blocking=False):
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_LOCK_POLL_S)
            cleanup.callback(unlock_descriptor, lock)
            yield

    def _make_room(self, needed: int) -> None:
        # On Windows a reader blocks renaming and deleting; a later append tries again.
        with suppress(FileNotFoundError, PermissionError):
            size = self.path.stat().st_size
            if size == 0 or size + needed <= self._max_bytes:
                return
            serial = max(_rotated(self.path.parent), default=0) + 1
            self.path.rename(self.path.with_name(f"events.{serial}.jsonl"))
            for older, path in _rotated(self.path.parent).items():
                if older <= serial - self._keep:
                    path.unlink()


def read_log(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield every event, oldest first. Torn lines are skipped; other damage raises `UnreadableFile`."""
    with _open_log(folder) as files:
        for file in files:
            yield from _events(file, file.name)


def read_log_backwards(folder: Path) -> Iterator[dict[str, Any]]:
    """Like `read_log`, but newest first, and reading only as far back as is asked for."""
    with _open_log(folder) as files:
        for file in reversed(files):
            yield from _events_backwards(file)


def _open_owner_only(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _ends_torn(file: BinaryIO) -> bool:
    if file.seek(0, os.SEEK_END) == 0:
        return False
    file.seek(-1, os.SEEK_END)
    return file.read(1) != b"\n"


def _rotated(folder: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in folder.iterdir() if (match := _ROTATED_NAME.fullmatch(path.name))}


@contextmanager
def _open_log(folder: Path) -> Iterator[list[BinaryIO]]:
    """Open all the files at once, oldest first, so that rotation during the reading loses and repeats nothing."""
    try:
        with ExitStack() as stack:
            current: list[BinaryIO] = []
            with suppress(FileNotFoundError):
                current.append(stack.enter_context((folder / LOG_NAME).open("rb")))
            rotated: list[BinaryIO] = []
            for _, path in sorted(_rotated(folder).items()) if folder.exists() else []:
                with suppress(FileNotFoundError):
                    file = stack.enter_context(path.open("rb"))
                    if current and os.path.sameopenfile(file.fileno(), current[0].fileno()):
                        break
                    rotated.append(file)
            yield rotated + current
    except OSError as error:
        raise UnreadableFile(error.filename or folder, f"cannot be read ({error.strerror})") from error


def _events(stream: BinaryIO, name: str) -> Iterator[dict[str, Any]]:
    for line, value in json_values(stream, name, skip_torn=True):
        if not isinstance(value, dict):
            raise UnreadableFile(name, "an event must be a JSON object", f"line {line}")
        yield value


def _events_backwards(file: BinaryIO) -> Iterator[dict[str, Any]]:
    for end, line in _lines_backwards(file):
        events = _events_on_line(line, file.name)
        if events is None:
            # An editor has re-encoded or pretty-printed the file, or it is damaged: only reading forwards can tell.
            file.seek(0)
            yield from reversed(list(_events(io.BytesIO(file.read(end)), file.name)))
            return
        yield from reversed(events)


def _events_on_line(line: bytes, name: str) -> list[dict[str, Any]] | None:
    """Return None if the line cannot be understood alone."""
    if b"\0" in line:
        return None
    try:
        return list(_events(io.BytesIO(line), name))
    except UnreadableFile:
        return None


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line, last first, with the offset of its end."""
    start = end = file.seek(0, os.SEEK_END)
    partial = b""
    while start:
        size = min(start, max(_BLOCK_BYTES, len(partial)))
        start = file.seek(start - size)
        lines = io.BytesIO(file.read(size) + partial).readlines()
        partial = lines.pop(0) if start and lines else b""
        for line in reversed(lines):
            yield end, line
            end -= len(line)
