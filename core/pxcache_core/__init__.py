"""pxcache without the proxy. These names are the library; the modules behind them may change."""

from pxcache_core.diagnose.diff import Diff, diff
from pxcache_core.jsonio import Unreadable
from pxcache_core.ledger.store import Ledger, LedgerError, MemoryLedger
from pxcache_core.library import Rendered, Transformed, render, transform

__all__ = [
    "Diff",
    "Ledger",
    "LedgerError",
    "MemoryLedger",
    "Rendered",
    "Transformed",
    "Unreadable",
    "diff",
    "render",
    "transform",
]
