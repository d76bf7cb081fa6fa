"""Draws an audit as one page that needs no script and no other file."""

from bisect import bisect_right
from collections import defaultdict
from datetime import date

from pxcache_addon.offline.audit import tables
from pxcache_addon.offline.audit.findings import Findings
from pxcache_addon.offline.audit.spending import LoggedSpending
from pxcache_addon.reporting.chart import Chart, Column, dated_chart, periods_of
from pxcache_addon.reporting.figures import Figures
from pxcache_addon.reporting.html import environment
from pxcache_addon.reporting.numbers import dollars

_MOST_ROWS = 20


def render(findings: Findings) -> str:
    """Return the page. It names projects, sessions, models and tools, and holds no prompt text."""
    spending = findings.spending
    period, chart = _chart(spending)
    template = environment(__package__).get_template("page.html")
    return template.render(
        opening=findings.opening,
        totals=tables.totals(spending),
        profiles=tables.profiles(findings.bills),
        remarks=findings.remarks,
        period=period,
        chart=chart if spending.total.whole_bill_usd else None,
        days=tables.grouped(spending, "day"),
        others=[
            tables.causes(spending),
            tables.dearest_misses(spending),
            *(tables.grouped(spending, grouping, _MOST_ROWS) for grouping in ("project", "session", "model")),
        ],
        problems=spending.problems,
    )


def _chart(spending: LoggedSpending) -> tuple[str, Chart]:
    """Return a chart of all days, and the period that one of its bars stands for."""
    by_day = {date.fromisoformat(day): figures for day, figures in spending.by("day").items()}
    period, starts = periods_of(min(by_day), max(by_day))
    sums: dict[date, Figures] = defaultdict(Figures)
    for day, figures in by_day.items():
        sums[starts[bisect_right(starts, day) - 1]] += figures
    columns = {}
    for start in starts:
        parts = tables.parts_of(sums[start])
        amounts = ", ".join(f"{name} {dollars(usd)}" for name, usd in parts.items())
        when = start if period == "day" else f"The {period} from {start}"
        columns[start] = Column(parts, tooltip=f"{when}: {amounts}")
    return period, dated_chart(columns)
