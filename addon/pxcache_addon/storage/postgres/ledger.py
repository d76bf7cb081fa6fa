"""The ledger's store in PostgreSQL, shared by any number of proxies. Each read and each write is one round trip."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import psycopg

from pxcache_addon.storage.postgres.pool import Cursor, NoAnswer, Pool
from pxcache_addon.storage.postgres.schema import Tables
from pxcache_addon.storage.pruning import LedgerStats, ScopeUse, drop_unused
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.storage.waiting import STORE_WAIT_S, CircuitBreaker, time_for_call
from pxcache_core.store.ledger import LedgerError

_VERSION_1 = (
    """CREATE TABLE scopes (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name bytea UNIQUE NOT NULL, used double precision NOT NULL
    )""",
    "CREATE TABLE records (key bytea PRIMARY KEY, scope bigint NOT NULL, value bytea NOT NULL)",
    "CREATE INDEX records_by_scope ON records (scope)",
)
TABLES = Tables("ledger", [_VERSION_1], LedgerError)

_CONNECTIONS = 6
_PROBE_S = 0.5  # a database that is slower than this stays out of the requests' way
_UPKEEP_S = 600

_READ = "SELECT key, value FROM records WHERE key = ANY(%b::bytea[])"
# Writers lock their scopes and then their keys, each in order, so they cannot deadlock.
_ADD = """
    WITH scope AS (
        INSERT INTO scopes (name, used) VALUES (%b, %b) ON CONFLICT (name) DO UPDATE SET used = excluded.used
        RETURNING id
    )
    INSERT INTO records SELECT key, id, value FROM scope, unnest(%b::bytea[], %b::bytea[]) AS new (key, value)
    ORDER BY key
"""
_REPLACING = "ON CONFLICT (key) DO UPDATE SET scope = excluded.scope, value = excluded.value"
_PUT = _ADD + _REPLACING
_PUT_UNSYNCED = f"""
    WITH scope AS (
        INSERT INTO scopes (name, used)
        SELECT name, %b FROM unnest(%b::bytea[]) AS name, set_config('synchronous_commit', 'off', true) ORDER BY name
        ON CONFLICT (name) DO UPDATE SET used = excluded.used RETURNING id, name
    )
    INSERT INTO records SELECT key, id, value
    FROM scope JOIN unnest(%b::bytea[], %b::bytea[], %b::bytea[]) AS new (name, key, value) USING (name)
    ORDER BY key {_REPLACING}
"""
# These change nothing, and meet every lock and refusal that a read or a write would.
_TRY_READING = "SELECT FROM records WHERE false"
_TRY_WRITING = "WITH scope AS (DELETE FROM scopes WHERE false) DELETE FROM records WHERE false"
_SCOPES_BY_LAST_USE = """
    SELECT id, used, coalesce(sum(octet_length(key) + octet_length(value)), 0)
    FROM scopes LEFT JOIN records ON scope = id GROUP BY id ORDER BY used
"""
_DROP = """
    WITH gone AS (DELETE FROM scopes WHERE id = %s AND used = %s RETURNING id),
        emptied AS (DELETE FROM records WHERE scope IN (SELECT id FROM gone))
    SELECT FROM gone
"""
_DELETE_SCOPES = """
    DELETE FROM scopes WHERE id IN (SELECT id FROM scopes WHERE substr(name, 1, %s) = %s ORDER BY name FOR UPDATE)
    RETURNING id
"""
_RESTORE_SCOPES = """
    INSERT INTO scopes (name, used) SELECT scope, max(used) FROM incoming GROUP BY scope ORDER BY scope
    ON CONFLICT (name) DO UPDATE SET used = greatest(scopes.used, excluded.used)
"""
_RESTORE_RECORDS = """
    INSERT INTO records SELECT key, id, value FROM incoming JOIN scopes ON name = incoming.scope
    ON CONFLICT (key) DO NOTHING
