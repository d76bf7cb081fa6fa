"""Reads from the user's ledger."""

from collections.abc import Callable
from typing import TypeVar

from pxcache_addon.storage.state import State
from pxcache_core.store.interface import LedgerError
from pxcache_core.store.table import Table
from pxcache_core.store.view import CachedLedger, LedgerView

T = TypeVar("T")


def look_up(state: State, table: Table[T], key: str, tenant: str) -> T | None:
    """Return a tenant's record or None, without creating a ledger. Raises LedgerError."""
    return read_ledger(state, tenant, lambda view: view.get(table, key.encode(errors="replace")))


def read_ledger(state: State, tenant: str, read: Callable[[LedgerView], T]) -> T | None:
    """Return what `read` finds among a tenant's records, or None if there is no ledger. Raises LedgerError."""
    if not state.has_ledger:
        return None
    view = LedgerView(CachedLedger(state.ledger), tenant)
    try:
        found = read(view)
    finally:
        state.ledger.close()
    if view.fault:
        raise LedgerError(view.fault)
    return found
