"""Reads a chat of Gemini CLI.

Early versions wrote one JSON document: a header with the list `messages`. Later ones write the header and each message
on a line of its own, and write a message again, under the same id, whenever it gains calls or their results. The other
lines edit the history: `$rewindTo` cuts it short, `$set` may replace it, and `$patch` changes or removes messages. A
reply that leaves the history was billed all the same.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from pxcache_addon.offline.fields import Tokens, as_blocks, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn, unique_id
from pxcache_core.diagnostics.miss_facts import Occurred, Occurrence
from pxcache_core.formats import GEMINI
from pxcache_core.formats.fields import dig
from pxcache_core.prompt.jsonio import Json, spelled
from pxcache_core.prompt.usage import Reply, Usage

_ROLES = {"user": "user", "gemini": "assistant"}  # The other types of message are only shown on the screen.
_UNTYPED_KEYS = {"projectHash", "$set", "$patch", "$rewindTo"}


class _GeminiCounts(Struct, gc=False):
    input: Tokens = 0  # with the cached tokens
    cached: Tokens = 0
    output: Tokens = 0
    thoughts: Tokens = 0
    tool: Tokens = 0


class _GeminiMessage(Struct, rename="camel", gc=False):
    id: str | None = None
    type: str | None = None
    timestamp: Any = None
    model: str | None = None
    tokens: _GeminiCounts | None = None
    content: Raw = Raw()
    tool_calls: Raw = Raw()


class _Replacement(Struct, rename="camel"):
    messages: list[_GeminiMessage] | None = None
    session_id: Any = None  # is set again when a chat is resumed


class _Patch(_GeminiMessage):
    """Changes to the history. A patch of a single message has that message's fields itself."""

    updates: list[_GeminiMessage] = []
    remove_ids: list[str] = []
    order_ids: list[str] = []


class _GeminiEntry(_GeminiMessage, gc=False):
    session_id: str | None = None
    kind: Any = None
    replacement: _Replacement | None = field(default=None, name="$set")
    patch: _Patch | None = field(default=None, name="$patch")
    rewind_to: str | None = field(default=None, name="$rewindTo")


class _Kept(Struct):
    """A message of the history, with its text decoded."""

    role: str
    parts: list[Json]
    calls: list[Json]
    sent: Sent | None = None  # the request that it answered


class GeminiCli(Reader):
    agent = "Gemini CLI"
    decoder = msgspec.json.Decoder(_GeminiEntry)

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._header = _GeminiEntry()
        self._history: dict[str, _Kept] = {}
        self._turns: list[Turn] = []  # for the start of the history, as far as it has been needed since the last edit
        self._counted: set[str] = set()
        self._waiting: tuple[_GeminiMessage, int] | None = None  # a reply that may be written again, and its line
        self._position = Position()  # without its turn, since the history can be edited

    @staticmethod
    def writes(entry: Json) -> bool:
        """Return whether such an entry shows that a log is Gemini CLI's."""
        if "type" in entry:
            return bool(entry["type"] == "gemini")
        return not _UNTYPED_KEYS.isdisjoint(entry) or entry.keys() >= {"sessionId", "startTime"}

    @staticmethod
    def entries_in(document: Json) -> list[Any] | None:
        """Return the entries of a chat that is one JSON document, or None if the document is something else."""
        if "type" in document or not document.keys() & {"sessionId", "projectHash"}:
            return None
        return [{"projectHash": ""} | document | {"messages": None}, *document["messages"]]

    def accounts_for(self, entry: _GeminiEntry) -> bool:
        if entry.replacement and entry.replacement.messages:
            return True
        return bool(entry.type == "gemini" and entry.tokens and entry.tokens.input)

    def read(self, entry: _GeminiEntry, line: int) -> Iterator[Logged]:
        if entry.session_id and not entry.type:
            self._header = entry
        elif entry.replacement and entry.replacement.messages is not None:
            yield from self._replace(entry.replacement.messages, line)
        elif entry.replacement and entry.replacement.session_id:
            yield from self.close()
            self._position = self._position.after([Occurred(Occurrence.RESUME)])
        elif entry.patch:
            yield from self.close()
            self._patch(entry.patch)
        elif entry.rewind_to:
            yield from self.close()
            self._rewind(entry.rewind_to)
        else:
            yield from self._add(entry, line)

    def close(self) -> Iterator[Logged]:
        waiting = self._waiting
        self._waiting = None
        if waiting:
            yield self._request(*waiting)

    def _add(self, message: _GeminiMessage, line: int) -> Iterator[Logged]:
        if message.type not in _ROLES:
            return
        message = replace(message, id=message.id or f"line {line}", timestamp=seconds(message.timestamp))
        name = str(message.id)
        if self._waiting and self._waiting[0].id != name:
            yield from self.close()
        kept = _Kept(_ROLES[message.type or ""], _parts(self.text_of(message.content)), self._calls(message))
        if name in self._history:
            kept.sent = self._history[name].sent
            if not self._waiting:
                self._turns = []
        elif message.type == "user" and b'"functionResponse"' not in bytes(message.content):
            self._position = replace(self._position, new_prompt=True)
        self._history[name] = kept
        if message.type == "gemini" and message.tokens and name not in self._counted:
            self._waiting = message, line

    def _replace(self, messages: list[_GeminiMessage], line: int) -> Iterator[Logged]:
        yield from self.close()
        names = [message.id or "" for message in messages]
        self._remove(list(self._history.keys() - names))
        for message in messages:
            yield from self._add(message, line)
        yield from self.close()
        self._move_to_end(names)

    def _patch(self, patch: _Patch) -> None:
        for update in (patch, *patch.updates):
            kept = self._history.get(update.id or "")
            if kept is None:
                continue
            if update.content:
                kept.parts = _parts(self.text_of(update.content))
            changes = {str(call.get("id")): call for call in self._calls(update)}
            kept.calls = [call | changes.get(str(call.get("id")), {}) for call in kept.calls]
        self._remove(patch.remove_ids)
        self._move_to_end(patch.order_ids)

    def _remove(self, names: list[str]) -> None:
        """Take messages out of the history. Replies leave it in this way when a summary takes their place."""
        for name in names:
            kept = self._history.pop(name, None)
            if kept and kept.sent:
                self._position = replace(self._position, compacted=True)

    def _move_to_end(self, names: list[str]) -> None:
        for name in names:
            if name in self._history:
                self._history[name] = self._history.pop(name)
        self._turns = []

    def _rewind(self, first_removed: str) -> None:
        while self._history and self._history.popitem()[0] != first_removed:
            pass
        del self._turns[len(self._history) :]
        sent = next((kept.sent for kept in reversed(self._history.values()) if kept.sent), None)
        self._position = replace(self._position, sent=sent)

    def _request(self, message: _GeminiMessage, line: int) -> Logged:
        name = str(message.id)
        position = self._position
        logged = Logged(
            id=unique_id(name, f"{self._header.session_id} {message.timestamp}"),
            sent=Sent(message.timestamp, message.model or ""),
            earlier=position.sent,
            reply=self._turn_of(name),
            conversation=self._header.session_id or "",
            project="",  # Only the log's folder tells it.
            line=line,
            compacted=position.compacted,
            subagent=self._header.kind == "subagent",
            new_prompt=position.new_prompt,
            occurred=position.occurred,
        )
        logged.set_usage(_usage(message.tokens or _GeminiCounts()))
        self._counted.add(name)
        self._history[name].sent = logged.sent
        self._position = Position(sent=logged.sent)
        return logged

    def _turn_of(self, name: str) -> Turn:
        """Return a message as a turn that follows the history before it."""
        if not self.keeps_text:
            return Turn(None, "assistant", [])
        place = list(self._history).index(name)
        for kept in list(self._history.values())[len(self._turns) : place + 1]:
            self._turns.append(_as_turn(kept, self._turns[-1] if self._turns else None))
        return self._turns[place]

    def _calls(self, message: _GeminiMessage) -> list[Json]:
        return as_blocks(self.text_of(message.tool_calls) or [], "toolCalls")


