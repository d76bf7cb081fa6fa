"""The ledger in PostgreSQL, shared by any number of proxies. Each read and each write is one round trip."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import psycopg

from pxcache_addon.storage.parts import DIGEST_BYTES, split
from pxcache_addon.storage.postgres.pool import Cursor, NoAnswer, Pool, TimedConnection
from pxcache_addon.storage.pruning import Contents, LedgerStats, Part, PartListing, Scope, drop_unused, most_growth
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.storage.waiting import STORE_WAIT_S, CircuitBreaker, time_for_call
from pxcache_core.store.interface import LedgerError

_CONNECTIONS = 6
_PROBE_S = 0.5  # a database that is slower than this stays out of the requests' way
_UPKEEP_S = 600

_WHOLE_VALUE = f"""
    CASE WHEN records.digests IS NULL THEN records.value ELSE (
        SELECT string_agg(
            (SELECT value FROM parts WHERE digest = substr(records.digests, place, {DIGEST_BYTES})), '' ORDER BY place
        )
        FROM generate_series(1, length(records.digests), {DIGEST_BYTES}) AS place
    ) END
"""
_READ = f"SELECT key, {_WHOLE_VALUE} FROM records WHERE key = ANY(%b::bytea[])"
# Writers lock their scopes, then their keys and then their parts, each in order, so they cannot deadlock.
_STAMPING = "ORDER BY digest ON CONFLICT (digest) DO UPDATE SET stamp = excluded.stamp"
_KEEP_PARTS = f"""
    kept AS (
        INSERT INTO parts SELECT digest, %b::bigint, value FROM unnest(%b::bytea[], %b::bytea[]) AS new (digest, value)
        {_STAMPING}
    )
"""
_ADD = f"""
    WITH {_KEEP_PARTS}, scope AS (
        INSERT INTO scopes (name, used) VALUES (%b, %b) ON CONFLICT (name) DO UPDATE SET used = excluded.used
        RETURNING id
    )
    INSERT INTO records SELECT key, id, value, digests
    FROM scope, unnest(%b::bytea[], %b::bytea[], %b::bytea[]) AS new (key, value, digests)
    ORDER BY key
"""
_REPLACING = (
    "ON CONFLICT (key) DO UPDATE SET scope = excluded.scope, value = excluded.value, digests = excluded.digests"
)
_PUT = _ADD + _REPLACING
_PUT_UNSYNCED = f"""
    WITH {_KEEP_PARTS}, scope AS (
        INSERT INTO scopes (name, used)
        SELECT name, %b FROM unnest(%b::bytea[]) AS name, set_config('synchronous_commit', 'off', true) ORDER BY name
        ON CONFLICT (name) DO UPDATE SET used = excluded.used RETURNING id, name
    )
    INSERT INTO records SELECT key, id, value, digests
    FROM scope JOIN unnest(%b::bytea[], %b::bytea[], %b::bytea[], %b::bytea[]) AS new (name, key, value, digests)
    USING (name) ORDER BY key {_REPLACING}
"""
# These change nothing, and meet every lock and refusal that a read or a write would.
_TRY_READING = "SELECT FROM records WHERE false"
_TRY_WRITING = "WITH scope AS (DELETE FROM scopes WHERE false) DELETE FROM records WHERE false"
_SCOPES_BY_LAST_USE = """
    SELECT id, name, used, count(key),
        coalesce(sum(octet_length(key) + octet_length(value) + coalesce(octet_length(digests), 0)), 0)
    FROM scopes LEFT JOIN records ON scope = id GROUP BY id ORDER BY used
"""
_EVERY_PART = "SELECT digest, stamp, octet_length(value) FROM parts"
_EVERY_LIST = "SELECT scope, digests FROM records WHERE digests IS NOT NULL"
_DELETE_PARTS = """
    DELETE FROM parts WHERE digest IN (
        SELECT digest FROM parts JOIN unnest(%b::bytea[], %b::bigint[]) AS unused (digest, stamp) USING (digest, stamp)
        FOR UPDATE OF parts SKIP LOCKED
    )
"""
_DROP = """
    WITH gone AS (DELETE FROM scopes WHERE id = %s AND used = %s RETURNING id),
        emptied AS (DELETE FROM records WHERE scope IN (SELECT id FROM gone))
    SELECT FROM gone
