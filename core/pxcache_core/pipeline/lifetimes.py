"""Chooses the lifetime of a conversation's cache entries."""

from msgspec import structs

from pxcache_core.costs.cache import CACHE_STATES, CacheState, Pricing
from pxcache_core.costs.lifetime import cheapest_lifetime, lifetime_name
from pxcache_core.costs.waits import HABITS, Habits
from pxcache_core.pipeline.request import Request
from pxcache_core.steps.long_lifetime import LifetimeOptions
from pxcache_core.steps.step import Context
from pxcache_core.store.lineage import Lineage
from pxcache_core.store.session import Session

_BYTES_PER_TOKEN = 3  # the choice needs no exact size, and the request should not wait for one


def with_lifetime(session: Session, request: Request, lineage: Lineage, context: Context) -> Context:
    """Return the context with a longer lifetime and its write price, if the conversation is to have one."""
    is_wanted = request.renewable and context.settings[LifetimeOptions].long_lifetime and not request.subagent
    is_possible = context.takes_markers and context.capabilities.wire.takes_markers and not lineage.resumed
    if not (is_wanted and is_possible and (name := _chosen(session, request, lineage, context))):
        return context
    pricing = context.pricing
    write = max(pricing.write, context.model.cache.write_price(name))
    return structs.replace(context, lifetime=name, pricing=Pricing(pricing.read, write, pricing.turns))


def _chosen(session: Session, request: Request, lineage: Lineage, context: Context) -> str:
    """Keep a long lifetime for good. Begin one only on a cold cache: a read is not known to lengthen an entry's."""
    rules, parent, cache = context.model.cache, lineage.parent, CacheState()
    if parent:
        if (known := session.get(CACHE_STATES, parent.key) or session.get(CACHE_STATES, parent.turn.base)) is None:
            return ""
        cache = known
    if cache.lifetime > rules.seconds():
        return lifetime_name(rules, cache.lifetime)
    if request.at <= cache.expires or not (parent or context.prompt.tools):  # an opening without tools may be all
        return ""
    habits = session.get(HABITS, b"") or Habits()
    return cheapest_lifetime(rules, habits, len(request.body) // _BYTES_PER_TOKEN, cache)
