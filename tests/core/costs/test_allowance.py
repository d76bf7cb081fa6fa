from pxcache_core.costs import allowance
from pxcache_core.costs.allowance import Caps
from pxcache_core.store.ledger import MemoryLedger
from pxcache_core.store.session import CachedLedger, Session

DAY = 86_400
AMPLE = Caps(20, 2, 500, 20)


def renews(ledger, caps=AMPLE, usd=0.25, now=0, tenant="", is_first=True):
    """Each call is as after a restart: it has only the ledger."""
    return not allowance.reserve(Session(CachedLedger(ledger), tenant), caps, usd, now, is_first=is_first)


def test_a_pause_is_capped_in_number_and_in_money():
    assert [AMPLE.in_one_pause(usd) for usd in (0, 0.01, 0.3, 3)] == [20, 20, 6, 0]


def test_so_is_each_tenants_day():
    for caps in (Caps(20, 2, 3, 20), Caps(20, 2, 500, 0.8)):
        ledger = MemoryLedger()
        assert [renews(ledger, caps) for _ in range(4)] == [True, True, True, False]
        assert renews(ledger, caps, tenant="other")
        assert (renews(ledger, caps, now=DAY - 1), renews(ledger, caps, now=DAY)) == (False, True)


def test_the_day_counts_what_a_renewal_really_cost():
    ledger = MemoryLedger()
    assert renews(ledger)
    allowance.correct(Session(CachedLedger(ledger)), 19.6, 0)
    assert not renews(ledger)


def test_a_loss_stops_new_pauses_after_a_fair_trial_and_not_for_good():
    ledger = MemoryLedger()
    assert [renews(ledger) for _ in range(12)] == [True] * 11 + [False]
    assert renews(ledger, is_first=False)
    assert [renews(ledger, now=DAY) for _ in range(2)] == [True, False]


def test_a_gain_lets_them_go_on():
    allowance.credit(Session(CachedLedger(ledger := MemoryLedger())), 4.9, 0)
    assert [renews(ledger) for _ in range(31)] == [True] * 30 + [False]
