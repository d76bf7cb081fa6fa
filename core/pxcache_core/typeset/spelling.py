"""Turns text into a string with one character for each cell of a page's grid, with its whitespace made visible."""

import re
from collections import Counter

from pxcache_core.rendering.cells import CLOSE, COVERED, FOUR_SPACES, NEWLINE, OPEN, SIGNS, TAB, compact
from pxcache_core.typeset.style import PageStyle

_UNUSUAL = re.compile(r"[^ -~\n\t]")


def to_cells(text: str, style: PageStyle) -> tuple[str, Counter[str]]:
    """Return the cells of `text`, and a count of the characters that lack a glyph and are spelled as code points."""
    from pxcache_core.typeset.glyphs import face  # loads numpy, which most processes never need

    text = compact(text)
    unusual = Counter(_UNUSUAL.findall(text))
    drawable = face(style.font).characters
    foreign = [char for char in unusual if char not in drawable or char in SIGNS]
    large = _fallback_cells(foreign, style)
    missing = Counter({char: unusual[char] for char in foreign if char not in large})
    if foreign:
        text = text.translate(str.maketrans(large | {char: f"{OPEN}U+{ord(char):04X}{CLOSE}" for char in missing}))
    if style.reflow:
        # Run-on rows have no margin to measure an indent from, and signs are easier to count than blank cells.
        text = text.replace("    ", FOUR_SPACES)
    return text.replace("\t", TAB).replace("\n", NEWLINE), missing


def _fallback_cells(characters: list[str], style: PageStyle) -> dict[str, str]:
    """Return the cells of those characters that the fallback font has. Its glyphs take several cells."""
    from pxcache_core.typeset.glyphs import code_points, fallback

    # A control character or a sign is no reason to load the fallback font.
    wanted = "".join(char for char in characters if char > "\x9f" and char not in SIGNS)
    if not wanted:
        return {}
    widths = fallback().widths_of(code_points(wanted)).tolist()
    cell_width = style.cell[0]
    return {
        char: char + COVERED * ((width - 1) // cell_width) for char, width in zip(wanted, widths, strict=True) if width
    }
