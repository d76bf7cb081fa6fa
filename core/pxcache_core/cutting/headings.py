"""Finds the headings that a line stands under, such as the name of the file above a linter's messages.

A line that is kept without its heading seems to belong to the last heading that was kept, which is another one.
"""

import re
from collections.abc import Sequence

_BANNER = re.compile(r"(?:==>|[=_*#─━-]{2,}+) *+[^\s=_*#─━-].*")
_FILE_NAME = re.compile(r"(?:File: )?(?:[A-Z]:)?[\w@./\\-]+\.[A-Za-z]\w*+:?")
_LINE_NUMBER = re.compile(r"(?:[Ll]ine |L)?\d++(?::(?!\d\d:\d\d)|-(?!\d\d-\d\d))")  # and not a time or a date
_LONGEST_HEADING = 300
_MOST_LEVELS = 4
# What a line's depth differs from its indentation by. Each is less than a column.
_BANNER_DEPTH = -0.5
_FILE_DEPTH = -0.25
_NUMBERED_DEPTH = 0.25


class Headings:
    """The headings of a text's lines, which must be without terminal colours."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._above: dict[int, int] = {}  # the index of a line -> that of its nearest heading
        open_lines: list[tuple[float, int]] = []  # the depth and index of each line that may head the next one
        for at, line in enumerate(lines):
            if not line.strip():
                continue
            depth = _depth(line)
            # A file's name heads the lines that are level with it only as far as the next blank line.
            reach = _FILE_DEPTH if at and not lines[at - 1].strip() else 0
            while open_lines and open_lines[-1][0] >= depth + reach:
                open_lines.pop()
            if open_lines and len(lines[open_lines[-1][1]]) <= _LONGEST_HEADING:
                self._above[at] = open_lines[-1][1]
            open_lines.append((depth, at))

    def of(self, at: int) -> list[int]:
        """Return the indexes of the headings of line `at`, outermost first."""
        headings: list[int] = []
        while at in self._above and len(headings) < _MOST_LEVELS:
            at = self._above[at]
            headings.insert(0, at)
        return headings


def _depth(line: str) -> float:
    """Return how deep a line stands. Its heading is the nearest line above it that is less deep.

    That is its indentation, except that a banner or a file's name heads the lines level with it, and that a line which
    starts with a line number stands under those that do not.
    """
    bare = line.strip()
    indent = len(line) - len(line.lstrip())
    if len(bare) <= _LONGEST_HEADING and _BANNER.fullmatch(bare):
        return indent + _BANNER_DEPTH
    if len(bare) <= _LONGEST_HEADING and _FILE_NAME.fullmatch(bare):
        return indent + _FILE_DEPTH
    if _LINE_NUMBER.match(bare):
        return _NUMBERED_DEPTH  # however far it is set in, since numbers are aligned on the right
    return indent
