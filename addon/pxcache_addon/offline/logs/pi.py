"""Reads a pi session.

A session is a tree: each entry names the one before it in `parentId`, or in the oldest version simply follows it. The
file of a fork opens with a copy of its parent's entries.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from pxcache_addon.offline.fields import as_blocks, member, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn, tokens_in
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Usage

_COUNTS = ("input", "cacheRead", "cacheWrite", "cacheWrite1h", "output")
_UNSENT = ("error", "aborted")  # pi leaves a reply that stopped for these reasons out of later requests


class Pi(Reader):
    agent = "pi"

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._positions: dict[str, Position] = {}
        self._latest = Position()
        self._session: Json = {}
        self._effort = ""

    @staticmethod
    def writes(entry: Json) -> bool:
        return (entry["type"] == "session" and "cwd" in entry) or (entry["type"] == "message" and "message" in entry)

    def read(self, entry: Json, line: int) -> Iterator[Logged]:
        if entry["type"] == "session":
            self._session = entry
            return
        parent = member(entry, "parentId", str, "")
        position = self._positions.get(parent, self._latest) if parent or "parentId" not in entry else Position()
        match entry["type"]:
            case "message" if member(message := member(entry, "message", dict), "role", str) == "assistant":
                logged = self._request(position, entry, line)
                if logged.sent.usage.input:
                    yield logged
                    position = Position(position.turn, logged.sent)
                if message.get("stopReason") not in _UNSENT:
                    position = replace(position, turn=logged.reply)
            case "message":
                position = self._after_user(position, entry["message"])
            case "custom_message" | "branch_summary":
                position = self._after_user(position, entry)
            case "compaction":
                position = self._compacted(position, entry)
            case "thinking_level_change":
                self._effort = member(entry, "thinkingLevel", str, "")
        self._positions[member(entry, "id", str, "")] = self._latest = position

    def _request(self, position: Position, entry: Json, line: int) -> Logged:
        message = entry["message"]
        fresh, read, written, long, output = tokens_in(member(message, "usage", dict, {}), *_COUNTS)
        lifetimes = {"1h": long, "5m": written - long} if long else {}
        at = seconds(message.get("timestamp") or entry.get("timestamp"))
        return Logged(
            id=f"pi {entry.get('id')} {at} {fresh} {read} {written}",
            sent=Sent(at, member(message, "model", str, ""), effort=self._effort),
            earlier=position.sent,
            reply=self.turn_after(position.turn, "assistant", self._blocks(message)),
            conversation=member(self._session, "id", str, ""),
            project=member(self._session, "cwd", str, ""),
            line=line,
            provider=member(message, "provider", str, ""),
            compacted=position.compacted,
        ).billed(Usage.of_total(fresh + read + written, read, written, lifetimes, output))

    def _after_user(self, position: Position, message: Json) -> Position:
        if not (blocks := self._blocks(message)) or message.get("excludeFromContext"):
            return position
        return replace(position, turn=Turn(position.turn, "user", blocks))

    def _compacted(self, position: Position, entry: Json) -> Position:
        """Return the position that has the summary in place of all turns before the first that is kept."""
        first = self._positions.get(member(entry, "firstKeptEntryId", str, ""), Position()).turn
        history, turn = position.turn.history() if position.turn else [], Turn(None, "user", self._blocks(entry))
        for kept in history[history.index(first) :] if first and first in history else ():
            turn = replace(kept, parent=turn)
        return Position(turn, position.sent, compacted=True)

    def _blocks(self, message: Json) -> list[Json]:
        if not self.keeps_text:
            return []
        content = message.get("content") or message.get("summary") or message.get("output") or []
        blocks = list(map(_in_messages_format, as_blocks(content)))
        if message.get("role") != "toolResult":
            return blocks
        call_id, failed = member(message, "toolCallId", str), bool(message.get("isError"))
        return [{"type": "tool_result", "tool_use_id": call_id, "content": blocks, "is_error": failed}]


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
