"""Finds the change that kept pxcache from repairing a head.

A clock line or a new tool order costs nothing by itself, since it is repaired. With a real change further on, the
client's own head goes out and the prefix breaks at the clock, yet the real change is what cost the money.
"""

from collections.abc import Callable
from itertools import zip_longest

from pxcache_core.agents.environment import Segment, segments
from pxcache_core.diagnostics.diff import Break, excerpt_at, first_difference
from pxcache_core.diagnostics.traces import LocatedChange
from pxcache_core.prompt.layers import BlockFingerprint, Layers
from pxcache_core.steps.repair import is_repairable, same_tools

TextOf = Callable[[BlockFingerprint], str]


def first_unrepaired(section: str, earlier: Layers, layers: Layers, text_of: TextOf) -> LocatedChange | None:
    """Return the first change in the tools or the system prompt that repair cannot undo, or None if it can undo all."""
    old = [layer for layer in earlier if layer.section == section]
    new = {at: layer for at, layer in enumerate(layers) if layer.section == section}
    if section == "tools":
        return _in_tools(old, new, text_of)
    return _in_system(old, new, text_of)


def _in_tools(old: Layers, new: dict[int, BlockFingerprint], text_of: TextOf) -> LocatedChange | None:
    for at, tool in new.items():
        namesakes = [text_of(one) for one in old if one.name == tool.name]
        if not any(same_tools([text], [text_of(tool)]) for text in namesakes if text):
            return _change(at, tool, next(iter(namesakes), ""), text_of(tool))
    names = {tool.name for tool in new.values()}
    removed = (_change(at, tool, text_of(tool), "") for at, tool in enumerate(old) if tool.name not in names)
    return next(removed, None)


def _in_system(old: Layers, new: dict[int, BlockFingerprint], text_of: TextOf) -> LocatedChange | None:
    for at, (was, now) in enumerate(zip_longest(old, new.values()), min(new, default=0)):
        old_text = text_of(was) if was else ""
        new_text = text_of(now) if now else ""
        if not is_repairable(old_text, new_text):
            return _change(at, now or was, _with_drift_of(new_text, old_text), new_text)
    return None


def _with_drift_of(now: str, was: str) -> str:
    """Return the earlier text with the later one's clocks, so that the two first differ at a real change."""

    def current(old: Segment, new: Segment) -> str:
        return new.text if is_repairable(old.text, new.text) else old.text

    old = list(segments(was))
    paired = list(map(current, old, segments(now)))
    return "\n".join([*paired, *(segment.text for segment in old[len(paired) :])])


def _change(at: int, layer: BlockFingerprint, was: str, now: str) -> LocatedChange:
    offset = first_difference(was, now)
    found = Break(at, layer.section, layer.index, layer.role, layer.name, offset)
    return LocatedChange(found, excerpt_at(was, now, offset))
