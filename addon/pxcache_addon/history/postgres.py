"""The history in PostgreSQL, shared by any number of proxies."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pxcache_addon.history import schema
from pxcache_addon.history.store import HistoryError
from pxcache_addon.storage.postgres.pool import Connection, Pool
from pxcache_addon.storage.postgres.schema import Tables
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.storage.waiting import STORE_WAIT_S

# Text is compared byte by byte, as in SQLite, whatever the database's language.
_VERSION_1 = [statement.replace(" TEXT", ' TEXT COLLATE "C"') for statement in schema.TABLES]
TABLES = Tables("history", [_VERSION_1], HistoryError)

_CONNECTIONS = 4
_STATEMENT_S = 120


class PostgresHistory:
    """Has connections of its own, so that no report takes one that a request needs."""

    def __init__(self, url: StoreUrl) -> None:
        self._pool = Pool(url, TABLES, size=_CONNECTIONS, statement_s=_STATEMENT_S)

    @contextmanager
    def reader(self) -> Iterator[schema.Connection]:
        with self._pool.transaction(STORE_WAIT_S, "ISOLATION LEVEL REPEATABLE READ READ ONLY") as db:
            yield _QuestionMarks(db)

    @contextmanager
    def transaction(self) -> Iterator[schema.Connection]:
        with self._pool.transaction(STORE_WAIT_S) as db:
            yield _QuestionMarks(db)

    @contextmanager
    def turn_to_prune(self) -> Iterator[bool]:
        with self._pool.turn_to_prune(STORE_WAIT_S) as db:
            yield db is not None

    def reclaim(self) -> None:
        with self._pool.connection(STORE_WAIT_S) as db:
            ours = "SELECT tablename FROM pg_tables WHERE schemaname = 'pxcache' AND starts_with(tablename, 'history')"
            db.execute(f"VACUUM {', '.join(name for (name,) in db.execute(ours))}")

    def close(self) -> None:
        self._pool.close()


class _QuestionMarks:
    """A connection that takes `?` for a placeholder."""

    def __init__(self, db: Connection) -> None:
        self._db = db

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Any:
        return self._db.execute(_in_format_style(sql), parameters, prepare=False)  # its best plan depends on them

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        if rows := list(rows):
            self._db.cursor().executemany(_in_format_style(sql), rows)


def _in_format_style(sql: str) -> str:
    return sql.replace("%", "%%").replace("?", "%s")
