"""A prompt as a cache sees it: the blocks that count, a fingerprint of each, and a hash of each prefix.

A request repeats nearly all of the one before it. So each value here can be made from that of an earlier request, and
then costs time only for the blocks that differ. No value is changed once it is made, so any thread may read it.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Reversible, Sequence
from hashlib import sha256
from itertools import takewhile
from operator import attrgetter
from zlib import crc32

from msgspec import Struct

from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.memo import PrefixMemo, common_length

_LONGEST_NAME = 128  # the most that any provider allows a tool
_NAME = re.compile(r"[\w.:/-]*", re.ASCII)
_HASH_BYTES = 32
_USUAL_TAIL = 12  # a request mostly differs from the one before it only within so many blocks of that one's end
_EMPTY_HASH = sha256().digest()

# Returns a block's tokens apart from its text, the unscaled tokens of its text, and the kind of that text.
MeasureBlock = Callable[[Block], tuple[int, int, str]]


class BlockFingerprint(Struct, frozen=True, array_like=True, gc=False):
    """One block without its text, which events call a layer. Stored as an array: add fields at the end."""

    section: str  # tools, system or messages
    index: int  # of the tool or system block, or of the message
    role: str
    kind: Kind
    name: str  # of the tool that it defines, calls or answers for
    digest: bytes
    ident: int  # a checksum of what the cache keys on beside the content: role, call id and name, signature
    chars: int
    tokens: int  # apart from its text
    turn: int  # -1 for the tools, the system prompt and what stands in for them
    origin: int  # the index of the client's block that it is, or goes with
    marker: str | None  # the lifetime of its cache marker; empty for the default
    held: bool  # by a message, so that a stored response holds it too
    text_tokens: int = 0  # before they are scaled for the model
    bucket: str = "prose"  # which scale applies

    @property
    def identity(self) -> bytes:
        """All that a cache keys the block on."""
        return self.digest + self.ident.to_bytes(4)


Layers = Sequence[BlockFingerprint]


class PrefixHashes:
    """The hash of a request's first n layers, for each n from none to all. They are packed, to be cheap to copy."""

    def __init__(self, packed: bytes = _EMPTY_HASH) -> None:
        self._packed = packed

    def __getitem__(self, length: int) -> bytes:
        start = length * _HASH_BYTES
        return self._packed[start : start + _HASH_BYTES]

    def extended(self, length: int, identities: Iterable[bytes]) -> "PrefixHashes":
        """Return the hashes of the first `length` layers, followed by layers with these identities."""
        parts: list[bytes | memoryview] = [memoryview(self._packed)[: (length + 1) * _HASH_BYTES]]
        latest = self[length]
        for identity in identities:
            latest = sha256(latest + identity).digest()
            parts.append(latest)
        return PrefixHashes(b"".join(parts))

    def find(self, starts: Reversible[bytes]) -> dict[bytes, int]:
        """Return the length of the prefix whose hash starts with each of `starts`, which are ordered shortest first."""
        lengths = {}
        end = len(self._packed)
        for start in reversed(starts):
            offset = self._packed.rfind(start, 0, end)
            if offset >= 0:
                lengths[start] = offset // _HASH_BYTES
                end = offset
        return lengths

    def shared_with(self, other: "PrefixHashes") -> int:
        """Return how many layers open both requests."""
        shortest = min(len(self._packed), len(other._packed)) // _HASH_BYTES - 1
        if self[shortest] == other[shortest]:
            return shortest
        return bisect_left(range(1, shortest), True, key=lambda length: self[length] != other[length])


class CachedBlocks:
    """The blocks of a request that the provider caches, and how they differ from those of an `earlier` request.

    The head, which is the tools and the system prompt, is compared apart from the messages. So a changed head, or a
    billing line that changes with every request, does not make the messages count as new.
    """

    def __init__(self, source: list[Block], earlier: "CachedBlocks | None" = None) -> None:
        self.source = source
        self.static = list(takewhile(attrgetter("static"), source))  # the head, with its hidden blocks
        self._hidden_at: list[int] = []  # places among the message blocks
        head = [block for block in self.static if not block.hidden]
        self.head = len(head)
        self.has_same_head = False
        self.same_messages = 0  # how many of the cached message blocks are as in the earlier request
        self.dropped: list[Block] = []  # the earlier request's blocks that this one lacks
        self.blocks: list[Block] = head
        unchanged = self._take_over(earlier) if earlier else 0
        for at, block in enumerate(source[len(self.static) + unchanged :], unchanged):
            if block.hidden:
                self._hidden_at.append(at)
            else:
                self.blocks.append(block)
        self.added = self.blocks[self.head + self.same_messages :]
        if not self.has_same_head:
            self.added[:0] = self.blocks[: self.head]

    def _take_over(self, earlier: "CachedBlocks") -> int:
        """Take the messages that are unchanged from the earlier request, and return their number with hidden ones."""
        head = self.blocks
        earlier_head = earlier.blocks[: earlier.head]
        unchanged = self._common_messages(earlier)
        self._hidden_at = earlier._hidden_at[: bisect_left(earlier._hidden_at, unchanged)]
        self.same_messages = unchanged - len(self._hidden_at)
        self.has_same_head = head == earlier_head
        self.blocks = earlier.blocks[: earlier.head + self.same_messages]
        self.blocks[: earlier.head] = head
        self.dropped = earlier.blocks[earlier.head + self.same_messages :]
        if not self.has_same_head:
            self.dropped += earlier_head
        return unchanged

    def _common_messages(self, earlier: "CachedBlocks") -> int:
        """Return how many blocks open the messages of both requests."""
        start = len(self.static)
        if start != len(earlier.static):  # every message block then has another index
            return 0
        # Copying a long list is the main cost here, so one copy serves to compare all but the last few blocks.
        known = max(min(len(self.source), len(earlier.source)) - _USUAL_TAIL, start)
        spliced = earlier.source[:known]
        spliced[:start] = self.static
        spliced += self.source[known:]
        if spliced != self.source:
            known = start
        return known - start + common_length(earlier.source[known:], self.source[known:])

    @property
    def shared(self) -> int:
        """How many blocks open both this request and the earlier one."""
        if not self.has_same_head:
            return 0
        return self.head + self.same_messages

    @property
    def hidden(self) -> list[Block]:
        """The blocks that are in the body, but not in the prompt that the provider caches."""
        messages = [self.source[len(self.static) + at] for at in self._hidden_at]
        return [block for block in self.static if block.hidden] + messages


