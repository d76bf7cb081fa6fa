"""Tells the user what was passed over: damaged entries, and anything that holds token counts which were not counted.

Agents change their logs often. So that a sum is never too low in silence, whatever a reader does not know is searched
for token counts by one rule, which needs no knowledge of its form.
"""

import re

UNKNOWN_USAGE = "holds token counts in a form that pxcache does not know"

_HINTS = ("oken", "usage", "Usage")  # Most text has none of these, and they are found much sooner than the pattern.
_PART = r"(?:input|output|prompt|completion)"
# Quotes inside a JSON string are escaped, so the text of a prompt or a tool's result never matches.
_COUNT = re.compile(
    rf"""
    "(?: \w*(?:usage|tokens)\w* "\s*:\s*\{{ (?:[^{{}}]|\{{[^{{}}]*\}}){{0,500}}? "{_PART}  # "usage": {{"input": 5
       | (?:total_?)?{_PART}_?token(?:s|_?count)  # "input_tokens": 5
       | tokens_?{_PART}  # "tokens_input": 5
    )"\s*:\s*[1-9]
    """,
    re.IGNORECASE | re.VERBOSE,
)


def holds_usage(text: str) -> bool:
    """Return whether JSON text has a count of input or output tokens above zero, under any of their usual names."""
    return any(hint in text for hint in _HINTS) and _COUNT.search(text) is not None


def passed_over(first: str, count: int) -> str:
    """Return the remark on so many things that were passed over, given the place and the cause of the first."""
    others = f" with {count - 1:,} more" if count > 1 else ""
    return f"{first}; it was passed over{others}, and the rest read"


class Omissions:
    """Counts the entries of one file that were passed over, and keeps the cause of the first."""

    def __init__(self, name: str, unit: str) -> None:
        self._name = name
        self._unit = unit  # what the file's entries are called, such as "line"
        self._first: tuple[int, str] | None = None
        self.count = 0

    def add(self, number: int, cause: str, count: int = 1) -> None:
        self.count += count
        if self._first is None or number < self._first[0]:
            self._first = number, cause

    @property
    def remark(self) -> str | None:
        if self._first is None:
            return None
        number, cause = self._first
        return passed_over(f"{self._name}, {self._unit} {number}: {cause}", self.count)
