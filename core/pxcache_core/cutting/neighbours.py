"""Finds the lines that belong with a line: a traceback's frames, an assertion, a compiler's source excerpt."""

import re
from collections.abc import Sequence
from itertools import takewhile

# Excerpts are set in by a gutter (`12 |`) or a mark (`>`, `E`) as well as by spaces.
_INDENT = re.compile(r"[\s>]*+\d*+ ?[|│] ?|[>E]\s\s++|\s*+")
_REACH = 40  # lines in each direction
_SMALL_BLOCK = 12  # lines


class Neighbours:
    """The neighbours of a text's lines. `runs` is non-zero for the lines in a short run of rare lines."""

    def __init__(self, lines: Sequence[str], runs: Sequence[int]) -> None:
        self._indents = [_indent(line) for line in lines]
        self._runs = runs

    def of(self, at: int) -> list[int]:
        """Return the lines that belong with line `at`, nearest first."""
        above = range(at - 1, max(at - 1 - _REACH, -1), -1)
        below = range(at + 1, min(at + 1 + _REACH, len(self._indents)))
        return sorted([*self._along(at, above), *self._along(at, below)], key=lambda other: abs(other - at))

    def _along(self, at: int, side: range) -> range:
        """Return the lines on one side that are set in further, or are part of the same message, and one more."""
        own = self._indents[at] or 0

        def length(least_indent: int) -> int:
            return len(list(takewhile(lambda other: self._continues(other, least_indent), side)))

        siblings = length(own) if own else 0  # such as the other fields of a record
        return side[: max(length(own + 1), siblings if siblings <= _SMALL_BLOCK else 0) + 1]

    def _continues(self, at: int, least_indent: int) -> bool:
        indent = self._indents[at]
        return indent is None or indent >= least_indent or bool(self._runs[at])


def _indent(line: str) -> int | None:
    """Return the width of a line's margin, or None for a blank line."""
    margin = _INDENT.match(line)
    return len(margin[0].expandtabs()) if margin and line.strip() else None
