from pxcache_addon.reporting.html import environment
from pxcache_addon.reporting.table import Styled, Table, as_text

HOSTILE = "<b>\x1b[2J\u202e"


def as_html(table):
    template = '{% from "table.html" import table %}{{ table(value) }}'
    return environment("pxcache_addon.reporting").from_string(template).render(value=table)


def test_words_are_aligned_left_and_figures_right_by_their_width_on_screen():
    table = Table("By name", [("読む", "1"), ("a", "1,000")], ("name", "n"), note="A note.")
    assert as_text([table]).split("\n") == [
        "By name",
        "  name      n",
        "  ───────────",
        "  読む      1",
        "  a     1,000",
        "A note.",
    ]


def test_a_table_without_rows_is_left_out():
    assert as_text([Table("A", [("a",)]), Table("B", []), Table("C", [("c",)])]) == "A\n  a\n\nC\n  c"


def test_words_wrap_under_their_column_and_nothing_is_cut_short():
    table = Table("Advice", [("cause", f"Keep the tools in one order {'x' * 40}")])
    assert as_text([table], width=30).split("\n")[1:] == [
        "  cause  Keep the tools in one",
        "         order",
        f"         {'x' * 40}",
    ]


def test_every_part_of_a_table_stays_text_in_both_renderers():
    table = Table(HOSTILE, [(HOSTILE, Styled(HOSTILE, "red"))], (HOSTILE, "n"), note=HOSTILE, bars=[{"input": 1}])
    assert as_text([table]).count(r"<b>\x1b[2J\u202e") == 5
    assert as_html(table).lower().count(r"&lt;b&gt;\x1b[2j\u202e") == 6


def test_words_without_room_in_their_column_go_under_their_row():
    table = Table("Advice", [("a cause with a rather long name", "Keep the tools in one order for good.")])
    assert as_text([table], width=50).splitlines()[1:] == [
        "  a cause with a rather long name",
        "      Keep the tools in one order for good.",
    ]
