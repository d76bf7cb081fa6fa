"""Keys from content: a hash chain over what the user and the tools said, each result with its call and the call's id.

System, tools, markers and reasoning stay out, so that forks, retries and a changed system prompt meet the same keys,
while an edited history or a second run of the same task gets new ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

from pxcache_core.prompt.blocks import Block

_OPENING = 8


def digest(*parts: bytes | str) -> bytes:
    """Return a key for a sequence of values."""
    hashed = sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8))
        hashed.update(data)
    return hashed.digest()


def turn_key(tip: bytes, head_digest: bytes, binds: bool, source: bytes = b"") -> bytes:
    """Return the key of a request. The same words for a model that binds thinking, or from another `source`, differ."""
    return digest(tip, head_digest, "bound" if binds else "", *filter(None, [source]))


@dataclass(frozen=True)
class Chain:
    keys: dict[int, bytes] = field(default_factory=dict)  # by block index, in order
    tip: bytes = b""
    length: int = 0
    # The keys at which a ledger scope begins, with their depth. Every user of a record passes the start of its
    # scope, so none is pruned while in use, and conversations that only open alike do not keep each other alive.
    scopes: tuple[tuple[int, bytes], ...] = ()
    is_legacy: bool = False  # of a conversation begun under ledger version 1, whose keys leave out the calls' ids

    def key_after(self, previous: bytes, block: Block) -> bytes:
        """Return the key of a block that follows the one with the key `previous`."""
        asked = f"{block.call.name}\0{block.call.source}" if block.call else ""
        asked += "" if self.is_legacy else f"\0{block.ident}\0"
        return sha256(previous + block.digest + asked.encode()).digest()

    def extended(self, blocks: list[Block], known: Mapping[int, bytes] | None = None) -> "Chain":
        """Return the chain with these blocks added. `known` has their keys by index, if those are settled already."""
        keys, tip, length, scopes = dict(self.keys), self.tip, self.length, self.scopes
        for block in blocks:
            if block.in_chain:
                tip = known[block.index] if known else self.key_after(tip, block)
                keys[block.index] = tip
                length += 1
                if length <= _OPENING or length.bit_count() == 1:
                    scopes += ((length, tip),)
        return Chain(keys, tip, length, scopes, self.is_legacy)

    def scope(self, newest: int = 1) -> bytes:
        """Return the scope in which to store records about the `newest` links."""
        first = self.length - max(newest, 1) + 1
        return next((key for depth, key in reversed(self.scopes) if depth <= first), self.tip)
