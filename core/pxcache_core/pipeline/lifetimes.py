"""Chooses the lifetime of a conversation's cache entries."""

from msgspec import structs

from pxcache_core.conversation.request import Request
from pxcache_core.costs.cache import CACHE_STATES, CacheState, Pricing
from pxcache_core.costs.lifetime import choose_lifetime
from pxcache_core.costs.waits import USAGE_STATS
from pxcache_core.ledger.view import LedgerView
from pxcache_core.steps.long_lifetime import LifetimeOptions
from pxcache_core.steps.step import Context
from pxcache_core.store.lineage import Lineage


def with_lifetime(session: LedgerView, request: Request, lineage: Lineage, context: Context) -> Context:
    """Return the context with a longer lifetime and its write price, if the conversation is to have one."""
    is_wanted = request.renewable and context.settings[LifetimeOptions].long_lifetime and not request.subagent
    is_possible = context.takes_markers and context.capabilities.wire.takes_markers and not lineage.resumed
    if not (is_wanted and is_possible and (name := _chosen(session, request, lineage, context))):
        return context
    pricing = context.pricing
    write = max(pricing.write, context.model.cache.write_price(name))
    return structs.replace(context, lifetime=name, pricing=Pricing(pricing.read, write, pricing.turns))


def _chosen(session: LedgerView, request: Request, lineage: Lineage, context: Context) -> str:
    parent = lineage.parent
    cache: CacheState | None = CacheState()
    if parent:
        cache = session.get(CACHE_STATES, parent.key) or session.get(CACHE_STATES, parent.turn.base)
    if cache is None or not (parent or context.prompt.tools):  # An opening without tools may be a one-shot call.
        return ""
    rules = context.model.cache
    return choose_lifetime(rules, cache, request.at, len(request.body), lambda: session.get(USAGE_STATS, b""))
