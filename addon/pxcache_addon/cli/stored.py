"""Looks up one record in the user's ledger."""

from typing import TypeVar

from pxcache_addon.state import State
from pxcache_core.ledger.session import Memory, Session, Table
from pxcache_core.ledger.store import LedgerError

T = TypeVar("T")


def look_up(state: State, table: Table[T], key: str) -> T | None:
    """Starts no ledger where there is none. Raises LedgerError."""
    if not state.ledger.path.exists():
        return None
    session = Session(Memory(state.ledger))
    try:
        found = session.get(table, key.encode(errors="replace"))
    finally:
        state.ledger.close()
    if session.fault:
        raise LedgerError(session.fault)
    return found
