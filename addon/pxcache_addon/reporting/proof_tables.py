"""The holdout and the shadow check as tables, for the report and the page alike."""

from pxcache_addon.reporting import holdout, shadow
from pxcache_addon.reporting.intervals import Interval
from pxcache_addon.reporting.numbers import counted, percent
from pxcache_addon.reporting.table import Row, Table

_MEASURES = {
    "input_usd": ("input cost, $", ".4f"),
    "input_units": ("input cost, price units", ",.0f"),
    "output_tokens": ("output tokens", ",.0f"),
    "requests": ("requests", ".2f"),
    "rereads": ("re-reads", ".2f"),
}


def holdout_table(report: holdout.HoldoutReport) -> Table | None:
    """Return the comparison of both groups, or None if no conversation was drawn for either."""
    treated, held = report.conversations.values()
    if not (treated or held):
        return None
    rows: list[Row] = []
    for name, comparison in report.comparisons.items():
        label, style = _MEASURES[name]
        intervals = (comparison.treated, comparison.held_out, comparison.difference)
        rows.append((label, *(_shown(interval, style) for interval in intervals), comparison.verdict))
    note = ""
    if min(treated, held) < holdout.LEAST_CONVERSATIONS:
        note = f"A verdict takes {holdout.LEAST_CONVERSATIONS} conversations in each group."
    title = f"Holdout, with 95% intervals: {counted(treated, 'conversation')} treated, {held:,} held out"
    headings = ("per typed turn", "treated", "held out", "difference", "verdict")
    return Table(title, rows, headings, right=(1, 2, 3), note=note)


def shadow_table(report: shadow.ShadowReport) -> Table | None:
    """Return the checks by step, or None if there were none."""
    results = report.by_step
    if not results:
        return None
    rows = [
        (step, f"{one.checks:,}", percent(one.differs), percent(one.noise), _shown(one.excess, "+.1%"), one.verdict)
        for step, one in results.items()
    ]
    note = ""
    if any(result.excess is None for result in results.values()):
        note = f"A verdict takes {shadow.LEAST_CHECKS} checks from {shadow.LEAST_CONVERSATIONS} conversations."
    headings = ("step", "checks", "differs", "noise", "excess", "verdict")
    return Table("Shadow check of the next action, with 95% intervals", rows, headings, right=(1, 2, 3, 4), note=note)


def unchecked_table(report: shadow.ShadowReport) -> Table:
    rows = [(reason, counted(count, "request")) for reason, count in report.unchecked.most_common()]
    return Table("Sampled for the shadow check, but not checked", rows)


def _shown(interval: Interval | None, style: str) -> str:
    if interval is None:
        return "unknown"
    return f"{interval.value:{style}} ({interval.low:{style}} to {interval.high:{style}})"
