"""Finds what a search looked for in its result, so that a cut can keep it."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import regex

from pxcache_core.cutting.notes import NOTE_CHARS, left_out

_CONTEXT_CHARS = 150  # on each side of a match in a long line
_PATIENCE_S = 0.5  # a pattern comes from the model, and may take exponential time
_BASIC_OPERATOR = re.compile(r"\\?[|(){}+?]|\\.")


def excerpts(lines: Sequence[str], patterns: Sequence[str]) -> dict[int, str]:
    """Return each line that holds a match, by its index, and cut down to its matches if it is long.

    Which syntax the agent's tool used is not known, so a pattern is tried in each, and without regard to case. Nothing
    is returned if a pattern takes too long.
    """
    text = "\n".join(lines)
    starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
    spans: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    try:
        for start, end in sorted(set(_spans(text, patterns))):
            for at in range(bisect_right(starts, start) - 1, bisect_left(starts, end)):
                spans[at].append((max(start - starts[at], 0), end - starts[at]))
    except TimeoutError:
        return {}
    return {at: _excerpt(lines[at], found) for at, found in spans.items()}


def _spans(text: str, patterns: Sequence[str]) -> Iterator[tuple[int, int]]:
    spellings = {spelling for pattern in patterns for spelling in _spellings(pattern)}
    for spelling in spellings:
        with suppress(regex.error):
            found = regex.finditer(spelling, text, regex.IGNORECASE | regex.MULTILINE, timeout=_PATIENCE_S)
            yield from (match.span() for match in found if match[0])


def _excerpt(line: str, spans: list[tuple[int, int]]) -> str:
    """Return a line's matches with the text around them, and its two ends, which hold its file and number."""
    pieces = []
    done = 0
    for start, end in [(0, 0), *spans, (len(line), len(line))]:
        if start - _CONTEXT_CHARS - done > NOTE_CHARS:
            pieces.append(left_out(start - _CONTEXT_CHARS - done))
            done = start - _CONTEXT_CHARS
        pieces.append(line[done : end + _CONTEXT_CHARS])
        done = max(done, end + _CONTEXT_CHARS)
    return "".join(pieces)


def _spellings(pattern: str) -> Iterator[str]:
    """Yield a pattern as an extended regular expression, as a basic one, and as plain text."""
    extended = pattern.replace(r"\<", r"\b").replace(r"\>", r"\b")
    yield extended
    yield _BASIC_OPERATOR.sub(_as_extended, extended)
    yield regex.escape(pattern)


def _as_extended(operator: re.Match[str]) -> str:
    """Turn `\\|` into `|` and `|` into `\\|`, since a backslash has the opposite meaning in a basic expression."""
    sign = operator[0][-1]
    if sign not in "|(){}+?":
        return operator[0]
    return sign if operator[0] != sign else f"\\{sign}"
