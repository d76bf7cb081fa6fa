"""pxcache without the proxy. These names are the library; the modules behind them may change.

Each name is imported when it is first used, so that a command which only reads events does not load the engine.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pxcache_core.diagnostics.diff import Diff, diff
    from pxcache_core.library import Rendered, Transformed, render, transform
    from pxcache_core.prompt.jsonio import Unreadable
    from pxcache_core.store.interface import Ledger, LedgerError, MemoryLedger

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

_MODULES = {
    "diagnostics.diff": ("Diff", "diff"),
    "store.interface": ("Ledger", "LedgerError", "MemoryLedger"),
    "library": ("Rendered", "Transformed", "render", "transform"),
    "prompt.jsonio": ("Unreadable",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
