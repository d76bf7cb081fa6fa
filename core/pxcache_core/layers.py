"""A prompt without its text: what caches key on, and all that is kept to compare one request with the next."""

import re
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from zlib import crc32

from msgspec import Struct, structs

from pxcache_core.lru import Lru
from pxcache_core.prompt import Block, Kind

_LAYERS_IN_MEMORY = 20_000
_LONGEST_NAME = 128  # the most that any provider allows a tool
_NAME = re.compile(r"[\w.:/-]*", re.ASCII)


class Layer(Struct, frozen=True, array_like=True, gc=False):
    """One block. Stored as an array: add fields at the end, with defaults."""

    section: str  # tools, system or messages
    index: int  # of the tool or system block, or of the message
    role: str
    kind: Kind
    name: str  # of the tool that it defines, calls or answers for
    digest: bytes
    ident: int  # a checksum of what the cache keys on beside the content: role, call id and name, signature
    chars: int
    tokens: int
    turn: int  # -1 for the tools, the system prompt and what stands in for them
    origin: int  # the index of the client's block that it is, or goes with
    marker: str | None  # the lifetime of its cache marker; empty for the default
    held: bool  # by a message, so that a stored response holds it too

    @property
    def identity(self) -> tuple[bytes, int]:
        return self.digest, self.ident


def layers_of(blocks: Sequence[Block], tokens: Iterable[int]) -> list[Layer]:
    layers = []
    counts = {"tools": 0, "system": 0}
    labels: dict[str, str] = {}
    message = 0
    for block, size in zip(blocks, tokens, strict=True):
        kind, role, static = block.kind, block.role, block.static
        if static:
            section = block.section
            index = counts[section]
            counts[section] += 1
        else:
            section = "messages"
            index = message = message if block.message is None else block.message
        if block.hidden:
            continue
        name = block.call.name if block.call else block.name if kind is Kind.TOOL else ""
        if name not in labels or role not in labels:
            labels |= {name: label(name), role: label(role)}
        layers.append(
            Layer(
                section,
                index,
                labels[role],
                kind,
                labels[name],
                block.digest,
                crc32(f"{role} {block.ident}{block.signature} {name if kind is Kind.CALL else ''}".encode()),
                len(block.text),
                size,
                -1 if static else block.turn,
                block.index,
                block.marker.lifetime if block.marker else None,
                block.message is not None or not static,
            )
        )
    return layers


def layers_as_sent(
    sent: Sequence[Block], own: Sequence[Layer], estimate: Callable[[list[Block]], list[int]]
) -> list[Layer]:
    """The layers of `sent`, most of whose blocks are the client's, which has the layers `own`."""
    kept = {layer.origin: layer for layer in own}
    others = [block for block in sent if block.static or block.edited]
    made = iter(layers_of(others, estimate(others)))
    layers: list[Layer] = []
    for block in sent:
        if not block.hidden:
            layer = next(made) if block.static or block.edited else kept[block.index]
            if block.message is None and layers and layers[-1].section == "messages":  # added, and numbered like that
                layer = structs.replace(layer, index=layers[-1].index)
            layers.append(layer)
    return layers


def label(name: str) -> str:
    """A name from a request, fit for a log. One that could be prose gives way to its hash."""
    return name if len(name) <= _LONGEST_NAME and _NAME.fullmatch(name) else masked(name)


def masked(name: str) -> str:
    return f"#{sha256(name.encode()).hexdigest()[:8]}"


def fingerprints(layers: Iterable[Layer]) -> list[bytes]:
    """Each layer's identity as bytes, all of one length."""
    return [layer.digest + layer.ident.to_bytes(4) for layer in layers]


def prefix_hashes(layers: Sequence[Layer], known: Sequence[bytes] = ()) -> list[bytes]:
    """The hash of the first n layers, for each n from none to all. `known` are the first of them."""
    hashes = [*known] or [sha256().digest()]
    for fingerprint in fingerprints(layers[len(hashes) - 1 :]):
        hashes.append(sha256(hashes[-1] + fingerprint).digest())
    return hashes


class RecentHashes:
    """Works out only the prefix hashes that the last request on the same line did not have."""

    def __init__(self) -> None:
        self._last: Lru[bytes, tuple[Sequence[Layer], list[bytes]]] = Lru(_LAYERS_IN_MEMORY)

    def of(self, layers: Sequence[Layer], line: bytes) -> list[bytes]:
        earlier, known = self._last.get(line) or ([], [])
        hashes = prefix_hashes(layers, known[: shared_length(earlier, layers) + 1])
        self._last.put(line, (layers, hashes), len(hashes))
        return hashes


def static_length(layers: Sequence[Layer]) -> int:
    return next((at for at, layer in enumerate(layers) if layer.turn >= 0), len(layers))


def messages_of(layers: Sequence[Layer]) -> Sequence[Layer]:
    return layers[static_length(layers) :]


def shared_length(earlier: Sequence[Layer], later: Sequence[Layer]) -> int:
    for at, (one, other) in enumerate(zip(earlier, later, strict=False)):
        if one.digest != other.digest or one.ident != other.ident:
            return at
    return min(len(earlier), len(later))


def same_layers(one: Sequence[Layer], other: Sequence[Layer]) -> bool:
    return len(one) == len(other) == shared_length(one, other)
