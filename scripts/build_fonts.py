"""Rebuild the glyph atlases in core/pxcache_core/data/fonts from Debian's font packages.

apt-get install fonts-spleen fonts-jetbrains-mono fonts-unifont xfonts-base
python scripts/build_fonts.py
"""

import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pxcache_core.rendering.cells import CLOSE, FILLER, FOUR_SPACES, NEWLINE, OPEN, TAB
from pxcache_core.typeset.glyphs import Pixels
from pxcache_core.typeset.style import FALLBACK_SIZE, Font, PageStyle

TARGET = Path(__file__).resolve().parent.parent / "core/pxcache_core/data/fonts"
SPLEEN = Path("/usr/share/fonts/X11/misc/spleen-5x8.pcf.gz")
MISC_FIXED = Path("/usr/share/fonts/X11/misc/5x8.pcf.gz")
JETBRAINS_MONO = Path("/usr/share/fonts/truetype/jetbrains-mono/JetBrainsMono-Regular.ttf")
UNIFONT = Path("/usr/share/fonts/opentype/unifont/unifont.otf")
UNIFONT_UPPER = UNIFONT.with_name("unifont_upper.otf")

ASCII = range(0x21, 0x7F)
BOXES = range(0x2500, 0x25A0)
LATIN_GREEK_CYRILLIC = (*range(0xA1, 0x180), *range(0x384, 0x3CF), *range(0x400, 0x460), 0x490, 0x491)
SYMBOLS = (*range(0x2010, 0x20B0), *range(0x2100, 0x2300), *range(0x2500, 0x2700))
SPACES = " \N{NO-BREAK SPACE}"
PAD = 16
"""Room around a glyph while it is drawn, to catch ink that leaves its cell."""

# Rows from the top. Stock Spleen has K one pixel from H, and 0/O, 3/8, 5/S, 6/8 and C/E two apart.
REDRAWN_5X8 = {
    "K": "..... #..#. #.#.. ##... ##... #.#.. #..#. .....",
    "E": "..... ####. #.... ###.. #.... #.... ####. .....",
    "F": "..... ####. #.... ###.. #.... #.... #.... .....",
    "0": "..... .##.. #.##. #.##. ##.#. ##.#. .##.. .....",
    "3": "..... ###.. ...#. .##.. ...#. ...#. ###.. .....",
    "5": "..... ####. #.... ###.. ...#. #..#. .##.. .....",
    "6": "..... ..#.. .#... ###.. #..#. #..#. .##.. .....",
    ":": "..... ..... ..... .##.. ..... ..... .##.. .....",
    ";": "..... ..... ..... .##.. ..... ..#.. ..#.. .#...",
    "→": "..... ..... .#... ..#.. ####. ..#.. .#... .....",
    "✓": "..... ..... ....# ...#. #..#. .##.. .#... .....",
    "✗": "..... ..... #...# .#.#. ..#.. .#.#. #...# .....",
}
SIGNS_5X8 = {
    NEWLINE: "...#. ...#. ...#. .#.#. ##.#. ####. ##... .#...",
    TAB: "..... ...#. .#.#. ..##. ####. ..##. .#.#. ...#.",
    FOUR_SPACES: "..... ..... .#... .##.. .###. .##.. .#... .....",
    OPEN: "####. ##... ##... ##... ##... ##... ##... ####.",
    CLOSE: "####. ..##. ..##. ..##. ..##. ..##. ..##. ####.",
}
SIGNS_14PX = {
    NEWLINE: "......# ......# ......# ......# ..#...# .##...# ####### .##.... ..#....",
    TAB: "....... ......# ...#..# ...##.# ####### ...##.# ...#..# ......# .......",
    FOUR_SPACES: "....... ..#.... ..##... ..###.. ..####. ..###.. ..##... ..#.... .......",
}


def rasterise(path: Path, size: int, baseline: int, codes: Iterable[int], mode: str) -> Iterator[tuple[str, Pixels]]:
    """Yield each visible character that the font has, on a square canvas whose cell starts at (PAD, PAD)."""
    font = ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)

    def pixels(char: str) -> Pixels:
        image = Image.new(mode, (3 * PAD, 3 * PAD))
        # A combining mark reaches back over its base; here it gets a cell of its own.
        overhang = min(font.getbbox(char)[0], 0) if unicodedata.category(char) in ("Mn", "Mc", "Me") else 0
        ImageDraw.Draw(image).text((PAD - overhang, PAD + baseline), char, fill=255, font=font, anchor="ls")
        return np.asarray(image.convert("L"))

    absent = pixels("\U0010fffd")
    for char in map(chr, codes):
        if unicodedata.category(char)[0] not in "CZ" and "VARIATION SELECTOR" not in unicodedata.name(char, ""):
            glyph = pixels(char)
            if glyph.any() and not np.array_equal(glyph, absent):
                yield char, glyph


