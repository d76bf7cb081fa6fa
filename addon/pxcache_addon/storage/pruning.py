"""Which scopes a ledger drops when it is pruned, on any database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

IN_USE_S = 24 * 60 * 60


class ScopeUse(NamedTuple):
    id: int
    used: float
    bytes: int


@dataclass(frozen=True)
class LedgerStats:
    scopes: int
    bytes: int
    """The size of all keys and values; the database is somewhat larger."""

    @classmethod
    def of(cls, scopes: Sequence[ScopeUse]) -> "LedgerStats":
        return cls(len(scopes), sum(scope.bytes for scope in scopes))


def drop_unused(
    scopes: Sequence[ScopeUse], drop: Callable[[ScopeUse], bool], now: float, max_age_s: float, max_bytes: int
) -> int:
    """Drop scopes that are too old, then the least recently used until the rest fit. Return how many went.

    `scopes` are in the order of their last use. One used within `IN_USE_S` stays, whatever the limits, and `drop`
    spares one that has been used since it was listed.
    """
    total, dropped = LedgerStats.of(scopes).bytes, 0
    for scope in scopes:
        if now - scope.used < IN_USE_S or (now - scope.used <= max_age_s and total <= max_bytes):
            break
        if drop(scope):
            dropped += 1
            total -= scope.bytes
    return dropped
