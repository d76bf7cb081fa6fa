"""An idle conversation: whether a request will read its cache entry, and how many renewals that is worth."""

from dataclasses import dataclass

from msgspec import structs

from pxcache_core.catalog.models import Model
from pxcache_core.costs import lifetime
from pxcache_core.costs.allowance import Caps
from pxcache_core.costs.cache import CacheState, declines_automatic_marker
from pxcache_core.costs.lifetime import Entry
from pxcache_core.costs.waits import HABITS, Habits
from pxcache_core.diagnostics import dead_history, habits
from pxcache_core.diagnostics.branch_store import BRANCHES
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.dead_history import History
from pxcache_core.diagnostics.diagnoser import Diagnosis
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import begin_event
from pxcache_core.diagnostics.synthetic import ESTIMATE_MARGIN, TOLERATED_OUTPUT, WorstCase, endpoint_of
from pxcache_core.formats.base import Wire
from pxcache_core.formats.sampling import output_limit
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.handover import has_gone_on
from pxcache_core.pipeline.synthetic import Renewal, renewal
from pxcache_core.prompt.blocks import Kind
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session

_LEAST_WHOLE_REPLY = 16_384  # tokens; a host that ignores limits ignores a low one of the client too


@dataclass(frozen=True)
class Pause:
    """All that renewing a conversation's entry takes. It is much smaller than the exchange that it is made from."""

    renewal: Renewal
    renewals: int  # the most that are to be sent
    caps: Caps
    cached: int  # the tokens that a renewal should read
    usd: float  # the expected price of one
    worst: WorstCase
    whole_reply: int  # the tokens that a renewal may draw if its limit on output is ignored
    lifetime: float
    wire: Wire
    model: Model
    event: Event  # the start of each renewal's own
    history: History
    endpoint: bytes
    key: bytes  # a digest of the host and the credential
    branch: bytes
    scope: bytes
    turn_key: bytes
    conversation: bytes  # its key in the ledger

    @property
    def since(self) -> float:
        return self.history.at


def plan_pause(session: Session, exchange: Exchange, diagnosis: Diagnosis, caps: Caps) -> Pause | None:
    """Return the renewals that are expected to pay after an answered request, or None if there are none."""
    event = diagnosis.event
    branch = session.get(BRANCHES, diagnosis.branch)
    if branch is None or branch.event != event.id or event.bill is None or not _will_be_read(exchange, diagnosis):
        return None
    offer = renewal(exchange)
    if offer is None:
        return None
    cache = branch.sent_warmth
    model = exchange.model.at_tiers(event.usage.tiers)
    tokens = branch.reported or branch.context or event.bill.billed_tokens
    uncached = _uncached_tokens(exchange, event)
    entry = Entry.of(model.cache, cache.lifetime, tokens - uncached, uncached + offer.output * model.output)
    usd = model.dollars(entry.renewal, tokens, event.time) or 0.0
    most_tokens = event.usage.size or round(ESTIMATE_MARGIN * tokens)
    worst = WorstCase.of(exchange, event, most_tokens, TOLERATED_OUTPUT)
    count = _paying(session, model, entry, cache, caps.in_one_pause(usd, worst.usd(model, event.time)))
    if not count:
        return None
    return Pause(
        renewal=offer,
        renewals=count,
        caps=caps,
        cached=tokens - uncached,
        usd=usd,
        worst=worst,
        whole_reply=max(_LEAST_WHOLE_REPLY, output_limit(exchange.value) or 0, event.usage.output or 0),
        lifetime=entry.lifetime,
        wire=exchange.wire,
        model=model,
        event=structs.replace(begin_event(exchange, "keep_alive"), conversation=event.conversation),
        history=History.of(exchange, event),
        endpoint=endpoint_of(exchange),
        key=digest("key", exchange.request.host, exchange.request.credential),
        branch=branch.key,
        scope=exchange.match.chain.scope(),
        turn_key=exchange.match.key,
        conversation=exchange.turn.conversation if exchange.turn else b"",
    )


def is_still_idle(session: Session, pause: Pause) -> bool:
    """Return whether the conversation is known not to have gone on, through any proxy that shares the ledger."""
    session.expect(BRANCHES, pause.branch)
    dead_history.expect(session, pause.history)
    if has_gone_on(session, pause.conversation, pause.since) or dead_history.is_dead(session, pause.history):
        return False
    branch = session.get(BRANCHES, pause.branch)
    return branch is not None and branch.event == pause.history.event and not session.blind


def _will_be_read(exchange: Exchange, diagnosis: Diagnosis) -> bool:
    """Return whether the conversation's next request can be expected to extend this one, and to need a renewal."""
    event = diagnosis.event
    if habits.is_warming(exchange, event) or dead_history.is_compaction(exchange):
        return False
    if not exchange.prompt.tools and any(layer.kind is Kind.TOOL for layer in diagnosis.earlier):
        return False  # a question about the history, after which the agent goes on with its tools
    # A client that changed most of its prefix is likely to do so again, as with a sliding window or a clock.
    if event.relation is Relation.DIVERGES and event.miss and event.hit_rate is not None and event.hit_rate < 0.5:
        return event.miss.cause in (Cause.HISTORY_COMPACTED, Cause.EXPIRED, Cause.EPOCH, Cause.MODEL)
    return True


def _uncached_tokens(exchange: Exchange, event: Event) -> int:
    """Return the tokens after the request's last marker, for which every renewal pays in full."""
    needs_markers = exchange.model.cache.kind == "explicit" or declines_automatic_marker(
        structs.replace(exchange.prompt, body=exchange.value)
    )
    if not needs_markers or event.usage.summed:
        return 0
    return event.usage.fresh or 0


def _paying(session: Session, model: Model, entry: Entry, cache: CacheState, most: int) -> int:
    """Return how many renewals have the lowest expected cost.

    They keep to the published lifetime, since an entry that outlived it once may not do so again. Where one lasted more
    than twice as long, the true lifetime is unknown and nothing is renewed.
    """
    if cache.mover is None or cache.distrusted or not model.cache.lifetime_published:
        return 0
    if entry.lifetime <= 0 or cache.outlived > 2 * entry.lifetime:
        return 0
    forecast = (session.get(HABITS, b"") or Habits()).forecast(cache.mover)
    return lifetime.plan(entry, forecast, min(most, lifetime.affordable(entry, cache))).renewals
