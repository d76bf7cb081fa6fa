"""Typed records over a ledger, with a copy in memory that carries on when the ledger fails."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from hashlib import sha256
from typing import Any, Generic, TypeVar

import msgspec

from pxcache_core.prompt.lru import Lru
from pxcache_core.store.backlog import Backlog, PendingWrite
from pxcache_core.store.ledger import Ledger, LedgerError, RemoteLedger

T = TypeVar("T")
WaitUntil = Callable[[Callable[[], bool]], bool]  # tries a condition for a short time, and returns whether it came true

SHARED_SCOPE = b"shared"
TENANT_MARK = b"/"  # no table has this prefix

_TENANT_BYTES = 16
_COPY_BYTES = 32 * 2**20
_RECORD_OVERHEAD = 400  # what Python needs to hold even the smallest record


def tenant_prefix(tenant: str) -> bytes:
    """Return what every key and scope of a tenant starts with, so that tenants share no record."""
    return TENANT_MARK + sha256(tenant.encode()).digest()[:_TENANT_BYTES] if tenant else b""


def prefix_of_key(key: bytes) -> bytes:
    """Return the `tenant_prefix` that a record's key starts with."""
    return key[: len(TENANT_MARK) + _TENANT_BYTES] if key.startswith(TENANT_MARK) else b""


class Table(Generic[T]):
    """One kind of record. Unless it is `immutable`, another process may replace one, so the ledger is always asked."""

    def __init__(self, prefix: bytes, kind: type[T], *, immutable: bool = False) -> None:
        self.prefix, self.immutable = prefix, immutable
        self.decoder = msgspec.msgpack.Decoder(kind)

    def record(self, key: bytes, value: T) -> dict[bytes, Any]:
        return {self.prefix + key: value}

    def records(self, values: Mapping[bytes, T]) -> dict[bytes, Any]:
        return {self.prefix + key: value for key, value in values.items()}


class CachedLedger:
    """A ledger and its copy, shared by all requests. `wait_until` is given where other proxies share the ledger."""

    def __init__(self, ledger: Ledger, wait_until: WaitUntil | None = None) -> None:
        self.ledger, self.wait_until = ledger, wait_until
        self.copy: Lru[bytes, tuple[Any, int]] = Lru(_COPY_BYTES)  # each value, with the hash of its encoding
        self.owed = Backlog()
        self.repaying = threading.Lock()
        self.put_unsynced = ledger.put_unsynced if isinstance(ledger, RemoteLedger) else partial(_put_each, ledger)

    def forget(self, prefix: bytes) -> None:
        """Drop the copies and the debts of the tenant whose keys start with `prefix`."""
        self.copy.drop_where(lambda key: key.startswith(prefix))
        with self.repaying:
            self.owed.remove_where(lambda write: write.scope.startswith(prefix))

    def repay(self) -> bool:
        """Store what is owed, and return whether it agreed with the ledger. If not, the ledger wins."""
        agreed = True
        with self.repaying:
            while self.owed:
                debt = self.owed.oldest()
                if debt.replaces:
                    self.ledger.put(debt.scope, debt.records)
                elif not self.ledger.add(debt.scope, debt.records):
                    taken = self.ledger.read(list(debt.records))
                    ours = {key: debt.records[key] for key, data in taken.items() if debt.overrides(key, data)}
                    self.ledger.put(debt.scope, ours)
                    self.ledger.add(debt.scope, {key: data for key, data in debt.records.items() if key not in taken})
                    for key in taken.keys() - ours.keys():
                        self.copy.pop(key)
                        agreed = False
                self.owed.remove_oldest()
        return agreed


def _put_each(ledger: Ledger, by_scope: Mapping[bytes, Mapping[bytes, bytes]]) -> None:
    for scope, records in by_scope.items():
        ledger.put(scope, records)


