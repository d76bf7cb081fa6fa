"""The kinds of record that the ledger holds, and the prefixes that keep their keys apart."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

SHARED_SCOPE = b"shared"  # holds what belongs to no one conversation
TENANT_MARK = b"/"  # no table has this prefix

_TENANT_BYTES = 16


class Table(Generic[T]):
    """One kind of record, whose keys all start with a prefix of one byte.

    A record of an `immutable` table is read from memory if it is there. Any other may have been replaced by another
    process, so the ledger is asked each time.
    """

    def __init__(self, prefix: bytes, kind: type[T], *, immutable: bool = False) -> None:
        self.prefix = prefix
        self.immutable = immutable
        self.decoder = msgspec.msgpack.Decoder(kind)

    def record(self, key: bytes, value: T) -> dict[bytes, Any]:
        """Return one record in the shape that a `LedgerView` stores. Join several with `|`."""
        return {self.prefix + key: value}

    def records(self, values: Mapping[bytes, T]) -> dict[bytes, Any]:
        return {self.prefix + key: value for key, value in values.items()}


def tenant_prefix(tenant: str) -> bytes:
    """Return what every key and scope of a tenant starts with, so that tenants share no record."""
    if not tenant:
        return b""
    return TENANT_MARK + sha256(tenant.encode()).digest()[:_TENANT_BYTES]


def prefix_of_key(key: bytes) -> bytes:
    """Return the `tenant_prefix` that a record's key starts with."""
    if not key.startswith(TENANT_MARK):
        return b""
    return key[: len(TENANT_MARK) + _TENANT_BYTES]
