"""Draws an audit as one page that needs no script and no other file."""

from pxcache_addon.offline.audit import tables
from pxcache_addon.offline.audit.findings import Findings
from pxcache_addon.offline.audit.spending import LoggedSpending
from pxcache_addon.reporting.chart import Chart, Column, daily_chart, latest_days
from pxcache_addon.reporting.figures import Figures
from pxcache_addon.reporting.html import environment
from pxcache_addon.reporting.numbers import dollars

_MOST_ROWS = 20
_MOST_DAYS = 92


def render(findings: Findings) -> str:
    """Return the page. It names projects, models and tools, and holds no prompt text."""
    spending = findings.spending
    template = environment(__package__).get_template("page.html")
    return template.render(
        totals=tables.totals(spending),
        profiles=tables.profiles(findings.bills),
        remarks=findings.remarks,
        chart=_chart(spending) if spending.total.whole_bill_usd else None,
        days=tables.grouped(spending, "day", _MOST_DAYS),
        others=[
            tables.causes(spending),
            tables.dearest_misses(spending),
            tables.grouped(spending, "project", _MOST_ROWS),
            tables.grouped(spending, "model", _MOST_ROWS),
        ],
        problems=spending.problems,
    )


def _chart(spending: LoggedSpending) -> Chart:
    by_day = spending.by("day")
    columns = {}
    for day in latest_days(by_day, _MOST_DAYS):
        parts = tables.parts_of(by_day.get(day, Figures()))
        amounts = ", ".join(f"{name} {dollars(usd)}" for name, usd in parts.items())
        columns[day] = Column(parts, tooltip=f"{day}: {amounts}")
    return daily_chart(columns)
