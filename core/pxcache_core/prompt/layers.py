"""A prompt without its text: what caches key on, and all that is kept to compare one request with the next."""

import re
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import count, takewhile
from operator import attrgetter
from zlib import crc32

from msgspec import Struct

from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.memo import PrefixMemo, common_length

_LONGEST_NAME = 128  # the most that any provider allows a tool
_NOTHING = sha256().digest()
_NAME = re.compile(r"[\w.:/-]*", re.ASCII)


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
    def identity(self) -> tuple[bytes, int]:
        return self.digest, self.ident


def layers_of(
    blocks: Sequence[Block],
    measure: Callable[[Block], tuple[int, int, str]] = lambda _: (0, 0, "prose"),
    memo: PrefixMemo | None = None,
    name: str = "",
    model: str = "",
) -> list[BlockFingerprint]:
    """Return a layer for each block that is cached. `measure` gives its `tokens`, `text_tokens` and `bucket`."""

    def layer(block: Block, index: int) -> BlockFingerprint:
        tool = block.call.name if block.call else block.name if block.kind is Kind.TOOL else ""
        ident = f"{block.role} {block.ident}{block.signature} {tool if block.kind is Kind.CALL else ''}"
        tokens, text_tokens, bucket = measure(block)
        return BlockFingerprint(
            *(block.section, index, label(block.role), block.kind, label(tool), block.digest, crc32(ident.encode())),
            *(len(block.text), tokens, -1 if block.static else block.turn, block.index),
            marker=block.marker.lifetime if block.marker else None,
            held=block.message is not None or not block.static,
            text_tokens=text_tokens,
            bucket=bucket,
        )

    def in_message(block: Block, previous: BlockFingerprint | None) -> BlockFingerprint:
        return layer(block, (previous.index if previous else 0) if block.message is None else block.message)

    static, counts = list(takewhile(attrgetter("static"), blocks)), {"tools": count(), "system": count()}
    numbered = [(block, next(counts[block.section])) for block in static]
    history = [block for block in blocks[len(static) :] if not block.hidden]
    head = [layer(block, index) for block, index in numbered if not block.hidden]
    return head + (memo or PrefixMemo()).map(f"{name} layers", history, in_message, model)


def label(name: str) -> str:
    """Return a name from a request, fit for a log. One that could be prose gives way to its hash."""
    return name if len(name) <= _LONGEST_NAME and _NAME.fullmatch(name) else masked(name)


def masked(name: str) -> str:
    return f"#{sha256(name.encode()).hexdigest()[:8]}"


def fingerprints(layers: Iterable[BlockFingerprint]) -> list[bytes]:
    """Return each layer's identity as bytes, all of one length."""
    return [layer.digest + layer.ident.to_bytes(4) for layer in layers]


def prefix_hashes(layers: Sequence[BlockFingerprint], memo: PrefixMemo | None = None, name: str = "") -> list[bytes]:
    """Return the hash of the first n layers, for each n from none to all."""

    def extended(layer: BlockFingerprint, earlier: bytes | None) -> bytes:
        return sha256((earlier or _NOTHING) + layer.digest + layer.ident.to_bytes(4)).digest()

    return [_NOTHING, *(memo or PrefixMemo()).map(f"{name} hashes", layers, extended)]


def static_length(layers: Sequence[BlockFingerprint]) -> int:
    return next((at for at, layer in enumerate(layers) if layer.turn >= 0), len(layers))


def messages_of(layers: Sequence[BlockFingerprint]) -> Sequence[BlockFingerprint]:
    return layers[static_length(layers) :]


def shared_length(earlier: Sequence[BlockFingerprint], later: Sequence[BlockFingerprint]) -> int:
    """Return how many layers open both lists, as a cache sees them."""
    start = common_length(earlier, later)
    for at, (one, other) in enumerate(zip(earlier[start:], later[start:], strict=False), start):
        if one.digest != other.digest or one.ident != other.ident:
            return at
    return min(len(earlier), len(later))


def same_layers(one: Sequence[BlockFingerprint], other: Sequence[BlockFingerprint]) -> bool:
    return len(one) == len(other) == shared_length(one, other)