"""
_IS_SPARED = "substr(name, length(name) - length(%(spared)b::bytea) + 1) = %(spared)b::bytea"
_DELETE_SCOPES = f"""
    DELETE FROM scopes WHERE id IN (
        SELECT id FROM scopes WHERE position(%(prefix)b::bytea IN name) = 1 AND ({_IS_SPARED}) IS NOT TRUE
        ORDER BY name FOR UPDATE
    )
    RETURNING id
"""
# Emptying a table frees its files at once, so the few rows that stay are set aside meanwhile.
_EMPTY_BUT_FOR_SPARED = (
    "LOCK scopes, records, parts",
    f"CREATE TEMPORARY TABLE kept_scopes ON COMMIT DROP AS SELECT * FROM scopes WHERE {_IS_SPARED}",
    """CREATE TEMPORARY TABLE kept_records ON COMMIT DROP AS
        SELECT * FROM records WHERE scope IN (SELECT id FROM kept_scopes)""",
    f"""CREATE TEMPORARY TABLE kept_parts ON COMMIT DROP AS SELECT * FROM parts WHERE digest IN (
        SELECT substr(digests, place, {DIGEST_BYTES})
        FROM kept_records, generate_series(1, length(digests), {DIGEST_BYTES}) AS place
    )""",
    "TRUNCATE scopes, records, parts",
    "INSERT INTO scopes OVERRIDING SYSTEM VALUE SELECT * FROM kept_scopes",
    "INSERT INTO records SELECT * FROM kept_records",
    "INSERT INTO parts SELECT * FROM kept_parts",
)
_RESTORE_SCOPES = """
    INSERT INTO scopes (name, used) SELECT scope, max(used) FROM incoming GROUP BY scope ORDER BY scope
    ON CONFLICT (name) DO UPDATE SET used = greatest(scopes.used, excluded.used)
"""
_RESTORE_RECORDS = f"""
    WITH kept AS (
        INSERT INTO parts
        SELECT digest, stamp, new.value FROM incoming, unnest(new_digests, new_parts) AS new (digest, value) {_STAMPING}
    )
    INSERT INTO records SELECT key, id, value, digests FROM incoming JOIN scopes ON name = incoming.scope
    ON CONFLICT (key) DO NOTHING
