"""How long conversations wait between requests: a shipped table at first, and the user's own waits as they add up."""

from bisect import bisect_right
from enum import StrEnum
from functools import cache
from itertools import accumulate
from operator import mul

import msgspec
from msgspec import Struct, structs

from pxcache_core.catalog import tables
from pxcache_core.store.session import Table

# Waits are counted in the intervals between these times, in seconds. Stored counts depend on them.
BOUNDS = (0, 10, 30, 120, 300, 450, 600, 900, 1200, 1800, 2700, 3600, 5400, 7200, 10800, 14400, 21600, 43200, 86400)

LONG_CONVERSATION = 50  # turns, after which the price of the first write is a small part of the bill

_SHIPPED_WEIGHT = 100  # in each interval, the shipped table counts as this many of the user's own waits
_REMEMBERED_REQUESTS = 10_000  # all counts are then halved, so that a change of habit shows


class Mover(StrEnum):
    """Who must act before a conversation's next request can come."""

    PERSON = "person"
    TOOL = "tool"


class Waits(Struct, frozen=True):
    """Counts of waits. One that has begun and not been resumed stands for a conversation that ended."""

    begun: float = 0
    resumed: tuple[float, ...] = (0,) * (len(BOUNDS) - 1)  # by interval

    def with_begun(self) -> "Waits":
        return Waits(self.begun + 1, self.resumed)

    def with_resumed(self, seconds: float) -> "Waits":
        interval = _interval(seconds)
        return Waits(self.begun, tuple(count + (at == interval) for at, count in enumerate(self.resumed)))

    def reached(self) -> list[float]:
        """Return how many waits lasted to the start of each interval. Forks may resume one wait several times."""
        ended = accumulate(self.resumed, initial=0.0)
        return [max(self.begun - before, count) for before, count in zip(ended, self.resumed, strict=False)]


class Forecast:
    """The chance that a wait lasts, from the shipped counts and the user's own."""

    def __init__(self, shipped: Waits, own: Waits) -> None:
        intervals = zip(shipped.resumed, shipped.reached(), own.resumed, own.reached(), strict=True)
        self._outlasts = [
            1 - (own_resumed + _SHIPPED_WEIGHT * resumed / reached) / (own_reached + _SHIPPED_WEIGHT)
            for resumed, reached, own_resumed, own_reached in intervals
        ]
        self._reaches = list(accumulate(self._outlasts, mul, initial=1.0))

    def lasts(self, seconds: float) -> float:
        """Return the chance that no request has come after this time. Within an interval they come at one rate."""
        at = _interval(seconds)
        if at == len(self._outlasts):
            return self._reaches[at]
        share = (seconds - BOUNDS[at]) / (BOUNDS[at + 1] - BOUNDS[at])
        return float(self._reaches[at] * self._outlasts[at] ** share)


class Habits(Struct, frozen=True):
    """Sums over one user's answered requests."""

    waits: dict[Mover, Waits] = {}
    conversations: float = 0
    long_conversations: float = 0
    requests: float = 0
    cached: float = 0  # the tokens that the requests left in the cache
    added: float = 0  # those that they had to write for another reason than a new conversation or an expired entry

    def forecast(self, mover: Mover) -> Forecast:
        return Forecast(_shipped()[mover], self.waits.get(mover, Waits()))

    def with_request(self, mover: Mover | None, cached: int, added: int, turn: int) -> "Habits":
        """Count a request, and the wait after it unless `mover` is None. `turn` is from 1, or 0 for a repeated one."""
        begun = {mover: self.waits.get(mover, Waits()).with_begun()} if mover else {}
        conversations = self.conversations + (turn == 1), self.long_conversations + (turn == LONG_CONVERSATION)
        sums = *conversations, self.requests + 1, self.cached + cached, self.added + added
        if self.requests < _REMEMBERED_REQUESTS:
            return Habits(self.waits | begun, *sums)
        halved = {
            mover: Waits(waits.begun / 2, tuple(count / 2 for count in waits.resumed))
            for mover, waits in (self.waits | begun).items()
        }
        return Habits(halved, *(total / 2 for total in sums))

    def with_wait(self, mover: Mover, seconds: float) -> "Habits":
        """Count the end of a wait."""
        return structs.replace(self, waits=self.waits | {mover: self.waits.get(mover, Waits()).with_resumed(seconds)})


HABITS = Table(b"W", Habits)  # one for each tenant, under the empty key


def _interval(seconds: float) -> int:
    return max(bisect_right(BOUNDS, seconds) - 1, 0)


@cache
def _shipped() -> dict[Mover, Waits]:
    return msgspec.convert(tables.load("waits.toml"), dict[Mover, Waits])