"""
_DIFFERING = "SELECT count(*) FROM incoming JOIN records USING (key) WHERE incoming.value <> records.value"


class Restored(NamedTuple):
    added: int
    differing: int  # the ledger had another value under their keys, and kept it


class PostgresLedger:
    """Connects on first use. Every failure is a `LedgerError`.

    Once a call has waited in vain, those of its kind fail at once until the database answers again. Reads and writes
    are told apart, so that stored forms are still repeated while only writes are stuck.
    """

    def __init__(self, url: StoreUrl, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._pool = Pool(url, TABLES, size=_CONNECTIONS, statement_s=STORE_WAIT_S)
        self._upkeep = Pool(url, TABLES, size=1, statement_s=_UPKEEP_S)
        self._reading = CircuitBreaker(partial(self._probe, _TRY_READING))
        self._writing = CircuitBreaker(partial(self._probe, _TRY_WRITING))

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the records under `keys`, leaving out the absent ones."""
        with self._pool.naming_faults():
            return dict(self._call([self._reading], _READ, list(keys)).fetchall())

    def add(self, scope: bytes, records: Mapping[bytes, bytes]) -> bool:
        """Store all of `records`, or none of them if any key is taken."""
        with self._pool.naming_faults():
            try:
                self._write(_ADD, scope, records)
            except psycopg.errors.UniqueViolation:
                return False
        return True

    def put(self, scope: bytes, records: Mapping[bytes, bytes]) -> None:
        """Store all of `records`, replacing what their keys held."""
        with self._pool.naming_faults():
            self._write(_PUT, scope, records)

    def put_unsynced(self, by_scope: Mapping[bytes, Mapping[bytes, bytes]]) -> None:
        """Do a `put` for each scope, visible at once. The next synced commit, of any proxy, takes it to the disk."""
        scopes = {key: scope for scope, records in by_scope.items() for key in records}
        columns = list(scopes.values()), list(scopes), [by_scope[scope][key] for key, scope in scopes.items()]
        with self._pool.naming_faults():
            self._call([self._writing, self._reading], _PUT_UNSYNCED, float(self._clock()), list(by_scope), *columns)

    def check(self) -> None:
        """Raise LedgerError unless a write would work now. This takes half a second at most."""
        if fault := self._reading.fault or self._writing.fault:
            raise LedgerError(fault)
        self._probe(_TRY_WRITING)

    def stats(self) -> LedgerStats:
        with self._upkeep.connection(STORE_WAIT_S) as db:
            return LedgerStats.of([ScopeUse(*row) for row in db.execute(_SCOPES_BY_LAST_USE)])

    def prune(self, max_age_s: float, max_bytes: int) -> int:
        """Drop scopes as `drop_unused` says, unless another process is at it. Return how many went."""
        with self._upkeep.turn_to_prune(STORE_WAIT_S) as db:
            if db is None:
                return 0

            def drop(scope: ScopeUse) -> bool:
                return bool(db.execute(_DROP, [scope.id, scope.used]).rowcount)

            scopes = [ScopeUse(*row) for row in db.execute(_SCOPES_BY_LAST_USE)]
            return drop_unused(scopes, drop, self._clock(), max_age_s, max_bytes)

    def purge(self, prefix: bytes = b"") -> None:
        """Empty the ledger, or delete the scopes whose names start with `prefix`."""
        if not prefix:
            with self._upkeep.connection(STORE_WAIT_S) as db:
                db.execute("TRUNCATE scopes, records")
            return
        with self._upkeep.transaction(STORE_WAIT_S) as db:
            gone = db.execute(_DELETE_SCOPES, [len(prefix), prefix])
            db.execute("DELETE FROM records WHERE scope = ANY(%s::bigint[])", [[scope for (scope,) in gone]])
        with self._upkeep.connection(STORE_WAIT_S) as db:
            db.execute("VACUUM scopes, records")

    def restore(self, records: Iterable[tuple[bytes, float, bytes, bytes]]) -> Restored:
        """Add those records of a `SqliteLedger.dump` whose keys are free, so that what was sent from here stays."""
        with self._upkeep.connection(STORE_WAIT_S) as db:
            db.execute("DROP TABLE IF EXISTS pg_temp.incoming")
            db.execute("CREATE TEMPORARY TABLE incoming (scope bytea, used double precision, key bytea, value bytea)")
            with db.cursor().copy("COPY incoming FROM STDIN (FORMAT binary)") as copy:
                copy.set_types(["bytea", "float8", "bytea", "bytea"])
                for record in records:
                    copy.write_row(record)
            # Each of these commits on its own, so that no scope in use stays locked while the records are added.
            db.execute(_RESTORE_SCOPES)
            added = db.execute(_RESTORE_RECORDS).rowcount
            [(differing,)] = db.execute(_DIFFERING)
        return Restored(added, differing)

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._reading.reset()
        self._writing.reset()
        self._pool.close()
        self._upkeep.close()

    def _write(self, statement: str, scope: bytes, records: Mapping[bytes, bytes]) -> None:
        breakers = [self._writing, self._reading]
        self._call(breakers, statement, scope, float(self._clock()), list(records), list(records.values()))

    def _call(self, breakers: Sequence[CircuitBreaker], statement: str, *parameters: Any) -> Cursor:
        """Run a statement unless one of `breakers` has tripped. If it gets no answer, the first of them trips."""
        for breaker in breakers:
            if fault := breaker.fault:
                raise LedgerError(fault)
        with time_for_call() as seconds:
            try:
                return self._pool.execute(statement, parameters, seconds)
            except NoAnswer as error:
                if seconds > 0:
                    breakers[0].trip(str(self._pool.fault(error)))
                raise

    def _probe(self, statement: str) -> None:
        with self._pool.naming_faults():
            self._pool.execute(statement, (), _PROBE_S)
