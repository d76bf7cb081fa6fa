"""Reads a Claude Code transcript.

A transcript is a forest: each entry names the one before it in `parentUuid`. A rewind starts a branch; a sub-agent
and a compaction each start a new root. A reply is split over one entry for each block, all with one message id and
each with the usage so far, and the results of parallel calls can hang from different entries of it. Only recent
versions write down the system prompt and the tools.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pxcache_addon.offline.fields import Malformed, as_blocks, member, seconds
from pxcache_addon.offline.logs.logged import Head, Logged, Position, Reader, Sent, Turn, tokens_in, unique_id
from pxcache_core.formats.anthropic import read_usage
from pxcache_core.prompt.jsonio import Json

_ENTRY_IDS = {"parentUuid", "sessionId", "leafUuid", "messageId"}
_CLIENT_MADE = "<synthetic>"
_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_MOST_OPEN = 64  # replies that may still get entries; old versions interleave those of parallel sub-agents
_MOST_REMEMBERED = 20_000  # entries that a later one may name, when no text is kept


class _Open(Struct, gc=False):
    """A reply whose last entry may be still to come."""

    logged: Logged
    usage: Json
    size: int


class ClaudeCode(Reader):
    agent = "Claude Code"

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._positions: dict[str, Position] = {}
        self._latest_of_agent: dict[str, Position] = {}
        self._replies: dict[str, _Open] = {}
        self._open: deque[_Open] = deque()
        self._callers: dict[str, Turn] = {}
        self._kept_after: dict[str, list[str]] = {}
        self._heads: dict[str, Head] = {}
        self._requests: dict[str, Json] = {}
        self._project = ""
        self._subscription = False

    @staticmethod
    def writes(entry: Json) -> bool:
        is_message = entry["type"] in ("user", "assistant") and "message" in entry
        return is_message or not _ENTRY_IDS.isdisjoint(entry)

    def read(self, entry: Json, line: int) -> Iterable[Logged]:
        kind, uuid = entry["type"], member(entry, "uuid", str, "")
        if kind not in ("user", "assistant"):
            if not uuid:
                self._note(entry)
                return ()
            if isinstance(entry.get("message"), dict):
                raise Malformed(f'an entry with a message must be of type "user" or "assistant", not {kind!r:.40}')
        agent = str(entry.get("agentId", "unnamed")) if entry.get("isSidechain") else ""
        self._project = self._project or member(entry, "cwd", str, "")
        position = self._parent(entry, agent)
        if kind == "assistant" and not entry.get("isApiErrorMessage"):
            position = self._after_reply(position, entry, line)
        if uuid in self._positions:  # Resuming can write old entries again.
            return ()
        if kind == "user":
            position = self._after_user(position, entry, member(entry, "message", dict))
        elif entry.get("subtype") == "local_command":
            position = self._after_user(position, entry, entry)
        elif entry.get("subtype") == "compact_boundary":
            position = Position(None, self._latest_of_agent.get(agent, position).sent, compacted=True)
            self._note_kept(member(entry, "compactMetadata", dict, {}))
        if uuid in self._kept_after:
            position = self._with_kept(self._kept_after.pop(uuid), position)
        self._latest_of_agent[agent] = position
        if uuid:
            self._positions[uuid] = position
        if not self.keeps_text and len(self._positions) + len(self._replies) > 2 * _MOST_REMEMBERED:
            self._forget()
        return [self._finished()] if len(self._open) > _MOST_OPEN else ()

    def close(self) -> Iterator[Logged]:
        while self._open:
            yield self._finished()

    def _finished(self) -> Logged:
        done = self._open.popleft()
        usage, done.usage = read_usage(done.usage), {}
        done.logged.id = unique_id(done.logged.id, (usage.input, usage.read))
        return done.logged.billed(usage)

    def _forget(self) -> None:
        """Drop the oldest entries, so that a file of any size takes little memory."""
        remembered: tuple[dict[str, Any], ...] = self._positions, self._replies, self._requests, self._latest_of_agent
        for entries in remembered:
            for key in list(islice(entries, max(len(entries) - _MOST_REMEMBERED // 2, 0))):
                del entries[key]

    def _note(self, entry: Json) -> None:
        """Remember what an entry outside the forest says of the requests to come."""
        if entry["type"] == "api-request":
            self._requests[member(entry, "id", str, "")] = entry
        elif entry["type"] == "api-request-shape":
            shape = member(entry, "shape", dict, {})
            head = Head(*(as_blocks(shape.get(part) or [], part) for part in Head._fields))
            self._heads[member(entry, "shapeHash", str, "")] = head
        elif entry["type"] == "api-request-route":
            self._subscription = entry.get("credential") == "oauth"

    def _parent(self, entry: Json, agent: str) -> Position:
        parent = member(entry, "parentUuid", str, "")
        if not parent and "parentUuid" in entry:
            return Position()
        # The client sometimes names an entry that it never wrote; the same agent's previous one stands in.
        return self._positions.get(parent) or self._latest_of_agent.get(agent, Position())

    def _after_reply(self, position: Position, entry: Json, line: int) -> Position:
        message = member(entry, "message", dict)
        if message.get("model") == _CLIENT_MADE:
            return replace(position, turn=self.turn_after(position.turn, "assistant", self._blocks(message)))
        usage = member(message, "usage", dict, {})
        reply_id = member(message, "id", str, "") or member(entry, "uuid", str, f"{line} {entry.get('timestamp')}")
        if (reply := self._replies.get(reply_id)) is None:
            size = sum(tokens_in(usage, *_COUNTS))
            reply = self._replies[reply_id] = _Open(self._request(position, entry, reply_id, line), usage, size)
            self._open.append(reply)
        elif usage != reply.usage and (size := sum(tokens_in(usage, *_COUNTS))) > reply.size:
            reply.usage, reply.size = usage, size
        logged = reply.logged
        for block in self._blocks(message):
            if block not in logged.reply.blocks:  # Some versions repeat a reply's earlier blocks in each entry.
                logged.reply.blocks.append(block)
                if block.get("type") == "tool_use":
                    self._callers[member(block, "id", str)] = logged.reply
        return position if position.sent is logged.sent else Position(logged.reply, logged.sent)

    def _request(self, position: Position, entry: Json, reply_id: str, line: int) -> Logged:
        request = self._requests.pop(member(entry, "requestRef", str, ""), {})
        sent = Sent(
            at=seconds(request.get("timestamp")) or position.asked or seconds(entry.get("timestamp")),
            model=member(entry["message"], "model", str, ""),
            effort=str(entry.get("effort") or ""),
            version=str(entry.get("version") or ""),
            head=self._heads.get(member(request, "shapeHash", str, "")),
        )
        return Logged(
            id=reply_id,
            sent=sent,
            earlier=position.sent,
            reply=self.turn_after(position.turn, "assistant", []),
            conversation=member(entry, "sessionId", str, ""),
            project=self._project,
            line=line,
            compacted=position.compacted,
            subagent=bool(entry.get("isSidechain")),
            subscription=self._subscription,
        )

    def _after_user(self, position: Position, entry: Json, message: Json) -> Position:
        """Attach each result to the reply that called for it, so that every later branch finds it."""
        others = []
        for block in self._blocks(message):
            if caller := self._callers.pop(member(block, "tool_use_id", str, ""), None):
                caller.results.append(block)
            else:
                others.append(block)
        turn = Turn(position.turn, "user", others) if others else position.turn
        return Position(turn, position.sent, seconds(entry.get("timestamp")), position.compacted)

    def _blocks(self, message: Json) -> list[Json]:
        return as_blocks(message.get("content") or []) if self.keeps_text else []

    def _note_kept(self, compaction: Json) -> None:
        """Record the old entries that a compaction keeps after its anchor (usually the summary)."""
        segment = member(compaction, "preservedSegment", dict, {})
        if segment:
            ends = [member(segment, name, str, "") for name in ("headUuid", "tailUuid")]
            self._kept_after[member(segment, "anchorUuid", str, "")] = ends

    def _with_kept(self, ends: list[str], position: Position) -> Position:
        head, tail = (self._positions.get(end, Position()).turn for end in ends)
        history = tail.history() if tail else []
        for kept in history[history.index(head) :] if head and head in history else ():
            position = replace(position, turn=replace(kept, parent=position.turn))
        self._positions[ends[1]] = position
        return position
