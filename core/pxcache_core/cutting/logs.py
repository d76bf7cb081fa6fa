"""Takes the routine lines out of a test, build or install log, and keeps every other line."""

from collections import Counter
from itertools import groupby

from pxcache_core.cutting.headings import Headings
from pxcache_core.cutting.lines import split_lines
from pxcache_core.cutting.notes import NOTE_CHARS
from pxcache_core.cutting.routine import routine_kinds
from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.typeset.cells import without_colours


def without_routine(log: str) -> str:
    """Return `log` with a note in place of each long run of routine lines."""
    lines, ends = split_lines(log)
    plain = list(map(without_colours, lines))
    kinds = routine_kinds(plain)
    if not any(kinds):
        return log
    kept = _kept_lines(plain, kinds)
    pieces = []
    for is_kept, run in groupby(range(len(lines)), key=kept.__contains__):
        places = list(run)
        text = "".join(lines[at] + ends[at] for at in places)
        if not is_kept and len(text) > 2 * NOTE_CHARS:
            text = _note(places, kinds) + ends[places[-1]]
        pieces.append(text)
    return "".join(pieces)


def _kept_lines(lines: list[str], kinds: list[str]) -> set[int]:
    """Return the indexes of the lines that are not routine, with their headings and the two ends of each routine run.

    The last line of a run says which test or which package the next message is from.
    """
    filled = [at for at, line in enumerate(lines) if line.strip()]
    kept: set[int] = set()
    for is_routine, run in groupby(filled, key=lambda at: bool(kinds[at])):
        places = list(run)
        kept.update((places[0], places[-1]) if is_routine else range(places[0], places[-1] + 1))
    headings = Headings(lines)
    return kept.union(*map(headings.of, kept))


def _note(gap: list[int], kinds: list[str]) -> str:
    held = Counter(kinds[at] for at in gap if kinds[at])
    about = " and ".join(kind for kind, _ in held.most_common()) or "nothing"
    return f"{SIGNATURE}: lines {gap[0] + 1}-{gap[-1] + 1} left out, which only report {about}]"
