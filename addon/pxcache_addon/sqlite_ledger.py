"""The documented import path of the SQLite ledger."""

from pxcache_addon.storage.pruning import LedgerStats
from pxcache_addon.storage.sqlite import SqliteLedger

__all__ = ["LedgerStats", "SqliteLedger"]
