"""Reads a conversation of opencode 1 or 2: a header, and then its messages in order.

A reply's part holds a tool's call together with its result. In opencode 1 a reply may take several requests, each
ended by a part with its usage, and the reply's own counts are only those of the last. In opencode 2 each request has a
message of its own, the role is called `type`, and the parts are called `content`.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from pxcache_addon.offline.fields import Tokens, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn
from pxcache_core.formats.fields import dig, objects
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Usage

HEADER = "opencode-session"  # the type that the loaders give a conversation's first entry
STEP_END = "step-finish"

_WITH_PLANS = ("anthropic", "openai")  # opencode prices these providers' replies at 0 under a subscription's login
_BILLED = ("assistant", "compaction")
_CENT = 0.01


class _CacheCounts(Struct):
    read: Tokens = 0
    write: Tokens = 0


class _OpencodeCounts(Struct):
    input: Tokens = 0
    output: Tokens = 0
    reasoning: Tokens = 0
    total: Tokens = 0
    cache: _CacheCounts | None = None


class _ToolState(Struct):
    status: Any = None
    input: Any = None
    output: Any = None
    content: Any = None
    error: Any = None


class _OpencodePart(Struct):
    type: str
    id: Any = None
    text: Any = None
    ignored: Any = False
    metadata: Any = None
    native: Any = None
    tool: Any = None
    name: Any = None
    call_id: Any = field(default=None, name="callID")
    state: _ToolState = field(default_factory=_ToolState)
    tokens: _OpencodeCounts | None = None
    stored: Any = None  # when the database got it


class _OpencodeMessage(Struct, rename={"provider": "providerID", "model_id": "modelID", "parent": "parentID"}):
    """A message of either version, or the header."""

    id: Any = None
    role: str | None = None
    type: str | None = None
    parent: Any = None
    directory: str | None = None
    path: Any = None
    provider: str | None = None
    model_id: str | None = None
    model: Any = None
    variant: str | None = None
    time: Any = None
    tokens: _OpencodeCounts | None = None
    cost: Any = None
    summary: Any = None  # true for a reply that is a summary, and the summary itself in a compaction
    text: Any = None
    status: Any = None
    parts: list[_OpencodePart] = []
    content: list[_OpencodePart] = []

    @property
    def kind(self) -> str | None:
        return self.role or self.type


class _Step(NamedTuple):
    """One request of a reply."""

    parts: list[_OpencodePart]
    usage: Usage
    at: float | None


class Opencode(Reader):
    agent = "opencode"
    decoder = msgspec.json.Decoder(dict)

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._position = Position()
        self._header = _OpencodeMessage()
        self._model = _OpencodeMessage()  # the last message that named a model
        self._names: Counter[str] = Counter()
        self._usd = 0.0  # of the messages so far, by opencode's own prices

    @staticmethod
    def writes(entry: Json) -> bool:
        """Return whether such an entry shows that a log is opencode's."""
        return entry.get("type") == HEADER

    @staticmethod
    def entries_in(document: Json) -> list[Any] | None:
        """Return the entries of an export of either version, or None if the document is something else."""
        info = document.get("info")
        if not isinstance(info, dict):
            return None
        directory = info.get("directory") or dig(info, "location", "directory")
        return [info | {"type": HEADER, "directory": directory}, *map(_flattened, document["messages"])]

    def accounts_for(self, entry: Json) -> bool:
        kind = entry.get("role") or entry.get("type")
        holders = [entry, *(part for part in objects(entry.get("parts")) if part.get("type") == STEP_END)]
        return kind == HEADER or (kind in _BILLED and any(dig(one, "tokens", "input") is not None for one in holders))

    def unaccounted(self) -> str | None:
        """Tell of a total that the messages do not explain. A title is always in it, and costs far less than a cent."""
        missing = _dollars(self._header.cost) - self._usd
        if missing < _CENT:
            return None
        return f"opencode's own total is ${missing:,.2f} above that of its messages, as after an undo; that is left out"

    def read(self, entry: Json, line: int) -> Iterator[Logged]:
        message = msgspec.convert(entry, _OpencodeMessage)
        if message.kind == "user":
            self._position = replace(self._position, new_prompt=True)
        if message.kind == HEADER:
            self._header = message
        elif message.kind in _BILLED:
            yield from self._read_reply(message, line)
        elif blocks := self._blocks([_OpencodePart("text", text=message.text), *message.parts]):
            self._position = replace(self._position, turn=Turn(self._position.turn, "user", blocks))

    def _read_reply(self, message: _OpencodeMessage, line: int) -> Iterator[Logged]:
        self._usd += _dollars(message.cost)
        if message.model_id or message.model:
            self._model = message
        blocks: list[Json] = []
        for step in _steps(message):
            blocks = self._blocks(step.parts)
            turn = self.turn_after(self._position.turn, "assistant", blocks)
            turn.results = [_result(part) for part in step.parts if part.type == "tool" and self.keeps_text]
            if step.usage.input or step.usage.output:
                logged = self._request(message, step, turn, line)
                yield logged
                self._position = Position(sent=logged.sent)
            self._position = replace(self._position, turn=turn)
        if message.summary:
            self._position = Position(Turn(None, "user", blocks), self._position.sent, compacted=True)

    def _request(self, message: _OpencodeMessage, step: _Step, turn: Turn, line: int) -> Logged:
        named = self._model
        provider = str(named.provider or dig(named.model, "providerID") or "")
        model = str(named.model_id or dig(named.model, "id") or "")
        effort = str(named.variant or dig(named.model, "variant") or "")
        logged = Logged(
            id=self._name_of(message, step.usage),
            sent=Sent(step.at, model, effort="" if effort == "default" else effort),
            earlier=self._position.sent,
            reply=turn,
            conversation=str(self._header.id or ""),
            project=str(dig(message.path, "cwd") or self._header.directory or ""),
            line=line,
            provider=provider,
            compacted=self._position.compacted or bool(message.summary),
            new_prompt=self._position.new_prompt,
            subagent=bool(self._header.parent),
            subscription=message.cost == 0 and provider in _WITH_PLANS,
        )
        logged.set_usage(step.usage)
        return logged

    def _name_of(self, message: _OpencodeMessage, usage: Usage) -> str:
        """Return an id that the copies of a request share. A fork gives its copies new ids, but keeps their times."""
        origin = dig(message.time, "created") or message.id
        name = f"{origin} {usage.fresh} {usage.read} {usage.written} {usage.output}"
        self._names[name] += 1
        return f"{name} {self._names[name]}"

    def _blocks(self, parts: list[_OpencodePart]) -> list[Json]:
        return [block for part in parts for block in _blocks(part)] if self.keeps_text else []


