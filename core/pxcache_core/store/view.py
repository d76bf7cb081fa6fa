"""Typed records over a ledger, with a copy in memory that carries on when the ledger fails."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from pxcache_core.prompt.lru import Lru
from pxcache_core.store.backlog import Backlog, PendingWrite
from pxcache_core.store.interface import BatchingLedger, Ledger, LedgerError, WouldWait
from pxcache_core.store.table import Table, tenant_prefix

T = TypeVar("T")
WaitUntil = Callable[[Callable[[], bool]], bool]  # tries a condition for a short time, and returns whether it came true

_COPY_BYTES = 32 * 2**20
_RECORD_OVERHEAD = 400  # what Python needs to hold even the smallest record
_DAMAGED = "the ledger holds a damaged record; `pxcache purge` starts afresh"
_encode = msgspec.msgpack.Encoder().encode


class CachedLedger:
    """A ledger, with what this process holds of it in memory. All requests share one.

    `wait_until` is given where other proxies share the ledger, since a request may then have to wait for their writes.
    """

    def __init__(self, ledger: Ledger, wait_until: WaitUntil | None = None) -> None:
        self.ledger = ledger
        self.wait_until = wait_until
        self._batching = ledger if isinstance(ledger, BatchingLedger) else None
        self.is_remote = self._batching is not None and self._batching.is_remote
        self.copy: Lru[bytes, tuple[Any, int]] = Lru(_COPY_BYTES)  # each value, with the hash of its encoding
        self.staged: dict[bytes, bytes] = {}  # what views have staged and not yet flushed
        self.queued = Backlog()  # the writes that failed
        self.flushing = threading.Lock()

    def forget(self, prefix: bytes) -> None:
        """Drop the copies and the queued writes of the tenant whose keys start with `prefix`."""
        self.copy.drop_where(lambda key: key.startswith(prefix))
        for key in list(self.staged):
            if key.startswith(prefix):
                self.staged.pop(key, None)
        with self.flushing:
            self.queued.remove_where(lambda write: write.scope.startswith(prefix))

    def flush_queued(self) -> bool:
        """Store the writes that failed earlier, and return whether they agreed with what the ledger holds by now."""
        if not self.queued:
            return True
        agreed = True
        with self.flushing:
            while self.queued:
                agreed &= self._store_late(self.queued.oldest())
                self.queued.remove_oldest()
        return agreed

    def put_unsynced(self, by_scope: Mapping[bytes, Mapping[bytes, bytes]]) -> None:
        """Replace records in several scopes, in one call where the ledger offers that."""
        if self._batching:
            self._batching.put_unsynced(by_scope)
            return
        for scope, records in by_scope.items():
            self.ledger.put(scope, records)

    def _store_late(self, write: PendingWrite) -> bool:
        """Store one queued write. Where another process has stored something else meanwhile, the ledger wins."""
        if write.replaces:
            self.ledger.put(write.scope, write.records)
            return True
        if self.ledger.add(write.scope, write.records):
            return True
        taken = self.ledger.read(list(write.records))
        ours = {key: write.records[key] for key, data in taken.items() if write.overrides(key, data)}
        self.ledger.put(write.scope, ours)
        self.ledger.add(write.scope, {key: data for key, data in write.records.items() if key not in taken})
        theirs = taken.keys() - ours.keys()
        for key in theirs:
            self.copy.pop(key)
        return not theirs


class LedgerView:
    """One tenant's view of the ledger for one piece of work, in which each record is read at most once.

    It never raises for the ledger: `fault` says what went wrong.
    """

    def __init__(self, cached: CachedLedger, tenant: str = "") -> None:
        self._cached = cached
        self.prefix = tenant_prefix(tenant)
        self.fault = ""
        self.blind = False  # something may be stored that could not be read
        self.was_busy = False  # the fault is only that a call would have had to wait
        self._expected: list[bytes] = []
        self._read: dict[bytes, bytes | None] = {}
        self._unsent: dict[bytes, bytes] = {}
        self._staged: dict[bytes, dict[bytes, bytes]] = {}  # by scope

    def expect(self, table: Table[Any], *keys: bytes) -> None:
        """Queue keys, so that the next trip to the ledger fetches them too."""
        prefix = self.prefix + table.prefix
        for key in keys:
            full_key = prefix + key
            if not (table.immutable and self._cached.copy.get(full_key)):
                self._expected.append(full_key)

    def reread(self, table: Table[Any], *keys: bytes) -> None:
        """Let these records be read once more, since another process may have stored them meanwhile."""
        for key in keys:
            self._read.pop(self.prefix + table.prefix + key, None)

    def peek(self, table: Table[T], key: bytes) -> T | None:
        """Return the copy in memory, which may be out of date. It serves to guess what to `expect`."""
        kept = self._cached.copy.get(self.prefix + table.prefix + key)
        return kept[0] if kept else None

    def get(self, table: Table[T], key: bytes) -> T | None:
        """Return a record. If the ledger lacks it or cannot be read, the copy in memory stands in."""
        full_key = self.prefix + table.prefix + key
        kept = self._cached.copy.get(full_key)
        value: T | None = kept[0] if kept else None
        if kept and table.immutable:
            return value
        if full_key not in self._read:
            self._fetch(full_key)
        data = self._read[full_key]
        if data is None or (kept and kept[1] == hash(data)):
            return value
        try:
            value = table.decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.fault = _DAMAGED
            self.blind = True
        else:
            self._keep(full_key, value, data)
        return value

    def get_many(self, table: Table[T], keys: Iterable[bytes]) -> dict[bytes, T]:
        """Return those of the records that exist, by key, with one trip to the ledger at most."""
        keys = list(keys)
        self.expect(table, *keys)
        found = {}
        for key in keys:
            value = self.get(table, key)
            if value is not None:
                found[key] = value
        return found

    def decode_as(self, table: Table[Any], key: bytes, kind: type[T]) -> T | None:
        """Return a record decoded as another type than its table's, to see what an earlier release stored in it."""
        full_key = self.prefix + table.prefix + key
        if full_key not in self._read:
            self._fetch(full_key)
        data = self._read[full_key]
        return None if data is None else msgspec.msgpack.decode(data, type=kind)

    def wait_for(self, table: Table[Any], keys: list[bytes]) -> bool:
        """Give another proxy a moment to store any of these records, and return whether it has."""
        wait_until = self._cached.wait_until
        if not keys or wait_until is None or self.blind:
            return False

        def is_over() -> bool:
            self.reread(table, *keys)
            return bool(self.get_many(table, keys)) or self.blind

        return wait_until(is_over) and not self.blind

    def add(self, scope: bytes, records: Mapping[bytes, Any]) -> bool:
        """Store new records. If that fails and there is no `fault`, what was read before is out of date."""
        encoded = self._encoded(records)
        try:
            is_stored = self._cached.flush_queued() and self._cached.ledger.add(self.prefix + scope, encoded)
        except WouldWait as error:
            is_stored = False
            self.fault = str(error)
            self.was_busy = True
        except LedgerError as error:
            is_stored = self._was_stored_anyway(encoded)
            self.fault = "" if is_stored else str(error)
        if is_stored:
            self._keep_all(records, encoded)
        return is_stored

    def put(self, scope: bytes, records: Mapping[bytes, Any]) -> bool:
        """Replace records. If the ledger fails, they are replaced in memory alone and the result is false."""
        encoded = self._encoded(records)
        self._keep_all(records, encoded)
        try:
            self._cached.flush_queued()
            self._cached.ledger.put(self.prefix + scope, encoded)
        except LedgerError as error:
            self.fault = str(error)
            return False
        return True

    def stage(self, scope: bytes, records: Mapping[bytes, Any]) -> None:
        """Replace records for this process now, and in the ledger at `flush`. This is not for forms that go out."""
        encoded = self._encoded(records)
        self._keep_all(records, encoded)
        self._cached.staged.update(encoded)
        self._staged.setdefault(self.prefix + scope, {}).update(encoded)

    def flush(self) -> None:
        """Store what is staged, in one round trip and without waiting for the ledger's disk.

        If the ledger fails, the records are stored once it works again.
        """
        by_scope = self._staged
        self._staged = {}
        if not by_scope:
            return
        cached = self._cached
        try:
            cached.flush_queued()
            cached.put_unsynced(by_scope)
        except LedgerError as error:
            self.fault = str(error)
            for scope, records in by_scope.items():
                cached.queued.append(PendingWrite(scope, records, replaces=True, unsent={}))
        for records in by_scope.values():
            for key, data in records.items():
                if cached.staged.get(key) is data:
                    cached.staged.pop(key, None)

    def queue_write(self, scope: bytes, records: Mapping[bytes, Any], *, replaces: bool = False) -> None:
        """Hold records in memory, and store them once the ledger works again."""
        encoded = self._encoded(records)
        self._keep_all(records, encoded)
        self._cached.queued.append(PendingWrite(self.prefix + scope, encoded, replaces, self._unsent))

    def _was_stored_anyway(self, encoded: dict[bytes, bytes]) -> bool:
        """Return whether a write that reported a failure has taken effect, as one does that times out afterwards."""
        try:
            return self._cached.ledger.read(list(encoded)) == encoded
        except LedgerError:
            self._unsent = encoded
            return False

    def _fetch(self, key: bytes) -> None:
        """Read a key and all that are expected. What this process has yet to write lies over the ledger's answer."""
        cached = self._cached
        found: dict[bytes, bytes | None] = dict.fromkeys(one for one in (key, *self._expected) if one not in self._read)
        self._expected = []
        keys = list(found)
        # These are looked at first, since a write leaves them only once the ledger has it.
        staged = cached.staged.copy()
        pending = cached.queued.newest_of(keys)
        try:
            found.update(cached.ledger.read(keys))
        except LedgerError as error:
            self.fault = str(error)
            self.blind = True
            self.was_busy = isinstance(error, WouldWait)
        for one, write in pending.items():
            stored = found[one]
            if stored is None or write.overrides(one, stored):
                found[one] = write.records[one]
        for one in staged.keys() & found.keys():
            found[one] = staged[one]
        self._read.update(found)

    def _encoded(self, records: Mapping[bytes, Any]) -> dict[bytes, bytes]:
        return {self.prefix + key: _encode(value) for key, value in records.items()}

    def _keep_all(self, records: Mapping[bytes, Any], encoded: dict[bytes, bytes]) -> None:
        self._read.update(encoded)
        for value, (key, data) in zip(records.values(), encoded.items(), strict=True):
            self._keep(key, value, data)

    def _keep(self, key: bytes, value: Any, data: bytes) -> None:
        self._cached.copy.put(key, (value, hash(data)), len(data) + _RECORD_OVERHEAD)
