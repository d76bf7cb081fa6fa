"""A prompt without its text: what caches key on, and all that is kept to compare one request with the next."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from zlib import crc32

from msgspec import Struct

from pxcache_core.prompt import Block, Kind


class Layer(Struct, frozen=True, array_like=True, gc=False):
    """One block. Stored as an array: add fields at the end, with defaults."""

    section: str  # tools, system or messages
    index: int  # of the tool or system block, or of the message
    role: str
    kind: Kind
    name: str  # of the tool that it defines, calls or answers for
    digest: bytes
    ident: int  # a checksum of the call id or signature
    chars: int
    tokens: int
    turn: int  # -1 for the tools, the system prompt and what stands in for them
    origin: int  # the index of the client's block that it is, or goes with
    marker: str | None  # the lifetime of its cache marker; empty for the default
    held: bool  # by a message, so that a stored response holds it too

    @property
    def identity(self) -> tuple[bytes, int, str]:
        return self.digest, self.ident, self.role


def layers_of(blocks: Sequence[Block], tokens: Iterable[int]) -> list[Layer]:
    layers = []
    counts = {"tools": 0, "system": 0}
    message = 0
    for block, size in zip(blocks, tokens, strict=True):
        section = block.section
        if block.static:
            index = counts[section]
            counts[section] += 1
        else:
            index = message = message if block.message is None else block.message
        if block.hidden:
            continue
        kind = block.kind
        name = block.call.name if block.call else block.name if kind is Kind.TOOL else ""
        ident = crc32(block.ident.encode()) if block.ident else 0
        turn = -1 if block.static else block.turn
        marker = block.marker.lifetime if block.marker else None
        held = block.message is not None or not block.static
        layers.append(
            Layer(
                section,
                index,
                block.role,
                kind,
                name,
                block.digest,
                ident,
                len(block.text),
                size,
                turn,
                block.index,
                marker,
                held,
            )
        )
    return layers


def prefix_hashes(layers: Sequence[Layer]) -> list[bytes]:
    """The hash of the first n layers, for each n from none to all."""
    hashes = [prefix := sha256().digest()]
    for layer in layers:
        hashes.append(prefix := sha256(b"%b%b%d%b" % (prefix, layer.digest, layer.ident, layer.role.encode())).digest())
    return hashes


def static_length(layers: Sequence[Layer]) -> int:
    return next((at for at, layer in enumerate(layers) if layer.turn >= 0), len(layers))


def shared_length(earlier: Sequence[Layer], later: Sequence[Layer]) -> int:
    for at, (one, other) in enumerate(zip(earlier, later, strict=False)):
        if one.digest != other.digest or one.ident != other.ident or one.role != other.role:
            return at
    return min(len(earlier), len(later))
