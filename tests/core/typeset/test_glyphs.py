from itertools import combinations

import pytest

from pxcache_core.rendering.cells import SIGNS
from pxcache_core.typeset.glyphs import code_points, face

ASCII = [chr(code) for code in range(0x20, 0x7F)]
CONFUSABLE = [
    "KH",
    "Kk",
    "KX",
    "0O",
    "0D",
    "0o",
    "08B",
    "368",
    "35S",
    "1lI",
    "1i",
    "l|",
    "2Z",
    "CE",
    "6G",
    "6b",
    "9gq",
    ".:;",
]


def distance(font, first, second):
    atlas = face(font)
    one, other = (atlas.scanlines[:, glyph] for glyph in atlas.glyphs(code_points(first + second)))
    return int((one != other).sum())


def closest(font, pairs):
    return min((distance(font, *pair), pair) for pair in pairs)


@pytest.mark.parametrize(("font", "pixels"), [("5x8", 3), ("14px", 6)])
@pytest.mark.parametrize("group", [*CONFUSABLE, "0123456789abcdef"])
def test_confusable_glyphs_differ(font, pixels, group):
    least, pair = closest(font, combinations(group, 2))
    assert least >= pixels, pair


@pytest.mark.parametrize("font", ["5x8", "14px"])
def test_no_visible_ascii_glyph_is_one_pixel_from_another(font):
    least, pair = closest(font, combinations(ASCII[1:], 2))
    assert least >= 2, pair


@pytest.mark.parametrize("font", ["5x8", "14px"])
def test_signs_look_like_no_other_character(font):
    least, pair = closest(font, ((sign, char) for sign in SIGNS for char in face(font).characters if char != sign))
    assert least >= 2, pair