def crop(glyph: Pixels, width: int, height: int) -> Pixels:
    return glyph[PAD : PAD + height, PAD : PAD + width]


def from_art(art: str) -> Pixels:
    return np.array([[pixel == "#" for pixel in row] for row in art.split()], np.uint8)


def small_face() -> dict[str, Pixels]:
    """Spleen stops at ASCII. Misc Fixed adds letters and symbols that would otherwise double a row's height."""
    drawn = dict(rasterise(MISC_FIXED, 8, 7, (*LATIN_GREEK_CYRILLIC, *SYMBOLS), "1"))
    del drawn["▹"]  # one pixel from the sign for four spaces
    drawn |= rasterise(SPLEEN, 8, 7, (*ASCII, *BOXES), "1")
    glyphs = {char: crop(glyph, 5, 8).clip(0, 1) for char, glyph in drawn.items()}
    return glyphs | {char: from_art(art) for char, art in (REDRAWN_5X8 | SIGNS_5X8).items()}


def large_face() -> dict[str, Pixels]:
    """JetBrains Mono in four shades. A glyph that the cell would clip is left to the fallback."""
    glyphs = {}
    for char, glyph in rasterise(JETBRAINS_MONO, 14, 12, range(0x3000), "L"):
        cell = crop(glyph, 9, 16)
        if char.isascii() or ord(char) in BOXES or cell.sum() >= 0.97 * glyph.sum():
            glyphs[char] = np.rint(cell / 85).astype(np.uint8)
    for char in (OPEN, CLOSE):  # doubled, they are too bold to be taken for square brackets
        glyphs[char] = 3 * from_art(SIGNS_5X8[char]).repeat(2, axis=0).repeat(2, axis=1)[:, :9]
    for char, art in SIGNS_14PX.items():
        glyphs[char] = np.pad(3 * from_art(art), ((4, 3), (1, 1)))
    return glyphs


def save_face(font: Font, glyphs: dict[str, Pixels]) -> None:
    width, height = PageStyle(font).cell
    blank = np.zeros((height, width), np.uint8)
    shade = blank.copy()
    shade[1::3, 1::2] = 1
    glyphs = {char: glyph for char, glyph in glyphs.items() if glyph.any()}
    characters, bitmaps = zip(*sorted((glyphs | dict.fromkeys(SPACES, blank) | {FILLER: shade}).items()), strict=True)
    codes = np.array([ord(char) for char in characters], np.uint32)
    np.savez_compressed(TARGET / f"{font}.npz", codes=codes, bitmaps=np.stack(bitmaps))
    print(f"{font}: {len(codes)} glyphs")


def save_fallback() -> None:
    codes = []
    widths = []
    packed = []
    for path, plane in ((UNIFONT, range(0xA1, 0x10000)), (UNIFONT_UPPER, range(0x10000, 0x20000))):
        for char, glyph in rasterise(path, FALLBACK_SIZE, 14, plane, "1"):
            square = crop(glyph, FALLBACK_SIZE, FALLBACK_SIZE)
            codes.append(ord(char))
            widths.append(FALLBACK_SIZE if square[:, FALLBACK_SIZE // 2 :].any() else FALLBACK_SIZE // 2)
            packed.append(np.packbits(square))
    np.savez_compressed(
        TARGET / "fallback.npz",
        codes=np.array(codes, np.uint32),
        widths=np.array(widths, np.uint8),
        packed=np.stack(packed),
    )
    print(f"fallback: {len(codes)} glyphs")


def main() -> None:
    for path in (SPLEEN, MISC_FIXED, JETBRAINS_MONO, UNIFONT, UNIFONT_UPPER):
        if not path.exists():
            sys.exit(f"{path} is missing.\n\n{__doc__}")
    save_face("5x8", small_face())
    save_face("14px", large_face())
    save_fallback()


if __name__ == "__main__":
    main()
