"""Writes the notes that stand for what was left out."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from pxcache_core.cutting.ranking import FAILURE
from pxcache_core.prompt.blocks import SIGNATURE

NOTE_CHARS = 100
"""About the length of a gap's note. A shorter gap is not worth making."""

NAMES_SHARE = 8
"""One part in this many of the room lists names from what was left out, so that the agent can ask for them."""

_TERM = re.compile(r"\w[\w./-]{4,}+")
_TERM_PUNCTUATION = "./-"
_NAME = re.compile(r"[^\W\d][_./][^\W\d]|[a-z][A-Z]")  # as in a path or an identifier
_LONGEST_NAME = 80
_TEMPLATE_CHARS = 40
_BLANKS_IN_FRONT = re.compile(r"^(?:\S*#\S* ){1,4}")  # mostly a timestamp
_AROUND_FAILURE = 60  # room for a file and a line number


def describe_gap(lines: int, routine_templates: Iterable[str], failures: int, names: Sequence[str]) -> str:
    """Return what the lines of a gap were like: how many had its commonest templates, and what the others held."""
    counts = Counter(routine_templates)
    telling = sorted(counts, key=lambda template: -len(template) * counts[template])
    usual = telling[:1] + [template for template in telling[1:2] if 4 * counts[template] >= lines]
    parts = []
    others = lines
    for template in filter(None, usual):
        parts.append(f"{counts[template]} like `{_abridged(template)}`")
        others -= counts[template]
    if others and parts:
        parts.append(f"{others} other")
    elif others:
        parts.append(f"{others} of no common form")
    description = ", ".join(parts)
    if failures:
        description += f"; failures among them: {failures}"
    return description + _listed(names)


def missing_names(hidden: Sequence[str], shown: Sequence[str], room: int) -> dict[int, list[str]]:
    """Return the paths and identifiers that only `hidden` texts hold, by the index of the first such text.

    Those that are used most for their length are taken first, until `room` characters are full.
    """
    known = set(filter(_NAME.search, _terms("\n".join(shown))))
    terms = list(map(_terms, hidden))
    counts = Counter(chain.from_iterable(terms))
    chosen = []
    for term in sorted(counts, key=lambda term: len(term) / counts[term]):
        if term in known or not _NAME.search(term):
            continue
        room -= len(term) + 1
        if room < 0:
            break
        chosen.append(term)
    unplaced = set(chosen)
    found = {}
    for at, held in enumerate(terms):
        if not unplaced.isdisjoint(held):
            found[at] = [name for name in chosen if name in unplaced and name in held]
            unplaced.difference_update(held)
    return found


def _terms(text: str) -> list[str]:
    return [term.rstrip(_TERM_PUNCTUATION) for term in _TERM.findall(text) if len(term) <= _LONGEST_NAME]


def _listed(names: Sequence[str]) -> str:
    if not names:
        return ""
    return f"; some of their names, unordered: {' '.join(names)}"


def _abridged(template: str) -> str:
    text = _BLANKS_IN_FRONT.sub("", template).replace(" : ", ":").replace(" :", ":").replace("{ ", "{")
    if len(text) <= _TEMPLATE_CHARS:
        return text
    return f"{text[:_TEMPLATE_CHARS]}…"


def clipped(text: str, room: int) -> str:
    """Return about `room` characters of one long line: its two ends, and its first failure if that lies between."""
    if len(text) <= room + NOTE_CHARS:
        return text
    failure = FAILURE.search(text, max(room // 2 - _AROUND_FAILURE, 0))
    if failure is None or failure.start() - _AROUND_FAILURE >= len(text) - room // 2:
        names_room = room // NAMES_SHARE
        start = (room - names_room) // 2
        stop = len(text) - start
        names = missing_names([text[start:stop]], [text[:start], text[stop:]], names_room)
        return _without(text, start, stop, names.get(0, ()))
    start = max(failure.start() - _AROUND_FAILURE, 0)
    end_chars = room // 4
    rest = text[start:]
    before_failure = _without(text[:start], end_chars, start)
    return before_failure + _without(rest, max(room // 2, 2 * _AROUND_FAILURE), len(rest) - end_chars)


def left_out(chars: int, names: Sequence[str] = ()) -> str:
    """Return the note for a gap inside a line."""
    return f"{SIGNATURE}: {chars:,} characters left out{_listed(names)}]"


def _without(text: str, start: int, stop: int, names: Sequence[str] = ()) -> str:
    """Return `text` with a note in place of `text[start:stop]`, if that is shorter."""
    note = left_out(stop - start, names)
    if stop - start <= len(note):
        return text
    return f"{text[:start]}{note}{text[stop:]}"
