"""Rebuilds the requests of an agent's log, with cache markers where a caching client sets them.

Each block is encoded once, and a body is made by joining those pieces. So a request costs time only for what it adds,
and it begins with the same bytes as the request before it, just as a real client's does.
"""

import random
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from msgspec import structs

from pxcache_addon.offline.fields import MARKER
from pxcache_addon.offline.logs.logged import Head, Logged, Turn
from pxcache_addon.offline.recordings.recorded import Recorded
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.costs.tokens import SEALED_CHARS_PER_TOKEN, Calibration, Estimator, estimate
from pxcache_core.formats import RESPONSES, SHAPE_ERRORS, Route
from pxcache_core.formats.linking import link
from pxcache_core.prompt.jsonio import Json, Unreadable, as_bytes, parse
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


def join_body(head: Json, name: str, pieces: Iterable[bytes]) -> bytes:
    """Return a body with the members of `head`, and then the list `name`, whose encoded items the pieces make up."""
    opening = as_bytes(head | {name: []}).removesuffix(b"]}")
    return b"".join([opening, *pieces, b"]}"])


class _Piece(NamedTuple):
    """A block in a history."""

    role: str
    lead: bytes  # the JSON between it and the block before
    block: Json


class _EncodedHistory:
    """The turns of one agent's last request, as the pieces of its list of messages or of input items."""

    def __init__(self, *, has_messages: bool) -> None:
        self._has_messages = has_messages
        self._ends: dict[Turn, int] = {}  # how many pieces there are up to each turn's end, oldest turn first
        self._pieces: list[_Piece] = []
        self._encoded: list[bytes] = []
        self._first_with_tools: int | None = None

    @property
    def lists_tools(self) -> bool:
        """Whether one of its items defines tools, as Codex's may."""
        return self._first_with_tools is not None and self._first_with_tools < len(self._pieces)

    def move_to(self, newest: Turn | None) -> None:
        """Make this the history that ends with `newest`. The turns that it shares with that are kept."""
        new_turns = []
        shared = newest
        while shared and shared not in self._ends:
            new_turns.append(shared)
            shared = shared.parent
        while self._ends and next(reversed(self._ends)) is not shared:
            self._ends.popitem()
        kept = self._ends[shared] if shared else 0
        del self._pieces[kept:]
        del self._encoded[kept:]
        if not self.lists_tools:
            self._first_with_tools = None
        for turn in reversed(new_turns):
            for block in turn.blocks:
                self._append(turn.role, block)
            for block in turn.results:
                self._append("user", block)
            self._ends[turn] = len(self._pieces)

    def items(self) -> list[bytes]:
        """Return the pieces of a Responses request's input."""
        return self._encoded

    def messages(self, marker_lifetime: str | None) -> list[bytes]:
        """Return the pieces of a Messages request's messages. Given a lifetime, the last block gets a cache marker."""
        if not self._pieces:
            return []
        _, lead, block = self._pieces[-1]
        if marker_lifetime is not None:
            [block] = mark_last([block], marker_lifetime)
        return [*self._encoded[:-1], lead, as_bytes(block), b"]}"]

    def _append(self, role: str, block: Json) -> None:
        if block.get("type") == "additional_tools" and self._first_with_tools is None:
            self._first_with_tools = len(self._pieces)
        lead = self._lead(role)
        self._pieces.append(_Piece(role, lead, block))
        self._encoded.append(lead + as_bytes(block))

    def _lead(self, role: str) -> bytes:
        """Return the JSON ahead of a new block. Blocks of one role in a row share a message."""
        new_message = as_bytes({"role": role, "content": []}).removesuffix(b"]}")
        if not self._has_messages:
            return b"," if self._pieces else b""
        if not self._pieces:
            return new_message
        if self._pieces[-1].role != role:
            return b"]}," + new_message
        return b","


class Rebuilder:
    """Makes requests from one agent's log, as large as the provider counted them.

    What the log leaves out of the head becomes filler, and a thinking block's signature is as long as the thinking was.
    """

    def __init__(self, models: ModelTable, name: str) -> None:
        self._models = models
        self._name = name
        # Both are kept apart for the main agent and for sub-agents.
        self._histories: dict[bool, _EncodedHistory] = {}
        self._fillers: dict[bool, str] = {}

    def request(self, logged: Logged) -> Recorded:
        """Return a request. They must come in order, since each reply is part of the next."""
        model = self._models.find(logged.host, logged.sent.model)
        if logged.subagent not in self._histories:
            self._histories[logged.subagent] = _EncodedHistory(has_messages=logged.wire is not RESPONSES)
        history = self._histories[logged.subagent]
        history.move_to(logged.reply.parent)
        if logged.earlier is None or logged.subagent not in self._fillers:
            self._fillers[logged.subagent] = _filler(_unlogged_tokens(logged, history, model))
        if model.binds_thinking:
            _resize_thinking(logged, model)
        is_on_a_key = not (logged.subscription or model.host.subscription)
        return Recorded(
            host=logged.host,
            path=_RESPONSES_PATH if logged.wire is RESPONSES else MESSAGES_PATH,
            body=_body(logged, history, self._fillers[logged.subagent]),
            at=logged.sent.at,
            source=f"{self._name}:{logged.line}",
            reply=_reply(logged),
            key=logged.key if logged.is_billed else None,
            subagent=logged.subagent,
            renewable=bool(logged.sent.at) and is_on_a_key and not logged.websocket,
            model=logged.sent.model,
        )


def _body(logged: Logged, history: _EncodedHistory, filler: str) -> bytes:
    sent = logged.sent
    head: Json = {"model": sent.model} if sent.model else {}
    if logged.wire is RESPONSES:
        if not history.lists_tools:
            head["tools"] = [{"type": "function", "name": _STAND_IN_TOOL}]
        return join_body(head | {"instructions": filler}, "input", history.items())
    tools, system = sent.head or _UNKNOWN_HEAD
    if filler:
        system = [*system, {"type": "text", "text": filler}]
    marker_lifetime = None
    if sent.usage.read or sent.usage.written or not sent.usage.input:  # so the client did set markers, or may have
        marker_lifetime = sent.lifetime
        system = mark_last(system, sent.lifetime)
    return join_body(head | {"tools": tools, "system": system}, "messages", history.messages(marker_lifetime))


def _reply(logged: Logged) -> Reply:
    reply = Reply()
    field = "output" if logged.wire is RESPONSES else "content"
    with suppress(Unreadable, *SHAPE_ERRORS):
        logged.wire.read_event({"status": "completed", field: logged.reply.blocks}, reply)
    return structs.replace(reply, model=logged.sent.model, usage=logged.sent.usage)


def _unlogged_tokens(logged: Logged, history: _EncodedHistory, model: Model) -> float:
    """Return how many more tokens the provider counted than the log holds, before scaling for the model."""
    try:
        blocks = Route(logged.wire).read(parse(_body(logged, history, "")).value).blocks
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
