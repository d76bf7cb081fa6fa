from pxcache_core.costs.spending import Spending
from pxcache_core.store.ledger import MemoryLedger
from pxcache_core.store.session import CachedLedger


def test_processes_share_a_days_cap():
    ledger = MemoryLedger()
    one, other = Spending(CachedLedger(ledger)), Spending(CachedLedger(ledger))
    assert [one.add(6, 0, cap=10), other.add(6, 1, cap=10)] == [True, False]
    assert [one.add(-3, 2), other.add(6, 3, cap=10), one.add(2, 4, cap=10)] == [True, True, False]
    assert one.add(10, 86_400, cap=10)
