"""The shadow check: whether the model takes the same next action with and without pxcache's changes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.diagnostics.event import Event, Shadow
from pxcache_core.formats import inline_calls, sampling, unstreamed
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.synthetic import SyntheticRequest
from pxcache_core.prompt.jsonio import try_parse
from pxcache_core.prompt.usage import Reply
from pxcache_core.steps import context_editing, context_pack

_MOST_OUTPUT_TOKENS = 4096
_ESTIMATE_MARGIN = 1.25
_CUT_OFF = ("max_tokens", "length", "max_output_tokens", "MAX_TOKENS")
_UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Check:
    requests: list[SyntheticRequest]  # as pxcache sent it, as the client did, and the client's once more
    most_usd: float  # for each of them


def steps_in(exchange: Exchange, event: Event) -> tuple[str, ...]:
    """Return the steps that change what the model sees of a request."""
    steps = {step for layer in event.layers for step in layer.steps}
    steps |= exchange.changes.steps & {context_editing.STEP.name}
    if (head := exchange.checkpoint.forms.head) and head.pack:
        steps.add(context_pack.STEP.name)
    return tuple(sorted(steps))


def obstacle(exchange: Exchange, event: Event) -> str:
    """Return why a request cannot be checked; empty if it can."""
    prompt, frozen = exchange.prompt, exchange.context.frozen
    own, sent = ([b.digest for b in blocks if b.index < frozen] for blocks in (prompt.blocks, exchange.blocks))
    if frozen and own != sent:
        return "bound thinking"
    if prompt.continues or prompt.pinned or "thread" in prompt.body:
        return "the provider holds the history"
    if sampling.may_run_server_tools(exchange.wire, prompt):
        return "server-side tools"
    if exchange.model.price is None or event.bill is None:
        return "no price"
    return "too long without pxcache" if event.bill.direct_tokens > exchange.model.window else ""


def plan(exchange: Exchange, event: Event) -> Check:
    """Return the requests of a check that has no obstacle, with their cost if none of them hits the cache."""
    path, encode = unstreamed(exchange.request.path), exchange.checkpoint.parsed.document.encode
    (changed, limit), (original, _) = (
        sampling.single_reply(exchange.wire, body, _MOST_OUTPUT_TOKENS)
        for body in (exchange.value, exchange.prompt.body)
    )
    rules, markers = exchange.model.cache, (exchange.prompt.marker, *(block.marker for block in exchange.blocks))
    write = max(1.0, *(rules.write_price(marker.lifetime if marker else "") for marker in markers))
    tokens = round(_ESTIMATE_MARGIN * max(event.bill.billed_tokens, event.bill.direct_tokens)) if event.bill else 0
    model = exchange.model.at_tiers(event.usage.tiers)
    most = model.dollars(tokens * write + limit * model.output, tokens, event.time) or 0.0
    return Check([SyntheticRequest(path, encode(changed)), *[SyntheticRequest(path, encode(original))] * 2], most)


def spent(exchange: Exchange, event: Event, most_usd: float) -> float:
    """Return what one of a check's requests counts against the cap. Without a usage report, that is the most."""
    if event.bill is None or event.usage.output is None:
        return 0.0 if event.outcome == "rejected" else most_usd
    return (event.bill.billed_usd or 0.0) + (event.bill.output_usd or 0.0)


def action(exchange: Exchange, tools: ToolCatalog, body: bytes, reply: Reply) -> Hashable:
    """Return a reply's next action: its tools with their commands, paths or queries. Raises Unreadable."""
    text = "".join(reply.text)
    calls = sampling.calls_in(exchange.wire, try_parse(body))
    if not (calls or exchange.prompt.tools):
        call = inline_calls.command_in(text)
        if call is None:
            return tuple(text.split())
        calls = [call]
    if not calls:
        return _UNFINISHED if reply.stop in _CUT_OFF else "reply"
    return frozenset((use.name, " ".join(use.target.split()) or use.identity) for use in map(tools.use, calls))


def compare(request: str, steps: tuple[str, ...], actions: Sequence[Hashable]) -> Shadow:
    """Return the result of a check from the actions that its requests drew, as far as they were answered."""
    if len(actions) < 3:
        return Shadow(request, steps, "a request failed")
    if set(actions) == {_UNFINISHED}:
        return Shadow(request, steps, "the replies were too long")
    changed, original, repeat = actions
    return Shadow(request, steps, "", ((changed != original) + (changed != repeat)) / 2, original != repeat)
