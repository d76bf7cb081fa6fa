"""The evidence on whether pxcache helps or harms, with 95% confidence intervals, and its tables.

The holdout compares the conversations that pxcache left alone with the others, per typed turn. The shadow check counts
how much more often the next action differed than the model's own noise explains. In both, a conversation is one
observation, since its requests are alike.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import NamedTuple

from pxcache_addon.reporting.numbers import counted, percent
from pxcache_addon.reporting.table import Row, Table
from pxcache_addon.reporting.words import step_phrase
from pxcache_core.diagnostics.event import Shadow
from pxcache_core.store.records import HELD_OUT, TREATED

LEAST_IN_GROUP = 30  # conversations, for a verdict of the holdout
LEAST_CHECKS = 50
LEAST_CHECKED_CONVERSATIONS = 10
ALL_STEPS = "all"

_Z = NormalDist().inv_cdf(0.975)
# One imagined check in each direction widens the interval, so that a run of agreements does not look like certainty.
_IMAGINED = [(1.0, 1), (-1.0, 1)]
_MEASURES = {
    "input_usd": ("input cost, $", ".2f"),
    "input_units": ("input cost, price units", ",.0f"),
    "output_tokens": ("output tokens", ",.0f"),
    "requests": ("requests", ".2f"),
    "rereads": ("results fetched again", ".2f"),
}


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Rate:
    """One sum over another, with the variance of that ratio."""

    value: float
    variance: float
    observations: int

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> "Rate | None":
        """Return the rate of these numerators and denominators; None if they are too few to have a variance."""
        whole = sum(under for _, under in pairs)
        if len(pairs) < 2 or not whole:
            return None
        value = sum(over for over, _ in pairs) / whole
        spread = math.fsum((over - value * under) ** 2 for over, under in pairs) / (len(pairs) - 1)
        return cls(value, len(pairs) * spread / whole**2, len(pairs))

    def __sub__(self, other: "Rate") -> "Rate":
        return Rate(
            self.value - other.value, self.variance + other.variance, min(self.observations, other.observations)
        )

    @property
    def interval(self) -> Interval:
        free = self.observations - 1
        student = _Z + (_Z**3 + _Z) / (4 * free) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * free**2)  # Cornish-Fisher
        margin = student * math.sqrt(self.variance)
        return Interval(self.value, self.value - margin, self.value + margin)


@dataclass(frozen=True)
class HoldoutComparison:
    """One measure per typed turn. The difference is treated less held out."""

    treated: Interval | None
    held_out: Interval | None
    difference: Interval | None
    verdict: str


class Draw(NamedTuple):
    """The sums of all billed turns that one draw put into a group, and of their renewals."""

    group: str
    typed_turns: float  # a retry counts once
    unpriced: float
    input_usd: float
    input_units: float
    output_tokens: float
    requests: float
    rereads: float


class HoldoutReport:
    def __init__(self, draws: Sequence[Draw]) -> None:
        self._groups = {group: [draw for draw in draws if draw.group == group] for group in (TREATED, HELD_OUT)}
        self._is_priced = not any(draw.unpriced for draw in draws)

    @property
    def conversations(self) -> dict[str, int]:
        return {group: len(draws) for group, draws in self._groups.items()}

    @property
    def comparisons(self) -> dict[str, HoldoutComparison]:
        """The measures by name. Cost is in price units unless every model has a price."""
        cost = "input_usd" if self._is_priced else "input_units"
        return {name: self._compare(name) for name in (cost, "output_tokens", "requests", "rereads")}

    def _compare(self, measure: str) -> HoldoutComparison:
        treated = self._rate(TREATED, measure)
        held_out = self._rate(HELD_OUT, measure)
        if treated is None or held_out is None or min(self.conversations.values()) < LEAST_IN_GROUP:
            return HoldoutComparison(_interval(treated), _interval(held_out), None, "too little data")
        difference = (treated - held_out).interval
        if difference.low > 0:
            verdict = "higher"
        elif difference.high < 0:
            verdict = "lower"
        else:
            verdict = "no difference shown"
        return HoldoutComparison(treated.interval, held_out.interval, difference, verdict)

    def _rate(self, group: str, measure: str) -> Rate | None:
        return Rate.of([(getattr(draw, measure), draw.typed_turns) for draw in self._groups[group]])


def _interval(rate: Rate | None) -> Interval | None:
    return rate.interval if rate else None


@dataclass(frozen=True)
class StepResult:
    checks: int
    conversations: int
    differs: float  # the share of changed requests whose action differed from the original's
    noise: float  # the share of repeats whose action did
    excess: Interval | None
    verdict: str


class ShadowReport:
    def __init__(self) -> None:
        self.unchecked: Counter[str] = Counter()  # by reason
        self._checks: dict[str, dict[str, list[Shadow]]] = defaultdict(lambda: defaultdict(list))

    def add(self, conversation: str, check: Shadow) -> None:
        if check.unchecked:
            self.unchecked[check.unchecked] += 1
            return
        for step in (ALL_STEPS, *check.steps):
            self._checks[step][conversation].append(check)

    @property
    def by_step(self) -> dict[str, StepResult]:
        """A check counts for every step that had changed its request."""
        return {step: _result(list(self._checks[step].values())) for step in sorted(self._checks)}


def _excess(check: Shadow) -> float:
    return (check.differs or 0) - bool(check.repeat_differs)


def _result(conversations: list[list[Shadow]]) -> StepResult:
    checks = [check for own in conversations for check in own]
    differs = fmean(check.differs or 0 for check in checks)
    noise = fmean(bool(check.repeat_differs) for check in checks)
    sums = [(sum(map(_excess, own)), len(own)) for own in conversations]
    rate = Rate.of([*sums, *_IMAGINED])
    if rate is None or len(checks) < LEAST_CHECKS or len(conversations) < LEAST_CHECKED_CONVERSATIONS:
        return StepResult(len(checks), len(conversations), differs, noise, None, "too little data")
    excess = replace(rate, value=differs - noise).interval
    verdict = "changes the next action" if excess.low > 0 else "no effect shown"
    return StepResult(len(checks), len(conversations), differs, noise, excess, verdict)


def holdout_table(report: HoldoutReport) -> Table | None:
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
    if min(treated, held) < LEAST_IN_GROUP:
        note = f"A verdict takes {LEAST_IN_GROUP} conversations in each group."
    title = f"Holdout, with 95% intervals: {counted(treated, 'conversation')} treated, {held:,} held out"
    headings = ("per typed turn", "treated", "held out", "difference", "verdict")
    return Table(title, rows, headings, right=(1, 2, 3), note=note)


def shadow_table(report: ShadowReport) -> Table | None:
    """Return the checks by step, or None if there were none."""
    results = report.by_step
    if not results:
        return None
    rows = [
        (
            step_phrase(step),
            f"{one.checks:,}",
            percent(one.differs),
            percent(one.noise),
            _shown(one.excess, "+.1%"),
            one.verdict,
        )
        for step, one in results.items()
    ]
    note = ""
    if any(result.excess is None for result in results.values()):
        note = f"A verdict takes {LEAST_CHECKS} checks from {LEAST_CHECKED_CONVERSATIONS} conversations."
    headings = ("step", "checks", "differs", "noise", "excess", "verdict")
    return Table("Shadow check of the next action, with 95% intervals", rows, headings, right=(1, 2, 3, 4), note=note)


def unchecked_table(report: ShadowReport) -> Table:
    rows = [(reason, counted(count, "request")) for reason, count in report.unchecked.most_common()]
    return Table("Sampled for the shadow check, but not checked", rows)


def _shown(interval: Interval | None, style: str) -> str:
    if interval is None:
        return "unknown"
    return f"{interval.value:{style}} ({interval.low:{style}} to {interval.high:{style}})"
