# forwards
from pxcache_core.ledger.backlog import MOST_BYTES as MOST_BYTES
from pxcache_core.ledger.backlog import PendingWrite as PendingWrite
from pxcache_core.ledger.backlog import Backlog as Backlog
