"""An idle conversation: how many renewals it gets, and what each leaves in the ledger and the log."""

from dataclasses import dataclass

from msgspec import structs

from pxcache_core.catalog.models import Model
from pxcache_core.costs import lifetime
from pxcache_core.costs.allowance import Caps
from pxcache_core.costs.cache import CACHE_STATES, CacheState
from pxcache_core.costs.lifetime import Entry
from pxcache_core.costs.waits import HABITS, Habits
from pxcache_core.diagnostics.branch_store import BRANCHES
from pxcache_core.diagnostics.diagnoser import Diagnosis
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import Outcome, begin_event
from pxcache_core.diagnostics.synthetic import synthetic_event
from pxcache_core.formats.base import Wire
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.handover import has_gone_on
from pxcache_core.pipeline.synthetic import SyntheticRequest, renewal
from pxcache_core.store.session import Session


@dataclass(frozen=True)
class Pause:
    """All that renewing a conversation's entry takes. It is much smaller than the exchange that it is made from."""

    request: SyntheticRequest
    renewals: int  # the most that are to be sent
    usd: float  # the expected price of one
    lifetime: float
    since: float
    wire: Wire
    model: Model
    event: Event  # the start of each renewal's own
    renews: str  # the id of the event of the conversation's last request
    branch: bytes
    scope: bytes
    turn_key: bytes
    conversation: bytes  # its key in the ledger


def plan_pause(session: Session, exchange: Exchange, diagnosis: Diagnosis, limit: Caps | int) -> Pause | None:
    """Return the renewals that follow an answered request, or None if there are none.

    Under `Caps` they are those that are expected to pay. A number asks for that many, unless a miss is cheaper.
    """
    event, branch = diagnosis.event, session.get(BRANCHES, diagnosis.branch)
    if branch is None or branch.event != event.id or event.bill is None or (offer := renewal(exchange)) is None:
        return None
    (request, output), cache = offer, branch.sent_warmth
    tokens = branch.reported or branch.context or event.bill.billed_tokens
    model = exchange.model.at_tiers(event.usage.tiers)
    uncached = (event.usage.fresh or 0) if model.cache.kind == "explicit" and not event.usage.summed else 0
    entry = Entry.of(model.cache, cache.lifetime, tokens - uncached, uncached + output * model.output)
    entry = Entry(cache.expires - event.time, entry.renewal, entry.miss)  # it may have been seen to last longer
    usd = model.dollars(entry.renewal, tokens, event.time) or 0.0
    count = _paying(session, model, entry, cache, limit.in_one_pause(usd)) if isinstance(limit, Caps) else limit
    if entry.lifetime <= 0 or not (count := min(count, entry.break_even)):
        return None
    return Pause(
        request=request,
        renewals=count,
        usd=usd,
        lifetime=entry.lifetime,
        since=event.time,
        wire=exchange.wire,
        model=model,
        event=structs.replace(begin_event(exchange, "keep_alive"), conversation=event.conversation),
        renews=event.id,
        branch=branch.key,
        scope=exchange.lineage.chain.scope(),
        turn_key=exchange.lineage.key,
        conversation=exchange.turn.conversation if exchange.turn else b"",
    )


def is_still_idle(session: Session, pause: Pause) -> bool:
    """Return whether the conversation is known not to have gone on, through any proxy that shares the ledger."""
    session.expect(BRANCHES, pause.branch)
    if has_gone_on(session, pause.conversation, pause.since):
        return False
    branch = session.get(BRANCHES, pause.branch)
    return branch is not None and branch.event == pause.renews and not session.blind


def _paying(session: Session, model: Model, entry: Entry, cache: CacheState, most: int) -> int:
    if cache.mover is None or cache.distrusted or not model.cache.lifetime_published:
        return 0
    forecast = (session.get(HABITS, b"") or Habits()).forecast(cache.mover)
    return lifetime.plan(entry, forecast, min(most, lifetime.affordable(entry, cache))).renewals


def settle_renewal(session: Session, pause: Pause, outcome: Outcome, at: float) -> Event:
    """Return the event of a renewal that was sent `at` that time, and store that the entry is warm."""
    event = synthetic_event(pause.event, pause.model, outcome, at)
    branch = session.get(BRANCHES, pause.branch) if outcome.outcome == "ok" else None
    if branch and branch.event == pause.renews:
        cache = branch.sent_warmth.renewed(at, event.bill.billed_units if event.bill else 0)
        renewed = BRANCHES.record(branch.key, structs.replace(branch, sent_warmth=cache))
        session.put(pause.scope, renewed | CACHE_STATES.record(pause.turn_key, cache))
        event.cache_expires = cache.expires
    return event
