"""Sums shadow checks by step: how much more often the next action differed than the model's own noise explains."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

from pxcache_addon.reporting.intervals import Interval, Rate
from pxcache_core.diagnostics.event import Shadow

LEAST_CHECKS = 50
LEAST_CONVERSATIONS = 10
ALL_STEPS = "all"

# One imagined check in each direction widens the interval, so that a run of agreements does not look like certainty.
_IMAGINED = [(1.0, 1), (-1.0, 1)]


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
    if rate is None or len(checks) < LEAST_CHECKS or len(conversations) < LEAST_CONVERSATIONS:
        return StepResult(len(checks), len(conversations), differs, noise, None, "too little data")
    excess = replace(rate, value=differs - noise).interval
    verdict = "changes the next action" if excess.low > 0 else "no effect shown"
    return StepResult(len(checks), len(conversations), differs, noise, excess, verdict)
