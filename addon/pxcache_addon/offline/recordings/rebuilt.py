"""Rebuilds the requests of an agent's log, with cache markers where a caching client sets them."""

import random
import re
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
_MOST_BRANCHES = 64  # that grow side by side, such as those of sub-agents
_SAMPLE_WORDS = 2000
_LONGEST_FILLER = 2_000_000  # tokens; no model takes more
# An image's base64 in either format: the start, which tells its kind and size, and the rest.
_IMAGE_DATA = re.compile(
    rb'("(?:data":"|image_url":"data:image/\w+;base64,)(?:iVBO|/9j/|R0lG|UklG)[^"]{4092})([^"]{4096,}+)'
)


def mark_last(blocks: list[Json], lifetime: str = "") -> list[Json]:
    """Return the blocks with a cache marker on the last, unless that is thinking, which takes none."""
    if not blocks or blocks[-1].get("type") in ("thinking", "redacted_thinking"):
        return blocks
    marker = {"type": "ephemeral"}
    if lifetime:
        marker["ttl"] = lifetime
    return [*blocks[:-1], blocks[-1] | {MARKER: marker}]


class _History(NamedTuple):
    """The messages of some turns. All but the last are encoded; it may still get a marker, or further blocks."""

    encoded: tuple[bytes, ...] = ()  # each is some messages, with a comma after every one
    last: Json | None = None
    lists_tools: bool = False  # Codex may send its tools as an item


class Rebuilder:
    """Makes requests from one agent's log, as large as the provider counted them.

    What the log leaves out of the head becomes filler, and a thinking block's signature is as long as the thinking was.
    A request is made from the bytes of the one that it continues, so only its new turns are encoded.
    """

    def __init__(self, models: ModelTable, name: str, *, subscription: bool = False) -> None:
        """`subscription` says that one paid for all requests, whatever the log says of each."""
        self._models = models
        self._name = name
        self._subscription = subscription
        self._fillers: dict[bool, str] = {}  # for the main agent, and for sub-agents
        self._histories: Lru[Turn, _History] = Lru(_MOST_BRANCHES)  # by the reply that followed each
        self._fields: Json = {}  # of the last request, apart from its messages
        self._encoded_fields = b""

    def request(self, logged: Logged) -> Recorded:
        """Return a request. They must come in order, since each reply is part of the next. Raises Unreadable."""
        model = self._models.find(logged.host, logged.sent.model)
        history = self._history(logged)
        if logged.earlier is None or logged.subagent not in self._fillers:
            self._fillers[logged.subagent] = _filler(_unlogged_tokens(self._body(logged, history, ""), logged, model))
        reply = _reply(logged)
        if model.binds_thinking and _resize_thinking(logged.reply, reply, model):
            reply = _reply(logged)
        subscription = self._subscription or logged.subscription or model.host.subscription
        return Recorded(
            host=logged.host,
            path=_RESPONSES_PATH if logged.wire is RESPONSES else MESSAGES_PATH,
            body=self._body(logged, history, self._fillers[logged.subagent]),
            at=logged.sent.at,
            source=f"{self._name}:{logged.line}",
            reply=reply,
            key=logged.key if logged.is_billed else None,
            subagent=logged.subagent,
            has_unseen_change=_has_unseen_change(logged),
            subscription=subscription,
            betas=logged.betas,
            renewable=bool(logged.sent.at) and not (subscription or logged.websocket or logged.is_on_bedrock),
            model=logged.sent.model,
        )

    def _history(self, logged: Logged) -> _History:
        """Return all that precedes a reply, starting from what preceded the latest reply among that."""
        new_turns = []
        earlier = None
        turn = logged.reply.parent
        while turn and earlier is None:
            new_turns.append(turn)
            earlier = self._histories.get(turn)
            turn = turn.parent
        history = earlier or _History()
        messages = [history.last] if history.last else []
        for turn in reversed(new_turns):
            if logged.wire is RESPONSES:
                messages += turn.blocks
            else:
                _add_as_messages(turn, messages)
        if messages:
            encoded = b"".join([_encoded(message) + b"," for message in messages[:-1]])
            lists_tools = history.lists_tools or any(item.get("type") == "additional_tools" for item in messages)
            history = _History((*history.encoded, encoded), messages[-1], lists_tools)
        self._histories.put(logged.reply, history)
        return history

    def _body(self, logged: Logged, history: _History, filler: str) -> bytes:
        sent = logged.sent
        fields: Json = {"model": sent.model} if sent.model else {}
        last = history.last
        if logged.wire is RESPONSES:
            fields["instructions"] = filler
            if not history.lists_tools:
                fields["tools"] = [{"type": "function", "name": _STAND_IN_TOOL}]
        else:
            tools, system = sent.head or _UNKNOWN_HEAD
            if filler:
                system = [*system, {"type": "text", "text": filler}]
            if sent.usage.read or sent.usage.written or not sent.usage.input:  # so the client set markers, or may have
                system = mark_last(system, sent.lifetime)
                last = last and last | {"content": mark_last(last["content"], sent.lifetime)}
            fields |= {"tools": tools, "system": system}
        if logged.threaded:  # A thread is billed as its whole requests would be, but rules out some changes.
            fields["thread"] = {"type": "create"}
        if fields != self._fields:
            self._encoded_fields = as_bytes(fields).removeprefix(b"{")
            self._fields = fields
        opening = b'{"%b":[' % logged.wire.messages_key.encode()
        return b"".join([opening, *history.encoded, _encoded(last) if last else b"", b"],", self._encoded_fields])


