"""Fits text or JSON into a number of characters, with a note in each place from which something was taken.

JSON stays valid. The two kinds call each other, because a line may be a JSON record and a JSON string may hold lines.
"""

from collections.abc import Callable
from typing import Any

from pxcache_core.cutting.lines import split_lines
from pxcache_core.cutting.notes import NOTE_CHARS, clipped, left_out
from pxcache_core.cutting.selection import Budget, ItemSelection
from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.prompt.jsonio import Unreadable, as_text, parse

_LONGEST_LINE = 400
_DEEPEST = 20  # levels of JSON
_SMALLEST_ROOM = 2 * NOTE_CHARS  # in which a string is cut by lines

_Member = tuple[Any, Any]  # a key or an index, and its value


def cut_lines(text: str, budget: Budget, spell_note: Callable[[str], str] = str, depth: int = 0) -> str:
    """Return `text` within about `budget.total` characters.

    `spell_note` turns a gap's note into a line. `depth` is the number of JSON levels around the text.
    """
    lines, ends = split_lines(text)
    # A long line may be a record that holds a whole log, which needs more room than the start of a message does.
    mean_length = len(text) // max(len(lines), 1)
    longest = max(min(_LONGEST_LINE, budget.total // 3), min(mean_length, budget.total // 8))
    selection = ItemSelection(lines, budget, longest)
    pieces = []
    for part in selection.parts():
        if isinstance(part, range):
            note = f"{SIGNATURE}: lines {part.start + 1}-{part.stop} left out: {selection.describe(part)}]"
            pieces += [spell_note(note), ends[part[-1]]]
        elif len(lines[part]) <= selection.room[part]:
            pieces += [lines[part], ends[part]]
        else:
            pieces += [_cut_line(lines[part], selection.room[part], depth), ends[part]]
    return "".join(pieces)


def pruned(value: Any, room: int, depth: int = 0) -> Any:
    """Return `value` in about `room` characters of compact JSON, or up to half as many again if it holds failures."""
    if isinstance(value, str):
        return _pruned_string(value, room, depth)
    if isinstance(value, dict):
        members = list(value.items())
        texts = [f"{as_text(key)}:{as_text(member)}" for key, member in members]
    elif isinstance(value, list):
        members = list(enumerate(value))
        texts = list(map(as_text, value))
    else:
        return value
    sizes = [len(text) + 1 for text in texts]
    if sum(sizes) <= room + NOTE_CHARS:
        return value
    if depth >= _DEEPEST:
        return left_out(sum(sizes))
    share = _fair_share(sizes, room)
    if share >= max(room // 8, NOTE_CHARS):
        kept = [(key, pruned(member, share, depth + 1)) for key, member in members]
    else:  # a few whole records say more than a little of each
        kept = _selected(members, texts, _budget(room), depth)
    if isinstance(value, dict):
        return dict(kept)
    return [member for _, member in kept]


def _budget(room: int) -> Budget:
    return Budget(total=room * 3 // 2, head=room // 2, tail=room // 2)


def _pruned_string(text: str, room: int, depth: int) -> str:
    if len(text) <= room + NOTE_CHARS:
        return text
    if ("\n" in text or "\r" in text) and room > _SMALLEST_ROOM:
        return cut_lines(text, _budget(room), depth=depth + 1)
    return _cut_line(text, room, depth + 1)


def _cut_line(line: str, room: int, depth: int) -> str:
    """Return one long line in about `room` characters. A line that is JSON stays valid."""
    if depth < _DEEPEST and line.lstrip().startswith(("{", "[")):
        try:
            document = parse(line.encode())
            return document.encode(pruned(document.value, room, depth)).decode()
        except Unreadable:
            pass
    return clipped(line, room)


def _selected(members: list[_Member], texts: list[str], budget: Budget, depth: int) -> list[_Member]:
    selection = ItemSelection(texts, budget, longest=max(budget.total // 4, NOTE_CHARS))
    kept: list[_Member] = []
    for part in selection.parts():
        if isinstance(part, range):
            entries = f"entries {part.start + 1}-{part.stop} of {len(members)}"
            kept.append((f"pxcache: {entries}", f"{SIGNATURE}: {entries} left out: {selection.describe(part)}]"))
        elif len(texts[part]) <= selection.room[part]:
            kept.append(members[part])
        else:
            key, member = members[part]
            kept.append((key, pruned(member, selection.room[part], depth + 1)))
    return kept


def _fair_share(sizes: list[int], room: int) -> int:
    """Return the most that any one member may take, if the small ones are kept whole."""
    for taken, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - taken) > room:
            return room // (len(sizes) - taken)
        room -= size
    return max(sizes)
