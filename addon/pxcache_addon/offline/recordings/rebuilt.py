"""Rebuilds the requests of an agent's log, with cache markers where a caching client sets them."""

import random
from contextlib import suppress
from hashlib import sha256

from msgspec import structs

from pxcache_addon.offline.fields import MARKER
from pxcache_addon.offline.logs.logged import Head, Logged, Turn
from pxcache_addon.offline.recordings.recorded import Recorded
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.costs.tokens import SEALED_CHARS_PER_TOKEN, Calibration, Estimator, estimate
from pxcache_core.formats import RESPONSES, SHAPE_ERRORS, Route
from pxcache_core.formats.linking import link
from pxcache_core.prompt.jsonio import Json, Unreadable, as_bytes
from pxcache_core.prompt.lru import Lru
from pxcache_core.prompt.usage import Reply

MESSAGES_PATH = "/v1/messages"  # a first request may hold nothing else that tells its format

_RESPONSES_PATH = "/v1/responses"
# Stands for the tools that a log does not list. The steps tell an agent from a chat by its having tools, and hide text
# only from an agent that has a shell to recall it with. All agents whose logs are read have one.
_STAND_IN_TOOL = "shell"
_UNKNOWN_HEAD = Head([{"name": _STAND_IN_TOOL, "input_schema": {"type": "object"}}], [])
_FILLER_WORDS = "the a of to and when you use file tool user code change should before command output".split()  # noqa: SIM905
_SAMPLE_WORDS = 2000
_LONGEST_FILLER = 2_000_000  # tokens; no model takes more


def mark_last(blocks: list[Json], lifetime: str = "") -> list[Json]:
    """Return the blocks with a cache marker on the last, unless that is thinking, which takes none."""
    if not blocks or blocks[-1].get("type") in ("thinking", "redacted_thinking"):
        return blocks
    marker = {"type": "ephemeral"}
    if lifetime:
        marker["ttl"] = lifetime
    return [*blocks[:-1], blocks[-1] | {MARKER: marker}]


class Rebuilder:
    """Makes requests from one agent's log, as large as the provider counted them.

    What the log leaves out of the head becomes filler, and a thinking block's signature is as long as the thinking was.
    """

    def __init__(self, models: ModelTable, name: str) -> None:
        self._models = models
        self._name = name
        self._fillers: dict[bool, str] = {}  # for the main agent, and for sub-agents

    def request(self, logged: Logged) -> Recorded:
        """Return a request. They must come in order, since each reply is part of the next."""
        model = self._models.find(logged.host, logged.sent.model)
        if logged.earlier is None or logged.subagent not in self._fillers:
            self._fillers[logged.subagent] = _filler(_unlogged_tokens(logged, model))
        if model.binds_thinking:
            _resize_thinking(logged, model)
        is_on_a_key = not (logged.subscription or model.host.subscription)
        return Recorded(
            host=logged.host,
            path=_RESPONSES_PATH if logged.wire is RESPONSES else MESSAGES_PATH,
            body=as_bytes(_body(logged, self._fillers[logged.subagent])),
            at=logged.sent.at,
            source=f"{self._name}:{logged.line}",
            reply=_reply(logged),
            key=logged.key if logged.is_billed else None,
            subagent=logged.subagent,
            renewable=bool(logged.sent.at) and is_on_a_key and not logged.websocket,
            model=logged.sent.model,
        )


def _body(logged: Logged, filler: str) -> Json:
    sent = logged.sent
    turns = logged.reply.history()
    body: Json = {"model": sent.model} if sent.model else {}
    if logged.wire is RESPONSES:
        items = [item for turn in turns for item in turn.blocks]
        if not any(item.get("type") == "additional_tools" for item in items):
            body["tools"] = [{"type": "function", "name": _STAND_IN_TOOL}]
        return body | {"instructions": filler, "input": items}
    tools, system = sent.head or _UNKNOWN_HEAD
    if filler:
        system = [*system, {"type": "text", "text": filler}]
    messages = _messages(turns)
    if sent.usage.read or sent.usage.written or not sent.usage.input:  # so the client did set markers, or may have
        system = mark_last(system, sent.lifetime)
        if messages:
            messages[-1]["content"] = mark_last(messages[-1]["content"], sent.lifetime)
    return body | {"tools": tools, "system": system, "messages": messages}


def _messages(turns: list[Turn]) -> list[Json]:
    """Return turns as messages. Blocks of one role in a row share a message."""
    messages: list[Json] = []
    for turn in turns:
        for role, blocks in (turn.role, turn.blocks), ("user", turn.results):
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"] += blocks
            elif blocks:
                messages.append({"role": role, "content": list(blocks)})
    return messages


def _reply(logged: Logged) -> Reply:
    reply = Reply()
    field = "output" if logged.wire is RESPONSES else "content"
    with suppress(Unreadable, *SHAPE_ERRORS):
        logged.wire.read_event({"status": "completed", field: logged.reply.blocks}, reply)
    return structs.replace(reply, model=logged.sent.model, usage=logged.sent.usage)


def _unlogged_tokens(logged: Logged, model: Model) -> float:
    """Return how many more tokens the provider counted than the log holds, before scaling for the model."""
    try:
        blocks = Route(logged.wire).read(_body(logged, "")).blocks
    except Unreadable:
        return 0
    link(blocks)  # The estimator knows a block by the digest that this gives it.
    held = sum(Estimator(model, Calibration(), Lru(len(blocks) + 1)).blocks(blocks))
    return ((logged.sent.usage.input or 0) - held) / model.tokenizer


def _filler(tokens: float) -> str:
    """Return words that come to about so many tokens. A longer filler starts like a shorter one."""
    tokens_per_word = estimate(_words(_SAMPLE_WORDS)) / _SAMPLE_WORDS
    return _words(round(min(max(tokens, 0), _LONGEST_FILLER) / tokens_per_word))


def _words(count: int) -> str:
    return " ".join(random.Random(0).choices(_FILLER_WORDS, k=count))


def _resize_thinking(logged: Logged, model: Model) -> None:
    """Make the signatures of a reply's thinking as large as the output that its text and calls leave unexplained."""
    thinking = [block for block in logged.reply.blocks if block.get("type") == "thinking"]
    if not thinking:
        return
    reply = _reply(logged)
    shown = estimate("".join([*reply.text, *(call.source for call in reply.calls.values())]))
    hidden = min((reply.usage.output or 0) / model.tokenizer - shown, _LONGEST_FILLER)
    if hidden <= 0:
        return
    for block in thinking:
        ident = sha256(as_bytes(block)).hexdigest()[:24]
        block["signature"] = ident.ljust(round(hidden / len(thinking) * SEALED_CHARS_PER_TOKEN), "=")
