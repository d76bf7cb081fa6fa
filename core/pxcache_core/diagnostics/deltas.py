"""Fills in what the provider holds for a request that only continues a stored response.

Stored layers have no block in the request, which an origin of -1 says.
"""

from collections.abc import Sequence

from msgspec import structs

from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import BlockFingerprint
from pxcache_core.store.chain import digest


def held_length(layers: Sequence[BlockFingerprint]) -> int:
    return sum(layer.held for layer in layers)


def continued(
    earlier: Sequence[BlockFingerprint],
    held: int,
    reply: Sequence[BlockFingerprint],
    own: Sequence[BlockFingerprint],
    held_sections: Sequence[str],
) -> list[BlockFingerprint]:
    """Return a delta's layers in full: its head, the first `held` stored layers, their reply, then its new items.

    The head has the earlier request's tools or system prompt, if `held_sections` names them.
    """
    kept = (layer for layer in earlier if layer.section in held_sections and not layer.held)
    head = [structs.replace(layer, origin=-1) for layer in kept] + [layer for layer in own if not layer.held]
    head.sort(key=lambda layer: layer.section != "tools")
    stored = [structs.replace(layer, origin=-1, marker=None) for layer in earlier if layer.held][:held]
    first = max((layer.index + 1 for layer in stored if layer.turn >= 0), default=0)
    turn = max((layer.turn for layer in stored), default=-1) + 1
    said = [structs.replace(layer, index=first + layer.index, turn=turn, origin=-1) for layer in reply]
    first = said[-1].index + 1 if said else first
    items = (layer for layer in own if layer.held)
    new = [layer if layer.turn < 0 else structs.replace(layer, index=first + layer.index) for layer in items]
    return [*head, *stored, *said, *new]


def after_unknown(response: str, tokens: int, own: Sequence[BlockFingerprint]) -> list[BlockFingerprint]:
    """Return a delta's layers, with one layer of `tokens` in place of a history that pxcache never saw."""
    head = [layer for layer in own if not layer.held]
    history = BlockFingerprint(
        "messages", 0, "assistant", Kind.OPAQUE, "", digest(response), 0, 0, tokens, 0, -1, None, True
    )
    return [*head, history, *own[len(head) :]]
