"""Compares the conversations that the holdout left alone with the others, per typed turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pxcache_addon.reporting.intervals import Interval, Rate
from pxcache_core.conversation.holdout import HELD_OUT, TREATED

LEAST_CONVERSATIONS = 30  # in each group


@dataclass(frozen=True)
class Comparison:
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
    def comparisons(self) -> dict[str, Comparison]:
        """The measures by name. Cost is in price units unless every model has a price."""
        cost = "input_usd" if self._is_priced else "input_units"
        return {name: self._compare(name) for name in (cost, "output_tokens", "requests", "rereads")}

    def _compare(self, name: str) -> Comparison:
        treated, held = (
            Rate.of([(getattr(draw, name), draw.typed_turns) for draw in draws]) for draws in self._groups.values()
        )
        if treated is None or held is None or min(self.conversations.values()) < LEAST_CONVERSATIONS:
            ours, theirs = (rate.interval if rate else None for rate in (treated, held))
            return Comparison(ours, theirs, None, "too little data")
        gap = (treated - held).interval
        verdict = "higher" if gap.low > 0 else "lower" if gap.high < 0 else "no difference shown"
        return Comparison(treated.interval, held.interval, gap, verdict)
