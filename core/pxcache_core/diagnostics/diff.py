"""Compares any two requests the way a prompt cache would."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from enum import StrEnum
from itertools import groupby, zip_longest
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, structs

from pxcache_core.prompt.blocks import Kind, Prompt
from pxcache_core.prompt.jsonio import as_bytes, parse
from pxcache_core.prompt.layers import BlockFingerprint, layers_of, shared_length

SECTIONS = ("tools", "system", "messages")  # in the order in which they are cached

EXCERPT_CHARS = 60


class Match(StrEnum):
    IDENTICAL = "identical"
    CONTENT_DRIFT = "content drift"
    LENGTH_CHANGE = "length change"
    ONLY_IN_A = "only in A"
    ONLY_IN_B = "only in B"
    MOVED = "moved"  # the same tool, in another place among the tools


class Pair(Struct, frozen=True, omit_defaults=True):
    """One tool, system block or message in both requests. `a` and `b` read `role[-name]:size`."""

    section: str
    index: int  # in B, or in A if only that has it
    match: Match
    a: str | None
    b: str | None
    tool: str = ""  # the name of the tool that it defines

    def holds(self, found: "Break | None") -> bool:
        """Return whether there is a break, and it lies here. An unchanged tool may share a changed one's name."""
        is_unchanged_tool = self.section == "tools" and self.match is Match.IDENTICAL
        return not is_unchanged_tool and is_at(found, self.section, self.index, self.tool)


class Break(Struct, frozen=True):
    """The first place at which the later request leaves the earlier one."""

    layer: int  # its position among the layers, from 0
    section: str  # `tools`, `system` or `messages`
    index: int  # of the tool, the system block or the message, from 0
    role: str  # of that layer; `tool` for a definition, `user` for a result
    name: str  # of the tool that it defines, calls or answers for
    offset: int | None = None  # the first character that differs; 0 where another block stands in its place
    # False if the earlier text was not in memory, as after a restart. The change then lies within the 64 characters
    # from `offset`.
    exact: bool = True


def is_at(found: Break | None, section: str, index: int, name: str) -> bool:
    """Return whether there is a break, and it lies in this tool, system block or message.

    A tool is told by its name, since a removed one has the same index as its successor.
    """
    if found is None or found.section != section:
        return False
    if section == "tools":
        return found.name == name
    return found.index == index


class Split(NamedTuple):
    """A break, and the layer that each request has there. It has no offset yet if only their texts can tell."""

    found: Break
    old: BlockFingerprint
    new: BlockFingerprint
    only_in: Match | None = None  # if the break is a tool that one request lacks

    def texts(self, old_text: str, new_text: str) -> tuple[str, str]:
        """Return what to compare of the layers' texts. A tool that came or went is not compared with its neighbour."""
        if self.only_in is Match.ONLY_IN_A:
            return old_text, ""
        if self.only_in is Match.ONLY_IN_B:
            return "", new_text
        return old_text, new_text


class ToolPair(NamedTuple):
    """The positions of one tool in an earlier and a later list. A list that lacks it has None."""

    old: int | None
    new: int | None
    has_moved: bool = False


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


