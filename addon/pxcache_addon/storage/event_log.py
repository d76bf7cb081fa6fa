"""The event log: `events.jsonl`, rotated to `events.N.jsonl` (the highest is newest) and later compressed."""

import io
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from filelock import lock_descriptor, unlock_descriptor

from pxcache_addon.storage.deletion import warn_of_deletion
from pxcache_addon.storage.zstd_binding import zstd
from pxcache_addon.workspace.files import UnreadableFile, json_values

LOG_NAME = "events.jsonl"

_DRAFT_NAME = "events.compact.tmp"
_ROTATED_NAME = re.compile(r"events\.([0-9]+)\.jsonl(\.zst)?")
_LOCK_WAIT_S, _COMPACT_WAIT_S = 1.0, 10.0
_LOCK_POLL_S = 0.001
_BLOCK_BYTES = 1 << 16
_ZSTD: dict[int, int] = {
    zstd.CompressionParameter.window_log: 25,  # a whole file, since a line repeats its conversation's last one
    zstd.CompressionParameter.enable_long_distance_matching: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class EventLog:
    """Appends events from any number of threads and processes, and keeps `keep_bytes` of rotated files."""

    def __init__(self, folder: Path, max_bytes: int = 32 << 20, keep_bytes: int = 256 << 20) -> None:
        self.path = folder / LOG_NAME
        self._folder, self._max_bytes, self._keep_bytes = folder, max_bytes, keep_bytes
        self._compactor = ThreadPoolExecutor(1, "pxcache-compact")
        self._has_appended = False

    def append(self, line: bytes) -> None:
        """Add one line of JSON, given without its newline. Raises `OSError` if it cannot be written."""
        with _locked(self._folder / "events.lock", _LOCK_WAIT_S):
            if self._has_appended and not self.path.exists():  # a rotation makes the next file under this lock
                warn_of_deletion("event log", self.path, "A new one is begun.")
            self._rotate_if_full(len(line) + 1)
            # Opened anew each time, since another process may have rotated it, and Windows cannot rename an open file.
            with open(self.path, "a+b", opener=_open_owner_only) as file:
                file.write((b"\n" if _ends_torn(file) else b"") + line + b"\n")
            self._has_appended = True

    def compact(self) -> None:
        """Compress all rotated files but the newest, then delete the oldest that do not fit. Appends do not wait."""
        with _locked(self._folder / "events.compact.lock", _COMPACT_WAIT_S):
            total = 0
            for age, path in enumerate(reversed(_rotated(self._folder))):
                if age and path.suffix != ".zst":
                    with suppress(OSError):  # a full disk must not stop the deleting
                        path = _compress(path)
                total += path.stat().st_size
                if age and total > self._keep_bytes:
                    path.unlink()

    def erase(self, is_erased: Callable[[str, float], bool]) -> int:
        """Take out the events whose tenant and time pass the test, and return their number.

        Appends wait only while the current file is rewritten. Raises OSError, or UnreadableFile once the other files
        are done.
        """
        faults: list[UnreadableFile] = []

        def erase_in(path: Path) -> int:
            try:
                return _erase_in(path, is_erased)
            except UnreadableFile as fault:
                faults.append(fault)
                return 0

        with _locked(self._folder / "events.compact.lock", _COMPACT_WAIT_S):
            (self._folder / _DRAFT_NAME).unlink(missing_ok=True)
            with _locked(self._folder / "events.lock", _COMPACT_WAIT_S):
                erased = erase_in(self.path)
            erased += sum(erase_in(path) for path in list(self._folder.iterdir()) if _ROTATED_NAME.fullmatch(path.name))
        if faults:
            raise faults[0]
        return erased

    def _rotate_if_full(self, needed: int) -> None:
        # On Windows a reader blocks renaming; a later append tries again. An exiting Python starts no thread.
        with suppress(FileNotFoundError, PermissionError, RuntimeError):
            size = self.path.stat().st_size
            if size and size + needed > self._max_bytes:
                self.path.rename(self._folder / f"events.{_last_serial(self._folder) + 1}.jsonl")
                self._compactor.submit(self.compact)  # if it fails, the next rotation does its work


def read_log(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield every event, oldest first. Torn lines are skipped; other damage raises `UnreadableFile`."""
    for file, name in _open_each(folder):
        yield from records_in(file, name)


def read_log_backwards(folder: Path, wanted: bytes = b"") -> Iterator[dict[str, Any]]:
    """Yield events newest first, reading only as far as asked. Compressed files without `wanted` are not parsed."""
    for file, name in _open_each(folder, backwards=True):
        if not isinstance(file, io.BytesIO) or wanted in file.getvalue():
            yield from _events_backwards(file, name)


@contextmanager
def _locked(path: Path, wait_s: float) -> Iterator[None]:
    """Hold a lock on `path`, or raise TimeoutError. A `FileLock` would take longer than an append."""
    try:
        lock = _open_owner_only(path, os.O_RDWR | os.O_CREAT)
    except FileNotFoundError:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = _open_owner_only(path, os.O_RDWR | os.O_CREAT)
    with ExitStack() as cleanup:
        cleanup.callback(os.close, lock)
        deadline = time.monotonic() + wait_s
        while not lock_descriptor(lock, blocking=False):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_LOCK_POLL_S)
        cleanup.callback(unlock_descriptor, lock)
        yield


def _compress(path: Path) -> Path:
    """Replace a file by its compressed copy, in an order that leaves one of them whole after a crash."""
    with path.open("rb") as plain:
        _write_whole(compressed := Path(f"{path}.zst"), plain)
    path.unlink()
    return compressed


def _write_whole(path: Path, plain: BinaryIO) -> None:
    """Make or replace a file in one step, compressed if its name says so."""
    draft = path.with_name(_DRAFT_NAME)
    with open(draft, "wb", opener=_open_owner_only) as file:
        with zstd.ZstdFile(file, "w", options=_ZSTD) if path.suffix == ".zst" else nullcontext(file) as target:
            shutil.copyfileobj(plain, target)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class _Whose(msgspec.Struct):
    tenant: str = ""
    time: float = 0


def _erase_in(path: Path, is_erased: Callable[[str, float], bool]) -> int:
    """Rewrite one file without the erased events and without torn lines, whose tenant cannot be told."""
    with open_log_file(path) as file:
        lines, is_plain = file.readlines(), True
    try:
        owners = [msgspec.json.decode(line, type=_Whose) for line in lines]
    except ValueError:  # a line is torn, or an editor has saved the file
        lines = [json.dumps(record).encode() + b"\n" for record in records_in(io.BytesIO(b"".join(lines)), str(path))]
        owners, is_plain = [_owner(line, path) for line in lines], False
    kept = [line for line, owner in zip(lines, owners, strict=True) if not is_erased(owner.tenant, owner.time)]
    if len(kept) < len(lines) or not is_plain:
        _write_whole(path, io.BytesIO(b"".join(kept)))
    return len(lines) - len(kept)


def _owner(line: bytes, path: Path) -> _Whose:
    try:
        return msgspec.json.decode(line, type=_Whose)
    except ValueError as error:
        raise UnreadableFile(path, str(error)) from None


def _open_owner_only(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _ends_torn(file: BinaryIO) -> bool:
    if file.seek(0, os.SEEK_END) == 0:
        return False
    file.seek(-1, os.SEEK_END)
    return file.read(1) != b"\n"


def _serial(path: Path) -> int:
    return int(path.name.split(".")[1])


def _rotated(folder: Path) -> list[Path]:
    """Return the rotated files, oldest first. Of a file that is there in both forms, return the plain one."""
    found = [path for path in folder.iterdir() if _ROTATED_NAME.fullmatch(path.name)] if folder.exists() else []
    return sorted({_serial(path): path for path in sorted(found, reverse=True)}.values(), key=_serial)


def _last_serial(folder: Path) -> int:
    return max(map(_serial, _rotated(folder)), default=0)


def _open_each(folder: Path, *, backwards: bool = False) -> Iterator[tuple[BinaryIO, str]]:
    """Yield the log's files with their names, one at a time. Rotation meanwhile loses and repeats nothing."""
    with listed(folder) as (rotated, current):
        if backwards:
            yield current, str(folder / LOG_NAME)
        for path in reversed(rotated) if backwards else rotated:
            with open_log_file(path) as file:
                yield file, str(path)
        if not backwards:
            yield current, str(folder / LOG_NAME)


@contextmanager
def listed(folder: Path) -> Iterator[tuple[list[Path], BinaryIO]]:
    """Yield the rotated files, oldest first, and the open file that follows them."""
    with _naming_faults(folder):
        while True:  # until no rotation falls between the listing and the opening
            rotated = _rotated(folder)
            with open_log_file(folder / LOG_NAME) as current:
                if _last_serial(folder) == max(map(_serial, rotated), default=0):
                    yield rotated, current
                    return


def open_log_file(path: Path) -> BinaryIO:
    """Open a file of the log, which may have been compressed or deleted since it was listed."""
    with _naming_faults(path):
        with suppress(FileNotFoundError):
            if path.suffix != ".zst":
                return path.open("rb")
        with suppress(FileNotFoundError), zstd.ZstdFile(f"{str(path).removesuffix('.zst')}.zst") as file:
            return io.BytesIO(file.read())
        return io.BytesIO()


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreadableFile(error.filename or path, f"cannot be read ({error.strerror})") from error
    except (zstd.ZstdError, EOFError) as error:
        raise UnreadableFile(path, f"the zstd data is cut off or damaged ({error})") from error


def records_in(stream: BinaryIO, name: str) -> Iterator[dict[str, Any]]:
    """Yield the events of one file, however an editor has saved it. Torn lines are skipped."""
    for line, value in json_values(stream, name, skip_torn=True):
        if not isinstance(value, dict):
            raise UnreadableFile(name, "an event must be a JSON object", f"line {line}")
        yield value


def _events_backwards(file: BinaryIO, name: str) -> Iterator[dict[str, Any]]:
    for end, line in _lines_backwards(file):
        events = _events_on_line(line, name)
        if events is None:
            # An editor has re-encoded or pretty-printed the file, or it is damaged: only reading forwards can tell.
            file.seek(0)
            yield from reversed(list(records_in(io.BytesIO(file.read(end)), name)))
            return
        yield from reversed(events)


def _events_on_line(line: bytes, name: str) -> list[dict[str, Any]] | None:
    """Return None if the line cannot be understood alone."""
    if b"\0" in line:
        return None
    try:
        return list(records_in(io.BytesIO(line), name))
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
