# forwards
from pxcache_core.ledger.table import Table as Table
from pxcache_core.ledger.table import SHARED_SCOPE as SHARED_SCOPE
from pxcache_core.ledger.table import TENANT_MARK as TENANT_MARK
from pxcache_core.ledger.table import tenant_prefix as tenant_prefix
from pxcache_core.ledger.table import prefix_of_key as prefix_of_key
from pxcache_core.ledger.view import CachedLedger as CachedLedger
from pxcache_core.ledger.view import WaitUntil as WaitUntil
from pxcache_core.ledger.view import LedgerView as Session