class Session:
    """One tenant's view of the ledger for one piece of work, in which each record is read at most once.

    It never raises for the ledger: `fault` says what went wrong.
    """

    def __init__(self, cached: CachedLedger, tenant: str = "") -> None:
        self._cached = cached
        self.prefix = tenant_prefix(tenant)
        self.fault = ""
        self.blind = False  # something may be stored that could not be read
        self._expected: list[bytes] = []
        self._read: dict[bytes, bytes | None] = {}
        self._unsent: dict[bytes, bytes] = {}
        self._staged: dict[bytes, dict[bytes, bytes]] = {}  # by scope

    def expect(self, table: Table[Any], *keys: bytes) -> None:
        """Queue keys, so that the next trip to the ledger fetches them too."""
        full = [self.prefix + table.prefix + key for key in keys]
        held = self._cached.copy.get_many(full) if table.immutable else {}
        self._expected += [key for key in full if key not in held]

    def reread(self, table: Table[Any], *keys: bytes) -> None:
        """Let these records be read once more, since another process may have stored them meanwhile."""
        for key in keys:
            self._read.pop(self.prefix + table.prefix + key, None)

    def peek(self, table: Table[T], key: bytes) -> T | None:
        """Return the copy in memory, which may be out of date. It serves to guess what to `expect`."""
        kept = self._cached.copy.get(self.prefix + table.prefix + key)
        return kept[0] if kept else None

    def get(self, table: Table[T], key: bytes) -> T | None:
        return self.get_many(table, [key]).get(key)

    def get_many(self, table: Table[T], keys: Iterable[bytes]) -> dict[bytes, T]:
        prefix = self.prefix + table.prefix
        full = [prefix + key for key in keys]
        found = self._cached.copy.get_many(full)
        wanted = [key for key in full if key not in found] if table.immutable else full
        if missing := [key for key in wanted if key not in self._read]:
            self._fetch(missing)
        for key in wanted:
            if (data := self._read[key]) is None or (key in found and found[key][1] == hash(data)):
                continue
            try:
                found[key] = self._keep(key, table.decoder.decode(data), data)
            except (msgspec.DecodeError, UnicodeDecodeError):
                self.fault, self.blind = "the ledger holds a damaged record; `pxcache purge` starts afresh", True
        return {key[len(prefix) :]: kept[0] for key, kept in found.items()}

    def wait_for(self, table: Table[Any], keys: list[bytes]) -> bool:
        """Give another proxy a moment to store any of these records, and return whether it has."""

        def is_over() -> bool:
            self.reread(table, *keys)
            return bool(self.get_many(table, keys)) or self.blind

        wait_until = self._cached.wait_until
        return bool(keys and wait_until and not self.blind and wait_until(is_over) and not self.blind)

    def add(self, scope: bytes, records: Mapping[bytes, Any]) -> bool:
        """Store new records. If that fails and there is no `fault`, what was read before is out of date."""
        ledger, encoded = self._cached.ledger, self._encoded(records)
        try:
            stored = self._cached.repay() and ledger.add(self.prefix + scope, encoded)
        except LedgerError as error:
            try:  # a write may commit, and then report a timeout
                stored = ledger.read(list(encoded)) == encoded
            except LedgerError:
                stored, self._unsent = False, encoded
            self.fault = "" if stored else str(error)
        if stored:
            self._keep_all(records, encoded)
        return stored

    def put(self, scope: bytes, records: Mapping[bytes, Any]) -> bool:
        """Replace records. If the ledger fails, they are replaced in memory alone and the result is false."""
        encoded = self._encoded(records)
        self._keep_all(records, encoded)
        try:
            self._cached.repay()
            self._cached.ledger.put(self.prefix + scope, encoded)
        except LedgerError as error:
            self.fault = str(error)
            return False
        return True

    def stage(self, scope: bytes, records: Mapping[bytes, Any]) -> None:
        """Replace records in memory now, and in the ledger at `flush`. This is not for what a request is to send."""
        encoded = self._encoded(records)
        self._keep_all(records, encoded)
        self._staged.setdefault(self.prefix + scope, {}).update(encoded)

    def flush(self) -> None:
        """Store what is staged, in one round trip and without waiting for the ledger's disk.

        If the ledger fails, the records are stored once it works again.
        """
        staged, self._staged = self._staged, {}
        if not staged:
            return
        try:
            self._cached.repay()
            self._cached.put_unsynced(staged)
        except LedgerError as error:
            self.fault = str(error)
            for scope, records in staged.items():
                self._cached.owed.append(PendingWrite(scope, records, replaces=True, unsent={}))

    def owe(self, scope: bytes, records: Mapping[bytes, Any], *, replaces: bool = False) -> None:
        """Hold records in memory, and store them once the ledger works again."""
        encoded = self._encoded(records)
        self._keep_all(records, encoded)
        self._cached.owed.append(PendingWrite(self.prefix + scope, encoded, replaces, self._unsent))

    def _fetch(self, keys: list[bytes]) -> None:
        keys = list(dict.fromkeys([*keys, *(key for key in self._expected if key not in self._read)]))
        self._expected = []
        pending = self._cached.owed.newest_of(keys)
        self._read |= dict.fromkeys(keys)
        try:
            stored = self._cached.ledger.read(keys)
        except LedgerError as error:
            self.fault, self.blind = str(error), True
            stored = {}
        for key, write in pending.items():
            if key not in stored or write.overrides(key, stored[key]):
                stored[key] = write.records[key]
        self._read |= stored

    def _encoded(self, records: Mapping[bytes, Any]) -> dict[bytes, bytes]:
        return {self.prefix + key: msgspec.msgpack.encode(value) for key, value in records.items()}

    def _keep_all(self, records: Mapping[bytes, Any], encoded: dict[bytes, bytes]) -> None:
        self._read |= encoded
        for value, (key, data) in zip(records.values(), encoded.items(), strict=True):
            self._keep(key, value, data)

    def _keep(self, key: bytes, value: Any, data: bytes) -> tuple[Any, int]:
        kept = value, hash(data)
        self._cached.copy.put(key, kept, len(data) + _RECORD_OVERHEAD)
        return kept
