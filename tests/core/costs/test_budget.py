import msgspec

from pxcache_core.costs.budget import RENEWALS, SHADOW_CHECKS, Caps, Obstacle, Outlay
from pxcache_core.store.interface import MemoryLedger
from pxcache_core.store.view import CachedLedger, LedgerView

DAY = 86_400
AMPLE = Caps(20, 2, 500, 20)


def session(ledger, tenant=""):
    """As after a restart, it has only the ledger."""
    return LedgerView(CachedLedger(ledger), tenant)


def reserve(view, caps, usd, now, *, is_first):
    most = {"most_usd": caps.day_usd, "most_requests": caps.day_renewals}
    return RENEWALS.reserve(view, usd, now, unless_at_a_loss=is_first, **most)


def renews(ledger, caps=AMPLE, usd=0.25, now=0, tenant="", is_first=True, open_for=-1):
    """Unless `open_for` says otherwise, the renewal's pause is over at once."""
    if reserve(session(ledger, tenant), caps, usd, now, is_first=is_first):
        return False
    RENEWALS.settle(session(ledger, tenant), usd, Outlay(is_first, usd), now, now + open_for)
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
    def reserve_eight():
        return reserve(session(ledger), AMPLE, 8, 0, is_first=False)

    ledger = MemoryLedger()
    assert [reserve_eight() for _ in range(3)] == [None, None, Obstacle.RESERVED]
    RENEWALS.settle(session(ledger), 8, Outlay(1, 1), 0, 300)
    assert reserve_eight() is None
    RENEWALS.settle(session(ledger), 8, Outlay(1, 11.5), 0, 300)
    assert reserve_eight() is Obstacle.DAY_CAP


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
    assert reserve(session(ledger), AMPLE, 0.25, 601, is_first=True) is Obstacle.LOSS
    RENEWALS.credit(session(ledger), 30, 602)
    assert renews(ledger, now=603)


def test_a_loss_stops_new_pauses_after_a_fair_trial_and_not_for_good():
    ledger = MemoryLedger()
    assert [renews(ledger) for _ in range(12)] == [True] * 11 + [False]
    assert renews(ledger, is_first=False)
    assert [renews(ledger, now=DAY) for _ in range(2)] == [True, False]


def test_a_gain_lets_them_go_on():
    RENEWALS.credit(LedgerView(CachedLedger(ledger := MemoryLedger())), 4.9, 0)
    assert [renews(ledger) for _ in range(31)] == [True] * 30 + [False]


def checks(ledger, usd, now=0):
    return SHADOW_CHECKS.reserve(session(ledger), usd, now, most_usd=10) is None


def test_processes_share_the_days_cap_for_shadow_checks_and_renewals_have_their_own():
    ledger = MemoryLedger()
    assert [checks(ledger, 6), checks(ledger, 6)] == [True, False]
    SHADOW_CHECKS.settle(session(ledger), 6, Outlay(usd=3), 0)
    assert renews(ledger, usd=19)
    assert [checks(ledger, 6), checks(ledger, 2), checks(ledger, 1)] == [True, False, True]
    assert checks(ledger, 10, now=DAY)


def test_what_an_earlier_release_spent_on_shadow_checks_today_still_counts():
    running_totals = {b"$0/0": 9.0, b"$0/1": 4.0, b"$0/2": 7.0}
    ledger = MemoryLedger()
    ledger.put(b"shared", {key: msgspec.msgpack.encode(usd) for key, usd in running_totals.items()})
    assert [checks(ledger, usd) for usd in (4, 2, 2, 1)] == [False, True, False, True]
    assert checks(ledger, 10, now=DAY)
