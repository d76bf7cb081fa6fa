"""Plans how long a cache entry lives: how often to renew it during a wait, and which lifetime to write it with.

Costs are in plain input tokens, and times in seconds from the start of the request that left the entry.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pxcache_core.catalog.models import CacheRules
from pxcache_core.costs.cache import TOLERATED_LOSS, CacheState
from pxcache_core.costs.waits import Forecast, Habits

# For a renewal to reach the provider before the entry expires. A client that warms its own cache, as pi does with 30
# seconds left, comes first.
_MARGIN_S = 25
_RISKED_SHARE = 0.1  # how much dearer than without pxcache a conversation may end
_LEAST_REQUESTS = 100  # of the user's own, before they can speak for a longer lifetime
_LEAST_LONG_SHARE = 0.75  # of the user's conversations, for a new one to be trusted to go on


@dataclass(frozen=True)
class Entry:
    """What it costs to renew a cache entry, and to lose it."""

    lifetime: float
    renewal: float
    miss: float  # over reading it

    @classmethod
    def of(cls, rules: CacheRules, lifetime: float, cached: float, overhead: float = 0) -> "Entry":
        """Price an entry of `cached` tokens. A renewal also costs `overhead`: its uncached rest and its output."""
        write = rules.write_price(lifetime_name(rules, lifetime))
        return cls(lifetime, cached * rules.read + overhead, cached * (write - rules.read))

    @property
    def break_even(self) -> int:
        """The most renewals that together cost less than one miss."""
        return max(math.ceil(round(self.miss / max(self.renewal, self.miss / 1000, 1e-9), 6)) - 1, 0)


class Plan(NamedTuple):
    renewals: int
    cost: float  # that is expected of the wait: its renewals, and a miss if the next request comes after them


def interval(lifetime: float) -> float:
    """Return the time from one use of an entry to its renewal."""
    return max(lifetime - _MARGIN_S, lifetime / 2)


def last_chance(lifetime: float) -> float:
    """Return the time from one use of an entry after which a delayed renewal might arrive too late."""
    return lifetime - (lifetime - interval(lifetime)) / 5


def lifetime_name(rules: CacheRules, seconds: float) -> str:
    """Return the model table's name for a lifetime, or "" if it has none."""
    return next((name for name in rules.write if rules.seconds(name) == seconds), "")


def plan(entry: Entry, forecast: Forecast, most: int) -> Plan:
    """Return the cheapest plan of at most `most` renewals.

    Whole plans are compared, since a renewal that does not pay by itself may lead to later ones that do.
    """
    never, step, spent = forecast.lasts(math.inf), interval(entry.lifetime), 0.0
    plans = []
    for count in range(min(most, entry.break_even) + 1):
        spent += forecast.lasts(count * step) * entry.renewal if count else 0
        plans.append(Plan(count, spent + (forecast.lasts(count * step + entry.lifetime) - never) * entry.miss))
    return min(plans, key=lambda one: one.cost)


def affordable(entry: Entry, cache: CacheState) -> int:
    """Return how many renewals can go unused before the conversation is a tenth dearer than without pxcache."""
    return max(int(_may_lose(cache) / max(entry.renewal, 1)), 0)


def cheapest_lifetime(rules: CacheRules, habits: Habits, tokens: int, cache: CacheState) -> str:
    """Return the longer lifetime with which to write `tokens` afresh, or "" if the usual one is as cheap.

    The conversation is taken to go on like the user's others, with renewals under either lifetime. A longer lifetime
    is paid for at once, so the conversation must be able to bear that loss, or be likely to become long.
    """
    if habits.requests < _LEAST_REQUESTS:
        return ""
    to_come = habits.requests / max(habits.conversations, 1)
    written = tokens + to_come * habits.added / habits.requests

    def waiting(name: str) -> float:
        entry = Entry.of(rules, rules.seconds(name), habits.cached / habits.requests)
        costs = (w.begun * plan(entry, habits.forecast(m), entry.break_even).cost for m, w in habits.waits.items())
        return to_come * sum(costs) / habits.requests

    def cost(name: str) -> float:
        return waiting(name) + written * rules.write_price(name)

    def is_safe(name: str) -> bool:
        surcharge = tokens * (rules.write_price(name) - rules.write_price())
        may_be_short = habits.long_conversations < _LEAST_LONG_SHARE * (habits.conversations + 1)
        return surcharge <= _may_lose(cache) or not may_be_short

    longer = (name for name in rules.write if rules.seconds(name) > rules.seconds())
    return min(["", *filter(is_safe, longer)], key=cost)


def _may_lose(cache: CacheState) -> float:
    return cache.cushion + (_RISKED_SHARE - TOLERATED_LOSS) * cache.direct
