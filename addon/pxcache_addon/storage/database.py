"""A SQLite file of the state folder: opening it, sharing it between threads and processes, and naming its faults."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pxcache_addon.storage.deletion import warn_of_deletion
from pxcache_core.store.ledger import LedgerError

FORMAT_VERSION = 3
PAUSE_S = 0.003

_LOCK_WAIT_S = 1.0
_BRIEF_LOCK_WAIT_S = 0.01

# A large record's value is text: the digests of its parts, in hex.
_PARTS = (
    "CREATE TABLE parts (digest BLOB UNIQUE NOT NULL, stamp INTEGER NOT NULL, value BLOB NOT NULL)",
    "CREATE INDEX records_in_parts ON records (scope) WHERE typeof(value) = 'text'",
)
_SCHEMA = (
    "CREATE TABLE scopes (id INTEGER PRIMARY KEY, name BLOB UNIQUE, used REAL NOT NULL)",
    "CREATE TABLE records (key BLOB PRIMARY KEY, scope INTEGER NOT NULL, size INTEGER NOT NULL, value BLOB NOT NULL)",
    "CREATE INDEX records_by_scope ON records (scope, size)",
    *_PARTS,
)
# Version 2 reads version 1's records as they are. Its number keeps the earlier release from missing the new keys.
_MIGRATIONS = ((), _PARTS)

_START_AFRESH = "move it and its -wal and -shm files away, and a new one is started"
_LOCKED = "is locked by another process"
_READ_ONLY = "is read-only; make it and its folder writable, or set pxcache_dir"
DAMAGED = f"is damaged and was left as it is; {_START_AFRESH}"
_CAUSES = {
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_NOTADB: DAMAGED,
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full; free some space",
    sqlite3.SQLITE_IOERR: "met a disk error; the disk may be full or failing",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check that it is a file and that you may write to its folder",
}


class FileFormat(NamedTuple):
    """What one kind of file holds, and how it is known."""

    name: str  # in messages
    application_id: int
    version: int
    schema: Sequence[str]
    error: type[LedgerError]
    loss: str  # what its deletion means, in whole sentences
    migrations: Sequence[Sequence[str]] = ()  # the statements that lead from version 1 to 2, from 2 to 3, and so on


_LEDGER_LOSS = (
    "Conversations under way go on from memory. After a restart they are rewritten afresh, "
    "and lose their cache and any bound thinking."
)
LEDGER = FileFormat("ledger", int.from_bytes(b"pxca"), FORMAT_VERSION, _SCHEMA, LedgerError, _LEDGER_LOSS, _MIGRATIONS)


class Database:
    def __init__(self, path: Path, file_format: FileFormat = LEDGER) -> None:
        self._path, self._format = path, file_format
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._opened_inode: int | None = None
        self._damaged_file: _FileState | None = None
        self._lock_wait_s = _LOCK_WAIT_S

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        with self._guarded():
            yield self._connection()

    @contextmanager
    def reader(self) -> Iterator[sqlite3.Connection | None]:
        """Yield a connection for reading, even on a full or read-only disk; None if the file is empty."""
        with self._guarded():
            try:
                db = self._connection()
            except (sqlite3.OperationalError, OSError) as error:
                if _cause(error) == _LOCKED or not self._path.is_file():
                    raise
                with closing(self._connect("mode=ro" if self._has_wal() else "immutable=1")) as db:
                    yield db if _is_set_up(db, self._format) else None
            else:
                yield db

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._guarded():
            if self._damaged_file and self._damaged_file == _file_state(self._path):
                raise Unusable(DAMAGED)
            with self._connection() as db:
                db.execute("BEGIN IMMEDIATE")
                _migrate(db, self._format)
                yield db
            if self._lock_wait_s != _LOCK_WAIT_S:
                self._set_lock_wait(_LOCK_WAIT_S)

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold the connection for this thread, and turn any failure into the format's error."""
        with self._lock:
            try:
                yield
            except BrokenPipeError:  # of the caller's output, as under `pxcache report | head`
                raise
            except (sqlite3.Error, OSError, Unusable) as error:
                cause = _cause(error)
                if cause == _LOCKED:
                    # Only the first call waits for a stuck lock; the rest give up quickly until a write succeeds.
                    self._set_lock_wait(_BRIEF_LOCK_WAIT_S)
                elif cause == DAMAGED:
                    self._damaged_file = _file_state(self._path)
                elif cause == _READ_ONLY:
                    self._disconnect()  # SQLite looks at permissions only when it opens a file.
                raise self._format.error(f"The {self._format.name} {self._path} {cause}.") from error

    def _set_lock_wait(self, seconds: float) -> None:
        self._lock_wait_s = seconds
        if self._db:
            self._db.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")

    def _connection(self) -> sqlite3.Connection:
        state = _file_state(self._path)
        if self._db and (state is None or state.inode != self._opened_inode):
            warn_of_deletion(self._format.name, self._path, self._format.loss)
            self._disconnect()  # What is written to a moved or deleted file would be lost.
        if self._db is None:
            self._db = self._open()
            self._opened_inode = self._path.stat().st_ino
        return self._db

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)  # SQLite gives its side files the same mode.
        if not os.access(self._path, os.W_OK):
            raise PermissionError
        if self._has_wal():
            # Closing a writable connection folds the WAL into the file, so first make sure that the file is ours.
            with closing(self._connect("mode=ro")) as probe:
                _is_set_up(probe, self._format)
        db = self._connect("mode=rw")
        try:
            _set_up(db, self._format, self._lock_wait_s)
        except BaseException:
            db.close()
            raise
        return db

    def _connect(self, access: str) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?{access}"
        return sqlite3.connect(uri, uri=True, timeout=self._lock_wait_s, isolation_level=None, check_same_thread=False)

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _has_wal(self) -> bool:
        wal = _file_state(Path(f"{self._path}-wal"))
        return wal is not None and wal.size > 0


