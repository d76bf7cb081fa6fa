"""Keys from content: a hash chain over what the user and the tools said, each result with its call and the call's id.

System, tools, markers and reasoning stay out, so that forks, retries and a changed system prompt meet the same keys,
while an edited history or a second run of the same task gets new ones.
"""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import compress

from msgspec import Struct

from pxcache_core.prompt.blocks import Block

_OPENING_LINKS = 8  # each of them begins a scope


def digest(*parts: bytes | str) -> bytes:
    """Return a key for a sequence of values."""
    hashed = sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8))
        hashed.update(data)
    return hashed.digest()


def key_after(previous: bytes, block: Block) -> bytes:
    """Return the chain key of a block that follows the one with the key `previous`."""
    call = f"{block.call.name}\0{block.call.source}" if block.call else ""
    return sha256(previous + block.digest + f"{call}\0{block.ident}\0".encode()).digest()


def turn_key(tip: bytes, head_digest: bytes, binds: bool, source: bytes = b"") -> bytes:
    """Return the key of a request whose chain ends at `tip`.

    The same words get another key under another head, for a model that binds thinking, or with another `source` of
    inherited text.
    """
    parts: list[bytes | str] = [tip, head_digest, "bound" if binds else ""]
    if source:
        parts.append(source)
    return digest(*parts)


class Chain(Struct, frozen=True):
    """The chain keys of one request. A delta's chain begins where that of the response before it ended."""

    keys: dict[int, bytes] = {}  # by block index, in order
    tip: bytes = b""
    length: int = 0
    # The keys at which a ledger scope begins, with their depth. Every user of a record passes the start of its
    # scope, so none is pruned while in use, and conversations that only open alike do not keep each other alive.
    scopes: tuple[tuple[int, bytes], ...] = ()

    def extended(self, blocks: Iterable[Block], known: Mapping[int, bytes] | None = None, start: int = -1) -> "Chain":
        """Return the chain with these blocks added, in place of any from the index `start` on.

        `known` has the keys of the blocks that are to be linked, by index, where those are settled already.
        """
        keys = self.keys.copy()
        tip = self.tip
        length = self.length
        while start >= 0 and keys and next(reversed(keys)) >= start:
            keys.popitem()
            tip = next(reversed(keys.values()), b"")
            length -= 1
        scopes = [scope for scope in self.scopes if scope[0] <= length]
        for block in blocks:
            if not block.in_chain or (known is not None and block.index not in known):
                continue
            tip = key_after(tip, block) if known is None else known[block.index]
            keys[block.index] = tip
            length += 1
            if length <= _OPENING_LINKS or length.bit_count() == 1:
                scopes.append((length, tip))
        return Chain(keys, tip, length, tuple(scopes))

    def indexes_from(self, start: int) -> list[int]:
        """Return the indexes of the linked blocks from `start` on, without passing over the earlier ones."""
        indexes = []
        for index in reversed(self.keys):
            if index < start:
                break
            indexes.append(index)
        return indexes[::-1]

    def index_of(self, key: bytes) -> int | None:
        """Return the index of the block with this key, if there is one."""
        return next(compress(reversed(self.keys), map(key.__eq__, reversed(self.keys.values()))), None)

    def scope(self, newest: int = 1) -> bytes:
        """Return the scope in which to store records about the `newest` links."""
        first = self.length - max(newest, 1) + 1
        for depth, key in reversed(self.scopes):
            if depth <= first:
                return key
        return self.tip
