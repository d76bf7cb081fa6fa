"""Builds a warm-up: a request that only writes a client's tools and system prompt into the provider's cache."""

from pxcache_core.conversation.exchange import Exchange
from pxcache_core.conversation.recurrence import WARMED, warm_up_key
from pxcache_core.diagnostics.outcome import begin_event
from pxcache_core.formats import CHAT, RESPONSES, Route, sampling, unstreamed
from pxcache_core.formats.fields import without
from pxcache_core.formats.inertness import possible_action
from pxcache_core.formats.parts import unmarked
from pxcache_core.own_requests.renewal import may_generate, with_shortest_reply
from pxcache_core.own_requests.request import ESTIMATE_MARGIN, OwnRequest, Payload, WorstCase
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import Json, Unreadable
from pxcache_core.steps import breakpoints
from pxcache_core.store import records
from pxcache_core.store.chain import digest
from pxcache_core.store.view import LedgerView

# These tie a request to a conversation that the provider holds or compacts. A warm-up has no conversation.
_CONVERSATION_FIELDS = (
    "thread",
    "previous_response_id",
    "conversation",
    "resumption",
    "fallback_credit_token",
    "compaction",
    "context_management",
)


def warm_up(view: LedgerView, exchange: Exchange) -> OwnRequest:
    """Return a request for the head of a trial exchange, as the proxy would send it. Raises Unreadable."""
    wire = exchange.wire
    if not any(block.static for block in exchange.blocks):
        raise Unreadable("the request has no tools or system prompt to warm")
    head = _marked_head(exchange)
    body = _without_message(exchange, head) or head_only(exchange, head)
    body = with_shortest_reply(wire, without(body, *_CONVERSATION_FIELDS))
    prompt = Route(wire, model=exchange.prompt.model).read(body)
    action = possible_action(wire, prompt, generates=may_generate(exchange.model, body))
    if action:
        raise Unreadable(f"it was not sent, since {action} might make the provider do more than fill its cache")
    payload = Payload(unstreamed(exchange.request.path), exchange.document.encode(body))
    _record(view, exchange, payload)

    begun = begin_event(exchange, "warmup")
    tokens = sum(exchange.context.estimator.blocks(_head_of(exchange.blocks)))
    output = sampling.output_limit(wire.shortest_reply(exchange.value)) or 0
    worst = WorstCase.of(exchange, begun, round(ESTIMATE_MARGIN * tokens), output)
    return OwnRequest(payload, wire, worst, begun)


def head_only(exchange: Exchange, blocks: list[Block]) -> Json:
    """Return a body with the head of `blocks`, and the least message that makes it valid."""
    placeholder = Block(Kind.TEXT, "user", ".", edited=True)
    return unmarked(exchange.wire.write(exchange.prompt, [*_head_of(blocks), placeholder]))


def _head_of(blocks: list[Block]) -> list[Block]:
    """Return the blocks ahead of the conversation."""
    return [block for block in blocks if block.static or block.turn < 0]


def _marked_head(exchange: Exchange) -> list[Block]:
    """Return the head, with a marker at its end where the client's request would look for an entry there."""
    head = _head_of(exchange.blocks)
    if not exchange.context.takes_markers:
        return head
    # A marker further on would find an entry at the end of the head, and says how long that should live.
    later = next((block.marker for block in exchange.blocks[len(head) :] if block.marker), exchange.prompt.marker)
    if later or not any(block.marker for block in head):
        return breakpoints.place(head, later, [len(head)], breakpoints.style_of(exchange.wire))
    return head


def _without_message(exchange: Exchange, head: list[Block]) -> Json | None:
    """Return the head with no placeholder after it, for a cache that keeps an entry only where a request ends."""
    wire = exchange.wire
    if exchange.model.cache.kind != "requests":
        return None
    body = wire.write(exchange.prompt, head)
    if wire is RESPONSES and exchange.model.host.takes_new_fields:
        return sampling.with_prewarm(body)
    if wire is CHAT and body[wire.messages_key]:
        return body
    return None


def _record(view: LedgerView, exchange: Exchange, payload: Payload) -> None:
    """Tell the proxies that share this ledger of the warm-up."""
    scope = exchange.match.chain.scope()
    if exchange.context.takes_markers:
        # A client that sets no marker then gets one on its first request, without which it could not read this entry.
        view.put(scope, WARMED.record(warm_up_key(exchange.prompt, exchange.model), exchange.request.at))
    # A proxy on the way that shares this ledger shares the log too, and must not bill the request a second time.
    view.put(scope, records.WARM_UPS.record(digest(payload.body), True))
