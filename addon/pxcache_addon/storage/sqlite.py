# forwards
from pxcache_addon.sqlite_ledger import SqliteLedger as SqliteLedger
