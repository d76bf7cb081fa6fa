"""Builds the token counts by which `pxcache_probe` learns the size of the client's own request. They are free."""

from typing import NamedTuple

from pxcache_core.conversation.exchange import Exchange
from pxcache_core.formats import Purpose, unstreamed
from pxcache_core.formats.fields import dig, without
from pxcache_core.formats.inertness import possible_action_in_prompt
from pxcache_core.own_requests.request import Payload
from pxcache_core.own_requests.warm_up import head_only
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, Unreadable, try_parse
from pxcache_core.prompt.usage import count


class Probes(NamedTuple):
    whole: Payload  # the client's request
    cacheable: Payload | None  # its part up to the last marker, if that is less
    sent: Payload | None  # the request that pxcache sent, if all three leave out the thinking


def probes(exchange: Exchange) -> Probes | None:
    """Return the counts to ask for, or None if the request is itself a count. Raises Unreadable if none can be made.

    Bound thinking is signed against what was sent, so the provider refuses it in the client's request. Both requests
    are then counted without it, which gives their difference.
    """
    prompt = exchange.prompt
    if exchange.route.purpose is not Purpose.GENERATE:
        return None
    _check_countable(exchange)
    bound = [block for block in prompt.blocks if exchange.context.frozen and block.kind is Kind.THINKING]
    marked = _last_marked_block(prompt)
    if bound and marked and marked.index < bound[-1].index:
        raise Unreadable("bound thinking follows the last cache marker")

    def count_of(blocks: list[Block]) -> Payload:
        if not bound:
            return _count_request(exchange, exchange.wire.write(prompt, blocks))
        body = exchange.wire.write(prompt, [block for block in blocks if block.kind is not Kind.THINKING])
        # With thinking switched on, an open tool loop that has none would be refused.
        return _count_request(exchange, without(body, "thinking"))

    # A count is refused without a message, and with a call that has no result, so it ends with a whole turn.
    if marked is None or marked is prompt.blocks[-1]:
        cacheable = None
    elif marked.static:
        cacheable = _count_request(exchange, head_only(exchange, prompt.blocks))
    else:
        cacheable = count_of([block for block in prompt.blocks if block.static or block.turn <= marked.turn])
    sent = count_of(exchange.blocks) if bound else None
    return Probes(count_of(prompt.blocks), cacheable, sent)


def counted_tokens(reply: bytes) -> int | None:
    value = try_parse(reply)
    return count(dig(value, "input_tokens")) or count(dig(value, "totalTokens"))


def _check_countable(exchange: Exchange) -> None:
    if exchange.prompt.continues:
        raise Unreadable("the provider holds the history")
    if exchange.request.signed:
        raise Unreadable("the request is signed")
    if any(epoch.thinking_dropped for epoch in exchange.forms.epochs):
        raise Unreadable("the provider cannot count the bound thinking that pxcache left out")
    action = possible_action_in_prompt(exchange.wire, exchange.prompt, generates=False)
    if action:
        raise Unreadable(f"{action} might make the provider act")


def _last_marked_block(prompt: Prompt) -> Block | None:
    if prompt.marker:  # A marker for the whole request lands on its last block.
        return None
    return next((block for block in reversed(prompt.blocks) if block.marker), None)


def _count_request(exchange: Exchange, body: Json) -> Payload:
    path, mark, query = unstreamed(exchange.request.path).partition("?")  # The query may hold the key.
    request = exchange.wire.count_request(path, body)
    if request is None:
        raise Unreadable("this API has no token count")
    count_path, count_body = request
    return Payload(count_path + mark + query, exchange.document.encode(count_body))
