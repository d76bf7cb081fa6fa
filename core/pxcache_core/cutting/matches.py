"""Finds what a search looked for in its result, so that a cut can keep it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import regex

from pxcache_core.cutting.notes import NOTE_CHARS, left_out

_CONTEXT_CHARS = 150  # on each side of a match in a long line
_PATIENCE_S = 0.2  # a pattern comes from the model, and may take exponential time
_BASIC_OPERATOR = re.compile(r"\\?[|(){}+?]|\\.")


class Matches:
    """Searches as the agent's tool may have. Its methods raise TimeoutError for a pattern that is too slow.

    Which syntax the tool used is not known, so a pattern is tried in each, and without regard to case.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns: list[regex.Pattern[str]] = []
        for spelling in dict.fromkeys(spelling for pattern in patterns for spelling in _spellings(pattern)):
            with suppress(regex.error):
                self._patterns.append(regex.compile(spelling, regex.IGNORECASE))

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return the start and end of each match, in order."""
        found = (match for pattern in self._patterns for match in pattern.finditer(text, timeout=_PATIENCE_S))
        return sorted({match.span() for match in found if match[0]})

    def excerpt(self, line: str) -> str:
        """Return a line's matches with the text around them, and its two ends, which hold its file and number."""
        pieces = []
        done = 0
        for start, end in [(0, 0), *self.spans(line), (len(line), len(line))]:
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
