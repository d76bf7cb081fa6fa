"""The prefixes of a request that may get a cache marker, with keys for comparing requests whose text is gone."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import takewhile
from typing import NamedTuple

from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.layers import CachedBlocks, PrefixHashes, identity_of

_KEY_BYTES = 16
# How many block ends are compared, by place. The numbers bound what one request reads and stores.
_LAST_OF_HEAD = 4
_FIRST_OF_MESSAGES = 8
_LAST_OF_OPENING = 4
_LAST_OF_HISTORY = 32


class Tail(NamedTuple):
    """What follows a prefix in its request, counted so that the same place can be found in a longer request."""

    turns: int = 0  # that begin after the prefix
    blocks: int = 0  # up to the first of those
    kind: Kind | None = None  # of the first block

    @classmethod
    def after(cls, length: int, blocks: Sequence[Block]) -> "Tail":
        """Return what follows the first `length` blocks, which reach into the messages."""
        if length == len(blocks):
            return cls()
        turn = blocks[length - 1].turn
        return cls(blocks[-1].turn - turn, end_of_turn(turn, blocks) - length, blocks[length].kind)

    def start(self, blocks: Sequence[Block]) -> int:
        """Return where such a tail begins in these blocks. A turn that does not end alike is kept whole."""
        end = end_of_turn(blocks[-1].turn - self.turns, blocks)
        if 0 < self.blocks < end and blocks[end - self.blocks].kind is self.kind:
            return end - self.blocks
        return end


class RequestPrefixes:
    """The prefixes of the client's request. A length counts `blocks`, which leaves out what no request could read."""

    def __init__(self, seed: bytes, prompt: Prompt, earlier: "RequestPrefixes | None" = None) -> None:
        """`seed` stands for all else that requests must have in common to share a cache.

        Only the blocks that differ from those of an `earlier` request cost time.
        """
        self.seed = seed
        self.settings = key_of(repr(prompt.settings).encode())
        cached = CachedBlocks(prompt.blocks, earlier._cached if earlier else None)
        self._cached: CachedBlocks = cached
        self.blocks = cached.blocks
        self.head = cached.head
        self.hashes: PrefixHashes = PrefixHashes()
        self._marked_blocks: int = _count_marked(cached.added) - _count_marked(cached.dropped)
        if earlier:
            self.hashes = earlier.hashes
            self._marked_blocks += earlier._marked_blocks
        self.hashes = self.hashes.extended(cached.shared, map(identity_of, self.blocks[cached.shared :]))
        self._hashes_by_head = {self.hashes[self.head]: self.hashes}
        if earlier and cached.has_same_head:
            self._tool_names: list[bytes] = earlier._tool_names
        else:
            head = self.blocks[: self.head]
            self._tool_names = sorted(block.name.encode() for block in head if block.kind is Kind.TOOL)
        prefill = len(list(takewhile(lambda block: block.role == "assistant", reversed(self.blocks))))
        if prefill:
            self.blocks = self.blocks[:-prefill]

    @property
    def has_markers(self) -> bool:
        """Whether the client has put a cache marker on or in any block."""
        return bool(self._marked_blocks or _count_marked(self._cached.hidden))

    def key(self, length: int) -> bytes:
        """Return a key for a prefix. The settings count only for the messages, as they do in the provider's cache."""
        if length <= self.head:
            return key_of(self.seed, self.hashes[length])
        return key_of(self.seed, self.hashes[length], self.settings)

    def tools_key(self) -> bytes:
        """Return a key for the names of the tools, which tell one program from another whatever its prompts are."""
        return key_of(self.seed, *self._tool_names)

    def shared_with(self, other: "RequestPrefixes") -> int:
        """Return the longest prefix for which both requests could use one entry."""
        if self.seed != other.seed:
            return 0
        shared = min(self.hashes.shared_with(other.hashes), len(self.blocks), len(other.blocks))
        if self.settings != other.settings:
            return min(shared, self.head)
        return shared

    def hashes_after(self, head_hash: bytes) -> PrefixHashes:
        """Return the hashes of this request's messages, as if they followed a head of equal length with this hash."""
        if head_hash not in self._hashes_by_head:
            head = PrefixHashes(head_hash * (self.head + 1))
            self._hashes_by_head[head_hash] = head.extended(self.head, map(identity_of, self.blocks[self.head :]))
        return self._hashes_by_head[head_hash]

    def shared_ends(self) -> set[int]:
        """Return the lengths at which this request is compared with those of other conversations."""
        tools = len(self._tool_names)
        whole = len(self.blocks)
        newest = self.blocks[-1].turn
        ends = {tools, *range(max(self.head - _LAST_OF_HEAD + 1, tools), self.head + 1)}
        if newest:  # it is then mostly examples that other conversations share, and those end at the newest reply
            ends |= {self.head + 1, reply_span(newest, self.blocks).stop, whole - 1, whole}
        else:
            ends |= self._message_ends(_LAST_OF_OPENING)
        return ends - {0}

    def own_ends(self) -> set[int]:
        """Return the lengths at which the conversation's next request is compared with this one."""
        return self._message_ends(_LAST_OF_HISTORY)

    def _message_ends(self, last: int) -> set[int]:
        ends = range(self.head + 1, len(self.blocks) + 1)
        doubling = [ends[2**power - 1] for power in range(len(ends).bit_length())]
        return {*ends[:_FIRST_OF_MESSAGES], *doubling, *ends[-last:]}


def _count_marked(blocks: Iterable[Block]) -> int:
    return len([block for block in blocks if block.marker or block.inner_markers])


def end_of_turn(turn: int, blocks: Sequence[Block]) -> int:
    """Return the length of the prefix that ends with this turn. Turn -1 is the head."""
    return bisect_left(blocks, True, key=lambda block: block.turn > turn and not block.static)


def reply_span(turn: int, blocks: Sequence[Block]) -> slice:
    """Return where the reply that begins this turn lies. That of turn 0 is empty."""
    start = end_of_turn(turn - 1, blocks)
    end = start
    while end < len(blocks) and blocks[end].role == "assistant":
        end += 1
    return slice(start, end)


def head_hash(blocks: Sequence[Block]) -> bytes:
    """Return a hash of the tools and the system prompt, with what pxcache has put in their place."""
    head = blocks[: end_of_turn(-1, blocks)]
    return key_of(b"".join([block.digest for block in head if not block.hidden]))


def key_of(*parts: bytes) -> bytes:
    return sha256(b"\0".join(parts)).digest()[:_KEY_BYTES]
