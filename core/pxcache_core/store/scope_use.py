"""Marks the scopes that conversations use, so that pruning can tell a conversation from a one-shot call.

Any write to a scope renews its time of last use. The marks add whether a request that used it continued an earlier one.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from pxcache_core.prompt.lru import Lru
from pxcache_core.store.lineage import Lineage
from pxcache_core.store.session import SHARED_SCOPE, Session, Table

MARK_EVERY_S = 3600

_NAME_BYTES = 32
_OPENED = Table(b"<", float)  # by scope: when a request without a parent used it
_CONTINUED = Table(b">", float)  # by scope: when a request with a parent did


def mark(session: Session, lineage: Lineage, new_blocks: int, now: float, marked: Lru[bytes, float]) -> None:
    """Stage a mark in each scope that a request uses, unless `marked` says that it has had that mark lately.

    A request without a parent always marks the scopes that it writes to, since pruning may just have emptied them.
    """
    chain = lineage.chain
    parent = lineage.parent
    table = _CONTINUED if parent else _OPENED
    always = () if parent else (chain.scope(), chain.scope(new_blocks), lineage.own_scope)
    of_opening = parent.turn.conversation if parent else lineage.own_scope  # a conversation has its first turn's key
    scopes = [*(scope for _, scope in chain.scopes), of_opening]
    marks = {scope: table.record(scope, now) for scope in scopes}
    for scope, records in {SHARED_SCOPE: {}, **marks}.items():
        key = session.prefix + table.prefix + scope
        last = marked.get(key)
        if last is None or now - last > MARK_EVERY_S or scope in always:
            session.stage(scope, records)
            marked.put(key, now)


def last_continued(
    read: Callable[[Sequence[bytes]], Mapping[bytes, bytes]], scopes: Iterable[bytes]
) -> dict[bytes, float]:
    """Return when a conversation last went on in each scope, of any tenant, or minus infinity if none ever did.

    A scope without a mark is left out.
    """
    keys = {scope: (_key(_OPENED, scope), _key(_CONTINUED, scope)) for scope in scopes}
    stored = read([key for pair in keys.values() for key in pair])
    times = {}
    for scope, (opened, continued) in keys.items():
        if continued in stored:
            times[scope] = _CONTINUED.decoder.decode(stored[continued])
        elif opened in stored:
            times[scope] = -math.inf
    return times


def _key(table: Table[float], scope: bytes) -> bytes:
    """Return the key of a scope's mark. A scope's own name is a digest, and a tenant's prefix comes before it."""
    return scope[:-_NAME_BYTES] + table.prefix + scope[-_NAME_BYTES:]
