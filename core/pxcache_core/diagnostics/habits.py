"""Learns from each answered request how the user's conversations wait and grow, and what renewals recovered."""

from pxcache_core.costs import allowance
from pxcache_core.costs.waits import HABITS, Habits, Mover
from pxcache_core.diagnostics.billing import Account
from pxcache_core.diagnostics.branch_store import Branch
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.event import Event
from pxcache_core.formats.sampling import output_limit
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.synthetic import LEAST_OUTPUT
from pxcache_core.prompt.usage import Reply
from pxcache_core.store.session import SHARED_SCOPE, Session


def is_warming(exchange: Exchange, event: Event) -> bool:
    """Return whether the client sent this request only to keep its cache entry warm, as pi does."""
    limit = output_limit(exchange.prompt.body)
    if limit is None:
        return False
    return limit == 0 or (limit <= LEAST_OUTPUT and event.relation is Relation.RETRY)


def mover_after(exchange: Exchange, event: Event, reply: Reply, earlier: Branch | None) -> Mover | None:
    """Return who has the move after a reply; None for a finished sub-agent, or for what may be a one-shot call."""
    if earlier is None or not (earlier.sent_warmth.mover or event.turn > _turn_of(earlier)):
        return None
    if is_warming(exchange, event):
        return earlier.sent_warmth.mover
    if reply.calls or reply.called:
        return Mover.TOOL
    return None if exchange.request.subagent else Mover.PERSON


def learn(
    session: Session, exchange: Exchange, event: Event, account: Account, earlier: Branch | None, mover: Mover | None
) -> None:
    request = exchange.request
    if is_warming(exchange, event):  # it ends no wait
        return
    if event.bill and event.bill.recovered_usd:
        allowance.credit(session, event.bill.recovered_usd, request.at)
    if request.subagent:  # its short life says nothing of how long the user's own conversations last
        return
    habits, sent, client = session.get(HABITS, b"") or Habits(), account.sent, account.client
    # A request that has little in common with the last one would have had no use for its entry.
    if (
        earlier
        and earlier.sent_warmth.mover
        and 2 * client.shared_tokens >= min(client.shape.tokens, earlier.reported or 0)
    ):
        habits = habits.with_wait(earlier.sent_warmth.mover, request.at - earlier.at)
    added = sent.shape.tokens - sent.shared_tokens if earlier else 0
    turn = 1 if earlier is None else event.turn if event.turn > _turn_of(earlier) else 0
    session.stage(SHARED_SCOPE, HABITS.record(b"", habits.with_request(mover, sent.shape.tokens, added, turn)))


def _turn_of(branch: Branch) -> int:
    return branch.client[-1].turn + 1 if branch.client else 0