def _encoded(message: Json) -> bytes:
    """Return a message with a digest in place of most of each image's data.

    An image is billed by its width and height, and its megabytes would be copied with every later request.
    """
    return _IMAGE_DATA.sub(lambda image: image[1] + sha256(image[2]).hexdigest().encode(), as_bytes(message))


def _add_as_messages(turn: Turn, messages: list[Json]) -> None:
    """Add a turn to a list of messages. Blocks of one role in a row share a message."""
    for role, blocks in (turn.role, turn.blocks), ("user", turn.results):
        if messages and messages[-1]["role"] == role:
            messages[-1] = {"role": role, "content": messages[-1]["content"] + blocks}
        elif blocks:
            messages.append({"role": role, "content": blocks})


def _has_unseen_change(logged: Logged) -> bool:
    """Return whether the log tells of a change since the earlier request that the rebuilt requests do not have."""
    sent = logged.sent
    earlier = logged.earlier
    if earlier is None:
        return False
    if logged.diagnosis == "messages_changed" or sent.changed_settings(earlier):
        return True
    if sent.head and earlier.head and sent.head != earlier.head:
        return False
    return logged.diagnosis.endswith("_changed") or (sent.version != earlier.version and not sent.head)


def _reply(logged: Logged) -> Reply:
    reply = Reply()
    field = "output" if logged.wire is RESPONSES else "content"
    with suppress(Unreadable, *SHAPE_ERRORS):
        logged.wire.read_event({"status": "completed", field: logged.reply.blocks}, reply)
    return structs.replace(reply, model=logged.sent.model, usage=logged.sent.usage)


def _unlogged_tokens(body: bytes, logged: Logged, model: Model) -> float:
    """Return how many more tokens the provider counted than the log holds, before scaling for the model."""
    try:
        blocks = Route(logged.wire).read(parse(body).value).blocks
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


def _resize_thinking(turn: Turn, reply: Reply, model: Model) -> bool:
    """Make the signatures of a reply's thinking as large as the output that its text and calls leave unexplained.

    Return whether any has changed.
    """
    thinking = [block for block in turn.blocks if block.get("type") == "thinking"]
    if not thinking:
        return False
    shown = estimate("".join([*reply.text, *(call.source for call in reply.calls.values())]))
    hidden = min((reply.usage.output or 0) / model.tokenizer - shown, _LONGEST_FILLER)
    if hidden <= 0:
        return False
    for block in thinking:
        ident = sha256(as_bytes(block)).hexdigest()[:24]
        block["signature"] = ident.ljust(round(hidden / len(thinking) * SEALED_CHARS_PER_TOKEN), "=")
    return True
