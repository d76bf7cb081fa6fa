"""Reads from the user's ledger."""

from collections.abc import Callable
from typing import TypeVar

from pxcache_addon.storage.state import State
from pxcache_core.store.ledger import LedgerError
from pxcache_core.store.session import CachedLedger, Session, Table

T = TypeVar("T")


def look_up(state: State, table: Table[T], key: str, tenant: str) -> T | None:
    """Return a tenant's record or None, without creating a ledger. Raises LedgerError."""
    return read_ledger(state, tenant, lambda session: session.get(table, key.encode(errors="replace")))


def read_ledger(state: State, tenant: str, read: Callable[[Session], T]) -> T | None:
    """Return what `read` finds among a tenant's records, or None if there is no ledger. Raises LedgerError."""
    if not state.has_ledger:
        return None
    session = Session(CachedLedger(state.ledger), tenant)
    try:
        found = read(session)
    finally:
        state.ledger.close()
    if session.fault:
        raise LedgerError(session.fault)
    return found
