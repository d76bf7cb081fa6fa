"""Counts what the model was not shown, over any number of requests."""

from collections import defaultdict
from collections.abc import Hashable

from pxcache_addon.reporting.numbers import counted
from pxcache_core.diagnostics.event import Event

# What each step does to a block, as a noun and a verb. The summary lists them in this order.
_EFFECTS = {
    "logs": ("result", "cut"),
    "budget": ("result", "cut"),
    "fold": ("block", "summed up"),
    "mask": ("result", "replaced by a note"),
    "image": ("block", "sent as images"),
    "collapse": ("block", "sent as images"),
    "compact_input": ("call", "shortened"),
    "drop_thinking": ("thinking block", "dropped"),
}


class Hidden:
    """Counts a block once, however many requests repeat it."""

    def __init__(self) -> None:
        self._blocks: defaultdict[tuple[str, str], set[Hashable]] = defaultdict(set)  # by effect

    def add(self, event: Event) -> None:
        if event.kind != "turn" or event.outcome == "rejected":
            return
        for layer in event.layers:
            for step in layer.steps:
                if step in _EFFECTS:
                    block = layer.form or (event.conversation, layer.section, layer.index, layer.sha256)
                    self._blocks[_EFFECTS[step]].add(block)

    def in_words(self) -> str:
        """Return a list such as "3 results cut, 1 thinking block dropped", or "" if nothing was hidden."""
        effects = [effect for effect in dict.fromkeys(_EFFECTS.values()) if effect in self._blocks]
        return ", ".join(f"{counted(len(self._blocks[noun, verb]), noun)} {verb}" for noun, verb in effects)
