import msgspec

from pxcache_core.costs import allowance
from pxcache_core.costs.allowance import Caps, Obstacle, Outlay
from pxcache_core.store.ledger import MemoryLedger
from pxcache_core.store.session import CachedLedger, Session

DAY = 86_400
AMPLE = Caps(20, 2, 500, 20)


def session(ledger, tenant=""):
    """As after a restart, it has only the ledger."""
    return Session(CachedLedger(ledger), tenant)


def renews(ledger, caps=AMPLE, usd=0.25, now=0, tenant="", is_first=True, open_for=-1):
    """Unless `open_for` says otherwise, the renewal's pause is over at once."""
    if allowance.reserve(session(ledger, tenant), caps, usd, now, is_first=is_first):
        return False
    allowance.settle(session(ledger, tenant), usd, Outlay(is_first, usd), now, now + open_for)
    return True


def test_a_pause_is_capped_in_number_and_in_money_even_if_its_last_renewal_misses():
    prices = [(0, 0), (0.01, 0.125), (0.1, 1.25), (0.16, 2), (0.2, 2.5)]
    assert [AMPLE.in_one_pause(*pair) for pair in prices] == [20, 20, 8, 1, 0]


def test_so_is_each_tenants_day():
    for caps in (Caps(20, 2, 3, 20), Caps(20, 2, 500, 0.8)):
        ledger = MemoryLedger()
        assert [renews(ledger, caps) for _ in range(4)] == [True, True, True, False]
        assert renews(ledger, caps, tenant="other")
        assert (renews(ledger, caps, now=DAY - 1), renews(ledger, caps, now=DAY)) == (False, True)


def test_the_day_counts_a_renewal_at_its_worst_until_its_cost_is_known():
    def reserve():
        return allowance.reserve(session(ledger), AMPLE, 8, 0, is_first=False)

    ledger = MemoryLedger()
    assert [reserve() for _ in range(3)] == [None, None, Obstacle.RESERVED]
    allowance.settle(session(ledger), 8, Outlay(1, 1), 0, 300)
    assert reserve() is None
    allowance.settle(session(ledger), 8, Outlay(1, 11.5), 0, 300)
    assert reserve() is Obstacle.DAY_CAP


def test_a_clock_that_was_a_year_ahead_neither_uses_up_today_nor_resets_it():
    ledger = MemoryLedger()
    caps = Caps(20, 2, 2, 20)
    times = [0, 365 * DAY, 365 * DAY, 365 * DAY, 1, 2, DAY]
    assert [renews(ledger, caps, now=now) for now in times] == [True, True, True, False, True, False, True]


def test_the_record_of_a_release_carries_on():
    stored = {"at": 5.0, "day_renewals": 499, "day_usd": 3.0, "pauses": 4.0, "spent_usd": 3.0, "revision": 998}
    ledger = MemoryLedger()
    ledger.put(b"shared", {b"K": msgspec.msgpack.encode(stored)})
    assert [renews(ledger, now=now) for now in (6, 7, DAY)] == [True, False, True]


def test_an_open_pause_is_no_loss_yet():
    ledger = MemoryLedger()
    assert all(renews(ledger, open_for=600) for _ in range(30))
    assert allowance.reserve(session(ledger), AMPLE, 0.25, 601, is_first=True) is Obstacle.LOSS
    allowance.credit(session(ledger), 30, 602)
    assert renews(ledger, now=603)


def test_a_loss_stops_new_pauses_after_a_fair_trial_and_not_for_good():
    ledger = MemoryLedger()
    assert [renews(ledger) for _ in range(12)] == [True] * 11 + [False]
    assert renews(ledger, is_first=False)
    assert [renews(ledger, now=DAY) for _ in range(2)] == [True, False]


def test_a_gain_lets_them_go_on():
    allowance.credit(Session(CachedLedger(ledger := MemoryLedger())), 4.9, 0)
    assert [renews(ledger) for _ in range(31)] == [True] * 30 + [False]
