"""`pxcache replay`: plays whole recordings under several profiles, and compares each bill with the direct one."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from pxcache_addon.offline.recordings.recorded import Recorded
from pxcache_addon.offline.runner import Lane, Profile, Runner
from pxcache_addon.reporting.figures import Amount
from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable
from pxcache_core.prompt.jsonio import Json, Unreadable
from pxcache_core.steps.settings import Settings

DIRECT = "observe"  # the profile whose bill is that of the client's own requests

_PACE_S = 10.0  # between requests that have no time
_WEEK_S = 7 * 24 * 3600


class Replay:
    """Runs the given profiles beside the direct one. For `model` and `fallback_model`, see `Runner`."""

    def __init__(
        self,
        profiles: Mapping[str, Profile],
        models: ModelTable,
        tools: ToolCatalog,
        *,
        model: str,
        fallback_model: str,
    ) -> None:
        profiles = {DIRECT: Profile(Settings.of(DIRECT), None), **profiles}
        self.runner = Runner(profiles, models, tools, model=model, fallback_model=fallback_model)
        self.direct = self.runner.lanes[DIRECT]
        self.left_out: Counter[str] = Counter()  # by reason

    def play(self, requests: Iterable[tuple[Recorded, float]]) -> None:
        """Play requests at their times, but not a log's copies of those that were played."""
        played: set[int] = set()
        for recorded, at in requests:
            if recorded.key in played:
                continue
            if recorded.key is not None:
                played.add(recorded.key)
            try:
                self.runner.play(recorded, at)
            except Unreadable as reason:
                self.left_out[str(reason)] += 1
        self.runner.finish()

    def saved(self, lane: Lane) -> Amount:
        """Return by how much a lane's input bill is below the direct one."""
        direct = self.direct.sums.total.billed
        billed = lane.sums.total.billed
        usd = None
        if direct.usd is not None and billed.usd is not None:
            usd = direct.usd - billed.usd
        return Amount(billed.requests, direct.tokens - billed.tokens, usd, billed.unpriced)

    def bill_ratio(self, lane: Lane) -> float | None:
        direct = self.direct.sums.total.billed_units
        return lane.sums.total.billed_units / direct if direct else None

    def as_json(self) -> Json:
        return {
            "requests": self.direct.sums.total.requests,
            "models": list(self.direct.sums.by("model")),
            "without_model": self.runner.without_model,
            "with_usage": self.runner.with_usage,
            "left_out": dict(self.left_out),
            "profiles": {name: self._lane_as_json(lane) for name, lane in self.runner.lanes.items()},
        }

    def _lane_as_json(self, lane: Lane) -> Json:
        total = lane.sums.total
        return {
            "bill_ratio": self.bill_ratio(lane),
            "hit_rate": total.hit_rate,
            "billed": total.billed.as_json(),
            "saved": self.saved(lane).as_json(),
            "epochs": lane.epochs,
            "renewals": total.renewals.as_json(),
            "rereads_usd": lane.extra_steps_usd,
            "misses": {cause: lost.as_json() for cause, lost in lane.sums.causes.items()},
        }


def in_time(recordings: Iterable[Iterable[Recorded]], now: float) -> Iterator[tuple[Recorded, float]]:
    """Yield each request with its time. Requests without one start `now`, and follow one another at a steady pace."""
    clock: float | None = None
    for recording in recordings:
        shift: float | None = None
        for recorded in recording:
            if recorded.at is None:
                clock = now if clock is None else clock + _PACE_S
            else:
                if shift is None:
                    shift = _shift(recorded, clock)
                clock = recorded.at + shift
            yield recorded, clock


def _shift(first: Recorded, clock: float | None) -> float:
    """Return how much later to play a recording that overlaps those before it, which ended at `clock`.

    A shift by whole weeks leaves its cache cold, and keeps the time of day, on which some prices depend. A log with
    usage keeps its own times, since it tells what was warm.
    """
    if clock is None or first.at is None or first.key is not None or first.at >= clock:
        return 0
    return (math.ceil((clock - first.at) / _WEEK_S) + 1) * _WEEK_S
