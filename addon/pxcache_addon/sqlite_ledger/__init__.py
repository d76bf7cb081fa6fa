"""The ledger's store on disk: one SQLite file in WAL mode, shared by threads and processes."""

import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pxcache_addon.sqlite_ledger.database import PAUSE_S, Database, Unusable

IN_USE_S = 24 * 60 * 60

_KEYS_PER_QUERY = 500
_RECORDS_PER_SWEEP = 64
_PAGES_PER_SWEEP = 256

# Pruning takes a scope's name away, which hides all its records at once, and then deletes them in small batches.
_SCOPES_BY_LAST_USE = """
    SELECT id, used, (SELECT coalesce(sum(size), 0) FROM records WHERE scope = id)
    FROM scopes WHERE name IS NOT NULL ORDER BY used
"""
_SWEEP = f"""
    DELETE FROM records WHERE rowid IN (
        SELECT rowid FROM records WHERE scope IN (SELECT id FROM scopes WHERE name IS NULL) LIMIT {_RECORDS_PER_SWEEP}
    )
"""


@dataclass(frozen=True)
class LedgerStats:
    scopes: int
    bytes: int
    """The size of all keys and values; the file is somewhat larger."""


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

    def stats(self) -> LedgerStats:
        sizes = [size for _, _, size in self._scopes()]
        return LedgerStats(scopes=len(sizes), bytes=sum(sizes))

    def prune(self, max_age_s: float, max_bytes: int) -> int:
        """Drop scopes that are too old, then the least recently used until the rest fit. Return how many went.

        A scope used within `IN_USE_S` stays, whatever the limits. This pauses for traffic, so run it in a thread.
        """
        scopes = self._scopes()
        now = self._clock()
        total = sum(size for _, _, size in scopes)
        dropped = 0
        for scope, used, size in scopes:
            if now - used < IN_USE_S or (now - used <= max_age_s and total <= max_bytes):
                break
            # The condition on `used` spares a conversation that has resumed in the meantime.
            if self._tidy("UPDATE scopes SET name = NULL WHERE id = ? AND used = ? AND name NOTNULL", scope, used):
                dropped += 1
                total -= size
        while self._tidy(_SWEEP):
            pass
        self._tidy("DELETE FROM scopes WHERE name IS NULL AND NOT EXISTS (SELECT 1 FROM records WHERE scope = id)")
        self._return_free_pages()
        return dropped

    def purge(self) -> None:
        """Empty the ledger and leave none of its text in the files, even while proxies have it open."""
        with self._database.transaction() as db:
            db.execute("DELETE FROM records")
            db.execute("DELETE FROM scopes")
        with self._database.connection() as db:
            db.execute("VACUUM")
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise Unusable("was emptied, but a process that is still reading it keeps old text there; purge again")

    def close(self) -> None:
        """Let go of the file. A later call opens it again."""
        self._database.close()

    def _scopes(self) -> list[tuple[int, float, int]]:
        with self._database.connection() as db:
            return db.execute(_SCOPES_BY_LAST_USE).fetchall()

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
