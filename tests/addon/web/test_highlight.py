import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pxcache_addon.web.highlight import highlight, highlight_excerpt
from pxcache_core.diagnostics.diff import excerpt_at, first_difference
from tests.fakes import work

TEXTS = st.text("ab \n\r.é", max_size=40)


def shown(sides):
    return tuple("".join(f"[{span.text}]" if span.differs else span.text for span in side) for side in sides)


def at_break(one, other):
    return highlight_excerpt(excerpt_at(one, other, first_difference(one, other)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("same\n", "same\n"),
        ("Today is [Monday].\nRules", "Today is [Tuesday].\nRules"),
        ("one\n[two\nthree\n]four", "one\nfour"),
        ("[1\t]x = 1\n[2\t]y = 2", "x = 1\ny = 2"),
        ("", "[a note]"),
        ("[the tests pass on this branch]", "[see the page that follows it]"),
    ],
)
def test_only_what_differs_is_marked(before, after):
    plain = (text.replace("[", "").replace("]", "") for text in (before, after))
    assert shown(highlight(*plain)) == (before, after)


@settings(deadline=None)
@given(TEXTS, TEXTS)
def test_both_texts_are_whole_and_what_is_unmarked_is_in_both(before, after):
    sides = highlight(before, after)
    assert ["".join(span.text for span in side) for side in sides] == [before, after]
    assert len({"".join(span.text for span in side if not span.differs) for side in sides}) == 1


def test_a_cut_in_a_long_text_is_marked_and_nothing_else():
    lines = work.log(1, 3000).splitlines(keepends=True)
    before, after = highlight("".join(lines), "".join([*lines[:900], "(cut)\n", *lines[2000:]]))
    assert [span.text for span in before if span.differs] == ["".join(lines[900:2000])]
    assert [span.text for span in after if span.differs] == ["(cut)\n"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("kept", [range(0, 1500, 31), [0, 1, 2, 700, 702, 1499], range(1400)])
def test_of_long_json_only_the_records_that_went_are_marked(indent, kept):
    records = [{"state": "paid", "id": f"r{at}", "lines": [1, 2], "city": "Leeds"} for at in range(1500)]
    old = json.dumps(records, indent=indent)
    new = json.dumps({"note": "cut", "result": [records[at] for at in kept]}, separators=(",", ":"))
    before, after = highlight(old, new)
    assert ["".join(span.text for span in side) for side in (before, after)] == [old, new]
    assert re.findall(r"r(\d+)", "".join(span.text for span in before if not span.differs)) == list(map(str, kept))
    assert "Leeds" not in "".join(span.text for span in after if span.differs)


def test_of_long_unlike_texts_all_but_the_shared_ends_is_marked():
    before = f"Start: [a{work.prose(1, 100)}a] End."
    after = f"Start: [b{work.prose(2, 90)}b] End."
    assert shown(highlight(*(text.replace("[", "").replace("]", "") for text in (before, after)))) == (before, after)


@pytest.mark.parametrize(("word", "other"), [("Monday", "Wednesday"), ("11", "12")])
def test_where_an_excerpt_is_cut_off_is_no_change(word, other):
    sides = at_break(*(f"Today is {day}. {work.prose(1, 3)}" for day in (word, other)))
    assert [[span.text for span in side if span.differs] for side in sides] == [[word], [other]]


@pytest.mark.parametrize(
    ("was", "now"), [("Be brief.", "Be brief.[ Plan only.]"), ("Use [tabs] to indent [C]", "Use [bars] to indent [D]")]
)
def test_a_change_at_the_end_of_a_block_is_marked(was, now):
    assert shown(at_break(*(text.replace("[", "").replace("]", "") for text in (was, now)))) == (was, now)
