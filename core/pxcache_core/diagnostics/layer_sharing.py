"""Logs an event without the layers that it shares with an earlier one, and puts them back for a reader.

A request repeats nearly all of the one before it. So a logged event names a `base`, says how many layers open each
section of both, and lists only the rest. Events in memory are whole: they are shortened by whoever writes them, since
only the writer knows which events were really logged.

An event always lists its own dynamic layers. A shared layer that was dynamic in the base has therefore become history.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from cachetools import LRUCache
from msgspec import structs

from pxcache_core.diagnostics.event import Event, LayerBase, LayerReport
from pxcache_core.prompt.memo import common_length

_SECTIONS = ("tools", "system", "messages")
_REMEMBERED_LAYERS = 50_000  # about 15 MB, if no conversation in memory holds them anyway


class EventShortener:
    """Shortens the events of one log, each against the last turn of its conversation. Use it from one thread."""

    def __init__(self) -> None:
        self._last_turns: LRUCache[tuple[str, str], Event] = LRUCache(_REMEMBERED_LAYERS, _weight)

    def shorten(self, event: Event) -> Event:
        """Return the event as it is to be logged. Later events may build on it, so call `clear` if it is lost."""
        key = (event.tenant, event.conversation)
        base = self._last_turns.get(key)
        is_turn = event.kind == "turn" and bool(event.conversation and event.layers)
        if is_turn and _weight(event) <= _REMEMBERED_LAYERS:
            self._last_turns[key] = event
        if base is None:
            return event
        return _without_shared_layers(event, base)

    def clear(self) -> None:
        """Build on no event so far. Call this after a failed write or a purge, and when a new file begins."""
        self._last_turns.clear()


def whole_layers(event: Event, find: Callable[[str], Event | None]) -> list[LayerReport] | None:
    """Return all the layers of a logged event, or None if an event that it builds on is gone.

    `find` returns the event with an id, either as it was logged or whole.
    """
    chain = {event.id: event}
    oldest = event
    while oldest.base:
        base = find(oldest.base.event)
        if base is None or base.tenant != event.tenant or base.id in chain:
            return None
        chain[base.id] = base
        oldest = base
    if oldest is event:
        return event.layers
    sections: dict[str, list[LayerReport]] = {name: [] for name in _SECTIONS}
    for link in reversed(chain.values()):
        for name, layers in sections.items():
            shared = getattr(link.base, name, 0)
            if not 0 <= shared <= len(layers):
                return None
            del layers[shared:]
            _age(layers)
            layers += [layer for layer in link.layers if layer.section == name]
    return [*sections["tools"], *sections["system"], *sections["messages"]]


def _weight(event: Event) -> int:
    return len(event.layers) + 100


def _without_shared_layers(event: Event, base: Event) -> Event:
    sections = _by_section(event.layers)
    base_sections = _by_section(base.layers)
    if sections is None or base_sections is None:
        return event
    shared = {}
    rest = []
    for name in _SECTIONS:
        _age(base_sections[name])
        shared[name] = common_length(base_sections[name], sections[name])
        rest += sections[name][shared[name] :]
    if len(rest) == len(event.layers):
        return event
    return structs.replace(event, base=LayerBase(base.id, **shared), layers=rest)


def _by_section(layers: Sequence[LayerReport]) -> dict[str, list[LayerReport]] | None:
    """Split layers into their sections. Return None if a tool follows the system prompt, as joining would move it."""
    first_message = bisect_left(layers, True, key=lambda layer: layer.section == "messages")
    head = layers[:first_message]
    tools = [layer for layer in head if layer.section == "tools"]
    if head[: len(tools)] != tools:
        return None
    return {"tools": tools, "system": list(head[len(tools) :]), "messages": list(layers[first_message:])}


def _age(layers: list[LayerReport]) -> None:
    """Turn the dynamic layers, which end the list, into history."""
    for at in reversed(range(len(layers))):
        if layers[at].stability != "dynamic":
            break
        layers[at] = structs.replace(layers[at], stability="history")
