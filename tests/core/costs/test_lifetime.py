import math

import pytest

from pxcache_core.catalog.models import CacheRules
from pxcache_core.costs.cache import CacheState
from pxcache_core.costs.lifetime import Entry, affordable, cheapest_lifetime, plan
from pxcache_core.costs.waits import Habits, Mover

RULES = CacheRules("explicit", 0.05, {"5m": 1.25, "1h": 2.0}, "5m")
ENTRY = Entry.of(RULES, 300, 100_000)  # a renewal costs 5,000, and a miss 120,000


class Exactly:
    """A forecast in which each of these waits is equally likely."""

    def __init__(self, *waits):
        self.waits = waits

    def lasts(self, seconds):
        return sum(wait >= seconds for wait in self.waits) / len(self.waits)


def habits_of(waits, turns=60, conversations=5, mover=Mover.PERSON):
    habits = Habits()
    for request in range(conversations * turns):
        habits = habits.with_request(mover, 100_000, 1000, request % turns + 1)
        habits = habits.with_wait(mover, waits[request % len(waits)])
    return habits


@pytest.mark.parametrize(
    ("waits", "most", "renewals", "cost"),
    [
        ((10, 200), 99, 0, 0),
        ((400,), 99, 1, 5000),
        ((1300, math.inf), 99, 4, 20_000),  # the first three bring nothing, and the fourth lasts until 1,380 s
        ((1300, math.inf), 3, 0, 60_000),
        ((400, *[math.inf] * 22), 99, 1, 5000),  # a chance of 1 in 23 of sparing 24 renewals' worth
        ((400, *[math.inf] * 24), 99, 0, 4800),
        ((7200,), 99, 0, 120_000),  # it would take 26
    ],
)
def test_the_plan_is_the_cheapest_number_of_renewals(waits, most, renewals, cost):
    assert plan(ENTRY, Exactly(*waits), most) == (renewals, pytest.approx(cost))


def test_a_renewal_pays_for_what_is_not_cached_and_for_its_output():
    entry = Entry.of(RULES, 3600, 1000, overhead=200 + 80)
    assert (entry.renewal, entry.miss, entry.break_even) == (50 + 200 + 80, 1950, 5)


def test_unused_renewals_may_make_a_conversation_a_tenth_dearer():
    assert affordable(ENTRY, CacheState(direct=220_000, cushion=2200)) == 4
    assert affordable(ENTRY, CacheState(direct=220_000, cushion=-50_000)) == 0


def test_the_shipped_waits_are_those_of_the_traces():
    """Of 2,435 replies that hand over to a person, 1,744 are followed within five minutes, and 193 never."""
    person, tool = (Habits().forecast(mover) for mover in (Mover.PERSON, Mover.TOOL))
    assert (person.lasts(0), person.lasts(300), person.lasts(math.inf)) == pytest.approx((1, 691 / 2435, 193 / 2435))
    assert tool.lasts(300) == pytest.approx(685 / 16421)


def test_the_users_own_waits_take_over():
    few, many = (habits_of([5], conversations=count, turns=10).forecast(Mover.PERSON).lasts(10) for count in (1, 90))
    shipped = 1 - 270 / 2435
    assert (few, many) == pytest.approx((shipped * 100 / 110, shipped * 100 / 1000))


def test_a_user_who_never_comes_back_gets_no_renewals():
    habits = Habits()
    assert plan(ENTRY, habits.forecast(Mover.PERSON), 99).renewals > 0
    for _ in range(500):
        habits = habits.with_request(Mover.PERSON, 100_000, 0, 2)
    assert plan(ENTRY, habits.forecast(Mover.PERSON), 99).renewals == 0


def test_old_habits_fade():
    habits = Habits(requests=10_000, conversations=99).with_wait(Mover.TOOL, 5).with_request(Mover.TOOL, 8, 2, 1)
    assert (habits.requests, habits.conversations, habits.waits[Mover.TOOL].resumed[0]) == (5000.5, 50, 0.5)


@pytest.mark.parametrize(
    ("habits", "cache", "lifetime"),
    [
        (Habits(), CacheState(), ""),
        (habits_of([20, 20, 2000]), CacheState(), "1h"),
        (habits_of([20], mover=Mover.TOOL), CacheState(), ""),
        (habits_of([2000], turns=20, conversations=15), CacheState(), ""),  # short conversations are usual
        (habits_of([2000], turns=20, conversations=15), CacheState(direct=1e6), "1h"),  # but this one can bear it
    ],
)
def test_the_longer_lifetime_needs_long_waits_and_a_bearable_risk(habits, cache, lifetime):
    assert cheapest_lifetime(RULES, habits, 30_000, cache) == lifetime
