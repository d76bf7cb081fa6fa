"""Typed records over a ledger, with a copy in memory that carries on when the ledger fails."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from pxcache_core.ledger.store import Ledger, LedgerError
from pxcache_core.lru import Lru

T = TypeVar("T")

SHARED_SCOPE = b"shared"

_COPY_BYTES = 32 * 2**20
_RECORD_OVERHEAD = 400  # what Python needs to hold even the smallest record
_MOST_OWED = 256


class Table(Generic[T]):
    """One kind of record. Another process may replace a mutable one, so the copy in memory is only its fallback."""

    def __init__(self, prefix: bytes, kind: type[T], *, mutable: bool = False) -> None:
        self.prefix, self.mutable = prefix, mutable
        self.decoder = msgspec.msgpack.Decoder(kind)

    def record(self, key: bytes, value: T) -> dict[bytes, Any]:
        return {self.prefix + key: value}


class _Debt(NamedTuple):
    scope: bytes
    records: dict[bytes, bytes]
    replaces: bool


class Memory:
    """A ledger and its copy, shared by all requests."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.copy: Lru[bytes, tuple[Any, int]] = Lru(_COPY_BYTES)  # each value, with the hash of its encoding
        self.owed: deque[_Debt] = deque(maxlen=_MOST_OWED)
        self.repaying = threading.Lock()


class Session:
    """One request's use of the memory. It never raises for the ledger: `fault` says what went wrong."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.fault = ""
        self.blind = False  # something may be stored that could not be read
        self._expected: list[bytes] = []
        self._read_ahead: dict[bytes, bytes | None] = {}

    def expect(self, table: Table[Any], key: bytes) -> None:
        """Have the next trip to the ledger fetch this record too, for the first `get` that asks for it."""
        self._read_ahead.pop(table.prefix + key, None)
        self._expected.append(table.prefix + key)

    def get(self, table: Table[T], key: bytes) -> T | None:
        return self.get_many(table, [key]).get(key)

    def get_many(self, table: Table[T], keys: Iterable[bytes]) -> dict[bytes, T]:
        full = [table.prefix + key for key in keys]
        found = self._memory.copy.get_many(full)
        wanted = full if table.mutable else [key for key in full if key not in found]
        for key, data in self._read(wanted).items():
            if data is None or (key in found and found[key][1] == hash(data)):
                continue
            try:
                found[key] = self._keep(key, table.decoder.decode(data), data)
            except (msgspec.DecodeError, UnicodeDecodeError):
                self.fault, self.blind = "the ledger holds a damaged record; `pxcache purge` starts afresh", True
        return {key[1:]: kept[0] for key, kept in found.items()}

    def add(self, scope: bytes, records: Mapping[bytes, Any]) -> bool:
        """Whether the records were stored. If not and there is no `fault`, what was read before is out of date."""
        encoded = _encode(records)
        try:
            if not (self._repay() and self._memory.ledger.add(scope, encoded)):
                return False
        except LedgerError as error:
            self.fault = str(error)
            return False
        self._keep_all(records, encoded)
        return True

    def put(self, scope: bytes, records: Mapping[bytes, Any]) -> bool:
        """Replace records; in memory alone, and with a false result, if the ledger fails."""
        encoded = _encode(records)
        self._keep_all(records, encoded)
        try:
            self._memory.ledger.put(scope, encoded)
        except LedgerError as error:
            self.fault = str(error)
            return False
        return True

    def owe(self, scope: bytes, records: Mapping[bytes, Any], *, replaces: bool = False) -> None:
        """Hold records in memory, and store them once the ledger works again."""
        encoded = _encode(records)
        self._keep_all(records, encoded)
        with self._memory.repaying:
            self._memory.owed.append(_Debt(scope, encoded, replaces))

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes | None]:
        ahead = self._read_ahead
        found = {key: ahead[key] for key in keys if key in ahead}
        self._read_ahead = {key: data for key, data in ahead.items() if key not in found}
        if missing := [key for key in keys if key not in found]:
            expected, self._expected = [key for key in self._expected if key not in keys], []
            try:
                stored = self._memory.ledger.read(missing + expected)
            except LedgerError as error:
                self.fault, self.blind = str(error), True
                return found
            self._read_ahead |= {key: stored.pop(key, None) for key in expected}
            found |= stored
        return found

    def _repay(self) -> bool:
        """Whether the copy agreed with the ledger. Where it does not, the ledger wins: other processes go by that."""
        ledger, owed, agreed = self._memory.ledger, self._memory.owed, True
        with self._memory.repaying:
            while owed:
                scope, records, replaces = owed[0]
                if replaces:
                    ledger.put(scope, records)
                elif not ledger.add(scope, records):
                    taken, agreed = ledger.read(list(records)), False
                    ledger.add(scope, {key: data for key, data in records.items() if key not in taken})
                if replaces or not agreed:
                    for key in records:
                        self._memory.copy.pop(key)
                owed.popleft()
        return agreed

    def _keep_all(self, records: Mapping[bytes, Any], encoded: dict[bytes, bytes]) -> None:
        self._read_ahead = {}
        for key, value in records.items():
            self._keep(key, value, encoded[key])

    def _keep(self, key: bytes, value: Any, data: bytes) -> tuple[Any, int]:
        kept = value, hash(data)
        self._memory.copy.put(key, kept, len(data) + _RECORD_OVERHEAD)
        return kept


def _encode(records: Mapping[bytes, Any]) -> dict[bytes, bytes]:
    return {key: msgspec.msgpack.encode(value) for key, value in records.items()}
