import pytest

from pxcache_addon.reporting.figures import Amount
from pxcache_addon.reporting.figures import Figures as Totals
from pxcache_addon.web.chart import chart, daily_chart
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.usage import Usage


def used(read, written, fresh):
    return Event(id="e", time=0, kind="turn", host="h", usage=Usage(read + written + fresh, fresh, read, written))


def test_a_bar_stacks_read_written_and_fresh_tokens_against_the_axis():
    drawn = chart({1: used(2000, 1000, 1000)})
    tops = {piece.name: piece.y for piece in drawn.bars[0].pieces}
    assert tops == pytest.approx({"read": drawn.ticks[2000], "written": drawn.ticks[3000], "fresh": drawn.ticks[4000]})


@pytest.mark.parametrize(
    ("highest", "ticks"), [(0, [0, 1]), (7, [0, 2, 4, 6, 8]), (57_000, [0, 20_000, 40_000, 60_000])]
)
def test_the_axis_has_round_steps_that_cover_the_highest_bar(highest, ticks):
    assert list(chart({1: used(highest, 0, 0)}).ticks) == ticks


def test_days_are_drawn_in_dollars_with_a_gap_for_an_idle_one():
    day = Totals(billed_reported=Amount.of(1, 0.02), output=Amount.of(1, 0.01), direct=Amount.of(1, 0.03))
    drawn = daily_chart({"2027-01-01": day, "2026-12-30": day})
    assert [(str(bar.label), len(bar.pieces)) for bar in drawn.bars] == [
        ("2026-12-30", 3),
        ("2026-12-31", 0),
        ("2027-01-01", 3),
    ]
    assert list(drawn.ticks) == pytest.approx([0, 0.01, 0.02, 0.03, 0.04])
    _, one_cent, _, three, four = drawn.ticks.values()
    assert {piece.name: piece.y for piece in drawn.bars[0].pieces} == pytest.approx(
        {"output": one_cent, "input": three, "direct": four}
    )
