"""Adds cache markers, in the slots that the client leaves free, where `costs.reuse` expects an entry to be read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from pxcache_core.costs.cache import LOOKBACK, declines_automatic_marker, free_slots
from pxcache_core.costs.prefixes import end_of_turn
from pxcache_core.costs.reuse import Reuse
from pxcache_core.formats.base import Wire
from pxcache_core.prompt.blocks import Block, Kind, Marker
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, Outgoing, Step

_CONTENT = frozenset({Kind.SYSTEM, Kind.TEXT, Kind.IMAGE, Kind.RESULT, Kind.REPLY})
_DOCUMENTS = frozenset({"document", "search_result", "file", "input_file"})  # the names of opaque blocks
_HEAD = -1  # as a turn


@dataclass(frozen=True)
class BreakpointOptions(Options):
    heading = "The cache"

    breakpoints: bool = described(True, "Add cache breakpoints where they pay.", observe=False)


class Style(NamedTuple):
    """How a format spells a marker, and which blocks have room for one."""

    marker: Marker
    has_room: Callable[[Block], bool]


def _is_content(block: Block) -> bool:
    if block.kind is Kind.OPAQUE:
        return block.name in _DOCUMENTS
    return block.kind in _CONTENT and bool(block.images or block.text.strip())


def _is_input_part(block: Block) -> bool:
    is_instructions = block.static and block.message is None
    return _is_content(block) and block.role != "assistant" and not (is_instructions or block.is_stream)


_EPHEMERAL = Marker("cache_control", {"type": "ephemeral"})
ON_BLOCKS = Style(_EPHEMERAL, lambda b: _is_content(b) or b.kind is Kind.TOOL or (b.is_tool_part and b.role == "user"))
ON_TEXT = Style(_EPHEMERAL, lambda block: block.kind in _CONTENT and bool(block.text.strip()))  # Claude over Chat
ON_INPUT = Style(Marker("prompt_cache_breakpoint", {"mode": "explicit"}), _is_input_part)  # OpenAI


def style_of(wire: Wire) -> Style:
    """Return the style for a cache that keeps entries only at markers."""
    return ON_BLOCKS if wire.takes_markers else ON_TEXT


def run(outgoing: Outgoing, options: BreakpointOptions, context: Context) -> Outgoing:
    reuse = context.reuse(outgoing.blocks)
    if not context.takes_markers:
        return _beside_automatic_marker(outgoing, reuse, context)
    ends, style = _wanted_ends(outgoing, reuse, context), style_of(context.capabilities.wire)
    placed = place(outgoing.blocks, context.prompt.marker, ends, style)
    return outgoing if placed is outgoing.blocks else structs.replace(outgoing, blocks=placed)


def _beside_automatic_marker(outgoing: Outgoing, reuse: Reuse, context: Context) -> Outgoing:
    """Mark what recurs for a cache that marks each request's end by itself, and decline that where it is never read.

    Such a cache finds an entry only where a message ends or the request has a marker, so a warm one is marked again.
    """
    prompt, blocks, fields = context.prompt, outgoing.blocks, outgoing.fields
    given = prompt.body.get("prompt_cache_options") or {}
    if not isinstance(given, dict) or declines_automatic_marker(prompt) or _appends(reuse, context):
        return outgoing
    ends = (_end_of_prefix(length, blocks, context) for length in (reuse.expected, reuse.recurs, reuse.warm) if length)
    placed = place(blocks, ON_INPUT.marker, (end for end in ends if _is_long(blocks[:end], context)), ON_INPUT)
    if reuse.is_stalled and given.get("mode") is None:
        fields = fields | {"prompt_cache_options": given | {"mode": "explicit"}}
    is_same = placed is blocks and fields is outgoing.fields
    return outgoing if is_same else structs.replace(outgoing, blocks=placed, fields=fields)


def place(blocks: list[Block], request_marker: Marker | None, ends: Iterable[int], style: Style) -> list[Block]:
    """Return `blocks` with a marker ahead of each of `ends` while slots last; the same list if there is none to add."""
    placed = blocks
    for end in ends:
        at = next((at for at in reversed(range(end)) if placed[at].marker or _takes_marker(placed[at], style)), None)
        if at is not None and not placed[at].marker and free_slots(placed, request_marker) > 0:
            # Lifetimes may only fall along the prompt, so a new marker lives as long as the next one.
            following = next((marker for block in placed[at + 1 :] for marker in block.markers), request_marker)
            lifetime = {"ttl": following.lifetime} if following and following.lifetime else {}
            placed = [*placed]
            placed[at] = placed[at].marked(Marker(style.marker.field, style.marker.value | lifetime))
    return placed


def _wanted_ends(outgoing: Outgoing, reuse: Reuse, context: Context) -> Iterator[int]:
    """Yield the lengths of the prefixes that are worth a marker, the most valuable first."""
    blocks, prompt, appends = outgoing.blocks, context.prompt, _appends(reuse, context)
    newest, epoch = blocks[-1].turn, outgoing.forms.epochs[-1] if outgoing.forms.epochs else None
    turn = blocks[end_of_turn(newest - 1, blocks) :]
    marks_turn = prompt.marker or any(block.marker for block in turn)
    if reuse.expected and not (appends and marks_turn):
        yield _end_of_prefix(reuse.expected, blocks, context)
    if epoch and epoch.turn == newest:
        yield end_of_turn(epoch.start, blocks)  # the entry to read
    if appends and newest and _outruns_lookback(turn):
        yield end_of_turn(newest - 1, blocks)
    for length in () if appends and not reuse.stalls and context.has_parent else (reuse.recurs, reuse.warm):
        end = _end_of_prefix(length, blocks, context) if length else 0
        if _is_long(takewhile(lambda block: not block.marker, reversed(blocks[:end])), context):
            yield end
    if reuse.longest > len(prompt.static) and not (prompt.marker or any(block.marker for block in blocks)):
        yield end_of_turn(_HEAD, blocks)
    if epoch and not context.capabilities.has_history:
        yield end_of_turn(epoch.edge, blocks)


def _appends(reuse: Reuse, context: Context) -> bool:
    """Return whether the next request is expected to keep all of this one that a cache could hold."""
    rest = context.prompt.blocks[reuse.expected :]
    return reuse.expected > 0 and all(block.hidden or block.role == "assistant" for block in rest)


def _outruns_lookback(turn: list[Block]) -> bool:
    """Return whether the last entry is out of reach. Only some hosts count a run of calls as one block."""
    return next((count for count, block in enumerate(turn, 1) if block.marker), len(turn)) >= LOOKBACK


def _is_long(blocks: Iterable[Block], context: Context) -> bool:
    """Return whether the blocks may reach the least that the model caches. A token has at least one character."""
    return sum(block.size for block in blocks) >= max(context.model.cache.minimum, 1)


def _end_of_prefix(length: int, blocks: list[Block], context: Context) -> int:
    """Return how many of the blocks go out for the client's first `length`, with what pxcache has added to those."""
    if length < len(context.prompt.blocks) and context.prompt.blocks[length].static:
        return _end_of_last(blocks, lambda block: block.index < length and block.node is not None)
    return _end_of_last(blocks, lambda block: block.index < length)


def _end_of_last(blocks: list[Block], holds: Callable[[Block], bool]) -> int:
    return next((at + 1 for at in reversed(range(len(blocks))) if holds(blocks[at])), 0)


def _takes_marker(block: Block, style: Style) -> bool:
    return not (block.hidden or block.for_program or block.refuses_marker) and style.has_room(block)


STEP = Step("breakpoints", BreakpointOptions, run)
