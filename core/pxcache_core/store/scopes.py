"""Marks the scopes that conversations use, so that pruning can tell a conversation from a one-shot call.

Any write to a scope renews its time of last use. The marks add whether a request that used it continued an earlier one.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from pxcache_core.prompt.lru import Lru
from pxcache_core.store.table import SHARED_SCOPE, Table
from pxcache_core.store.view import LedgerView

MARK_EVERY_S = 3600

_NAME_BYTES = 32
_OPENED = Table(b"<", float)  # by scope: when a request without a parent used it
_CONTINUED = Table(b">", float)  # by scope: when a request with a parent did


def mark(
    view: LedgerView,
    scopes: Iterable[bytes],
    now: float,
    marked: Lru[bytes, float],
    *,
    is_continued: bool,
    always: Collection[bytes] = (),
) -> None:
    """Stage a mark in each scope that is in `always`, or that has had none lately according to `marked`."""
    table = _CONTINUED if is_continued else _OPENED
    for scope in (SHARED_SCOPE, *scopes):
        key = view.prefix + table.prefix + scope
        last = marked.get(key)
        if last is None or now - last > MARK_EVERY_S or scope in always:
            view.stage(scope, {} if scope == SHARED_SCOPE else table.record(scope, now))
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
