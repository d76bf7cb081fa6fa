"""The storage seam of the ledger: three calls over bytes, narrow enough for a networked store."""

import threading
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable


class LedgerError(Exception):
    """The store cannot be read or written. The message names the cause."""


class WouldWait(LedgerError):
    """The caller cannot wait, and the store is busy. Nothing was stored, and the same call may be made again."""

    def __init__(self) -> None:
        super().__init__("The ledger is busy.")


class Ledger(Protocol):
    """Keys are global. A scope groups records that are pruned together; each write marks its scope as in use."""

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The records that exist."""

    def add(self, scope: bytes, records: Mapping[bytes, bytes]) -> bool:
        """Store all of the records, or none and return False if one of the keys exists."""

    def put(self, scope: bytes, records: Mapping[bytes, bytes]) -> None:
        """Store all of the records, replacing what is there."""


@runtime_checkable
class BatchingLedger(Ledger, Protocol):
    """A ledger that stores several scopes more cheaply together than one by one."""

    is_remote: bool  # each call is a round trip

    def put_unsynced(self, by_scope: Mapping[bytes, Mapping[bytes, bytes]]) -> None:
        """Do a `put` for each scope in one call. Until the next `add` or `put`, a crash of the store may undo it."""


class MemoryLedger:
    """A ledger that lasts as long as the object does, and is never pruned."""

    def __init__(self) -> None:
        self._records: dict[bytes, bytes] = {}
        self._lock = threading.Lock()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        with self._lock:
            return {key: self._records[key] for key in keys if key in self._records}

    def add(self, scope: bytes, records: Mapping[bytes, bytes]) -> bool:
        with self._lock:
            if any(key in self._records for key in records):
                return False
            self._records.update(records)
            return True

    def put(self, scope: bytes, records: Mapping[bytes, bytes]) -> None:
        with self._lock:
            self._records.update(records)
