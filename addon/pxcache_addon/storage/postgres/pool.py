"""Connections to PostgreSQL on which no call waits without a limit, and whose faults are put into words."""

import logging
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import TupleRow
from psycopg_pool import ConnectionPool, PoolTimeout

from pxcache_addon.storage import migrations
from pxcache_addon.storage.sql import POSTGRES
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.store.interface import LedgerError

Cursor = psycopg.Cursor[TupleRow]

# The URL's own parameters win. Without keep-alives a firewall may drop an idle connection in silence.
_DEFAULTS = {"connect_timeout": 5, "keepalives_idle": 60, "fallback_application_name": "pxcache"}
_PLACEHOLDER = re.compile(r":(\w+)")
_RECONNECT_EVERY_S = 0.1
_SET_UP_S = 60  # for one statement on a new connection
_MIGRATION_S = 3600  # for one statement of a migration, which may rewrite millions of rows
_STALLED_S = 30  # after which the server ends a transaction whose process has stopped, and frees its locks
_PRUNING_LOCK = int.from_bytes(b"pxpr")  # an advisory lock is named by a number
_MIGRATION_LOCK = int.from_bytes(b"pxcache")
_SETTINGS = """
    SELECT set_config('search_path', 'pxcache', false), set_config('jit', 'off', false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('idle_in_transaction_session_timeout', %s, false)
"""

logging.getLogger("psycopg").setLevel(logging.CRITICAL)  # it would report each try to reconnect


class TimedConnection(psycopg.Connection[TupleRow]):
    """Stops waiting for an answer after `timeout_s`. The server's own limits do not help if it is frozen or cut off."""

    timeout_s: float = _SET_UP_S

    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Self:
        """Connect, and tell `on_fault` of a failure. A pool connects in the background, and hides the cause."""
        on_fault = options.pop("on_fault")
        set_up = options.pop("set_up")
        try:
            db = super().connect(conninfo, **options)
            try:
                set_up(db)
            except psycopg.Error:
                db.close()
                raise
        except psycopg.Error as error:
            on_fault(_cause(error))
            raise
        on_fault(None)
        return db

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.timeout_s if timeout is None else timeout)
        except psycopg.OperationalError:
            if self.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self.close()  # the time ran out, and the answer may still come
            raise


class NamedParameters:
    """Lets a connection run the SQL that is shared with SQLite, whose placeholders are written `:name`."""

    def __init__(self, db: TimedConnection) -> None:
        self._db = db

    def execute(self, statement: str, parameters: Any = None, /) -> Cursor:
        # The best plan depends on the parameters, so the statement is not prepared.
        return self._db.execute(_PLACEHOLDER.sub(r"%(\1)s", statement), parameters, prepare=False)

    def executemany(self, statement: str, rows: Iterable[Any], /) -> None:
        rows = list(rows)
        if rows:
            self._db.cursor().executemany(_PLACEHOLDER.sub(r"%(\1)s", statement), rows)


class NoAnswer(psycopg.OperationalError):
    """The time for a call has run out."""


class UnusableDatabase(psycopg.Error):
    """The database answers, and is of no use to this pxcache."""


