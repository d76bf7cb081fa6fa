"""Fills in what the provider holds for a request that only continues a stored response.

Stored layers have no block in the request, which an origin of -1 says.
"""

from collections.abc import Sequence

from msgspec import structs

from pxcache_core.layers import Layer
from pxcache_core.ledger.chain import digest
from pxcache_core.prompt import Kind


def held_length(layers: Sequence[Layer]) -> int:
    return sum(layer.held for layer in layers)


def continued(earlier: Sequence[Layer], held: int, reply: Sequence[Layer], own: Sequence[Layer]) -> list[Layer]:
    """The request's own head, the first `held` stored layers of `earlier` and their reply, then the new items."""
    head = [layer for layer in own if not layer.held]
    stored = [structs.replace(layer, origin=-1, marker=None) for layer in earlier if layer.held][:held]
    first = max((layer.index + 1 for layer in stored if layer.turn >= 0), default=0)
    turn = max((layer.turn for layer in stored), default=-1) + 1
    said = [structs.replace(layer, index=first + layer.index, turn=turn, origin=-1) for layer in reply]
    first = said[-1].index + 1 if said else first
    new = [layer if layer.turn < 0 else structs.replace(layer, index=first + layer.index) for layer in own[len(head) :]]
    return [*head, *stored, *said, *new]


def after_unknown(response: str, tokens: int, own: Sequence[Layer]) -> list[Layer]:
    """With one layer of `tokens` for a history that pxcache never saw."""
    head = [layer for layer in own if not layer.held]
    history = Layer("messages", 0, "assistant", Kind.OPAQUE, "", digest(response), 0, 0, tokens, 0, -1, None, True)
    return [*head, history, *own[len(head) :]]
