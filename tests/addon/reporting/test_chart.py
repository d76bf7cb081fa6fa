import pytest

from pxcache_addon.reporting.chart import Column, daily_chart, latest_days, token_chart


def tops(bar):
    return {piece.name: piece.y for piece in bar.pieces}


def test_a_bar_stacks_its_parts_against_the_axis():
    chart = token_chart({1: Column({"read": 2000, "written": 1000, "fresh": 1000})})
    expected = {"read": chart.ticks["2k"], "written": chart.ticks["3k"], "fresh": chart.ticks["4k"]}
    assert tops(chart.bars[0]) == pytest.approx(expected)


@pytest.mark.parametrize(("highest", "ticks"), [(0, "0 1"), (7, "0 2 4 6 8"), (57_000, "0 20k 40k 60k")])
def test_the_axis_has_round_steps_that_cover_the_highest_bar(highest, ticks):
    assert list(token_chart({1: Column({"read": highest})}).ticks) == ticks.split()


def test_days_are_drawn_in_dollars_with_a_gap_for_an_idle_one():
    busy = Column({"output": 0.01, "input": 0.02}, direct=0.04)
    spent = {"2027-01-01": busy, "2026-12-30": busy}
    days = latest_days(spent, 31)
    assert days == ["2026-12-30", "2026-12-31", "2027-01-01"]
    chart = daily_chart({day: spent.get(day, Column({})) for day in days})
    assert [len(bar.pieces) for bar in chart.bars] == [3, 0, 3]
    assert chart.bars[-1].column.label == "Jan 1"
    assert list(chart.ticks) == ["$0", "$0.01", "$0.02", "$0.03", "$0.04"]
    expected = {"output": chart.ticks["$0.01"], "input": chart.ticks["$0.03"], "direct": chart.ticks["$0.04"]}
    assert tops(chart.bars[0]) == pytest.approx(expected)


def test_only_the_latest_days_are_drawn():
    assert latest_days(["2020-01-01", "2027-01-01"], 2) == ["2026-12-31", "2027-01-01"]