class Pool:
    """Connections to the "ledger" or "history" tables, which are made on first use and migrate those tables.

    A statement may take `statement_s`, unless its caller has less time. Faults are raised as `error`.
    """

    def __init__(
        self, url: StoreUrl, tables: str, *, size: int, statement_s: float, error: type[LedgerError] = LedgerError
    ) -> None:
        self._url = url
        self._tables = tables
        self._size = size
        self._statement_s = statement_s
        self._error = error
        self._pool: ConnectionPool[TimedConnection] | None = None
        self._connect_fault: str | None = None
        self._lock = threading.Lock()
        self._migrating = threading.Lock()

    def execute(self, statement: str, parameters: Sequence[Any], seconds: float) -> Cursor:
        """Run one statement, in one round trip. It may run twice. Raises psycopg's errors, and NoAnswer."""
        with self._started(statement, parameters, seconds) as (_, cursor):
            return cursor

    @contextmanager
    def connection(self, seconds: float) -> Iterator[TimedConnection]:
        """Yield a connection that has just answered, within `seconds`. Each statement commits on its own."""
        with self.naming_faults(), self._started("SELECT", (), seconds) as (db, _):
            yield db

    @contextmanager
    def transaction(self, seconds: float, mode: str = "") -> Iterator[TimedConnection]:
        """Yield a connection in a transaction that has begun within `seconds`. The pool rolls back after an error."""
        with self.naming_faults(), self._started(f"BEGIN {mode}", (), seconds) as (db, _):
            yield db
            db.commit()

    @contextmanager
    def turn_to_prune(self, seconds: float) -> Iterator[TimedConnection | None]:
        """Yield a connection, or None while another process prunes these tables. The turn ends with the connection."""
        with self.connection(seconds) as db:
            try:
                taking = "SELECT WHERE pg_try_advisory_lock(%s, hashtext(%s))"
                yield db if db.execute(taking, [_PRUNING_LOCK, self._tables]).rowcount else None
            finally:
                with suppress(psycopg.OperationalError):
                    db.execute("SELECT pg_advisory_unlock_all()")

    def wait_until_ready(self, seconds: float) -> None:
        """Connect within `seconds`, and then wait for a migration of the tables, however long that takes."""
        try:
            with self.connection(seconds):
                pass
        except LedgerError:
            if not self._migrating.locked():
                raise
            with self._migrating:
                pass

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """Turn psycopg's errors into that of the tables."""
        try:
            yield
        except psycopg.Error as error:
            raise self.fault(error) from None

    def fault(self, error: psycopg.Error) -> LedgerError:
        return self._error(f"The {self._tables} in {self._url} cannot be used: {_cause(error)}.")

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        with self._lock:
            pool = self._pool
            self._pool = None
        if pool:
            pool.close(timeout=1)

    @contextmanager
    def _started(
        self, statement: str, parameters: Sequence[Any], seconds: float
    ) -> Iterator[tuple[TimedConnection, Cursor]]:
        """Lend a connection that has run a statement. Broken ones are replaced, so a short restart goes unnoticed."""
        pool = self._opened()
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                db = pool.getconn(min(left, _RECONNECT_EVERY_S))
            except PoolTimeout:
                continue
            try:
                cursor = _try(db, statement, parameters, deadline)
                if cursor is not None:
                    db.timeout_s = self._statement_s + 1  # the server's own limit comes first, with a clearer message
                    yield db, cursor
                    return
                if db.closed:
                    pool.drain()  # the others are as old
            finally:
                pool.putconn(db)
        if self._migrating.locked():
            raise NoAnswer("its tables are being upgraded")
        raise NoAnswer(self._connect_fault or "it did not answer in time")

    def _opened(self) -> ConnectionPool[TimedConnection]:
        with self._lock:
            if self._pool is None:
                options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(self._url.secret)
                options |= {"autocommit": True, "client_encoding": "UTF8", "prepare_threshold": 2}
                options |= {"set_up": self._set_up, "on_fault": partial(setattr, self, "_connect_fault")}
                # The pool's own retries come ever more slowly, so they are off: each wait for a connection starts one.
                self._pool = ConnectionPool(
                    connection_class=TimedConnection,
                    kwargs=options,
                    min_size=0,
                    max_size=self._size,
                    reconnect_timeout=0,
                    open=True,
                )
            return self._pool

    def _set_up(self, db: TimedConnection) -> None:
        db.execute(_SETTINGS, [f"{_STALLED_S}s"])
        encoding = db.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise UnusableDatabase(f"its encoding is {encoding}; create the database with ENCODING 'UTF8'")
        latest = migrations.latest_version(self._tables, POSTGRES)
        if _stored_version(db, self._tables, latest) < latest:
            with self._migrating:
                _migrate(db, self._tables, latest)
        db.execute("SELECT set_config('statement_timeout', %s, false)", [f"{self._statement_s}s"])


def _migrate(db: TimedConnection, tables: str, latest: int) -> None:
    """Bring the tables up to date. Of several processes one does it, in one transaction, and the others wait."""
    db.timeout_s = _MIGRATION_S
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # to see what the lock's last holder did
        db.execute("SET LOCAL statement_timeout = 0")
        db.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
        # IF NOT EXISTS would need the right to create a schema even where an administrator has made this one.
        if not db.execute("SELECT FROM pg_namespace WHERE nspname = 'pxcache'").rowcount:
            db.execute("CREATE SCHEMA pxcache")
        db.execute("CREATE TABLE IF NOT EXISTS pxcache.versions (name text PRIMARY KEY, version integer NOT NULL)")
        migrations.migrate(NamedParameters(db), POSTGRES, tables, _stored_version(db, tables, latest))
        db.execute(
            "INSERT INTO versions VALUES (%s, %s) ON CONFLICT (name) DO UPDATE SET version = excluded.version",
            [tables, latest],
        )


def _stored_version(db: TimedConnection, tables: str, latest: int) -> int:
    """Return the version of the stored tables, or 0 if there are none. One that is newer than `latest` is refused."""
    if not db.execute("SELECT FROM pg_tables WHERE schemaname = 'pxcache' AND tablename = 'versions'").rowcount:
        return 0
    found = db.execute("SELECT version FROM pxcache.versions WHERE name = %s", [tables]).fetchone()
    version = int(found[0]) if found else 0
    if version > latest:
        raise UnusableDatabase(
            f"it is from a newer pxcache (format {version}; this one reads {latest}) and was left as it is; "
            "upgrade pxcache"
        )
    return version


def _try(db: TimedConnection, statement: str, parameters: Sequence[Any], deadline: float) -> Cursor | None:
    """Run a statement. Return None after a fault that another try may not meet."""
    db.timeout_s = max(deadline - time.monotonic(), 0)
    try:
        return db.execute(statement, parameters, binary=True)
    except (psycopg.errors.DeadlockDetected, psycopg.errors.QueryCanceled):
        return None
    except psycopg.Error:
        if db.closed:
            return None
        raise


def _cause(error: psycopg.Error) -> str:
    """Return an error's first line. The others may quote a row."""
    return " ".join(str(error).partition("\n")[0].removeprefix("connection failed:").split()).rstrip(".")
