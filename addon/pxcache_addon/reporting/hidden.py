"""Counts what the model was not shown, over any number of requests."""

from collections import defaultdict
from collections.abc import Hashable

from pxcache_addon.reporting.summary import counted
from pxcache_core.diagnostics.event import Event

# What each step does to a block, in the order in which that is told.
_FATES = {
    "logs": ("result", "cut"),
    "budget": ("result", "cut"),
    "mask": ("result", "masked"),
    "image": ("block", "drawn"),
    "collapse": ("block", "drawn"),
    "compact_input": ("call", "shortened"),
    "drop_thinking": ("thinking block", "dropped"),
}


class Hidden:
    """Counts a block once, however many requests repeat it."""

    def __init__(self) -> None:
        self._blocks: defaultdict[tuple[str, str], set[Hashable]] = defaultdict(set)  # by fate

    def add(self, event: Event) -> None:
        if event.kind != "turn" or event.outcome == "rejected":
            return
        for layer in event.layers:
            for step in layer.steps:
                if step in _FATES:
                    block = layer.form or (event.conversation, layer.section, layer.index, layer.sha256)
                    self._blocks[_FATES[step]].add(block)

    def in_words(self) -> str:
        """Return a list such as "3 results cut, 1 thinking block dropped", or "" if nothing was hidden."""
        fates = [fate for fate in dict.fromkeys(_FATES.values()) if fate in self._blocks]
        return ", ".join(f"{counted(len(self._blocks[noun, verb]), noun)} {verb}" for noun, verb in fates)
