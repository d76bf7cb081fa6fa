"""What the cells of a page's grid hold: text without what a terminal would not show, and signs for whitespace."""

import re

NEWLINE = "↵"
TAB = "⇥"
FOUR_SPACES = "▸"
OPEN = "⟦"
CLOSE = "⟧"
"""OPEN and CLOSE stand around the code point of a character that is not drawn as itself."""
FILLER = "\x00"
"""A shaded cell that ends a row too short for the next glyph, where a blank would read as a space."""
COVERED = "\x01"
"""A cell that the large glyph to its left reaches into."""

SIGNS = frozenset((NEWLINE, TAB, FOUR_SPACES, OPEN, CLOSE, FILLER))

_COLOUR = re.compile(r"\x1b\[[0-9;:]{0,64}+[mK]")
_BLANK_LINES = re.compile(r"\n\n\n\n+")


def without_colours(text: str) -> str:
    """Return `text` without the escape sequences that colour a terminal or clear its line."""
    return _COLOUR.sub("", text)


def compact(text: str) -> str:
    """Return `text` without terminal colours, the CR of CRLF, trailing whitespace and surplus blank lines."""
    lines = without_colours(text.removeprefix("\ufeff")).split("\n")
    return _BLANK_LINES.sub("\n\n\n", "\n".join([line.rstrip(" \t\r") for line in lines])).rstrip("\n")
