"""Which scopes a ledger drops when it is pruned, on any database."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pxcache_addon.storage.parts import each_digest
from pxcache_core.store.scopes import MARK_EVERY_S, last_continued

RECENT_S = 24 * 60 * 60
IN_USE_S = 3600 + MARK_EVERY_S  # so a conversation with a request in the last hour counts as in use
ROW_BYTES = 200  # about what a database needs for a row beside its key and value: indexes, and room left in its pages

_OPENINGS_SHARE = 0.25  # of the size limit, which recent first requests may take however full the ledger is


class Scope(NamedTuple):
    id: int
    name: bytes
    used: float
    records: int
    bytes: int  # of its keys and values, without parts


class Part(NamedTuple):
    digest: bytes
    stamp: int
    bytes: int


@dataclass(frozen=True)
class LedgerStats:
    scopes: int
    bytes: int
    """The size of all keys and values, with what they share counted once; the database is somewhat larger."""


class PartListing:
    """A ledger's parts, and which of them each scope uses."""

    def __init__(self, parts: Sequence[Part], lists: Iterable[tuple[int, bytes]]) -> None:
        """`lists` has the scope's id and the digests of each large record. It must be read after `parts`."""
        self.by_digest = {part.digest: part for part in parts}
        self.of_scope: defaultdict[int, set[bytes]] = defaultdict(set)  # the digests, by the scope's id
        for scope, joined in lists:
            self.of_scope[scope].update(each_digest(joined))

    def unused(self) -> list[Part]:
        """Return the parts that no record lists."""
        used = set().union(*self.of_scope.values())
        return [part for digest, part in self.by_digest.items() if digest not in used]


class Contents(NamedTuple):
    """A listing of a ledger. `scopes` are in the order of their last use."""

    parts: PartListing
    scopes: Sequence[Scope]

    def stats(self) -> LedgerStats:
        size = sum(scope.bytes for scope in self.scopes) + sum(part.bytes for part in self.parts.by_digest.values())
        return LedgerStats(len(self.scopes), size)


class _Size:
    """The room that some scopes take in the database. A part counts once, for as long as any of them uses it."""

    def __init__(self, parts: PartListing, scopes: Sequence[Scope]) -> None:
        self._parts = parts
        self._users = Counter(digest for scope in scopes for digest in parts.of_scope[scope.id])
        self.bytes = sum(map(self._of_scope, scopes)) + sum(map(self._of_part, self._users))

    def remove(self, scope: Scope) -> None:
        self.bytes -= self._of_scope(scope)
        for digest in self._parts.of_scope[scope.id]:
            self._users[digest] -= 1
            if not self._users[digest]:
                self.bytes -= self._of_part(digest)

    def _of_scope(self, scope: Scope) -> int:
        return scope.bytes + ROW_BYTES * (scope.records + 1)

    def _of_part(self, digest: bytes) -> int:
        part = self._parts.by_digest.get(digest)  # it may have been stored since the parts were listed
        return part.bytes + ROW_BYTES if part else 0


def most_growth(records: Mapping[bytes, bytes]) -> int:
    """Return how much a write adds to the ledger if it shares nothing with what is there."""
    return sum(len(key) + len(value) + ROW_BYTES for key, value in records.items())


def drop_unused(
    contents: Contents,
    read: Callable[[Sequence[bytes]], Mapping[bytes, bytes]],
    drop: Callable[[Scope], bool],
    now: float,
    max_age_s: float,
    max_bytes: int,
    on_shortage: Callable[[], None] | None,
) -> int:
    """Drop the scopes that are too old, and then others until the rest fit in `max_bytes`. Return how many went.

    Those unused for a day go first. Next go recent first requests that nothing continued, so that a flood of one-shot
    calls displaces no conversation. Last go conversations that are not in use. Each group goes in the order of its last
    use. A recent scope that belongs to no conversation, such as the day's spending, stays.

    `read` reads the ledger's records, and `drop` spares a scope that has been used since it was listed.
    `on_shortage` is called if the limit does not hold the conversations of the last day.
    """
    total = _Size(contents.parts, contents.scopes)
    dropped: list[Scope] = []

    def try_to_drop(scope: Scope) -> bool:
        if not drop(scope):
            return False
        total.remove(scope)
        dropped.append(scope)
        return True

    for scope in contents.scopes:
        if now - scope.used >= RECENT_S and (now - scope.used > max_age_s or total.bytes > max_bytes):
            try_to_drop(scope)
    if total.bytes <= max_bytes:
        return len(dropped)

    recent = [scope for scope in contents.scopes if now - scope.used < RECENT_S]
    continued = last_continued(read, [scope.name for scope in recent])
    marked = [scope for scope in recent if scope.name in continued]
    openings = [scope for scope in marked if now - continued[scope.name] >= RECENT_S]
    of_openings = _Size(contents.parts, openings)
    for scope in openings:
        if total.bytes > max_bytes and of_openings.bytes > _OPENINGS_SHARE * max_bytes and try_to_drop(scope):
            of_openings.remove(scope)

    if on_shortage and total.bytes > max_bytes:
        on_shortage()
    for scope in marked:
        if total.bytes > max_bytes and IN_USE_S <= now - continued[scope.name] < RECENT_S:
            try_to_drop(scope)
    return len(dropped)
