"""Cuts text by whole lines, and says in place which lines are missing."""

import re
from collections.abc import Callable

from pxcache_core.cutting.selection import Budget, Selection
from pxcache_core.prompt.blocks import SIGNATURE

_LINE_END = re.compile(r"(\r{0,2}\n|\r)")  # a progress bar ends each of its frames with a bare CR
_LONGEST_LINE = 400


def split_lines(text: str) -> tuple[list[str], list[str]]:
    """Return the lines of `text`, and what ends each of them."""
    pieces = _LINE_END.split(text)
    lines, ends = pieces[::2], [*pieces[1::2], ""]
    return (lines, ends) if lines[-1] else (lines[:-1], ends[:-1])


def cut_lines(
    text: str, budget: Budget, shorten: Callable[[str, int], str], spell_note: Callable[[str], str] = str
) -> str:
    """Return `text` within about `budget.total` characters.

    `shorten` fits a line that is too long into a number of characters. `spell_note` makes a line of a gap's note.
    """
    lines, ends = split_lines(text)
    # A long line may be a record that holds a whole log, which needs more room than the start of a message does.
    longest = max(min(_LONGEST_LINE, budget.total // 3), min(len(text) // max(len(lines), 1), budget.total // 8))
    selection = Selection(lines, budget, longest)
    pieces = []
    for part in selection.parts():
        if isinstance(part, range):
            note = f"{SIGNATURE}: lines {part.start + 1}-{part.stop} left out: {selection.held(part)}]"
            pieces += [spell_note(note), ends[part[-1]]]
        else:
            line, room = lines[part], selection.room[part]
            pieces += [line if len(line) <= room else shorten(line, room), ends[part]]
    return "".join(pieces)
