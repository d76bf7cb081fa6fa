"""The shadow check: whether the model takes the same next action with and without pxcache's changes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.costs import stops
from pxcache_core.diagnostics.event import Event, Shadow
from pxcache_core.diagnostics.synthetic import ESTIMATE_MARGIN, TOLERATED_OUTPUT, WorstCase, endpoint_of
from pxcache_core.formats import inline_calls, sampling, unstreamed
from pxcache_core.formats.inertness import possible_action
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.synthetic import SyntheticRequest
from pxcache_core.prompt.jsonio import try_parse
from pxcache_core.prompt.usage import Reply
from pxcache_core.steps import context_editing, context_pack
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session

_MOST_OUTPUT_TOKENS = 4096
_UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Check:
    requests: list[SyntheticRequest]  # as pxcache sent it, as the client did, and the client's once more
    worst: WorstCase  # for each of them


def steps_in(exchange: Exchange, event: Event) -> tuple[str, ...]:
    """Return the steps that change what the model sees of a request."""
    steps = {step for layer in event.layers for step in layer.steps}
    steps |= exchange.changes.steps & {context_editing.STEP.name}
    if (head := exchange.forms.head) and head.pack:
        steps.add(context_pack.STEP.name)
    return tuple(sorted(steps))


def obstacle(session: Session, exchange: Exchange, event: Event) -> str:
    """Return why a request cannot be checked; empty if it can."""
    prompt, frozen = exchange.prompt, exchange.context.frozen
    own, sent = ([b.digest for b in blocks if b.index < frozen] for blocks in (prompt.blocks, exchange.blocks))
    if frozen and own != sent:
        return "bound thinking"
    if prompt.continues or prompt.pinned or "thread" in prompt.body:
        return "the provider holds the history"
    if possible_action(exchange.wire, prompt, generates=True):
        return "server-side tools"
    if exchange.model.price is None or event.bill is None:
        return "no price"
    if stops.is_stopped(session, _subject(exchange), event.time):
        return "an earlier check overran"
    return "too long without pxcache" if event.bill.direct_tokens > exchange.model.window else ""


def plan(exchange: Exchange, event: Event) -> Check:
    """Return the requests of a check that has no obstacle, with their cost if none of them hits the cache."""
    path, encode = unstreamed(exchange.request.path), exchange.document.encode
    (changed, limit), (original, _) = (
        sampling.single_reply(exchange.wire, body, _MOST_OUTPUT_TOKENS)
        for body in (exchange.value, exchange.prompt.body)
    )
    tokens = round(ESTIMATE_MARGIN * max(event.bill.billed_tokens, event.bill.direct_tokens)) if event.bill else 0
    worst = WorstCase.of(exchange, event, tokens, limit + TOLERATED_OUTPUT)
    return Check([SyntheticRequest(path, encode(changed)), *[SyntheticRequest(path, encode(original))] * 2], worst)


def note_overrun(session: Session, exchange: Exchange, at: float) -> None:
    """Stop checks where the limit on output was ignored, since no reservation would then hold."""
    stops.impose(session, _subject(exchange), stops.Failure.OVERRAN, at)


def _subject(exchange: Exchange) -> bytes:
    return digest("shadow", endpoint_of(exchange))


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
        return _UNFINISHED if reply.was_cut_off else "reply"
    return frozenset((use.name, " ".join(use.target.split()) or use.identity) for use in map(tools.use, calls))


def compare(request: str, steps: tuple[str, ...], actions: Sequence[Hashable]) -> Shadow:
    """Return the result of a check from the actions that its requests drew, as far as they were answered."""
    if len(actions) < 3:
        return Shadow(request, steps, "a request failed")
    if set(actions) == {_UNFINISHED}:
        return Shadow(request, steps, "the replies were too long")
    changed, original, repeat = actions
    return Shadow(request, steps, "", ((changed != original) + (changed != repeat)) / 2, original != repeat)
