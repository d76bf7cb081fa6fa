from math import ceil

import pytest

from pxcache_core.typeset.layout import lay_out, legend
from pxcache_core.typeset.style import PageStyle

DENSE = PageStyle()


def rows(text, style=DENSE):
    return [row for page in lay_out(text, style).pages for column in page.columns for row in column]


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("a  \t\nb\n", "a↵b"),
        ("\ufeffa\r\nb\r\n", "a↵b"),
        ("a\n\n\nb\n \n\n\n\n\nc", "a↵↵↵b↵↵↵c"),
        ("if a:\n      b\n\tc", "if a:↵▸  b↵⇥c"),
        ("\x1b[1;31mFAIL\x1b[0m\x1b[K", "FAIL"),
        ("1%\r2%\x1b[A", "1%⟦U+000D⟧2%⟦U+001B⟧[A"),
        ("↵\n⟦", "⟦U+21B5⟧↵⟦U+27E6⟧"),
        ("a\u200bb", "a⟦U+200B⟧b"),
        (" \n\t\n", ""),
    ],
)
def test_whitespace_and_controls(text, cells):
    assert "".join(rows(text)) == cells


def test_characters_without_a_glyph_are_counted():
    assert lay_out("\ue000漢é\ue000\x07", DENSE).missing.most_common() == [("\ue000", 2), ("\x07", 1)]


def test_without_reflow_lines_keep_their_rows_and_wrap_softly():
    assert rows("abcdefghij\n    k", PageStyle(reflow=False, wrap=8)) == ["abcdefgh", "ij↵", "    k"]


def test_a_full_page_holds_28080_cells():
    assert lay_out("x" * 28_080, DENSE).sizes == ((1568, 728),)
    assert lay_out("x" * 28_081, DENSE).sizes == ((1568, 728), (28, 28))


@pytest.mark.parametrize("length", range(1000, 28_000, 613))
def test_no_sane_shape_has_fewer_patches(length):
    fewest = min(
        across * down
        for across in range(1, 57)
        for down in range(ceil(across / 8), min(2 * across, 26) + 1)
        if (across * 28 - 4) // 5 * ((down * 28 - 4) // 8) >= length
    )
    ((width, height),) = lay_out("x" * length, DENSE).sizes
    assert width * height == fewest * 28 * 28
    assert height / 2 <= width <= 8 * height


def test_a_flat_priced_page_is_filled_before_the_next_begins():
    assert len(lay_out("x" * 56_160, PageStyle(patch=1)).sizes) == 2


def test_columns_on_the_last_page_are_balanced():
    (page,) = lay_out("a line of some length\n" * 100, PageStyle(columns=2, reflow=False)).pages
    assert [len(column) for column in page.columns] == [50, 50]


@pytest.mark.parametrize("unit", [" ", "\n", " \n", "\x1b[", "\x1b[1;", "\t", "\x00", "漢", "\r"])
def test_a_long_run_of_anything_keeps_its_ends(unit):
    cells = "".join(rows("<" + unit * 200_000 + ">"))
    assert (cells[0], cells[-1]) == ("<", ">")


def test_the_legend_names_only_what_the_style_uses():
    assert legend(DENSE) == "↵ is a newline, ⇥ a tab, ▸ 4 spaces."
    assert (
        legend(PageStyle(reflow=False, columns=2)) == "↵ is a newline, ⇥ a tab; read each column down, left one first."
    )
