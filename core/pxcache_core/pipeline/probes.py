"""The token counts by which `pxcache_probe` learns the size of the client's own request."""

from typing import NamedTuple

from pxcache_core.formats import Purpose, unstreamed
from pxcache_core.formats.base import dig, without
from pxcache_core.formats.inertness import possible_action_in_prompt
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.synthetic import SyntheticRequest, head_only
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import Json, Unreadable, try_parse
from pxcache_core.prompt.usage import count


class Probes(NamedTuple):
    whole: SyntheticRequest
    cacheable: SyntheticRequest | None  # its part up to the last marker, if that is less
    sent: SyntheticRequest | None  # the sent request, if all three leave out the thinking


def probes(exchange: Exchange) -> Probes | None:
    """Return the counts to ask for, or None if the request is itself one. Raises Unreadable with the reason for none.

    Bound thinking is signed against what was sent, so the provider refuses it in the client's request. Both requests
    are then counted without it, which gives their difference.
    """
    prompt, wire = exchange.prompt, exchange.wire
    if exchange.route.purpose is not Purpose.GENERATE:
        return None
    if reason := _obstacle(exchange):
        raise Unreadable(reason)
    thinking = [block for block in prompt.blocks if block.kind is Kind.THINKING] if exchange.context.frozen else []
    last = None if prompt.marker else next((block for block in reversed(prompt.blocks) if block.marker), None)
    if thinking and last and last.index < thinking[-1].index:
        raise Unreadable("bound thinking follows the last cache marker")
    path, mark, query = unstreamed(exchange.request.path).partition("?")  # the query may hold the key

    def body_of(blocks: list[Block]) -> Json:
        if not thinking:
            return wire.write(prompt, blocks)
        # With thinking switched on, an open tool loop that has none would be refused.
        return without(wire.write(prompt, [block for block in blocks if block.kind is not Kind.THINKING]), "thinking")

    def counting(body: Json) -> SyntheticRequest:
        if (request := wire.count_request(path, body)) is None:
            raise Unreadable("this API has no token count")
        return SyntheticRequest(request[0] + mark + query, exchange.document.encode(request[1]))

    cacheable = None
    if last and last is not prompt.blocks[-1]:
        # A count is refused without a message, and with a call that has no result.
        kept = [block for block in prompt.blocks if block.static or block.turn <= last.turn]
        cacheable = counting(head_only(exchange, prompt.blocks) if last.static else body_of(kept))
    sent = counting(body_of(exchange.blocks)) if thinking else None
    return Probes(counting(body_of(prompt.blocks)), cacheable, sent)


def _obstacle(exchange: Exchange) -> str:
    if exchange.prompt.continues:
        return "the provider holds the history"
    if exchange.request.signed:
        return "the request is signed"
    if any(epoch.thinking_dropped for epoch in exchange.forms.epochs):
        return "the provider cannot count the bound thinking that an epoch dropped"
    if action := possible_action_in_prompt(exchange.wire, exchange.prompt, generates=False):
        return f"{action} might make the provider act"
    return ""


def counted_tokens(reply: bytes) -> int | None:
    value = try_parse(reply)
    return count(dig(value, "input_tokens")) or count(dig(value, "totalTokens"))
