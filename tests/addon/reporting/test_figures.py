import pytest

from pxcache_addon.reporting.figures import Amount, Breakdown, Figures
from pxcache_core.diagnostics.causes import Cause, Miss
from pxcache_core.diagnostics.event import Bill, Event
from pxcache_core.prompt.usage import Usage


def event(billed=100, direct=400, price=0.01, bases=("reported", "estimated"), **fields):
    usd = [None if price is None else tokens * price for tokens in (billed, direct, direct - billed)]
    bill = Bill(*bases, billed, direct, direct - billed, float(billed), float(direct), *usd)
    return Event(**{"id": "a", "time": 1e9, "kind": "turn", "host": "h", "bill": bill} | fields)


def test_a_loss_counts_against_the_saving():
    totals = Figures.of([event(100, 400), event(900, 400)])
    assert totals.saved == Amount(2, -200, -2.0)
    assert (totals.bill_ratio, totals.saved_share) == (1.25, -0.25)


def test_reported_and_estimated_figures_are_summed_apart():
    bases = [("reported", "counted"), ("reported", "estimated"), ("estimated", "counted")]
    totals = Figures.of([*(event(bases=pair) for pair in bases), event(5, 5, bases=("estimated", "unchanged"))])
    assert (totals.billed_reported.tokens, totals.billed_estimated.tokens) == (200, 105)
    assert (totals.saved_measured, totals.saved_estimated) == (Amount(2, 300, 3.0), Amount(2, 600, 6.0))


def test_an_unknown_price_stays_unknown():
    assert Figures.of([event(price=None)]).saved == Amount(1, 300, None, unpriced=1)
    assert Figures.of([event(price=None), event(), event(price=None)]).saved == Amount(3, 900, 3.0, unpriced=2)


def test_the_share_saved_weighs_models_by_price_where_all_have_one():
    assert Figures.of([event(100, 100, price=9), event(0, 100, price=1)]).saved_share == pytest.approx(0.1)
    assert Figures.of([event(100, 100, price=9), event(0, 100, price=None)]).saved_share == pytest.approx(0.5)


def test_the_hit_rate_leaves_out_replies_without_a_cache_figure():
    silent = event(usage=Usage(input=1000))
    assert Figures.of([silent]).hit_rate is None
    assert Figures.of([silent, event(usage=Usage(input=100, read=90))]).hit_rate == 0.9


def test_requests_without_a_bill_are_counted_and_cost_nothing():
    totals = Figures.of([event(bill=None, outcome="rejected"), event(bill=None, kind="skipped")])
    assert (totals.requests, totals.failed, totals.skipped, totals.billed.requests) == (2, 1, 1, 0)
    assert totals.bill_ratio is None


def test_a_report_keeps_the_dearest_misses_and_sums_them_all():
    report = Breakdown(most_misses=2)
    for name, cause, usd in [
        ("a", Cause.CLOCK, 1),
        ("b", Cause.EXPIRED, 3),
        ("c", Cause.MODEL, None),
        ("d", Cause.CLOCK, 2.5),
    ]:
        report.add(event(id=name, miss=Miss(cause, "", 10, usd, "reported", "")))
    assert [missed.id for missed in report.misses] == ["b", "d"]
    assert [(cause, lost.usd) for cause, lost in report.causes.items()] == [
        (Cause.CLOCK, 3.5),
        (Cause.EXPIRED, 3),
        (Cause.MODEL, None),
    ]


def test_days_come_newest_first_and_other_groups_dearest_first():
    report = Breakdown()
    report.add(event(900, model="dear"))
    report.add(event(100, model="cheap", time=1e9 + 86_400))
    assert list(report.by("model")) == ["dear", "cheap"]
    assert [totals.billed.tokens for totals in report.by("day").values()] == [100, 900]
