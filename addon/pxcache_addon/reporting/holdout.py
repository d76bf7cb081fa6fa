"""Compares the conversations that the holdout left alone with the others, per typed turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pxcache_addon.reporting.intervals import Interval, Rate

# The values of an event's `holdout.group`.
TREATED = "treated"
HELD_OUT = "held_out"
LEAST_CONVERSATIONS = 30  # in each group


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
        if treated is None or held_out is None or min(self.conversations.values()) < LEAST_CONVERSATIONS:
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