def fingerprints(
    cached: CachedBlocks, measure: MeasureBlock, earlier: list[BlockFingerprint]
) -> list[BlockFingerprint]:
    """Return a layer for each cached block. `earlier` are the layers of the request that `cached` was made from."""
    earlier_head = bisect_left(earlier, True, key=lambda layer: layer.section == "messages")
    layers = earlier[: earlier_head + cached.same_messages]
    if not cached.has_same_head:
        layers[:earlier_head] = _head_layers(cached.static, measure)
    index = layers[-1].index if cached.same_messages else 0
    for block in cached.blocks[len(layers) :]:
        if block.message is not None:
            index = block.message
        layers.append(_layer(block, index, measure))
    return layers


def layers_of(
    blocks: list[Block],
    measure: MeasureBlock = lambda _: (0, 0, "prose"),
    memo: PrefixMemo | None = None,
    name: str = "",
    model: str = "",
) -> list[BlockFingerprint]:
    """Return a layer for each block that is cached. A `memo` keeps them under `name` and `model`, for the next call."""
    kept = (memo or PrefixMemo()).kept
    key = f"{name} layers for {model}"
    earlier_blocks, earlier_layers = kept.get(key, (None, []))
    cached = CachedBlocks(blocks, earlier_blocks)
    layers = fingerprints(cached, measure, earlier_layers)
    kept[key] = (cached, layers)
    return layers.copy()


def _head_layers(static: Sequence[Block], measure: MeasureBlock) -> list[BlockFingerprint]:
    layers = []
    counts: Counter[str] = Counter()
    for block in static:
        if not block.hidden:
            layers.append(_layer(block, counts[block.section], measure))
        counts[block.section] += 1
    return layers


def _layer(block: Block, index: int, measure: MeasureBlock) -> BlockFingerprint:
    tokens, text_tokens, bucket = measure(block)
    return BlockFingerprint(
        section=block.section,
        index=index,
        role=label(block.role),
        kind=block.kind,
        name=label(_tool_name(block)),
        digest=block.digest,
        ident=_ident(block),
        chars=len(block.text),
        tokens=tokens,
        turn=-1 if block.static else block.turn,
        origin=block.index,
        marker=block.marker.lifetime if block.marker else None,
        held=block.message is not None or not block.static,
        text_tokens=text_tokens,
        bucket=bucket,
    )


def _tool_name(block: Block) -> str:
    if block.call:
        return block.call.name
    if block.kind is Kind.TOOL:
        return block.name
    return ""


def _ident(block: Block) -> int:
    called = _tool_name(block) if block.kind is Kind.CALL else ""
    return crc32(f"{block.role} {block.ident}{block.signature} {called}".encode())


def identity_of(block: Block) -> bytes:
    """Return what the block's layer would have as its `identity`."""
    return block.digest + _ident(block).to_bytes(4)


def label(name: str) -> str:
    """Return a name from a request, fit for a log. One that could be prose gives way to its hash."""
    if len(name) <= _LONGEST_NAME and _NAME.fullmatch(name):
        return name
    return masked(name)


def masked(name: str) -> str:
    return f"#{sha256(name.encode()).hexdigest()[:8]}"


def turn_start(layers: Layers, turn: int) -> int:
    """Return how many layers come before this turn."""
    return bisect_left(layers, turn, key=attrgetter("turn"))


def static_length(layers: Layers) -> int:
    """Return how many layers are the tools, the system prompt and what stands in for them."""
    return turn_start(layers, 0)


def messages_of(layers: Layers) -> Layers:
    return layers[static_length(layers) :]


def shared_length(earlier: Layers, later: Layers) -> int:
    """Return how many layers open both lists, as a cache sees them."""
    shortest = min(len(earlier), len(later))
    for at in range(common_length(earlier, later), shortest):
        if earlier[at].digest != later[at].digest or earlier[at].ident != later[at].ident:
            return at
    return shortest


def same_layers(one: Layers, other: Layers) -> bool:
    return len(one) == len(other) == shared_length(one, other)
