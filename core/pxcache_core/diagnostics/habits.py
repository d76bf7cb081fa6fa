"""Learns from each answered request how the user's conversations wait and grow, and what renewals recovered."""

from pxcache_core.conversation.branch_store import Branch
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.budget import RENEWALS
from pxcache_core.costs.lifetime import MOST_RENEWAL_OUTPUT
from pxcache_core.costs.waits import USAGE_STATS, UsageStats, WaitingFor
from pxcache_core.diagnostics.billing import Account
from pxcache_core.diagnostics.event import Event, Relation
from pxcache_core.formats.sampling import output_limit
from pxcache_core.prompt.usage import Reply
from pxcache_core.store.table import SHARED_SCOPE
from pxcache_core.store.view import LedgerView


def is_warming(exchange: Exchange, event: Event) -> bool:
    """Return whether the client sent this request only to keep its cache entry warm, as pi does."""
    limit = output_limit(exchange.prompt.body)
    if limit is None:
        return False
    return limit == 0 or (limit <= MOST_RENEWAL_OUTPUT and event.relation is Relation.RETRY)


def waiting_for(
    exchange: Exchange, event: Event, reply: Reply, earlier: Branch | None, *, only_warms: bool
) -> WaitingFor | None:
    """Return who has the move after a reply; None for a finished sub-agent, or for what may be a one-shot call."""
    if earlier is None or not (earlier.sent_cache.waiting_for or event.turn > earlier.turns):
        return None
    if only_warms:
        return earlier.sent_cache.waiting_for
    if reply.calls or reply.called:
        return WaitingFor.TOOL
    if exchange.request.subagent:
        return None
    return WaitingFor.PERSON


def learn(
    view: LedgerView, exchange: Exchange, event: Event, account: Account, earlier: Branch | None, own: Branch
) -> None:
    """Add the request, which is stored as `own`, and the wait since the `earlier` one to the user's statistics."""
    request = exchange.request
    if event.bill and event.bill.recovered_usd:
        RENEWALS.credit(view, event.bill.recovered_usd, request.at)
    if request.subagent:  # its short life says nothing of how long the user's own conversations last
        return
    stats = view.get(USAGE_STATS, b"") or UsageStats()
    sent = account.sent
    client = account.client
    added = 0
    turn = 1
    if earlier:
        added = sent.shape.tokens - sent.shared_tokens
        turn = event.turn if event.turn > earlier.turns else 0
        # A request that has little in common with the last one would have had no use for its entry.
        needed_entry = 2 * client.shared_tokens >= min(client.shape.tokens, earlier.reported or 0)
        if earlier.sent_cache.waiting_for and needed_entry:
            stats = stats.with_wait(earlier.sent_cache.waiting_for, request.at - earlier.at)
    stats = stats.with_request(own.sent_cache.waiting_for, sent.shape.tokens, added, turn)
    view.stage(SHARED_SCOPE, USAGE_STATS.record(b"", stats))
