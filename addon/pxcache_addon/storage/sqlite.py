"""The ledger's store on disk: one SQLite file in WAL mode, shared by threads and processes."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from pxcache_addon.storage.database import PAUSE_S, Database, Unusable
from pxcache_addon.storage.pruning import LedgerStats, ScopeUse, drop_unused

_KEYS_PER_QUERY = 500
_RECORDS_PER_SWEEP = 64
_PAGES_PER_SWEEP = 256

# Pruning takes a scope's name away, which hides all its records at once, and then deletes them in small batches.
_SCOPES_BY_LAST_USE = """
    SELECT id, used, (SELECT coalesce(sum(size), 0) FROM records WHERE scope = id)
    FROM scopes WHERE name IS NOT NULL ORDER BY used
"""
_EVERY_RECORD = "SELECT name, used, key, value FROM scopes CROSS JOIN records ON scope = id WHERE name IS NOT NULL"
_HIDE = "UPDATE scopes SET name = NULL WHERE id = ? AND used = ? AND name NOTNULL"
_SWEEP = f"""
    DELETE FROM records WHERE rowid IN (
        SELECT rowid FROM records WHERE scope IN (SELECT id FROM scopes WHERE name IS NULL) LIMIT {_RECORDS_PER_SWEEP}
    )
"""


class SqliteLedger:
    """Opens on first use. Every failure is a `LedgerError`, and the next call tries again."""

    def __init__(self, path: Path | str, clock: Callable[[], float] = time.time) -> None:
        self.path = Path(path).expanduser().absolute()
        self._clock = clock
        self._database = Database(self.path)

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the records under `keys`, leaving out the absent ones."""
        with self._database.reader() as db:
            return _select(db, keys) if db else {}

    def add(self, scope: bytes, records: Mapping[bytes, bytes]) -> bool:
        """Store all of `records`, or none of them if any key is taken."""
        with self._database.transaction() as db:
            is_first = not _select(db, list(records))
            _store(db, scope, records if is_first else {}, self._clock())
        return is_first

    def put(self, scope: bytes, records: Mapping[bytes, bytes]) -> None:
        """Store all of `records`, replacing what their keys held."""
        with self._database.transaction() as db:
            _store(db, scope, records, self._clock())

    def check(self) -> None:
        """Raise LedgerError unless a write would work now."""
        with self._database.transaction():
            pass

    def stats(self) -> LedgerStats:
        return LedgerStats.of(self._scopes())

    def prune(self, max_age_s: float, max_bytes: int) -> int:
        """Drop scopes as `drop_unused` says, and return how many went. It pauses for traffic, so run it in a thread."""

        def hide(scope: ScopeUse) -> bool:
            return bool(self._tidy(_HIDE, scope.id, scope.used))

        dropped = drop_unused(self._scopes(), hide, self._clock(), max_age_s, max_bytes)
        while self._tidy(_SWEEP):
            pass
        self._tidy("DELETE FROM scopes WHERE name IS NULL AND NOT EXISTS (SELECT 1 FROM records WHERE scope = id)")
        self._return_free_pages()
        return dropped

    def purge(self, prefix: bytes = b"") -> None:
        """Empty the ledger, or delete the scopes whose names start with `prefix`.

        None of their text is left in the files, even while proxies have them open.
        """
        doomed = "SELECT id FROM scopes WHERE name IS NULL OR instr(name, ?) = 1"
        with self._database.transaction() as db:
            db.execute(f"DELETE FROM records WHERE scope IN ({doomed})", [prefix])
            db.execute(f"DELETE FROM scopes WHERE id IN ({doomed})", [prefix])
        with self._database.connection() as db:
            db.execute("VACUUM")
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise Unusable("was emptied, but a process that is still reading it keeps old text there; purge again")

    def dump(self) -> Iterator[tuple[bytes, float, bytes, bytes]]:
        """Yield every record of one state of the ledger: its scope, when that was last used, its key and its value."""
        with self._database.reader() as db:
            if db:
                yield from db.execute(_EVERY_RECORD)

    def close(self) -> None:
        """Close the file. A later call opens it again."""
        self._database.close()

    def _scopes(self) -> list[ScopeUse]:
        with self._database.connection() as db:
            return [ScopeUse(*row) for row in db.execute(_SCOPES_BY_LAST_USE)]

    def _tidy(self, statement: str, *parameters: float) -> int:
        """Run one small piece of upkeep, give waiting writers a turn, and return the number of rows changed."""
        with self._database.transaction() as db:
            changed = db.execute(statement, parameters).rowcount
        time.sleep(PAUSE_S)
        return changed

    def _return_free_pages(self) -> None:
        with self._database.connection() as db:
            (free_pages,) = db.execute("PRAGMA freelist_count").fetchone()
        for _ in range(0, free_pages, _PAGES_PER_SWEEP):
            with self._database.connection() as db:
                db.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_SWEEP})")
            time.sleep(PAUSE_S)
        with self._database.connection() as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def _select(db: sqlite3.Connection, keys: Sequence[bytes]) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        batch = keys[start : start + _KEYS_PER_QUERY]
        query = (
            "SELECT key, value FROM records CROSS JOIN scopes ON id = scope"
            f" WHERE name IS NOT NULL AND key IN ({','.join('?' * len(batch))})"
        )
        found.update(db.execute(query, batch))
    return found


def _store(db: sqlite3.Connection, scope: bytes, records: Mapping[bytes, bytes], now: float) -> None:
    db.execute(
        "INSERT INTO scopes (name, used) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET used = excluded.used",
        (scope, now),
    )
    db.executemany(
        "INSERT OR REPLACE INTO records VALUES (?, (SELECT id FROM scopes WHERE name = ?), ?, ?)",
        ((key, scope, len(key) + len(value), value) for key, value in records.items()),
    )
