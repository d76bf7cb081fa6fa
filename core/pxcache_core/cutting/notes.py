"""Writes the notes that stand for what was left out."""

import re
from collections import Counter
from collections.abc import Sequence

from pxcache_core.cutting.ranking import FAILURE
from pxcache_core.cutting.templates import Likeness
from pxcache_core.prompt.blocks import SIGNATURE

NOTE_CHARS = 100
"""About the length of a gap's note. A shorter gap is not worth making."""

NAMES_SHARE = 8
"""One part in this many of the room lists names from what was left out, so that the agent can ask for them."""

_TERM = re.compile(r"\w[\w./-]{4,}+")
_NAME = re.compile(r"[^\W\d][_./][^\W\d]|[a-z][A-Z]")  # as in a path or an identifier
_LONGEST_NAME = 80
_TEMPLATE_CHARS = 40
_BLANKS_IN_FRONT = re.compile(r"^(?:\S*#\S* ){1,4}")  # mostly a timestamp
_AROUND_FAILURE = 60  # room for a file and a line number


def held(likenesses: Sequence[Likeness], failures: int, names: Sequence[str]) -> str:
    """Return what the lines of a gap were like: how many had its commonest templates, and what the others held."""
    routine = Counter(likeness.template for likeness in likenesses if likeness.is_routine)
    telling = sorted(routine.items(), key=lambda pair: -len(pair[0]) * pair[1])[:2]
    usual = [pair for at, pair in enumerate(telling) if pair[0] and (at == 0 or 4 * pair[1] >= len(likenesses))]
    parts = [f"{count} like `{_abridged(template)}`" for template, count in usual]
    if others := len(likenesses) - sum(count for _, count in usual):
        parts.append(f"{others} {'other' if parts else 'of no common form'}")
    return ", ".join(parts) + (f"; failures among them: {failures}" if failures else "") + _listed(names)


def missing_names(hidden: Sequence[str], shown: Sequence[str], room: int) -> dict[int, list[str]]:
    """Return the paths and identifiers that only `hidden` texts hold, by the index of the first such text.

    Those that are used most for their length are taken first, until `room` characters are full.
    """
    known = {name for text in shown for name in _names(text)}
    uses = [(name, at) for at, text in enumerate(hidden) for name in _names(text) if name not in known]
    counts, firsts = Counter(name for name, _ in uses), dict(reversed(uses))
    found: dict[int, list[str]] = {}
    for name in sorted(counts, key=lambda name: len(name) / counts[name]):
        room -= len(name) + 1
        if room < 0:
            break
        found.setdefault(firsts[name], []).append(name)
    return found


def _names(text: str) -> list[str]:
    return [term.rstrip("./-") for term in _TERM.findall(text) if len(term) <= _LONGEST_NAME and _NAME.search(term)]


def _listed(names: Sequence[str]) -> str:
    return f"; some of their names, unordered: {' '.join(names)}" if names else ""


def _abridged(template: str) -> str:
    text = _BLANKS_IN_FRONT.sub("", template).replace(" : ", ":").replace(" :", ":").replace("{ ", "{")
    return text if len(text) <= _TEMPLATE_CHARS else f"{text[:_TEMPLATE_CHARS]}…"


def clipped(text: str, room: int) -> str:
    """Return about `room` characters of one long line: its two ends, and its first failure if that lies between."""
    if len(text) <= room + NOTE_CHARS:
        return text
    failure = FAILURE.search(text, max(room // 2 - _AROUND_FAILURE, 0))
    if failure is None or failure.start() - _AROUND_FAILURE >= len(text) - room // 2:
        names_room = room // NAMES_SHARE
        start, stop = (room - names_room) // 2, len(text) - (room - names_room) // 2
        names = missing_names([text[start:stop]], [text[:start], text[stop:]], names_room)
        return _without(text, start, stop, names.get(0, ()))
    start, end = max(failure.start() - _AROUND_FAILURE, 0), room // 4
    rest = text[start:]
    return _without(text[:start], end, start) + _without(rest, max(room // 2, 2 * _AROUND_FAILURE), len(rest) - end)


def left_out(chars: int, names: Sequence[str] = ()) -> str:
    """Return the note for a gap inside a line."""
    return f"{SIGNATURE}: {chars:,} characters left out{_listed(names)}]"


def _without(text: str, start: int, stop: int, names: Sequence[str] = ()) -> str:
    note = left_out(stop - start, names)
    return f"{text[:start]}{note}{text[stop:]}" if stop - start > len(note) else text
