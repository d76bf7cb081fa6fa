"""Compares any two requests the way a prompt cache would."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from enum import StrEnum
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

from msgspec import Struct, structs

from pxcache_core import formats
from pxcache_core.formats import otel
from pxcache_core.formats.linking import link
from pxcache_core.formats.unknown_fields import count_unknown_fields
from pxcache_core.prompt.blocks import Kind, Prompt
from pxcache_core.prompt.jsonio import Unreadable, dumps, parse
from pxcache_core.prompt.layers import BlockFingerprint, layers_of, same_layers, shared_length

SECTIONS = ("tools", "system", "messages")  # in the order in which they are cached

EXCERPT_CHARS = 60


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


class Split(NamedTuple):
    """A break, and the layer that each request has there. It has no offset yet if only their texts can tell."""

    found: Break
    old: BlockFingerprint
    new: BlockFingerprint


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
    """Return a body as a linked Prompt. Without a `path`, the format is told from the body's shape."""
    value = parse(_encoded(body)).value
    if otel.is_trace(value):
        prompt = otel.read(value)
    else:
        route = formats.route(path) or formats.guess_route(value)
        prompt = route.read(value)
        count_unknown_fields(route.wire, prompt)
    link(prompt.blocks)
    return prompt


def _encoded(body: Any) -> bytes:
    if isinstance(body, bytes):
        return body
    if isinstance(body, str):
        return body.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape
    try:
        return dumps(body)
    except TypeError:
        pass
    try:
        return json.dumps(body).encode()  # which also takes lone surrogates and huge integers
    except (TypeError, ValueError):
        raise Unreadable("not a request body: it holds a value that JSON cannot") from None


def diff_prompts(a: Prompt, b: Prompt) -> Diff:
    unseen = a.held_sections + b.held_sections  # the provider holds them for one request, so they cannot be compared
    old = [layer for layer in layers_of(a.blocks) if layer.section not in unseen]
    new = [layer for layer in layers_of(b.blocks) if layer.section not in unseen]
    if b.continues == a.continues:
        split, parted = split_from(old, new), split_from(old, new, "messages")
    else:  # the provider holds messages that only one of the two shows, so only the heads can be compared
        old, held = [layer for layer in old if not layer.held], [layer for layer in new if layer.held]
        split, parted = split_from([*old, *held], new), None
    settings = changed_settings(a.model, a.settings, b.model, b.settings)
    pairs = signature(old, new)
    found, excerpt = split.found if split else None, None
    if split and split.old.section == split.new.section:
        one, other = a.blocks[split.old.origin].text, b.blocks[split.new.origin].text
        offset = first_difference(one, other) if split.found.offset is None else split.found.offset
        found, excerpt = structs.replace(split.found, offset=offset), excerpt_at(one, other, offset)
    drifting = {pair.section for pair in pairs if pair.match is not Match.IDENTICAL} - {"messages"}
    drifting |= {"messages"} if parted else set()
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


def split_from(
    old: Sequence[BlockFingerprint], new: Sequence[BlockFingerprint], section: str = "tools"
) -> Split | None:
    """Return the first break in `section` or after it, or None if from there on either is a prefix of the other."""
    start = _start(new, section)
    old, new = old[_start(old, section) :], new[start:]
    at = shared_length(old, new)
    if at == min(len(old), len(new)):
        return None
    one, other = old[at], new[at]
    # Where a section has grown or shrunk, the break is in that section and not in the one that moved.
    layer = min(other, one, key=lambda layer: SECTIONS.index(layer.section))
    edited = (one.section, one.kind, one.name, one.ident) == (other.section, other.kind, other.name, other.ident)
    return Split(
        Break(start + at, layer.section, layer.index, layer.role, layer.name, None if edited else 0), one, other
    )


def _start(layers: Sequence[BlockFingerprint], section: str) -> int:
    ahead = SECTIONS[: SECTIONS.index(section)]
    return next((at for at, layer in enumerate(layers) if layer.section not in ahead), len(layers))


def first_difference(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def excerpt_at(one: str, other: str, offset: int) -> Excerpt:
    end = offset + EXCERPT_CHARS
    return Excerpt(other[max(offset - EXCERPT_CHARS, 0) : offset], one[offset:end], other[offset:end])


def signature(old: Sequence[BlockFingerprint], new: Sequence[BlockFingerprint]) -> list[Pair]:
    """Return the tools, system blocks and messages of two requests, paired by position."""
    pairs = []
    for section in SECTIONS:
        for one, other in zip_longest(_units(old, section), _units(new, section)):
            labels = [_label(unit) if unit else None for unit in (one, other)]
            pairs.append(Pair(section, (other or one)[0].index, _match(one, other), *labels))
    return pairs


def _units(layers: Sequence[BlockFingerprint], section: str) -> Iterator[list[BlockFingerprint]]:
    within = (layer for layer in layers if layer.section == section)
    return (list(unit) for _, unit in groupby(within, key=lambda layer: layer.index))


def _label(unit: list[BlockFingerprint]) -> str:
    role = "tool" if unit[0].kind is Kind.RESULT else unit[0].role
    name = next((layer.name for layer in unit if layer.name), "")
    return f"{role}{'-' * bool(name)}{name}:{sum(layer.chars for layer in unit)}"


def _match(one: list[BlockFingerprint] | None, other: list[BlockFingerprint] | None) -> Match:
    if one is None or other is None:
        return Match.ONLY_IN_B if one is None else Match.ONLY_IN_A
    if same_layers(one, other):
        return Match.IDENTICAL
    same_size = sum(layer.chars for layer in one) == sum(layer.chars for layer in other)
    return Match.CONTENT_DRIFT if same_size else Match.LENGTH_CHANGE


def tool_changes(old: Sequence[BlockFingerprint], new: Sequence[BlockFingerprint]) -> ToolChanges:
    before, after = _tools(old), _tools(new)
    was, now = [key for key in before if key in after], [key for key in after if key in before]
    runs = SequenceMatcher(None, was, now, autojunk=False).get_matching_blocks()
    in_place = {key for run in runs for key in now[run.b : run.b + run.size]}
    return ToolChanges(
        added=tuple(key[0] for key in after if key not in before),
        removed=tuple(key[0] for key in before if key not in after),
        changed=tuple(key[0] for key in now if before[key] != after[key]),
        moved=tuple(key[0] for key in now if key not in in_place),
    )


def _tools(layers: Sequence[BlockFingerprint]) -> dict[tuple[str, int], bytes]:
    """Return the tools' digests by name and occurrence, since two namespaces may each have a tool of one name."""
    tools = {}
    seen: Counter[str] = Counter()
    for layer in layers:
        if layer.kind is Kind.TOOL:
            seen[layer.name] += 1
            tools[layer.name, seen[layer.name]] = layer.digest
    return tools
