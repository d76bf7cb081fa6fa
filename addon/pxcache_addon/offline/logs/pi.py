"""Reads a pi session.

A session is a tree: each entry names the one before it in `parentId`, or in the oldest version simply follows it. The
file of a fork opens with a copy of its parent's entries.

Besides replies, pi logs usage for keeping its cache warm, for summaries, and for tools that call a model.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field
from msgspec.structs import astuple, replace

from pxcache_addon.offline.fields import Malformed, Tokens, as_blocks, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Usage

_BILLED = ("message", "usage", "compaction", "branch_summary")
_UNSENT = ("error", "aborted")  # pi leaves a reply that stopped for these reasons out of later requests


class _PiCounts(Struct, rename="camel", gc=False):
    input: Tokens = 0
    cache_read: Tokens = 0
    cache_write: Tokens = 0
    cache_write_hour: Tokens = field(default=0, name="cacheWrite1h")
    output: Tokens = 0


class _PiText(Struct, rename="camel", gc=False):
    """The fields that a message shares with the entries that hold text themselves, such as a compaction."""

    role: str | None = None
    content: Raw = Raw()
    summary: Raw = Raw()
    output: Raw = Raw()
    tool_call_id: str | None = None
    is_error: Any = False
    exclude_from_context: Any = False
    timestamp: Any = None
    model: str | None = None
    provider: str | None = None
    usage: _PiCounts | None = None


class _PiMessage(_PiText, gc=False):
    stop_reason: Any = None


class _PiEntry(_PiText, gc=False):
    type: Any = None
    id: str | None = None
    parent_id: str | UnsetType | None = UNSET  # null starts a new root
    cwd: str | None = None
    message: _PiMessage | str | None = None
    kind: Any = None  # of a usage entry
    model_id: str | None = None
    thinking_level: str | None = None
    first_kept_entry_id: str | None = None


class Pi(Reader):
    agent = "pi"
    decoder = msgspec.json.Decoder(_PiEntry)

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._positions: dict[str, Position] = {}  # after each entry
        self._latest = Position()
        self._session = _PiEntry()
        self._effort = ""
        self._model = ""  # the one in use, which the entry of a summary does not name
        self._provider = ""
        self._last_asked: Turn | None = None  # the newest turn of the last request, which is what pi keeps warm

    @staticmethod
    def writes(entry: Json) -> bool:
        """Return whether such an entry shows that a log is pi's."""
        return (entry["type"] == "session" and "cwd" in entry) or (entry["type"] == "message" and "message" in entry)

    def accounts_for(self, entry: _PiEntry) -> bool:
        return entry.type in _BILLED and any(astuple(_billed_part(entry).usage or _PiCounts()))

    def read(self, entry: _PiEntry, line: int) -> Iterator[Logged]:
        if entry.type == "session":
            self._session = entry
            return
        position = self._parent(entry)
        billed = _billed_part(entry)
        if billed.usage and billed.role != "assistant" and entry.type in _BILLED:
            logged = self._other_request(position, entry, line)
            if logged.is_billed:
                yield logged
            if logged.earlier:
                position = replace(position, sent=logged.sent)
        match entry.type, entry.message:
            case "message", _PiMessage(role="assistant") as message:
                self._model = message.model or ""
                self._provider = message.provider or ""
                self._last_asked = position.turn
                logged = self._request(position, entry, self._blocks(message), line)
                if logged.is_billed:
                    yield logged
                    position = Position(position.turn, logged.sent)
                if message.stop_reason not in _UNSENT:
                    position = replace(position, turn=logged.reply)
            case "message", _PiMessage(role=str()) as message:
                position = self._after_user(position, message)
                if message.role == "user":
                    position = replace(position, new_prompt=True)
            case "message", _:
                raise Malformed('"message" must be an object with a "role"')
            case (("custom_message" | "branch_summary"), _):
                position = self._after_user(position, entry)
            case "compaction", _:
                position = self._after_compaction(position, entry)
            case "model_change", _:
                self._model = entry.model_id or ""
                self._provider = entry.provider or ""
            case "thinking_level_change", _:
                self._effort = entry.thinking_level or ""
        self._positions[entry.id or ""] = position
        self._latest = position

    def _parent(self, entry: _PiEntry) -> Position:
        if entry.parent_id in (None, ""):
            return Position()
        return self._positions.get(entry.parent_id or "", self._latest)

    def _other_request(self, position: Position, entry: _PiEntry, line: int) -> Logged:
        """Return a request whose reply does not join the conversation.

        A warming sends the last request again. Any other has a prompt of its own, as a sub-agent's has.
        """
        if entry.kind == "cache_warm":
            return self._request(Position(self._last_asked, position.sent), entry, [], line)
        prompt = Turn(None, "user", [{"type": "text", "text": f"{entry.type} {entry.id}"}])
        return replace(self._request(Position(prompt), entry, [], line), subagent=True)

    def _request(self, position: Position, entry: _PiEntry, blocks: list[Json], line: int) -> Logged:
        message = _billed_part(entry)
        fresh, read, written, for_an_hour, output = (count or 0 for count in astuple(message.usage or _PiCounts()))
        lifetimes = {"1h": for_an_hour, "5m": written - for_an_hour} if for_an_hour else {}
        at = seconds(message.timestamp or entry.timestamp)
        logged = Logged(
            id=f"pi {entry.id} {at} {fresh} {read} {written}",
            sent=Sent(at, message.model or self._model, effort=self._effort),
            earlier=position.sent,
            reply=self.turn_after(position.turn, "assistant", blocks),
            conversation=self._session.id or "",
            project=self._session.cwd or "",
            line=line,
            provider=message.provider or self._provider,
            compacted=position.compacted,
            new_prompt=position.new_prompt,
        )
        logged.set_usage(Usage.of_total(fresh + read + written, read, written, lifetimes, output))
        return logged

    def _after_user(self, position: Position, message: _PiText) -> Position:
        blocks = self._blocks(message)
        if not blocks or message.exclude_from_context:
            return position
        return replace(position, turn=Turn(position.turn, "user", blocks))

    def _after_compaction(self, position: Position, entry: _PiEntry) -> Position:
        """Return the position that has the summary in place of all turns before the first that is kept."""
        first = self._positions.get(entry.first_kept_entry_id or "", Position()).turn
        turn = Turn(None, "user", self._blocks(entry))
        if position.turn:
            for kept in position.turn.since(first):
                turn = replace(kept, parent=turn)
        return Position(turn, position.sent, compacted=True)

    def _blocks(self, message: _PiText) -> list[Json]:
        if not self.keeps_text:
            return []
        content = self.text_of(message.content) or self.text_of(message.summary) or self.text_of(message.output)
        blocks = [_in_messages_format(block) for block in as_blocks(content or [])]
        if message.role != "toolResult":
            return blocks
        result = {"tool_use_id": message.tool_call_id, "content": blocks, "is_error": bool(message.is_error)}
        return [{"type": "tool_result", **result}]


def _billed_part(entry: _PiEntry) -> _PiText:
    """Return the part of an entry that has its usage, if it has any: its message, or else the entry itself."""
    return entry.message if isinstance(entry.message, _PiMessage) else entry


def _in_messages_format(block: Json) -> Json:
    match block.get("type"):
        case "toolCall":
            call = {"id": block.get("id"), "name": block.get("name"), "input": block.get("arguments") or {}}
            return {"type": "tool_use", **call}
        case "thinking":
            return {"type": "thinking", "thinking": block.get("thinking"), "signature": block.get("thinkingSignature")}
        case "image":
            source = {"type": "base64", "media_type": block.get("mimeType"), "data": block.get("data")}
            return {"type": "image", "source": source}
    return {"type": "text", "text": block.get("text") or ""}
