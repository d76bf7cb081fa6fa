# forwards
from pxcache_core.costs.budget import day_scope as day_scope
from pxcache_core.costs.budget import SHADOW_CHECKS
from pxcache_core.ledger.view import LedgerView


class Spending:
    def __init__(self, ledger, tenant):
        self.add = lambda usd, at: SHADOW_CHECKS.reserve(LedgerView(ledger, tenant), usd, at, most_usd=usd)
