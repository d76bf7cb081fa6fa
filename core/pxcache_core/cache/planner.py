"""Decides whether to begin an epoch, and from where."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from pxcache_core.cache.model import Horizon, Shape

_LEAST_SAVING = 500  # tokens; less is not worth what it hides from the model
_NEARLY_FULL = 0.85
_LEAST_RELIEF = 0.05
_PATIENCE = 0.6
_EXPOSED_TURNS = 18  # for an epoch that removed the whole prompt


class Saving(NamedTuple):
    """Tokens that an edit of the client's block `origin` would remove, and for how many turns it could have."""

    origin: int
    tokens: int
    waited: int


@dataclass(frozen=True)
class Choice:
    trigger: str  # cold, pays or window
    start: int  # the prefix that stays as it is, in layers


@dataclass(frozen=True)
class Planner:
    shape: Shape
    entries: Sequence[int]  # the warm prefixes that a request could still read, in layers, ascending
    horizon: Horizon
    window: int
    cushion: float

    def choose(self, savings: Sequence[Saving]) -> Choice | None:
        savings = sorted(savings)
        origins = [saving.origin for saving in savings]
        removed = _sums_from([saving.tokens for saving in savings])
        if removed[0] < _LEAST_SAVING:
            return None
        if not self.entries:
            return Choice("cold", 0)
        if is_nearly_full(self.shape.tokens, self.window) and removed[0] > _LEAST_RELIEF * self.shape.tokens:
            return Choice("window", max((at for at in self.entries if self.first_origin(at) <= origins[0]), default=0))
        carried = _sums_from([saving.tokens * saving.waited for saving in savings])
        gains = []
        for start in (0, *self.entries[:-1]):
            first = bisect_left(origins, self.first_origin(start))
            # Each epoch pays for a rewrite of the recent turns, so the first moment at which one would pay is too
            # early. Waiting until the dead weight has cost a fair part of the rewrite spaces them about right.
            overdue = carried[first] * self.horizon.read >= _PATIENCE * self._rewrite(start, removed[first])
            if overdue and removed[first] >= _LEAST_SAVING and self.pays(start, removed[first]):
                gains.append((self._gain(start, removed[first]), start))
        return Choice("pays", max(gains)[1]) if gains else None

    def pays(self, start: int, removed: int) -> bool:
        """The conversation may end at any turn, so an epoch may leave it at a loss only briefly, and for a prize."""
        exposed = min(_EXPOSED_TURNS * removed / self.shape.tokens, self.horizon.turns)
        earned_soon = removed * self.horizon.read * (1 + exposed)
        return self._gain(start, removed) > 0 and self._rewrite(start, removed) <= self.cushion + earned_soon

    def _gain(self, start: int, removed: int) -> float:
        """What is saved over the horizon by removing tokens after `start`, net of the warm cache that it burns."""
        warm = self.shape.sums[self.entries[-1]] - self.shape.sums[start]
        return self.horizon.cost(warm, warm=True) - self.horizon.cost(warm - removed)

    def first_origin(self, start: int) -> int:
        """The first of the client's blocks that may change if `start` layers stay."""
        return self.shape.layers[start - 1].origin + 1 if start else 0

    def _rewrite(self, start: int, removed: int) -> float:
        rewritten = self.shape.sums[self.entries[-1]] - self.shape.sums[start] - removed
        return rewritten * (self.horizon.write - self.horizon.read)


def is_nearly_full(tokens: int, window: int) -> bool:
    return tokens > _NEARLY_FULL * window


def _sums_from(values: list[int]) -> list[int]:
    return [*accumulate(reversed(values), initial=0)][::-1]
