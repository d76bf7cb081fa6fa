"""The holdout and the shadow check as tables of words, for the report and the page alike."""

from typing import NamedTuple

from pxcache_addon.reporting import holdout, shadow
from pxcache_addon.reporting.intervals import Interval
from pxcache_addon.reporting.summary import counted, percent

_MEASURES = {
    "input_usd": ("input cost, $", ".4f"),
    "input_units": ("input cost, price units", ",.0f"),
    "output_tokens": ("output tokens", ",.0f"),
    "requests": ("requests", ".2f"),
    "rereads": ("re-reads", ".2f"),
}


class ProofTable(NamedTuple):
    """Each row is a name, some figures and a verdict."""

    title: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    caveat: str  # why a verdict is lacking


def holdout_table(report: holdout.HoldoutReport) -> ProofTable | None:
    """Return the comparison of both groups, or None if no conversation was drawn for either."""
    treated, held = report.conversations.values()
    if not (treated or held):
        return None
    rows = [
        (label, *(_shown(part, style) for part in (one.treated, one.held_out, one.difference)), one.verdict)
        for name, one in report.comparisons.items()
        for label, style in [_MEASURES[name]]
    ]
    title = f"Holdout, with 95% intervals: {counted(treated, 'conversation')} treated, {held:,} held out"
    is_early = min(treated, held) < holdout.LEAST_CONVERSATIONS
    caveat = f"A verdict takes {holdout.LEAST_CONVERSATIONS} conversations in each group." * is_early
    return ProofTable(title, ("per typed turn", "treated", "held out", "difference", "verdict"), rows, caveat)


def shadow_table(report: shadow.ShadowReport) -> ProofTable | None:
    """Return the checks by step, or None if there were none."""
    if not (results := report.by_step):
        return None
    rows: list[tuple[str, ...]] = [
        (step, f"{one.checks:,}", percent(one.differs), percent(one.noise), _shown(one.excess, "+.1%"), one.verdict)
        for step, one in results.items()
    ]
    headings = ("step", "checks", "differs", "noise", "excess", "verdict")
    is_early = any(one.excess is None for one in results.values())
    caveat = f"A verdict takes {shadow.LEAST_CHECKS} checks from {shadow.LEAST_CONVERSATIONS} conversations." * is_early
    return ProofTable("Shadow check of the next action, with 95% intervals", headings, rows, caveat)


def _shown(interval: Interval | None, style: str) -> str:
    return f"{interval.value:{style}} ({interval.low:{style}} to {interval.high:{style}})" if interval else "unknown"
