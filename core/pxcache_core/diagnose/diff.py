"""Compares any two requests the way a prompt cache would."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import groupby, repeat, zip_longest
from typing import Any

from msgspec import Struct, structs

from pxcache_core import wire
from pxcache_core.jsonio import parse
from pxcache_core.layers import Layer, layers_of, shared_length
from pxcache_core.prompt import Kind, Prompt
from pxcache_core.wire import otel
from pxcache_core.wire.linking import link

_EXCERPT_CHARS = 60


class Match(StrEnum):
    IDENTICAL = "identical"
    CONTENT_DRIFT = "content drift"
    LENGTH_CHANGE = "length change"
    ONLY_IN_A = "only in A"
    ONLY_IN_B = "only in B"


class Pair(Struct, frozen=True):
    """One place in both requests. `a` and `b` read `role[-name]:size`."""

    section: str
    index: int
    match: Match
    a: str | None
    b: str | None


class Break(Struct, frozen=True):
    """The first place at which the later request leaves the earlier one."""

    layer: int  # counted from the first tool
    section: str
    index: int  # of the tool, system block or message
    role: str
    name: str
    offset: int | None = None  # in characters, into that layer
    exact: bool = True  # if not, the change lies shortly after `offset`


class Excerpt(Struct, frozen=True):
    """Prompt text around a break."""

    before: str
    a: str
    b: str


class ToolChanges(Struct, frozen=True, omit_defaults=True):
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    moved: tuple[str, ...] = ()


class Diff(Struct, frozen=True):
    intact: bool  # whether B could read all that it shares with A from A's cache
    first_break: Break | None
    signature: list[Pair]
    counts: dict[Match, int]
    drifting: list[str]  # of system, tools and messages
    tools: ToolChanges
    settings: list[str]  # the changed ones that void the cache, `model` among them
    excerpt: Excerpt | None = None


def diff(a: Any, b: Any) -> Diff:
    """Compare two request bodies, in any wire format or as OpenTelemetry GenAI input messages.

    Each is bytes, text or a parsed value. Growth at the end and moved markers are no break. Raises Unreadable.
    """
    return diff_prompts(read_any(a), read_any(b))


def read_any(body: Any, path: str = "") -> Prompt:
    """Without a `path`, the format is told from the body's shape."""
    value = parse(body.encode() if isinstance(body, str) else body).value if isinstance(body, bytes | str) else body
    prompt = otel.read(value) if otel.is_trace(value) else (wire.route(path) or wire.guess_route(value)).read(value)
    link(prompt.blocks)
    return prompt


def diff_prompts(a: Prompt, b: Prompt) -> Diff:
    old, new = layers_of(a.blocks, repeat(0, len(a.blocks))), layers_of(b.blocks, repeat(0, len(b.blocks)))
    if b.continues and not a.continues:  # the provider holds A's messages
        old = [layer for layer in old if not layer.held]
    elif b.continues != a.continues and a.continues:
        old, new = ([layer for layer in layers if layer.section != "messages"] for layers in (old, new))
    settings = changed_settings(a.model, a.settings, b.model, b.settings)
    pairs = signature(old, new)
    found, excerpt = first_break(old, new), None
    if found and _same_place(old[found.layer], new[found.layer]):
        one, other = a.blocks[old[found.layer].origin].text, b.blocks[new[found.layer].origin].text
        found = structs.replace(found, offset=first_difference(one, other))
        excerpt = excerpt_at(one, other, found.offset or 0)
    drifting = {pair.section for pair in pairs if pair.match in (Match.CONTENT_DRIFT, Match.LENGTH_CHANGE)}
    drifting |= {pair.section for pair in pairs if pair.match is not Match.IDENTICAL and pair.section != "messages"}
    return Diff(
        intact=found is None and not settings,
        first_break=found,
        signature=pairs,
        counts=dict(Counter(pair.match for pair in pairs)),
        drifting=[section for section in ("system", "tools", "messages") if section in drifting],
        tools=tool_changes(old, new),
        settings=settings,
        excerpt=excerpt,
    )


def changed_settings(model_a: str, a: Mapping[str, object], model_b: str, b: Mapping[str, object]) -> list[str]:
    return ["model"] * (model_a != model_b) + sorted(name for name in {*a, *b} if a.get(name) != b.get(name))


def first_break(old: Sequence[Layer], new: Sequence[Layer]) -> Break | None:
    """None if either is a prefix of the other."""
    at = shared_length(old, new)
    if at == min(len(old), len(new)):
        return None
    # Where a section has grown or shrunk, the break is in that section and not in the one that moved.
    layer = min(new[at], old[at], key=lambda layer: ("tools", "system", "messages").index(layer.section))
    return Break(at, layer.section, layer.index, layer.role, layer.name, None if _same_place(old[at], new[at]) else 0)


def _same_place(one: Layer, other: Layer) -> bool:
    return one.section == other.section


def first_difference(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def excerpt_at(one: str, other: str, offset: int) -> Excerpt:
    end = offset + _EXCERPT_CHARS
    return Excerpt(other[max(offset - _EXCERPT_CHARS, 0) : offset], one[offset:end], other[offset:end])


def signature(old: Sequence[Layer], new: Sequence[Layer]) -> list[Pair]:
    """Tools, system blocks and messages, each paired by position."""
    pairs = []
    for section in ("tools", "system", "messages"):
        for one, other in zip_longest(_units(old, section), _units(new, section)):
            labels = [_label(unit) if unit else None for unit in (one, other)]
            pairs.append(Pair(section, (other or one)[0].index, _match(one, other), *labels))
    return pairs


def _units(layers: Sequence[Layer], section: str) -> Iterator[list[Layer]]:
    within = (layer for layer in layers if layer.section == section)
    return (list(unit) for _, unit in groupby(within, key=lambda layer: layer.index))


def _label(unit: list[Layer]) -> str:
    role = "tool" if unit[0].kind is Kind.RESULT else unit[0].role
    name = next((layer.name for layer in unit if layer.name), "")
    return f"{role}{'-' * bool(name)}{name}:{sum(layer.chars for layer in unit)}"


def _match(one: list[Layer] | None, other: list[Layer] | None) -> Match:
    if one is None or other is None:
        return Match.ONLY_IN_B if one is None else Match.ONLY_IN_A
    if [layer.identity for layer in one] == [layer.identity for layer in other]:
        return Match.IDENTICAL
    same_size = sum(layer.chars for layer in one) == sum(layer.chars for layer in other)
    return Match.CONTENT_DRIFT if same_size else Match.LENGTH_CHANGE


def tool_changes(old: Sequence[Layer], new: Sequence[Layer]) -> ToolChanges:
    before, after = ({layer.name: layer.digest for layer in layers if layer.kind is Kind.TOOL} for layers in (old, new))
    kept, order = [name for name in after if name in before], [name for name in before if name in after]
    return ToolChanges(
        added=tuple(name for name in after if name not in before),
        removed=tuple(name for name in before if name not in after),
        changed=tuple(name for name in kept if before[name] != after[name]),
        moved=tuple(name for name, was in zip(kept, order, strict=True) if name != was),
    )
