"""Requests that pxcache makes on its own account: warming a cache, and keeping one warm."""

from dataclasses import dataclass

from pxcache_core.formats import CHAT, RESPONSES, Route, sampling, unstreamed
from pxcache_core.formats.base import Wire, dig, unmarked, without
from pxcache_core.formats.inertness import possible_action
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.recurrence import WARMED, warm_up_key
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import Json, Unreadable, parse
from pxcache_core.steps import breakpoints
from pxcache_core.store import records
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session

LEAST_OUTPUT = 16  # tokens; a request that could draw a longer reply is not cheap

# Its answer is longer than any renewal's limit, and short all the same. JSON mode is refused unless a prompt names it.
_LIMIT_TEST = "Write the numbers from 1 to 50 as a JSON list, and nothing else."

# These tie a request to a conversation that the provider holds or compacts. A warm-up has no conversation.
_CONVERSATION_FIELDS = (
    *("thread", "previous_response_id", "conversation", "resumption", "fallback_credit_token"),
    *("compaction", "context_management"),
)


@dataclass(frozen=True)
class SyntheticRequest:
    path: str
    body: bytes


@dataclass(frozen=True)
class Form:
    """One way in which a renewal limits its output."""

    is_fallback: bool  # it asks for the least output, where the usual form asks for none
    asks_for_nothing: bool  # by a limit of 0, or by `prewarm`
    token_limit: int


@dataclass(frozen=True)
class Renewal:
    """The request that renews a cache entry."""

    request: SyntheticRequest  # in its usual form
    wire: Wire
    output: int  # the most tokens that it asks for
    forms: tuple[Form, ...]  # the usual one, and then a fallback if the request would be harmless with a little output
    shape: bytes  # a digest of its fields and settings, by which a provider may refuse all requests like it

    def in_form(self, form: Form) -> SyntheticRequest:
        if not form.is_fallback:
            return self.request
        document = parse(self.request.body)
        return SyntheticRequest(self.request.path, document.encode(sampling.with_least_output(document.value)))

    def limit_test(self, form: Form) -> SyntheticRequest:
        """Return a request with this one's settings and limit, which is cheap even if that limit is ignored."""
        document = parse(self.in_form(form).body)
        body = sampling.with_only_question(self.wire, document.value, _LIMIT_TEST)
        return SyntheticRequest(self.request.path, document.encode(body))


def warm_up(session: Session, exchange: Exchange) -> SyntheticRequest:
    """Return a request for the static prefix of a trial, as pxcache would send it. Raises Unreadable."""
    blocks, lineage = exchange.blocks, exchange.match
    if not any(block.static for block in blocks):
        raise Unreadable("the request has no tools or system prompt to warm")
    head = head_of(blocks)
    if exchange.context.takes_markers:
        # A marker further on would find an entry at the end of the head, and says how long that should live.
        later = next((block.marker for block in blocks[len(head) :] if block.marker), exchange.prompt.marker)
        if later or not any(block.marker for block in head):
            head = breakpoints.place(head, later, [len(head)], breakpoints.style_of(exchange.wire))
    body = _brief(exchange, without(_bare_head(exchange, head) or head_only(exchange, head), *_CONVERSATION_FIELDS))
    prompt = Route(exchange.wire, model=exchange.prompt.model).read(body)
    if action := possible_action(exchange.wire, prompt, generates=_may_generate(exchange, body)):
        raise Unreadable(f"it was not sent, since {action} might make the provider do more than fill its cache")
    if exchange.context.takes_markers:
        # A client that sets no marker then gets one on its first request, without which it could not read this entry.
        warmed = WARMED.record(warm_up_key(exchange.prompt, exchange.model), exchange.request.at)
        session.put(lineage.chain.scope(), warmed)
    request = _encoded(exchange, body)
    # A proxy on the way that shares this ledger shares the log too, and must not bill the request a second time.
    session.put(lineage.chain.scope(), records.WARM_UPS.record(digest(request.body), True))
    return request


def renewal(exchange: Exchange) -> Renewal | None:
    """Return the request that renews this one's cache entry, or None if none is known to be inert, valid and cheap."""
    prompt = exchange.prompt
    model = exchange.model
    wire = exchange.wire
    if model.price is None or not model.host.takes_new_fields or exchange.request.signed:
        return None
    if prompt.newest_turn and prompt.newest_turn[-1].role == "assistant":  # it may resume a paused turn
        return None
    if wire is CHAT and _asks_for_reasoning(exchange.value):  # a cap that reasoning uses up is refused
        return None
    body = _brief(exchange, exchange.value)
    if wire is RESPONSES and model.cache.breakpoints:  # the models with breakpoints are those that take `prewarm`
        body = sampling.with_prewarm(body)
    output = sampling.output_limit(body)
    if output is None or output > LEAST_OUTPUT:
        return None
    sent = Route(wire, model=prompt.model).read(body)
    if possible_action(wire, sent, generates=_may_generate(exchange, body)):
        return None
    forms = [_form_of(body, is_fallback=False)]
    if output == 0 and possible_action(wire, sent, generates=True) is None:
        forms.append(_form_of(sampling.with_least_output(body), is_fallback=True))
    settings = (value for name, value in prompt.settings.items() if name != "prompt_cache_key")
    return Renewal(_encoded(exchange, body), wire, output, tuple(forms), digest(*sorted(body), *settings))


def _form_of(body: Json, *, is_fallback: bool) -> Form:
    return Form(is_fallback, sampling.output_limit(body) == 0, sampling.token_limit(body) or 0)


def _may_generate(exchange: Exchange, body: Json) -> bool:
    """Return whether the model may produce output. A gateway may drop the field that asks for none."""
    return sampling.output_limit(body) != 0 or not exchange.model.host.first_party


def _asks_for_reasoning(body: Json) -> bool:
    efforts = body.get("reasoning_effort"), dig(body, "reasoning", "effort")
    budget = dig(body, "reasoning", "max_tokens") or dig(body, "thinking", "budget_tokens")
    return bool(budget) or any(effort not in (None, "none") for effort in efforts)


def head_of(blocks: list[Block]) -> list[Block]:
    """Return the blocks ahead of the conversation, which a warm-up sends."""
    return [block for block in blocks if block.static or block.turn < 0]


def head_only(exchange: Exchange, blocks: list[Block]) -> Json:
    """Return a body with the head of `blocks`, and the least message that makes it valid."""
    head = head_of(blocks)
    placeholder = Block(Kind.TEXT, "user", ".", edited=True)
    return unmarked(exchange.wire.write(exchange.prompt, [*head, placeholder]))


def _bare_head(exchange: Exchange, head: list[Block]) -> Json | None:
    """Return the head with no placeholder after it, for a cache that keeps an entry only where a request ends."""
    wire = exchange.wire
    if exchange.model.cache.kind != "requests":
        return None
    body = wire.write(exchange.prompt, head)
    if wire is RESPONSES and exchange.model.host.takes_new_fields:
        return sampling.with_prewarm(body)
    return body if wire is CHAT and body[wire.messages_key] else None


def _brief(exchange: Exchange, body: Json) -> Json:
    return exchange.wire.shortest_reply(sampling.unstored(exchange.wire, body))


def _encoded(exchange: Exchange, body: Json) -> SyntheticRequest:
    return SyntheticRequest(unstreamed(exchange.request.path), exchange.document.encode(body))