class Unusable(Exception):
    """A fault that SQLite does not raise itself. The message completes "The ledger ..."."""


class _FileState(NamedTuple):
    inode: int
    size: int
    modified_ns: int


def _file_state(path: Path) -> _FileState | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _FileState(status.st_ino, status.st_size, status.st_mtime_ns)


def _cause(error: Exception) -> str:
    if isinstance(error, Unusable):
        return str(error)
    if isinstance(error, PermissionError):
        return _READ_ONLY
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return _CAUSES.get(primary_code, f"cannot be used: {error}")


def _is_set_up(db: sqlite3.Connection, ours: FileFormat) -> bool:
    """Tell a file of our format from an empty file, and refuse anything else."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if version > ours.version and application == ours.application_id:
        raise Unusable(
            f"is from a newer pxcache (format {version}; this one reads {ours.version}) and was left as it is; "
            "upgrade pxcache, or set pxcache_dir to another folder"
        )
    if tables and application != ours.application_id:
        raise Unusable(f"is another program's database and was left as it is; {_START_AFRESH}")
    return bool(tables)


def _migrate(db: sqlite3.Connection, ours: FileFormat) -> None:
    """Bring a file of an earlier version up to date, inside a transaction. A newer version is refused."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version == ours.version:
        return
    _is_set_up(db, ours)
    for migration in ours.migrations[version - 1 :]:
        for statement in migration:
            db.execute(statement)
    db.execute(f"PRAGMA user_version = {ours.version}")


def _set_up(db: sqlite3.Connection, ours: FileFormat, lock_wait_s: float) -> None:
    deadline = time.monotonic() + lock_wait_s
    while True:
        try:
            _create_if_empty(db, ours)
            break
        except sqlite3.OperationalError as error:
            # SQLite does not wait for the lock when two processes switch a new file to WAL at once.
            if _cause(error) != _LOCKED or time.monotonic() > deadline:
                raise
            time.sleep(PAUSE_S)
    # A commit survives the death of the process without waiting for the disk; a power cut may lose the last few.
    db.execute("PRAGMA synchronous = NORMAL")
    db.execute("PRAGMA cache_size = -2048")
    db.execute(f"PRAGMA journal_size_limit = {4 << 20}")
    db.execute("PRAGMA secure_delete = FAST")


def _create_if_empty(db: sqlite3.Connection, ours: FileFormat) -> None:
    if _is_set_up(db, ours):
        return
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("PRAGMA journal_mode = WAL")
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not _is_set_up(db, ours):
            for statement in ours.schema:
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {ours.application_id}")
            db.execute(f"PRAGMA user_version = {ours.version}")
