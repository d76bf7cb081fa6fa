"""Cuts a ledger's large values into parts, so that text which many records hold is stored once.

Every conversation has its own record of its system prompt and tools, and an application may send the same ones a
million times. The cuts are placed by the bytes around them and not by their offset, so values that differ in one place,
such as a date, still share all their other parts.

Each write gives the parts that it uses a new random stamp. Pruning deletes a part only if no record lists it and its
stamp is still the one that it had before the records were read.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

from pxcache_core.store.table import prefix_of_key

DIGEST_BYTES = 16

# Changing any of these loses nothing, but new values then share no parts with those that are stored.
_LEAST_SPLIT_BYTES = 4096
_LEAST_PART_BYTES = 4096
_MOST_PART_BYTES = 32_768
_WINDOW_BYTES = 32
_MULTIPLIER = int.from_bytes(sha256(b"parts").digest()) | 1
_CUT = re.compile(b"\x01[\x00-\x0f]")  # so one offset in 4,096 is a place to cut


@dataclass
class SplitRecords:
    """Records as they are stored. A small one is in `whole`; a large one is a list of its parts' digests."""

    whole: dict[bytes, bytes] = field(default_factory=dict)
    digests: dict[bytes, bytes] = field(default_factory=dict)  # by key, joined in order
    parts: dict[bytes, bytes] = field(default_factory=dict)  # by digest

    @cached_property
    def stamp(self) -> int:
        """A random number for this write's parts. Drawing it is a system call, and most writes have no parts."""
        return secrets.randbits(63)


def split(records: Mapping[bytes, bytes]) -> SplitRecords:
    """Cut the large values into parts. A part's digest covers the record's tenant, so tenants share none."""
    result = SplitRecords()
    for key, value in records.items():
        if len(value) < _LEAST_SPLIT_BYTES:
            result.whole[key] = value
            continue
        tenant = sha256(prefix_of_key(key)).digest()
        digests = []
        for part in _parts_of(value):
            digest = sha256(tenant + part).digest()[:DIGEST_BYTES]
            result.parts[digest] = part
            digests.append(digest)
        result.digests[key] = b"".join(digests)
    return result


def each_digest(joined: bytes) -> list[bytes]:
    """Return the digests in one record's list."""
    return [joined[start : start + DIGEST_BYTES] for start in range(0, len(joined), DIGEST_BYTES)]


def _parts_of(value: bytes) -> Iterator[bytes]:
    """Cut a value at the first place, within the sizes that a part may have, where its rolling hash matches `_CUT`."""
    # In a long multiplication, each byte of the product depends on the window of bytes before it. So this gives the
    # hash at every offset, without a loop in Python.
    product = int.from_bytes(value, "little") * _MULTIPLIER
    hashes = product.to_bytes(len(value) + _WINDOW_BYTES, "little")
    start = 0
    while start < len(value):
        latest = min(start + _MOST_PART_BYTES, len(value))
        cut = _CUT.search(hashes, start + _LEAST_PART_BYTES, latest)
        end = cut.start() if cut else latest
        yield value[start:end]
        start = end
