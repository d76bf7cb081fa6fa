import io
import random
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pxcache_core.rendering.cells import CLOSE, FILLER, FOUR_SPACES, NEWLINE, OPEN, SIGNS, TAB
from pxcache_core.typeset import glyphs
from pxcache_core.typeset.layout import lay_out
from pxcache_core.typeset.pages import draw
from pxcache_core.typeset.style import GUTTER, MARGIN, PageStyle


def span(first, last):
    return "".join(map(chr, range(first, last + 1)))


# Letters that look exactly like another letter of their sample are absent: no reader could tell them apart.
SCRIPTS = {
    "ascii": span(0x21, 0x7E),
    "portuguese": string.ascii_letters + "áàâãçéêíóôõúÁÇÉÕ",
    "greek": span(0x3B1, 0x3C9),
    "cyrillic": span(0x430, 0x44F),
    "hebrew": span(0x5D0, 0x5EA),
    "devanagari": span(0x915, 0x928) + span(0x93E, 0x942),
    "chinese in code": span(0x4E00, 0x4EFF) + string.ascii_lowercase * 20,
    "japanese": span(0x3041, 0x3093),
    "korean": span(0xAC00, 0xAC7F),
    "emoji": span(0x1F600, 0x1F60F) + string.digits,
}
STYLES = {
    "dense": PageStyle(width=420, height=196),
    "large": PageStyle("14px", width=608, height=320, patch=32),
    "columns": PageStyle(width=501, height=203, patch=1, columns=3),
    "lines": PageStyle("14px", width=700, height=420, columns=2, reflow=False, wrap=30),
}


def ink_of(png):
    return 255 - np.asarray(Image.open(io.BytesIO(png)).convert("L"))


class Capabilities:
    """Reads pages from their pixels, knowing only an alphabet's glyphs and the geometry of the grid."""

    def __init__(self, alphabet, style):
        self.style = style
        self.shapes = {}
        width, height = style.cell
        font = glyphs.face(style.font)
        for char in {*alphabet, *SIGNS, " "}:
            code = glyphs.code_points(char)
            if char in font.characters:
                shape = font.scanlines[:, font.glyphs(code)[0]] * (255 // (2**font.depth - 1))
            else:
                used = int(glyphs.fallback().widths_of(code)[0])
                shape = np.pad(glyphs.fallback().bitmaps(code)[0, :, :used] * 255, ((0, 0), (0, -used % width)))
            if len(shape) < 16:
                self.learn(np.pad(shape, ((16 - height, 0), (0, 0))), char)
            self.learn(shape, char)

    def learn(self, shape, char):
        assert self.shapes.setdefault((len(shape), shape.tobytes()), char) == char, f"{char} has a twin"

    def row(self, strip):
        """The characters of a strip of pixels, or None if it is not one whole row."""
        text, x = "", 0
        while x < strip.shape[1]:
            for cells in (4, 2, 1):
                shape = strip[:, x : x + cells * self.style.cell[0]]
                if char := self.shapes.get((len(strip), shape.tobytes())):
                    break
            else:
                return None
            text, x = text + char, x + shape.shape[1]
        return text

    def column(self, ink):
        if not ink.any():
            return []
        for height in dict.fromkeys((16, self.style.cell[1])):
            if (row := self.row(ink[:height])) is not None and (rest := self.column(ink[height:])) is not None:
                return [row, *rest]
        return None

    def read(self, layout):
        rows = []
        for page, png in zip(layout.pages, draw(layout), strict=True):
            ink = ink_of(png)[MARGIN:]
            width = page.row_length * self.style.cell[0]
            for left in range(MARGIN, ink.shape[1] - width, width + GUTTER):
                rows += self.column(ink[:, left : left + width])
        if not self.style.reflow:
            rows = [row.rstrip() if NEWLINE in row else row for row in rows]
        text = "".join(rows).rstrip(" ")
        text = text.translate(str.maketrans({NEWLINE: "\n", TAB: "\t", FOUR_SPACES: "    ", FILLER: ""}))
        plain, *escapes = text.split(OPEN + "U+")
        return plain + "".join(chr(int(code, 16)) + rest for code, rest in (part.split(CLOSE) for part in escapes))


def generate(alphabet, lines):
    rng = random.Random(alphabet)

    def line():
        words = ["".join(rng.choices(alphabet, k=rng.randint(1, 9))) for _ in range(rng.randint(1, 8))]
        return rng.choice(["", "  ", "    ", " " * 9, "\t", "\t\t "]) + " ".join(words)

    return "".join(line() + rng.choice(["\n", "\n", "\n\n"]) for _ in range(lines)) + line()


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
@pytest.mark.parametrize("alphabet", SCRIPTS.values(), ids=SCRIPTS)
def test_pages_decode_to_their_source(alphabet, style):
    text = generate(alphabet, 100)
    layout = lay_out(text, style)
    assert len(layout.pages) > 1
    assert not layout.missing
    assert Capabilities(alphabet, style).read(layout) == text


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_signs_and_controls_in_the_source_decode_to_themselves(style):
    text = f"a{NEWLINE}\nb{TAB}\t{FOUR_SPACES}    {OPEN}U+0041{CLOSE}\x00\x01\r\x1b[2J\u202e\ud83d\U0010fffd."
    assert Capabilities(SCRIPTS["ascii"], style).read(lay_out(text, style)) == text


@settings(max_examples=80, deadline=None)
@given(
    st.text(st.characters() | st.sampled_from("ab \n\t漢ש"), max_size=60),
    st.integers(1, 20),
    st.builds(
        PageStyle,
        font=st.sampled_from(["5x8", "14px"]),
        width=st.integers(170, 500),
        height=st.integers(32, 300),
        patch=st.sampled_from([1, 28, 32]),
        columns=st.integers(1, 3),
        reflow=st.booleans(),
        wrap=st.sampled_from([0, 4, 21]),
    ),
)
def test_any_text_is_drawn_at_the_promised_sizes(text, repeats, style):
    layout = lay_out(text * repeats, style)
    assert tuple(ink_of(png).shape[::-1] for png in draw(layout)) == layout.sizes
    for width, height in layout.sizes:
        assert width % style.patch == height % style.patch == 0
        assert width <= style.width and height <= style.height


def test_threads_draw_the_same_bytes():
    layout = lay_out(generate(SCRIPTS["chinese in code"], 200), PageStyle())
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(draw, [layout] * 8)) == {draw(layout)}


@pytest.mark.parametrize("font", ["5x8", "14px"])
def test_the_fallback_loads_only_when_needed(font):
    glyphs.fallback.cache_clear()
    draw(lay_out(f"  1→ação — “ok” ├── \x07{NEWLINE}", PageStyle(font)))
    assert glyphs.fallback.cache_info().currsize == 0
    draw(lay_out("漢", PageStyle(font)))
    assert glyphs.fallback.cache_info().currsize == 1


def test_numpy_and_pillow_load_only_with_the_first_page():
    program = """
import sys
import pxcache_core.steps
from pxcache_core import render

print("numpy" in sys.modules, "PIL" in sys.modules)
render("text", "claude-fable-5")
print("numpy" in sys.modules, "PIL" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False False\nTrue True\n"
