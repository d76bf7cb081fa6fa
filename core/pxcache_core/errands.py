"""Requests that pxcache makes on its own account: counting tokens, warming a cache, and keeping one warm."""

import math
from dataclasses import dataclass

from msgspec import structs

from pxcache_core.cache import breakpoints
from pxcache_core.cache.model import WARMTHS, units
from pxcache_core.diagnose.billing import Bill
from pxcache_core.diagnose.branches import BRANCHES
from pxcache_core.diagnose.ending import Ended, begin_event
from pxcache_core.diagnose.event import Event
from pxcache_core.diagnose.examiner import WARM_UPS, Findings
from pxcache_core.engine import Engine
from pxcache_core.jsonio import Json, Unreadable, try_parse
from pxcache_core.ledger import records
from pxcache_core.ledger.chain import digest
from pxcache_core.pipeline.job import Request
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.prompt import Block, Kind
from pxcache_core.settings import Settings
from pxcache_core.usage import count
from pxcache_core.wire import CHAT, RESPONSES, Purpose, unstreamed
from pxcache_core.wire.base import dig, unmarked

_LEAST_OUTPUT = 16  # tokens; an errand that could draw a longer reply is not cheap


@dataclass(frozen=True)
class Errand:
    path: str
    body: bytes


def probes(exchange: Exchange) -> list[Errand]:
    """Token counts of the client's request, then of its part up to the last marker if that is less. May be empty."""
    prompt, wire = exchange.job.prompt, exchange.job.route.wire
    if prompt.continues or exchange.job.request.signed or exchange.job.route.purpose is not Purpose.GENERATE:
        return []
    bodies = [prompt.body]
    marked = [block.index for block in prompt.blocks if block.marker]
    if marked and not prompt.marker and marked[-1] < len(prompt.blocks) - 1:
        # A count is refused without a message, and with a call that has no result.
        kept = [block for block in prompt.blocks if block.static or block.turn <= prompt.blocks[marked[-1]].turn]
        bodies.append(
            wire.write(prompt, kept) if not prompt.blocks[marked[-1]].static else _head_only(exchange, prompt.blocks)
        )
    path, mark, query = unstreamed(exchange.job.request.path).partition("?")  # the query may hold the key
    requests = filter(None, (wire.count_request(path, body) for body in bodies))
    return [Errand(counter + mark + query, exchange.document.encode(body)) for counter, body in requests]


def counted_tokens(reply: bytes) -> int | None:
    value = try_parse(reply)
    return count(dig(value, "input_tokens")) or count(dig(value, "totalTokens"))


def warm_up(engine: Engine, request: Request, settings: Settings) -> tuple[Exchange, Errand]:
    """A request for the static prefix alone, as pxcache would send it. Raises Unreadable."""
    exchange = engine.prepare(request, settings, trial=True)
    job, blocks = exchange.job, exchange.rewrite.blocks
    if not any(block.static for block in blocks):
        raise Unreadable("the request has no tools or system prompt to warm")
    head = [block for block in blocks if block.static or block.turn < 0]
    if job.takes_markers:
        # A marker further on would find an entry at the end of the head, and says how long that should live.
        later = next((block.marker for block in blocks[len(head) :] if block.marker), job.prompt.marker)
        wishes = breakpoints.Wishes(conversation_goes_on=False, head_is_reused=True, epoch_edge=-1 if later else None)
        head = breakpoints.place(head, later, wishes)
        # A client that sets no marker then gets one on its first request, without which it could not read this entry.
        job.session.put(job.thread.chain.scope(), records.SIGHTINGS.record(job.thread.head_digest, (request.at, b"")))
    errand = _briefly(exchange, _bare_head(exchange, head) or _head_only(exchange, head))
    # A proxy on the way that shares this ledger shares the log too, and must not bill the request a second time.
    job.session.put(job.thread.chain.scope(), WARM_UPS.record(digest(errand.body), True))
    return exchange, errand


def keep_alive(exchange: Exchange) -> tuple[Errand, int] | None:
    """The request that renews this one's cache entry, and how many renewals cost less than losing the entry."""
    job = exchange.job
    if job.model.price is None or job.prompt.continues or job.request.signed or not job.model.host.takes_new_fields:
        return None
    body = exchange.rewrite.body or job.prompt.body
    if (count(job.route.wire.shortest_reply(body).get("max_tokens")) or 0) > _LEAST_OUTPUT:
        return None
    horizon = job.horizon
    return _briefly(exchange, body), math.ceil((horizon.write - horizon.read) / max(horizon.read, 1e-3)) - 1


def settle_errand(exchange: Exchange, ended: Ended, kind: str, at: float, renews: Findings | None = None) -> Event:
    """The event of a warm-up or keep-alive. Without pxcache it would not have been sent, so all of it is a loss."""
    job, usage = exchange.job, ended.reply.usage
    event = ended.complete(begin_event(exchange, kind))
    event.time, event.conversation = at, renews.event.conversation if renews else ""
    if usage.input is not None:
        basis = "estimated" if usage.fresh is None else "reported"
        cost = usage.input if usage.fresh is None else units(usage, job.model.cache)
        paid = job.model.dollars(cost, usage.input, at)
        dollars = (None, None, None) if paid is None else (paid, 0.0, -paid)
        event.bill = Bill(basis, "counted", usage.input, 0, -usage.input, round(cost, 1), 0.0, *dollars)
    branch = job.session.get(BRANCHES, renews.branch) if renews and ended.outcome == "ok" else None
    if branch and renews and branch.event == renews.event.id:
        warmth = branch.sent_warmth.renewed(at)
        renewed = BRANCHES.record(branch.key, structs.replace(branch, sent_warmth=warmth))
        job.session.put(job.thread.chain.scope(), renewed | WARMTHS.record(job.thread.key, warmth))
        event.cache_expires = warmth.expires
    return event


def _head_only(exchange: Exchange, blocks: list[Block]) -> Json:
    head = [block for block in blocks if block.static or block.turn < 0]
    placeholder = Block(Kind.TEXT, "user", ".", edited=True)
    return unmarked(exchange.job.route.wire.write(exchange.job.prompt, [*head, placeholder]))


def _bare_head(exchange: Exchange, head: list[Block]) -> Json | None:
    """The head with no placeholder after it, for a cache that keeps an entry only where a request ends."""
    job, wire = exchange.job, exchange.job.route.wire
    if job.model.cache.kind != "requests":
        return None
    body = wire.write(job.prompt, head)
    if wire is RESPONSES and job.model.host.takes_new_fields:
        return body | {"prompt_cache_options": (body.get("prompt_cache_options") or {}) | {"prewarm": True}}
    return body if wire is CHAT and body[wire.messages_key] else None


def _briefly(exchange: Exchange, body: Json) -> Errand:
    wire = exchange.job.route.wire
    return Errand(unstreamed(exchange.job.request.path), exchange.document.encode(wire.shortest_reply(body)))
