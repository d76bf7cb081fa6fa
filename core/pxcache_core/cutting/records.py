"""Cuts JSON so that it stays valid, with a note in each place from which something was taken."""

from functools import partial
from typing import Any

from pxcache_core.cutting.lines import cut_lines
from pxcache_core.cutting.notes import NOTE_CHARS, clipped
from pxcache_core.cutting.selection import Budget, Selection
from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.prompt.jsonio import Unreadable, as_text, parse

_DEEPEST = 20
_SMALLEST_ROOM = 2 * NOTE_CHARS


def pruned(value: Any, room: int, depth: int = 0) -> Any:
    """Return `value` in about `room` characters of compact JSON, or up to half as many again if it holds failures."""
    budget = Budget(room * 3 // 2, room // 2, room // 2)
    if isinstance(value, str):
        if len(value) <= room + NOTE_CHARS:
            return value
        shorten = partial(shortened_line, depth=depth + 1)
        has_lines = ("\n" in value or "\r" in value) and room > _SMALLEST_ROOM
        return cut_lines(value, budget, shorten) if has_lines else shorten(value, room)
    if not isinstance(value, dict | list):
        return value
    members = list(value.items()) if isinstance(value, dict) else list(enumerate(value))
    texts = [
        f"{as_text(key)}:{as_text(member)}" if isinstance(key, str) else as_text(member) for key, member in members
    ]
    size = sum(map(len, texts)) + len(texts)
    if size <= room + NOTE_CHARS:
        return value
    if depth >= _DEEPEST:
        return f"{SIGNATURE}: {size:,} characters left out]"
    share = _fair_share([len(text) + 1 for text in texts], room)
    if share >= max(room // 8, NOTE_CHARS):
        kept = [(key, pruned(member, share, depth + 1)) for key, member in members]
    else:  # a few whole records say more than a little of each
        kept = _selected(members, texts, budget, depth)
    return dict(kept) if isinstance(value, dict) else [member for _, member in kept]


def shortened_line(line: str, room: int, depth: int = 0) -> str:
    """Return one long line in about `room` characters. A line that is JSON stays valid."""
    if depth < _DEEPEST and line.lstrip().startswith(("{", "[")):
        try:
            document = parse(line.encode())
            return document.encode(pruned(document.value, room, depth)).decode()
        except Unreadable:
            pass
    return clipped(line, room)


def _selected(members: list[tuple[Any, Any]], texts: list[str], budget: Budget, depth: int) -> list[tuple[Any, Any]]:
    selection = Selection(texts, budget, max(budget.total // 4, NOTE_CHARS))
    kept: list[tuple[Any, Any]] = []
    for part in selection.parts():
        if isinstance(part, range):
            entries = f"entries {part.start + 1}-{part.stop} of {len(members)}"
            kept.append((f"pxcache: {entries}", f"{SIGNATURE}: {entries} left out: {selection.held(part)}]"))
        else:
            (key, member), room = members[part], selection.room[part]
            kept.append((key, member if len(texts[part]) <= room else pruned(member, room, depth + 1)))
    return kept


def _fair_share(sizes: list[int], room: int) -> int:
    """Return the most that any one member may take, if the small ones are kept whole."""
    for taken, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - taken) > room:
            return room // (len(sizes) - taken)
        room -= size
    return max(sizes)
