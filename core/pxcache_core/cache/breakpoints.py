"""Adds cache markers in the slots that the client leaves free."""

from collections.abc import Iterator
from dataclasses import dataclass

from pxcache_core.cache.model import LOOKBACK
from pxcache_core.prompt import Block, Kind, Marker

MOST_MARKERS = 4

_MARKABLE = frozenset({Kind.TOOL, Kind.SYSTEM, Kind.TEXT, Kind.IMAGE, Kind.RESULT})


@dataclass(frozen=True)
class Wishes:
    """Turn numbers name the end of that turn; -1 is the end of the system prompt."""

    conversation_goes_on: bool
    head_is_reused: bool
    epoch_start: int | None = None  # the entry to read, on the request that begins an epoch
    epoch_edge: int | None = None


def free_slots(blocks: list[Block], request_marker: Marker | None) -> int:
    return MOST_MARKERS - sum(block.marker is not None for block in blocks) - (request_marker is not None)


def place(
    blocks: list[Block], request_marker: Marker | None, wishes: Wishes, *, text_only: bool = False
) -> list[Block]:
    """`blocks` with markers added, most valuable first; the same list if there is none to add.

    `text_only` is for a format that has room for a marker only on a text part.
    """
    placed, free = blocks, free_slots(blocks, request_marker)
    for turn in _wanted_turns(blocks, request_marker, wishes):
        at = _end_of(turn, placed, text_only)
        if free > 0 and at is not None and not placed[at].marker:
            # Lifetimes may only fall along the prompt, so a new marker lives as long as the next one.
            following = next((block.marker for block in placed[at:] if block.marker), request_marker)
            lifetime = {"ttl": following.lifetime} if following and following.lifetime else {}
            placed = [*placed]
            placed[at] = placed[at].marked(Marker("cache_control", {"type": "ephemeral", **lifetime}))
            free -= 1
    return placed


def _wanted_turns(blocks: list[Block], request_marker: Marker | None, wishes: Wishes) -> Iterator[int]:
    newest = blocks[-1].turn
    marks_history = request_marker is not None or any(b.marker and b.turn >= 0 and not b.static for b in blocks)
    if wishes.conversation_goes_on and not marks_history:
        yield newest
    if wishes.epoch_start is not None:
        yield wishes.epoch_start
    if wishes.conversation_goes_on and _outruns_lookback(blocks, newest):
        yield newest - 1
    if (
        not marks_history
        and not any(block.marker for block in blocks)
        and (wishes.conversation_goes_on or wishes.head_is_reused)
    ):
        yield -1
    if wishes.epoch_edge is not None:
        yield wishes.epoch_edge


def _outruns_lookback(blocks: list[Block], newest: int) -> bool:
    """Counts every block, since only some hosts count a run of calls as one."""
    turn = [block for block in blocks if block.turn == newest and not block.static]
    to_first_marker = next((count for count, block in enumerate(turn, 1) if block.marker), len(turn))
    return newest > 0 and to_first_marker >= LOOKBACK


def _end_of(turn: int, blocks: list[Block], text_only: bool) -> int | None:
    for at in range(len(blocks) - 1, -1, -1):
        block = blocks[at]
        if (block.static or block.turn <= turn) and (block.marker or _takes_marker(block, text_only)):
            return at
    return None


def _takes_marker(block: Block, text_only: bool) -> bool:
    if block.hidden or block.kind not in _MARKABLE:
        return False
    if text_only:
        return block.kind is not Kind.TOOL and bool(block.text.strip())
    return bool(block.images or block.text.strip() or block.is_tool_part)
