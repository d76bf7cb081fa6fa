"""pxcache without the proxy. These names are the library; the modules behind them may change."""

from pxcache_core.diagnostics.diff import Diff, diff
from pxcache_core.library import Rendered, Transformed, render, transform
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.store.ledger import Ledger, LedgerError, MemoryLedger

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