class AnyLayer(Protocol):
    """What a `BlockFingerprint` and an event's `LayerReport` have in common."""

    @property
    def section(self) -> str: ...
    @property
    def index(self) -> int: ...
    @property
    def role(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def chars(self) -> int: ...
    @property
    def identity(self) -> Hashable: ...


def diff(a: Any, b: Any) -> Diff:
    """Compare two request bodies, in any wire format or as OpenTelemetry GenAI input messages.

    Each is bytes, text or a parsed value. Growth at the end and moved markers are no break. Raises Unreadable.
    """
    return diff_prompts(read_any(a), read_any(b))


def read_any(body: Any, path: str = "") -> Prompt:
    """Return a body as a linked Prompt. Without a `path`, the format is told from the body's shape."""
    # Every report imports this module for its types, and would start more slowly with the formats.
    from pxcache_core import formats
    from pxcache_core.formats import otel
    from pxcache_core.formats.linking import link
    from pxcache_core.formats.unknown_fields import count_unknown_fields

    value = parse(as_bytes(body)).value
    if otel.is_trace(value):
        prompt = otel.read(value)
    else:
        route = formats.route(path) or formats.guess_route(value)
        prompt = route.read(value)
        count_unknown_fields(route.wire, prompt)
    link(prompt.blocks)
    return prompt


def diff_prompts(a: Prompt, b: Prompt) -> Diff:
    """Compare two requests that have been read."""
    unseen = a.held_sections + b.held_sections  # the provider holds them for one request, so they cannot be compared
    old = [layer for layer in layers_of(a.blocks) if layer.section not in unseen]
    new = [layer for layer in layers_of(b.blocks) if layer.section not in unseen]
    drifting = set()
    if b.continues == a.continues:
        split = split_from(old, new)
        if split_from(old, new, "messages"):
            drifting.add("messages")
    else:  # the provider holds messages that only one of the two shows, so only the heads can be compared
        old = [layer for layer in old if not layer.held]
        split = split_from(old + [layer for layer in new if layer.held], new)
    settings = changed_settings(a.model, a.settings, b.model, b.settings)
    pairs = signature(old, new)
    drifting |= {pair.section for pair in pairs if pair.match is not Match.IDENTICAL} - {"messages"}
    found, excerpt = _located(split, a, b)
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


def _located(split: Split | None, a: Prompt, b: Prompt) -> tuple[Break | None, Excerpt | None]:
    """Return the break with its offset, and the text around it, where both requests have a layer to compare."""
    if split is None:
        return None, None
    if split.old.section != split.new.section:
        return split.found, None
    old_text, new_text = split.texts(a.blocks[split.old.origin].text, b.blocks[split.new.origin].text)
    offset = split.found.offset
    if offset is None:
        offset = first_difference(old_text, new_text)
    return structs.replace(split.found, offset=offset), excerpt_at(old_text, new_text, offset)


def changed_settings(model_a: str, a: Mapping[str, object], model_b: str, b: Mapping[str, object]) -> list[str]:
    """Return the names of the settings that differ, led by `model` if that does."""
    changed = sorted(name for name in {*a, *b} if a.get(name) != b.get(name))
    if model_a != model_b:
        changed.insert(0, "model")
    return changed


def split_from(
    old: Sequence[BlockFingerprint], new: Sequence[BlockFingerprint], section: str = "tools"
) -> Split | None:
    """Return the first break in `section` or after it, or None if from there on either is a prefix of the other."""
    start = _section_start(new, section)
    old = old[_section_start(old, section) :]
    new = new[start:]
    at = shared_length(old, new)
    if at == min(len(old), len(new)):
        return None
    was = old[at]
    now = new[at]
    # Where a section has grown or shrunk, the break is in that section and not in the one that moved.
    layer = min(now, was, key=lambda layer: SECTIONS.index(layer.section))
    only_in = None
    if was.section == now.section == "tools" and was.name != now.name:
        layer, only_in = _changed_tool(was, now, tool_changes(old, new))
    is_edited = (was.section, was.kind, was.name, was.ident) == (now.section, now.kind, now.name, now.ident)
    offset = None if is_edited else 0
    return Split(Break(start + at, layer.section, layer.index, layer.role, layer.name, offset), was, now, only_in)


def _changed_tool(
    was: BlockFingerprint, now: BlockFingerprint, changes: ToolChanges
) -> tuple[BlockFingerprint, Match | None]:
    """Return which of two tools in the same place has come, gone or moved, and which request alone has it."""
    if now.name in changes.added:
        return now, Match.ONLY_IN_B
    if was.name in changes.removed:
        return was, Match.ONLY_IN_A
    if now.name in changes.moved:
        return now, None
    return was, None


def _section_start(layers: Sequence[BlockFingerprint], section: str) -> int:
    ahead = SECTIONS[: SECTIONS.index(section)]
    return next((at for at, layer in enumerate(layers) if layer.section not in ahead), len(layers))


def first_difference(one: str, other: str) -> int:
    """Return how many characters open both texts. It compares halves, which is far faster than single characters."""
    low = 0
    high = min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def excerpt_at(one: str, other: str, offset: int) -> Excerpt:
    end = offset + EXCERPT_CHARS
    return Excerpt(other[max(offset - EXCERPT_CHARS, 0) : offset], one[offset:end], other[offset:end])


def signature(old: Sequence[AnyLayer], new: Sequence[AnyLayer]) -> list[Pair]:
    """Return the tools of two requests paired by name, and their system blocks and messages paired by position."""
    pairs = list(_tool_pairs(list(_units(old, "tools")), list(_units(new, "tools"))))
    for section in SECTIONS[1:]:
        for one, other in zip_longest(_units(old, section), _units(new, section)):
            pairs.append(Pair(section, (other or one)[0].index, _match(one, other), _label(one), _label(other)))
    return pairs


def _tool_pairs(old: list[list[AnyLayer]], new: list[list[AnyLayer]]) -> Iterator[Pair]:
    for paired in pair_tools([unit[0].name for unit in old], [unit[0].name for unit in new]):
        one = None if paired.old is None else old[paired.old]
        other = None if paired.new is None else new[paired.new]
        match = _match(one, other)
        if paired.has_moved and match is Match.IDENTICAL:
            match = Match.MOVED
        tool = (other or one or [])[0]
        yield Pair("tools", tool.index, match, _label(one), _label(other), tool.name)


def _units(layers: Sequence[AnyLayer], section: str) -> Iterator[list[AnyLayer]]:
    """Yield the layers of each tool, system block or message in a section."""
    within = (layer for layer in layers if layer.section == section)
    return (list(unit) for _, unit in groupby(within, key=lambda layer: layer.index))


def _label(unit: list[AnyLayer] | None) -> str | None:
    if unit is None:
        return None
    role = "tool" if unit[0].kind == Kind.RESULT else unit[0].role
    suffix = next((f"-{layer.name}" for layer in unit if layer.name), "")
    return f"{role}{suffix}:{sum(layer.chars for layer in unit)}"


def _match(one: list[AnyLayer] | None, other: list[AnyLayer] | None) -> Match:
    if one is None:
        return Match.ONLY_IN_B
    if other is None:
        return Match.ONLY_IN_A
    if [layer.identity for layer in one] == [layer.identity for layer in other]:
        return Match.IDENTICAL
    if sum(layer.chars for layer in one) == sum(layer.chars for layer in other):
        return Match.CONTENT_DRIFT
    return Match.LENGTH_CHANGE


def tool_changes(old: Sequence[BlockFingerprint], new: Sequence[BlockFingerprint]) -> ToolChanges:
    """Return how the tools of two requests differ."""
    return compare_tools(
        ((layer.name, layer.digest) for layer in old if layer.kind is Kind.TOOL),
        ((layer.name, layer.digest) for layer in new if layer.kind is Kind.TOOL),
    )


def compare_tools(old: Iterable[tuple[str, object]], new: Iterable[tuple[str, object]]) -> ToolChanges:
    """Return how two lists of tools differ. Each tool is its name, and any value that changes with its definition."""
    before = list(old)
    after = list(new)
    pairs = pair_tools([name for name, _ in before], [name for name, _ in after])
    kept = [
        (before[old], after[new], has_moved) for old, new, has_moved in pairs if old is not None and new is not None
    ]
    return ToolChanges(
        added=tuple(after[new][0] for old, new, _ in pairs if old is None and new is not None),
        removed=tuple(before[old][0] for old, new, _ in pairs if new is None and old is not None),
        changed=tuple(now[0] for was, now, _ in kept if was != now),
        moved=tuple(now[0] for _, now, has_moved in kept if has_moved),
    )


def pair_tools(old: Sequence[str], new: Sequence[str]) -> list[ToolPair]:
    """Pair two lists of tools by their names, in the later list's order. A removed tool stands where it stood."""
    before = _by_occurrence(old)
    after = _by_occurrence(new)
    old_order = [key for key in before if key in after]
    new_order = [key for key in after if key in before]
    runs = SequenceMatcher(None, old_order, new_order, autojunk=False).get_matching_blocks()
    in_place = {key for run in runs for key in new_order[run.b : run.b + run.size]}
    removed = deque(at for key, at in before.items() if key not in after)
    pairs = []
    for key, at in after.items():
        while key in before and removed and removed[0] < before[key]:
            pairs.append(ToolPair(removed.popleft(), None))
        pairs.append(ToolPair(before.get(key), at, has_moved=key in before and key not in in_place))
    return pairs + [ToolPair(at, None) for at in removed]


def _by_occurrence(names: Sequence[str]) -> dict[tuple[str, int], int]:
    """Return the tools' positions by name and occurrence, since two namespaces may each have a tool of one name."""
    positions = {}
    seen: Counter[str] = Counter()
    for at, name in enumerate(names):
        seen[name] += 1
        positions[name, seen[name]] = at
    return positions