"""
_DIFFERING = f"SELECT count(*) FROM incoming JOIN records USING (key) WHERE checksum <> sha256({_WHOLE_VALUE})"
_INCOMING = {
    "scope": "bytea",
    "used": "float8",
    "key": "bytea",
    "checksum": "bytea",
    "value": "bytea",
    "digests": "bytea",
    "stamp": "int8",
    "new_digests": "bytea[]",  # of the parts that no earlier row has
    "new_parts": "bytea[]",
}


class Restored(NamedTuple):
    added: int
    differing: int  # the ledger had another value under their keys, and kept it


class PostgresLedger:
    """Connects on first use. Every failure is a `LedgerError`.

    Once a call has waited in vain, those of its kind fail at once until the database answers again. Reads and writes
    are told apart, so that stored forms are still repeated while only writes are stuck.
    """

    is_remote = True

    def __init__(self, url: StoreUrl, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self.bytes_written = 0  # by this object, since whoever prunes last reset it
        self._pool = Pool(url, "ledger", size=_CONNECTIONS, statement_s=STORE_WAIT_S)
        self._upkeep = Pool(url, "ledger", size=1, statement_s=_UPKEEP_S)
        self._reading = CircuitBreaker(partial(self._probe, _TRY_READING))
        self._writing = CircuitBreaker(partial(self._probe, _TRY_WRITING))

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the records under `keys`, leaving out the absent ones."""
        with self._pool.naming_faults():
            return dict(self._call([self._reading], _READ, [list(keys)]).fetchall())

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
        parts, rows = self._columns({key: by_scope[scope][key] for key, scope in scopes.items()})
        parameters = [*parts, float(self._clock()), list(by_scope), list(scopes.values()), *rows]
        with self._pool.naming_faults():
            self._call([self._writing, self._reading], _PUT_UNSYNCED, parameters)

    def check(self) -> None:
        """Raise LedgerError unless a write would work now. This takes half a second at most."""
        fault = self._reading.fault or self._writing.fault
        if fault:
            raise LedgerError(fault)
        self._probe(_TRY_WRITING)

    def stats(self) -> LedgerStats:
        with self._upkeep.connection(STORE_WAIT_S) as db:
            return _contents(db).stats()

    def prune(self, max_age_s: float, max_bytes: int, on_shortage: Callable[[], None] | None = None) -> int:
        """Drop scopes as `drop_unused` says, unless another process is at it. Return how many went."""
        with self._upkeep.turn_to_prune(STORE_WAIT_S) as db:
            if db is None:
                return 0

            def read(keys: Sequence[bytes]) -> dict[bytes, bytes]:
                return dict(db.execute(_READ, [list(keys)], binary=True).fetchall())

            def drop(scope: Scope) -> bool:
                return bool(db.execute(_DROP, [scope.id, scope.used]).rowcount)

            dropped = drop_unused(_contents(db), read, drop, self._clock(), max_age_s, max_bytes, on_shortage)
            _delete_unused_parts(db)
            return dropped

    def purge(self, prefix: bytes = b"", spared: bytes | None = None) -> None:
        """Empty the ledger, or delete the scopes whose names start with `prefix`. Those that end with `spared` stay."""
        names = {"prefix": prefix, "spared": spared}
        if not prefix:
            with self._upkeep.transaction(STORE_WAIT_S) as db:
                for statement in _EMPTY_BUT_FOR_SPARED:
                    db.execute(statement, names)
            return
        with self._upkeep.transaction(STORE_WAIT_S) as db:
            gone = db.execute(_DELETE_SCOPES, names)
            db.execute("DELETE FROM records WHERE scope = ANY(%s::bigint[])", [[scope for (scope,) in gone]])
        with self._upkeep.connection(STORE_WAIT_S) as db:
            _delete_unused_parts(db)
            db.execute("VACUUM scopes, records, parts")

    def restore(self, records: Iterable[tuple[bytes, float, bytes, bytes]]) -> Restored:
        """Add those records of a `SqliteLedger.dump` whose keys are free, so that what was sent from here stays."""
        with self._upkeep.connection(STORE_WAIT_S) as db:
            db.execute("DROP TABLE IF EXISTS pg_temp.incoming")
            columns = ", ".join(f"{name} {kind}" for name, kind in _INCOMING.items())
            db.execute(f"CREATE TEMPORARY TABLE incoming ({columns})")
            with db.cursor().copy("COPY incoming FROM STDIN (FORMAT binary)") as copy:
                copy.set_types(list(_INCOMING.values()))
                for row in _incoming_rows(records):
                    copy.write_row(row)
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
        parts, rows = self._columns(records)
        self._call([self._writing, self._reading], statement, [*parts, scope, float(self._clock()), *rows])

    def _columns(self, records: Mapping[bytes, bytes]) -> tuple[list[Any], list[Any]]:
        """Count a write, and return its parameters: those of `_KEEP_PARTS`, and the keys, values and digests."""
        self.bytes_written += most_growth(records)
        stored = split(records)
        values = [stored.whole.get(key, b"") for key in records]
        digests = [stored.digests.get(key) for key in records]
        return [stored.stamp, list(stored.parts), list(stored.parts.values())], [list(records), values, digests]

    def _call(self, breakers: Sequence[CircuitBreaker], statement: str, parameters: Sequence[Any]) -> Cursor:
        """Run a statement unless one of `breakers` has tripped. If it gets no answer, the first of them trips."""
        for breaker in breakers:
            fault = breaker.fault
            if fault:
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


def _parts(db: TimedConnection) -> PartListing:
    parts = [Part(*row) for row in db.execute(_EVERY_PART)]
    return PartListing(parts, db.execute(_EVERY_LIST).fetchall())


def _contents(db: TimedConnection) -> Contents:
    return Contents(_parts(db), [Scope(*row) for row in db.execute(_SCOPES_BY_LAST_USE)])


def _delete_unused_parts(db: TimedConnection) -> None:
    unused = _parts(db).unused()
    db.execute(_DELETE_PARTS, [[part.digest for part in unused], [part.stamp for part in unused]])


def _incoming_rows(records: Iterable[tuple[bytes, float, bytes, bytes]]) -> Iterator[tuple[Any, ...]]:
    """Yield the columns of `_INCOMING` for each record."""
    seen: set[bytes] = set()
    for scope, used, key, value in records:
        stored = split({key: value})
        new = {digest: part for digest, part in stored.parts.items() if digest not in seen}
        seen.update(new)
        yield (
            scope,
            used,
            key,
            sha256(value).digest(),
            stored.whole.get(key, b""),
            stored.digests.get(key),
            stored.stamp,
            list(new),
            list(new.values()),
        )
