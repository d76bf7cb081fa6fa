"""The history as its users see it, on any database."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from pxcache_addon.history import erasing, writing
from pxcache_addon.history.schema import Connections
from pxcache_addon.history.selection import Selection
from pxcache_addon.history.view import View
from pxcache_core.diagnostics.event import Event
from pxcache_core.store.ledger import LedgerError

EVENTS_PER_WRITE = 1000

_ALL = Selection()
_PAUSE_S = 0.01  # for another writer to take its turn


class HistoryError(LedgerError):
    """The history cannot be used. The message says why, and the next call tries again."""


class Bookmark(NamedTuple):
    """How far a file of an event log has been read."""

    file: str
    bytes: int = 0
    ending: str = ""  # a hash of the last bytes read, by which an edit is noticed


class History:
    """Any number of threads and processes may read and write at once. Every failure is a `HistoryError`."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    @contextmanager
    def reading(self, selection: Selection = _ALL) -> Iterator[View]:
        with self._connections.reader() as db:
            yield View(db, selection)

    def add(self, events: Iterable[Event]) -> int:
        """Store the events that are new, and return their number. An event is known by its id and time."""
        added, rest = 0, iter(events)
        while batch := list(islice(rest, EVENTS_PER_WRITE)):
            with self._connections.transaction() as db:
                added += writing.add(db, batch)
        return added

    def bookmark(self, file: str) -> Bookmark:
        with self._connections.reader() as db:
            found = db.execute("SELECT bytes, ending FROM history_logs WHERE file = ?", [file]).fetchone()
        return Bookmark(file, *found or ())

    def set_bookmark(self, bookmark: Bookmark) -> None:
        with self._connections.transaction() as db:
            db.execute(
                """INSERT INTO history_logs VALUES (?, ?, ?)
                ON CONFLICT (file) DO UPDATE SET bytes = excluded.bytes, ending = excluded.ending""",
                bookmark,
            )

    def prune(self, before: float, most_requests: int) -> None:
        """Drop what is older than `before`, and all but the newest `most_requests`. It pauses for other writers."""
        with self._connections.turn_to_prune() as is_ours:
            if is_ours:
                self._prune(before, most_requests)

    def _prune(self, before: float, most_requests: int) -> None:
        with self._connections.reader() as db:
            surplus = erasing.newest_surplus(db, most_requests)
        with self._connections.transaction() as db:
            erasing.hide_before(db, before if surplus is None else max(before, math.nextafter(surplus, math.inf)))
        while self._sweep():
            time.sleep(_PAUSE_S)

    def purge(self, tenant: str | None = None) -> None:
        """Erase every request, or one tenant's. They are not taken in again from an event log."""
        with self._connections.transaction() as db:
            if tenant is None:
                erasing.erase_all(db, time.time())
            else:
                erasing.erase_tenant(db, tenant, time.time())
        self._connections.reclaim()

    def close(self) -> None:
        self._connections.close()

    def _sweep(self) -> bool:
        with self._connections.transaction() as db:
            return erasing.sweep(db)
