# forwards
from pxcache_core.ledger.interface import LedgerError as LedgerError
from pxcache_core.ledger.interface import Ledger as Ledger
from pxcache_core.ledger.interface import RemoteLedger as RemoteLedger
from pxcache_core.ledger.interface import MemoryLedger as MemoryLedger
