"""The history in a SQLite file of the state folder."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

from pxcache_addon.history import schema
from pxcache_addon.history.store import History, HistoryError
from pxcache_addon.storage.database import Database, FileFormat, Unusable

_LOSS = "It is made again from the event logs that remain."
_FORMAT = FileFormat("history", int.from_bytes(b"pxch"), schema.VERSION, schema.TABLES, HistoryError, _LOSS)


def open_history(folder: Path) -> History:
    """Return a state folder's history. Its file is opened, or made, on first use."""
    return History(SqliteHistory(folder))


class SqliteHistory:
    """Has one connection for reading and one for writing, so that neither waits for the other."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.absolute() / schema.FILE_NAME
        self._reading, self._writing = Database(self.path, _FORMAT), Database(self.path, _FORMAT)

    @contextmanager
    def reader(self) -> Iterator[sqlite3.Connection]:
        with self._reading.reader() as db:
            if db is None:
                raise Unusable("is empty and cannot be written")
            with db:
                db.execute("BEGIN")
                yield db

    def transaction(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._writing.transaction()

    def turn_to_prune(self) -> AbstractContextManager[bool]:
        return nullcontext(True)

    def reclaim(self) -> None:
        with self._writing.connection() as db:
            db.execute("VACUUM")
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise Unusable("was purged, but a process that is still reading it keeps old rows there; purge again")

    def copy_to(self, other: "SqliteHistory") -> None:
        with self.reader() as db, closing(sqlite3.connect(other.path)) as copy:
            db.backup(copy)

    def close(self) -> None:
        self._reading.close()
        self._writing.close()
