"""Requests rebuilt from a history, with cache markers where a caching client sets them."""

import random
from contextlib import suppress
from hashlib import sha256

from msgspec import structs

from pxcache_addon.offline.fields import MARKER
from pxcache_addon.offline.logs.logged import Head, Logged, Turn
from pxcache_addon.offline.recordings.recorded import Recorded, encode
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.costs.tokens import SEALED_CHARS_PER_TOKEN, Calibration, Estimator, count
from pxcache_core.formats import RESPONSES, SHAPE_ERRORS, Route
from pxcache_core.prompt.jsonio import Json, Unreadable
from pxcache_core.prompt.lru import Lru
from pxcache_core.prompt.usage import Reply

MESSAGES_PATH = "/v1/messages"  # a first request may hold nothing else that tells its format

_RESPONSES_PATH = "/v1/responses"
# Stands for the tools that a log does not list. The steps tell an agent from a chat by its having tools, and hide text
# only from an agent that has a shell to recall it with. All agents whose logs are read have one.
_STAND_IN_TOOL = "shell"
_UNKNOWN_HEAD = Head([{"name": _STAND_IN_TOOL, "input_schema": {"type": "object"}}], [])
_FILLER_WORDS = "the a of to and when you use file tool user code change should before command output".split()  # noqa: SIM905
_LONGEST_FILLER = 2_000_000  # tokens; no model takes more


class Rebuilder:
    """Makes requests from one agent's log, as large as the provider counted them.

    What the log leaves out of the head becomes filler, and a thinking block's signature is as long as the thinking was.
    """

    def __init__(self, models: ModelTable, name: str) -> None:
        self._models, self._name = models, name
        self._fillers: dict[bool, str] = {}  # for sub-agents and for the main one

    def request(self, logged: Logged) -> Recorded:
        """Return a request. They must come in order, since each reply is part of the next."""
        model = self._models.find(logged.host, logged.sent.model)
        if logged.earlier is None:
            self._fillers.pop(logged.subagent, None)
        if logged.subagent not in self._fillers:
            self._fillers[logged.subagent] = _filler(_unlogged_tokens(logged, model))
        reply = _reply(logged)
        if model.binds_thinking and _resize_thinking(logged.reply, reply, model):
            reply = _reply(logged)
        return Recorded(
            host=logged.host,
            path=_RESPONSES_PATH if logged.wire is RESPONSES else MESSAGES_PATH,
            body=encode(_body(logged, self._fillers[logged.subagent])),
            at=logged.sent.at,
            source=f"{self._name}:{logged.line}",
            reply=reply,
            key=logged.key if logged.is_billed else None,
            subagent=logged.subagent,
            renewable=bool(logged.sent.at) and not (logged.subscription or logged.websocket or model.host.subscription),
        )


def mark_last(blocks: list[Json], lifetime: str = "") -> list[Json]:
    if not blocks or blocks[-1].get("type") in ("thinking", "redacted_thinking"):
        return blocks
    return [*blocks[:-1], blocks[-1] | {MARKER: {"type": "ephemeral"} | ({"ttl": lifetime} if lifetime else {})}]


def mark_newest(messages: list[Json], lifetime: str = "") -> list[Json]:
    return [*messages[:-1], *(last | {"content": mark_last(last["content"], lifetime)} for last in messages[-1:])]


def _body(logged: Logged, filler: str) -> Json:
    sent, turns = logged.sent, logged.reply.history()[:-1]
    body: Json = {"model": sent.model} if sent.model else {}
    if logged.wire is RESPONSES:
        items = [item for turn in turns for item in turn.blocks]
        has_tools = any(item.get("type") == "additional_tools" for item in items)
        stand_in = {} if has_tools else {"tools": [{"type": "function", "name": _STAND_IN_TOOL}]}
        return body | stand_in | {"instructions": filler, "input": items}
    tools, system = sent.head or _UNKNOWN_HEAD
    system, messages = [*system, *[{"type": "text", "text": filler}] * bool(filler)], _messages(turns)
    if sent.usage.read or sent.usage.written or not sent.usage.input:
        system, messages = mark_last(system, sent.lifetime), mark_newest(messages, sent.lifetime)
    return body | {"tools": tools, "system": system, "messages": messages}


def _messages(turns: list[Turn]) -> list[Json]:
    messages: list[Json] = []
    for turn in turns:
        for role, blocks in ((turn.role, turn.blocks), ("user", turn.results)):
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"] += blocks
            elif blocks:
                messages.append({"role": role, "content": list(blocks)})
    return messages


def _reply(logged: Logged) -> Reply:
    reply, blocks = Reply(), logged.reply.blocks
    with suppress(Unreadable, *SHAPE_ERRORS):
        logged.wire.hear({"status": "completed", "output" if logged.wire is RESPONSES else "content": blocks}, reply)
    return structs.replace(reply, model=logged.sent.model, usage=logged.sent.usage)


def _unlogged_tokens(logged: Logged, model: Model) -> float:
    """Return how many more tokens the provider counted than the log holds, before scaling for the model."""
    try:
        blocks = Route(logged.wire).read(_body(logged, "")).blocks
    except Unreadable:
        return 0
    held = sum(Estimator(model, Calibration(), Lru(len(blocks) + 1)).blocks(blocks))
    return ((logged.sent.usage.input or 0) - held) / model.tokenizer


def _filler(tokens: float) -> str:
    """Return words that are one token each. A longer filler starts like a shorter one."""
    return " ".join(random.Random(0).choices(_FILLER_WORDS, k=min(max(round(tokens), 0), _LONGEST_FILLER)))


def _resize_thinking(turn: Turn, reply: Reply, model: Model) -> bool:
    """Size a reply's thinking as the output that its text and calls leave unexplained. Return whether there is any."""
    thinking = [block for block in turn.blocks if block.get("type") == "thinking"]
    shown = count("".join([*reply.text, *(call.source for call in reply.calls.values())])) if thinking else 0
    hidden = min((reply.usage.output or 0) / model.tokenizer - shown, _LONGEST_FILLER)
    for block in thinking if hidden > 0 else ():
        ident = sha256(encode(block)).hexdigest()[:24]
        block["signature"] = ident.ljust(round(hidden / len(thinking) * SEALED_CHARS_PER_TOKEN), "=")
    return bool(thinking) and hidden > 0