def _flattened(message: Any) -> Any:
    """Return a message of an export with its parts among its own fields, where opencode 1 has them side by side."""
    if isinstance(dig(message, "info"), dict):
        return message["info"] | {"type": "message", "parts": message.get("parts") or []}
    return message


def _dollars(cost: Any) -> float:
    return cost if isinstance(cost, int | float) else 0.0


def _steps(message: _OpencodeMessage) -> list[_Step]:
    """Return the requests that a reply took. Each began when the one before it ended, if that time is known."""
    created = seconds(dig(message.time, "created"))
    at = created
    parts = message.parts or message.content or [_OpencodePart("text", text=message.summary)]
    steps = []
    start = 0
    for end, part in enumerate(parts, 1):
        if part.type == STEP_END:
            steps.append(_Step(parts[start:end], _usage(part.tokens), at))
            start = end
            at = seconds(part.stored) or at
    own = _usage(message.tokens)
    if not steps or (len(steps) == 1 and own.input):
        return [_Step(parts, own, created)]
    steps[-1].parts.extend(parts[start:])  # such as a step that was broken off
    return steps


def _usage(tokens: _OpencodeCounts | None) -> Usage:
    tokens = tokens or _OpencodeCounts()
    cache = tokens.cache or _CacheCounts()
    read = cache.read or 0
    written = cache.write or 0
    size = (tokens.input or 0) + read + written
    output = tokens.output or 0
    if tokens.total != size + output:  # Some versions count the reasoning within the output.
        output += tokens.reasoning or 0
    return Usage.of_total(size, read, written, {}, output)


def _blocks(part: _OpencodePart) -> list[Json]:
    """Return a part as content of the Messages format, leaving out a call's result."""
    match part.type:
        case "text" if part.text and isinstance(part.text, str) and not part.ignored:
            return [{"type": "text", "text": part.text}]
        case "reasoning":
            signature = dig(part.metadata or part.native, "anthropic", "signature") or dig(part.native, "signature")
            return [{"type": "thinking", "thinking": part.text, "signature": signature}]
        case "tool":
            call = {"id": part.call_id or part.id, "name": part.tool or part.name, "input": part.state.input or {}}
            return [{"type": "tool_use", **call}]
    return []


def _result(part: _OpencodePart) -> Json:
    state = part.state
    texts = "\n".join(str(item.get("text") or "") for item in objects(state.content))
    content = state.output or texts or dig(state.error, "message") or state.error or ""
    has_failed = state.status != "completed"
    return {"type": "tool_result", "tool_use_id": part.call_id or part.id, "content": content, "is_error": has_failed}