def _usage(tokens: _GeminiCounts) -> Usage:
    """Return the usage that the Gemini API reports with these counts."""
    reported = {
        "promptTokenCount": tokens.input,
        "cachedContentTokenCount": tokens.cached,
        "candidatesTokenCount": tokens.output,
        "thoughtsTokenCount": tokens.thoughts,
        "toolUsePromptTokenCount": tokens.tool,
    }
    reply = Reply()
    GEMINI.read_event({"usageMetadata": reported}, reply)
    return reply.usage


def _parts(content: Any) -> list[Json]:
    """Return content as a list of parts. It may be a text, a part, or a list of either."""
    items = content if isinstance(content, list) else [content]
    return [{"text": item} if isinstance(item, str) else item for item in items if isinstance(item, str | dict)]


def _as_turn(kept: _Kept, parent: Turn | None) -> Turn:
    """Return a message in the Messages format.

    A call and its result may be logged twice: in the reply's `toolCalls`, and as parts. The parts are what was sent.
    """
    parts = kept.parts
    if not any("functionCall" in part for part in parts):
        parts = [*parts, *({"functionCall": call} for call in kept.calls)]
    blocks = [block for part in parts for block in _blocks(part)]
    if parent:
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        parent.results = [result for result in parent.results if result["tool_use_id"] not in answered]
    return Turn(parent, kept.role, blocks, [_result_of(call) for call in kept.calls])


def _blocks(part: Json) -> list[Json]:
    """Return a part as content of the Messages format. Thoughts are not sent back."""
    match part:
        case {"functionCall": dict(call)}:
            use = {"id": call.get("id"), "name": call.get("name"), "input": call.get("args") or {}}
            return [{"type": "tool_use", **use}]
        case {"functionResponse": dict(answer)}:
            return [_result(answer.get("id"), answer.get("response"))]
        case {"inlineData": {"mimeType": str(kind), "data": data}} if kind.startswith("image/"):
            return [{"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}]
        case {"text": str(text)} if text and not part.get("thought"):
            return [{"type": "text", "text": text}]
    return []


def _result_of(call: Json) -> Json:
    """Return the result that is logged with a call. It may list those of the reply's other calls too."""
    for part in _parts(call.get("result")):
        if dig(part, "functionResponse", "id") in (call.get("id"), None):
            return _result(call.get("id"), dig(part, "functionResponse", "response") or {"output": part.get("text")})
    return _result(call.get("id"), {"error": "The call did not finish."})


def _result(call_id: Any, response: Any) -> Json:
    error = dig(response, "error")
    text = spelled(dig(response, "output") or error or response)
    return {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": bool(error)}
