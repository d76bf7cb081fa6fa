"""Requests rebuilt from a Claude Code transcript.

A transcript is a forest: each entry names the one before it in `parentUuid`. A rewind starts a branch; a sub-agent
and a compaction each start a new root. A reply is split over one entry for each block, all with one message id, and
the results of parallel calls can hang from different entries of it. The system prompt, the tool definitions and the
client's reminders are not in the file, so the rebuilt requests are smaller than the real ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pxcache_addon.recordings.rebuilt import MESSAGES_PATH, as_blocks, mark_newest
from pxcache_addon.recordings.recorded import Malformed, Recorded, encode, member, seconds
from pxcache_core.jsonio import Json

_ENTRY_IDS = {"parentUuid", "sessionId", "leafUuid", "messageId"}
_CLIENT_MADE = "<synthetic>"


def is_transcript_entry(value: Any, *, follows_one: bool) -> bool:
    """Once a transcript has begun, bookkeeping entries of any type belong to it."""
    return isinstance(value, dict) and "type" in value and (follows_one or bool(value.keys() & _ENTRY_IDS))


@dataclass(eq=False)
class _Turn:
    """A user's entry, or a whole reply with the results of its calls. It grows as later entries are read."""

    parent: "_Turn | None"
    role: str
    blocks: list[Json]
    results: list[Json] = field(default_factory=list)


@dataclass(frozen=True)
class _Position:
    """The history up to and including an entry, and when that entry was written."""

    turn: _Turn | None = None
    at: float | None = None


class Transcript:
    """Takes a transcript's entries in order, and yields the request that preceded each reply."""

    def __init__(self) -> None:
        self._positions: dict[str, _Position] = {}
        self._latest_of_agent: dict[str, _Position] = {}
        self._replies: dict[str, _Turn] = {}
        self._callers: dict[str, _Turn] = {}
        self._kept_after: dict[str, list[str]] = {}

    def read(self, entry: Json, source: str) -> Iterator[Recorded]:
        uuid = member(entry, "uuid", str, "")
        if not uuid or uuid in self._positions:  # Resuming can write old entries again.
            return
        if entry["type"] not in ("user", "assistant") and isinstance(entry.get("message"), dict):
            raise Malformed(f'an entry with a message must be of type "user" or "assistant", not {entry["type"]!r:.40}')
        agent = str(entry.get("agentId", "unnamed")) if entry.get("isSidechain") else ""
        parent = self._parent(entry, agent)
        at = seconds(entry.get("timestamp"))
        turn = parent.turn
        if entry["type"] == "assistant" and not entry.get("isApiErrorMessage"):
            message = member(entry, "message", dict)
            reply_id = member(message, "id", str, uuid)
            if reply_id not in self._replies:
                if turn and message.get("model") != _CLIENT_MADE:
                    yield Recorded("", MESSAGES_PATH, _request(message, turn), parent.at or at, source)
                turn = self._replies[reply_id] = _Turn(turn, "assistant", [])
            self._extend_reply(self._replies[reply_id], as_blocks(message.get("content")))
        elif entry["type"] == "user":
            turn = self._after_user(turn, as_blocks(member(entry, "message", dict).get("content")))
        elif entry.get("subtype") == "local_command":
            turn = self._after_user(turn, as_blocks(entry.get("content")))
        elif entry.get("subtype") == "compact_boundary":
            turn = None
            self._note_kept(member(entry, "compactMetadata", dict, {}))
        self._positions[uuid] = self._latest_of_agent[agent] = self._with_kept(uuid, _Position(turn, at))

    def _parent(self, entry: Json, agent: str) -> _Position:
        parent = member(entry, "parentUuid", str, "")
        if not parent:
            return _Position()
        # The client sometimes names an entry that it never wrote; the same agent's previous one stands in.
        return self._positions.get(parent) or self._latest_of_agent.get(agent, _Position())

    def _extend_reply(self, reply: _Turn, blocks: list[Json]) -> None:
        for block in blocks:
            if block not in reply.blocks:  # Some versions repeat a reply's earlier blocks in each entry.
                reply.blocks.append(block)
                if block.get("type") == "tool_use":
                    self._callers[member(block, "id", str)] = reply

    def _after_user(self, turn: _Turn | None, blocks: list[Json]) -> _Turn | None:
        """File each result with the reply that called for it, so that it is found from any branch below."""
        others = []
        for block in blocks:
            if caller := self._callers.pop(member(block, "tool_use_id", str, ""), None):
                caller.results.append(block)
            else:
                others.append(block)
        return _Turn(turn, "user", others) if others else turn

    def _note_kept(self, compaction: Json) -> None:
        """A compaction can keep a run of old entries, which then follow its anchor (usually the summary)."""
        segment = member(compaction, "preservedSegment", dict, {})
        if segment:
            ends = [member(segment, name, str, "") for name in ("headUuid", "tailUuid")]
            self._kept_after[member(segment, "anchorUuid", str, "")] = ends

    def _with_kept(self, uuid: str, position: _Position) -> _Position:
        ends = self._kept_after.pop(uuid, None)
        if ends is None:
            return position
        head, tail = (self._positions.get(end, _Position()).turn for end in ends)
        history = _history(tail)
        if head is None or head not in history:
            return position
        for kept in history[history.index(head) :]:
            position = replace(position, turn=replace(kept, parent=position.turn))
        self._positions[ends[1]] = position
        return position


def _history(turn: _Turn | None) -> list[_Turn]:
    turns = []
    while turn:
        turns.append(turn)
        turn = turn.parent
    return turns[::-1]


def _request(reply: Json, newest: _Turn) -> bytes:
    messages: list[Json] = []
    for turn in _history(newest):
        for role, blocks in ((turn.role, turn.blocks), ("user", turn.results)):
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"] += blocks
            elif blocks:
                messages.append({"role": role, "content": list(blocks)})
    model = {"model": reply["model"]} if reply.get("model") else {}
    return encode(model | {"messages": mark_newest(messages) if messages else []})
