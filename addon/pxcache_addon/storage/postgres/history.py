"""The history in PostgreSQL, shared by any number of proxies."""

from collections.abc import Iterator
from contextlib import contextmanager

from pxcache_addon.storage.history import History, HistoryError
from pxcache_addon.storage.postgres.pool import NamedParameters, Pool
from pxcache_addon.storage.sql import Sql
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.storage.waiting import STORE_WAIT_S

_CONNECTIONS = 4
_STATEMENT_S = 120


class PostgresHistory(History):
    """Has connections of its own, so that no report takes one that a request needs."""

    def __init__(self, url: StoreUrl) -> None:
        self._pool = Pool(url, "history", size=_CONNECTIONS, statement_s=_STATEMENT_S, error=HistoryError)

    @contextmanager
    def reader(self) -> Iterator[Sql]:
        with self._pool.transaction(STORE_WAIT_S, "ISOLATION LEVEL REPEATABLE READ READ ONLY") as db:
            yield NamedParameters(db)

    @contextmanager
    def transaction(self) -> Iterator[Sql]:
        with self._pool.transaction(STORE_WAIT_S) as db:
            yield NamedParameters(db)

    def wait_until_ready(self) -> None:
        """Wait for a migration. It runs in the background, and would be rolled back if the process ended."""
        self._pool.wait_until_ready(STORE_WAIT_S)

    def prune(self, before: float, most_requests: int) -> None:
        """Prune, unless another process is at it."""
        with self._pool.turn_to_prune(STORE_WAIT_S) as db:
            if db is not None:
                super().prune(before, most_requests)

    def vacuum(self) -> None:
        with self._pool.connection(STORE_WAIT_S) as db:
            ours = "SELECT tablename FROM pg_tables WHERE schemaname = 'pxcache' AND starts_with(tablename, 'history')"
            db.execute(f"VACUUM {', '.join(name for (name,) in db.execute(ours))}")

    def close(self) -> None:
        self._pool.close()
