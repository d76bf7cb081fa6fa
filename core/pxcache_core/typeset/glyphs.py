"""The shipped glyph atlases, each read on first use. `scripts/build_fonts.py` makes them."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from pxcache_core.typeset.style import FALLBACK_SIZE, Font

Pixels = NDArray[np.uint8]
"""Ink per pixel, where 0 is paper."""
CodePoints = NDArray[np.uint32]


@dataclass(frozen=True, eq=False)
class Face:
    """A font whose glyphs each fill one cell."""

    characters: frozenset[str]
    depth: int
    """Bits per pixel."""
    scanlines: Pixels
    """Indexed by y, glyph and x, so that one gather yields whole lines of a page. Glyph 0 is blank."""
    glyph_of: NDArray[np.intp]
    """Indexed by code point; the last entry stands for all beyond it."""

    def glyphs(self, codes: CodePoints) -> NDArray[np.intp]:
        """Return the glyph number of each code point, or 0 where this face has none."""
        return self.glyph_of.take(codes, mode="clip")


@dataclass(frozen=True, eq=False)
class FallbackFont:
    """Glyphs 16 pixels high and 8 or 16 wide for most of Unicode, kept at one bit a pixel."""

    codes: CodePoints
    widths: NDArray[np.uint8]
    packed: NDArray[np.uint8]

    def widths_of(self, codes: CodePoints) -> NDArray[np.uint8]:
        """Return the width in pixels of each code point's glyph, or 0 where there is none."""
        at = np.minimum(self.codes.searchsorted(codes), len(self.codes) - 1)
        return np.where(self.codes[at] == codes, self.widths[at], np.uint8(0))

    def bitmaps(self, codes: CodePoints) -> Pixels:
        """Return a square of pixels for each of `codes`, which must all have glyphs. Narrow ones fill its left half."""
        return np.unpackbits(self.packed[self.codes.searchsorted(codes)]).reshape(-1, FALLBACK_SIZE, FALLBACK_SIZE)


def code_points(text: str) -> CodePoints:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


@cache
def face(font: Font) -> Face:
    with files("pxcache_core").joinpath(f"data/fonts/{font}.npz").open("rb") as file, np.load(file) as atlas:
        codes = atlas["codes"]
        bitmaps = atlas["bitmaps"]
    glyph_of = np.zeros(int(codes.max()) + 2, np.intp)
    glyph_of[codes] = np.arange(1, len(codes) + 1)
    scanlines = np.concatenate([np.zeros_like(bitmaps[:1]), bitmaps]).transpose(1, 0, 2).copy()
    return Face(frozenset(map(chr, codes.tolist())), int(bitmaps.max()).bit_length(), scanlines, glyph_of)


@cache
def fallback() -> FallbackFont:
    with files("pxcache_core").joinpath("data/fonts/fallback.npz").open("rb") as file, np.load(file) as atlas:
        return FallbackFont(atlas["codes"], atlas["widths"], atlas["packed"])
