"""Draws an audit as one page that needs no script and no other file."""

from datetime import date, timedelta
from importlib.resources import files
from typing import NamedTuple

import jinja2

from pxcache_addon.offline.audit import tables
from pxcache_addon.offline.audit.findings import Findings
from pxcache_addon.offline.audit.recorded import Recorded, Spend
from pxcache_addon.reporting.escaping import escape_control
from pxcache_addon.reporting.summary import dollars

_MOST_ROWS = 20
_MOST_DAYS = 92
_FEWEST_DAYS = 14


class Column(NamedTuple):
    day: str
    parts: dict[str, float]


def render(findings: Findings) -> str:
    """Return the page. It names projects, models and tools, and holds no prompt text."""
    recorded = findings.recorded
    templates = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: escape_control(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"dollars": dollars, "largest": _largest}
    return templates.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        headline=tables.headline(recorded),
        totals=tables.totals(recorded),
        profiles=tables.profiles(findings.bills),
        columns=_columns(recorded),
        days=tables.spending(recorded, "day", _MOST_DAYS),
        causes=tables.causes(recorded),
        others=[tables.dearest(recorded), *(tables.spending(recorded, by, _MOST_ROWS) for by in ("project", "model"))],
        remarks=findings.remarks,
        problems=recorded.problems,
    )


def _columns(recorded: Recorded) -> list[Column]:
    """Return a column for each of the latest days, idle ones too, oldest first."""
    spends = recorded.by("day")
    first, last = date.fromisoformat(min(spends)), date.fromisoformat(max(spends))
    length = min(max((last - first).days + 1, _FEWEST_DAYS), _MOST_DAYS)
    days = (str(last - timedelta(days=ago)) for ago in reversed(range(length)))
    return [Column(day, tables.parts_of(spends.get(day, Spend()))) for day in days]


def _largest(bars: list[dict[str, float]]) -> float:
    return max((sum(bar.values()) for bar in bars), default=0)
