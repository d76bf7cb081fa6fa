"""How pages look: the font, the largest page and the arithmetic between pixels and character cells."""

from dataclasses import dataclass
from typing import Literal, get_args

from pxcache_core.prompt.bad_input import BadInput

Font = Literal["5x8", "14px"]

MARGIN = 2
"""Blank pixels around the text, so that no stroke merges with the edge."""
GUTTER = 11
"""Pixels between columns, with a rule down the middle."""
FALLBACK_SIZE = 16
"""Height, and greatest width, of a glyph from the fallback font."""
NARROWEST_ROW = 4
"""Cells that the widest glyph takes."""
LONGEST_SIDE = 8000
"""No provider accepts a longer one."""


@dataclass(frozen=True)
class PageStyle:
    """A model's page geometry.

    `width` and `height` bound a page in pixels, and each side is a multiple of `patch` (1 for a flat price per image).
    `reflow` runs lines together so that rows fill. `wrap` is the length of a row in characters, 0 for as many as fit.
    """

    font: Font = "5x8"
    width: int = 1568
    height: int = 728
    patch: int = 28
    columns: int = 1
    reflow: bool = True
    wrap: int = 0

    def __post_init__(self) -> None:
        if self.font not in get_args(Font):
            raise BadInput(f"font must be {' or '.join(get_args(Font))}, not {self.font!r}")
        for name in ("width", "height", "patch", "columns"):
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= LONGEST_SIDE:
                raise BadInput(f"{name} must be a whole number from 1 to {LONGEST_SIDE}, not {value!r}")
        if type(self.reflow) is not bool:
            raise BadInput(f"reflow must be true or false, not {self.reflow!r}")
        if type(self.wrap) is not int or (self.wrap != 0 and self.wrap < NARROWEST_ROW):
            raise BadInput(f"wrap must be 0 or a whole number of at least {NARROWEST_ROW}, not {self.wrap!r}")
        if self.row_length(self.width) < NARROWEST_ROW or self.column_height < FALLBACK_SIZE:
            raise BadInput(
                f"a page of {self.width}x{self.height} px in patches of {self.patch} px "
                f"has no room for {self.columns} column(s) of {self.font} text"
            )

    @property
    def cell(self) -> tuple[int, int]:
        """Return the width and height of one character in pixels."""
        return (5, 8) if self.font == "5x8" else (9, 16)

    @property
    def column_height(self) -> int:
        """Return the height in pixels of the text on the largest page."""
        return self.height - self.height % self.patch - 2 * MARGIN

    def row_length(self, page_width: int) -> int:
        """Return how many cells fit in one row of one column, on a page at most `page_width` pixels wide."""
        room = page_width - page_width % self.patch - 2 * MARGIN - (self.columns - 1) * GUTTER
        fitting = room // self.columns // self.cell[0]
        return min(fitting, self.wrap or fitting)
