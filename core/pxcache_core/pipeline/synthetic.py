"""Requests that pxcache makes on its own account: warming a cache, and keeping one warm."""

from dataclasses import dataclass

from pxcache_core.formats import CHAT, RESPONSES, unstreamed
from pxcache_core.formats.base import dig, unmarked
from pxcache_core.formats.sampling import output_limit
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.recurrence import WARMED, warm_up_key
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, Unreadable
from pxcache_core.steps import breakpoints
from pxcache_core.store import records
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session

_LEAST_OUTPUT = 16  # tokens; a request that could draw a longer reply is not cheap


@dataclass(frozen=True)
class SyntheticRequest:
    path: str
    body: bytes


def warm_up(session: Session, exchange: Exchange) -> SyntheticRequest:
    """Return a request for the static prefix of a trial, as pxcache would send it. Raises Unreadable."""
    blocks, lineage = exchange.blocks, exchange.lineage
    if not any(block.static for block in blocks):
        raise Unreadable("the request has no tools or system prompt to warm")
    head = [block for block in blocks if block.static or block.turn < 0]
    if exchange.context.takes_markers:
        # A marker further on would find an entry at the end of the head, and says how long that should live.
        later = next((block.marker for block in blocks[len(head) :] if block.marker), exchange.prompt.marker)
        if later or not any(block.marker for block in head):
            head = breakpoints.place(head, later, [len(head)], breakpoints.style_of(exchange.wire))
        # A client that sets no marker then gets one on its first request, without which it could not read this entry.
        warmed = WARMED.record(warm_up_key(exchange.prompt, exchange.model), exchange.request.at)
        session.put(lineage.chain.scope(), warmed)
    request = _briefly(exchange, _bare_head(exchange, head) or head_only(exchange, head))
    # A proxy on the way that shares this ledger shares the log too, and must not bill the request a second time.
    session.put(lineage.chain.scope(), records.WARM_UPS.record(digest(request.body), True))
    return request


def renewal(exchange: Exchange) -> tuple[SyntheticRequest, int] | None:
    """Return the request that renews this one's cache entry, and its most output; None if none is valid and cheap."""
    prompt, body, model = exchange.prompt, exchange.value, exchange.model
    if model.price is None or not model.host.takes_new_fields or exchange.request.signed:
        return None
    # Sending these again would add to what the provider stores, use up a token, or run a compaction.
    if prompt.continues or prompt.pinned or "thread" in body or "compaction" in body:
        return None
    if _resumes_server_work(prompt):
        return None
    if exchange.wire is CHAT and _asks_for_reasoning(body):  # a cap that reasoning uses up is refused
        return None
    output = output_limit(exchange.wire.shortest_reply(body))
    if output is not None and output > _LEAST_OUTPUT:
        return None
    return _briefly(exchange, body), _LEAST_OUTPUT if output is None else output


def _resumes_server_work(prompt: Prompt) -> bool:
    """Return whether sending it again may repeat an action: it holds an approval, a program's result or a pause."""
    newest = prompt.newest_turn
    is_paused = bool(newest) and newest[-1].role == "assistant"
    return is_paused or any(block.for_program or block.name == "mcp_approval_response" for block in newest)


def _asks_for_reasoning(body: Json) -> bool:
    efforts = body.get("reasoning_effort"), dig(body, "reasoning", "effort")
    budget = dig(body, "reasoning", "max_tokens") or dig(body, "thinking", "budget_tokens")
    return bool(budget) or any(effort not in (None, "none") for effort in efforts)


def head_only(exchange: Exchange, blocks: list[Block]) -> Json:
    """Return a body with the head of `blocks`, and the least message that makes it valid."""
    head = [block for block in blocks if block.static or block.turn < 0]
    placeholder = Block(Kind.TEXT, "user", ".", edited=True)
    return unmarked(exchange.wire.write(exchange.prompt, [*head, placeholder]))


def _bare_head(exchange: Exchange, head: list[Block]) -> Json | None:
    """Return the head with no placeholder after it, for a cache that keeps an entry only where a request ends."""
    wire = exchange.wire
    if exchange.model.cache.kind != "requests":
        return None
    body = wire.write(exchange.prompt, head)
    if wire is RESPONSES and exchange.model.host.takes_new_fields:
        return body | {"prompt_cache_options": (body.get("prompt_cache_options") or {}) | {"prewarm": True}}
    return body if wire is CHAT and body[wire.messages_key] else None


def _briefly(exchange: Exchange, body: Json) -> SyntheticRequest:
    wire = exchange.wire
    return SyntheticRequest(
        unstreamed(exchange.request.path), exchange.checkpoint.parsed.document.encode(wire.shortest_reply(body))
    )
