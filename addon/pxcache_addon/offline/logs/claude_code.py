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

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import replace

from pxcache_addon.offline.fields import Malformed, Tokens, as_blocks, seconds
from pxcache_addon.offline.logs import claude_events
from pxcache_addon.offline.logs.claude_requests import RequestEntry, Requests, follows_copy
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn, unique_id
from pxcache_core.diagnostics.miss_facts import Occurred, Occurrence
from pxcache_core.formats.anthropic import read_usage
from pxcache_core.formats.fields import dig, objects, word
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import count

_ENTRY_IDS = {"parentUuid", "sessionId", "leafUuid", "messageId"}
_CLIENT_MADE = "<synthetic>"
_CLOUD_REPLY_IDS = ("msg_bdrk_", "msg_vrtx_")  # Bedrock's and Vertex's, which no subscription pays for
_MOST_OPEN = 64  # replies that may still get entries; old versions interleave those of parallel sub-agents
_MOST_REMEMBERED = 20_000  # entries that a later one may name, when no text is kept


class _ClaudeCounts(Struct, gc=False):
    input_tokens: Tokens = 0
    cache_read_input_tokens: Tokens = 0
    cache_creation_input_tokens: Tokens = 0
    output_tokens: Tokens = 0


class _ClaudeMessage(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    usage: Json | None = None
    content: Raw = Raw()
    diagnostics: Any = None
    input_transformations: Any = None
    context_management: Any = None


class _KeptSegment(Struct, rename="camel"):
    """The old entries that a compaction keeps. They follow its anchor, which is usually the summary."""

    head_uuid: str = ""
    tail_uuid: str = ""
    anchor_uuid: str = ""


class _Compaction(Struct, rename="camel"):
    preserved_segment: _KeptSegment | None = None


class _ToolResult(Struct, rename="camel", gc=False):
    agent_id: Any = None
    usage: Any = None


class _ClaudeEntry(RequestEntry, rename="camel", gc=False):
    subtype: Any = None
    uuid: str | None = None
    parent_uuid: str | UnsetType | None = UNSET  # null starts a new root
    session_id: str | None = None
    agent_id: Any = "unnamed"
    is_sidechain: Any = False
    is_api_error_message: Any = False
    cwd: str | None = None
    version: Any = None
    effort: Any = None
    message: _ClaudeMessage | str | None = None
    content: Raw = Raw()  # of a local command
    attachment: claude_events.Attachment | str | None = None
    compact_metadata: _Compaction | None = None
    tool_use_result: _ToolResult | list[Raw] | str | float | bool | None = None
    forked_from: Any = None
    request_ref: str | None = None  # the id of the entry that describes the request of a reply


class _OpenReply(Struct, gc=False):
    """A reply whose last entry may be still to come, with the largest usage that it has had."""

    logged: Logged
    usage: Json
    size: int


class ClaudeCode(Reader):
    agent = "Claude Code"
    decoder = msgspec.json.Decoder(_ClaudeEntry)

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._positions: dict[str, Position] = {}  # after each entry
        self._latest_of_agent: dict[str, Position] = {}  # the main agent's name is empty
        self._replies: dict[str, _OpenReply] = {}  # by message id
        self._open: deque[_OpenReply] = deque()
        self._callers: dict[str, Turn] = {}  # by the id of each call that has no result yet
        self._kept_after: dict[str, _KeptSegment] = {}  # by anchor
        self._requests = Requests()
        self._recap_at: float | None = None  # when the client last summed up for a user who was away
        self._project = ""
        self._wrote_for_an_hour = False

    @staticmethod
    def writes(entry: Json) -> bool:
        """Return whether such an entry shows that a log is Claude Code's."""
        is_message = entry["type"] in ("user", "assistant") and "message" in entry
        return is_message or not _ENTRY_IDS.isdisjoint(entry)

    def accounts_for(self, entry: _ClaudeEntry) -> bool:
        """A result and a progress note repeat a sub-agent's own log, and the last two kinds hold totals."""
        if entry.type == "assistant" and isinstance(entry.message, _ClaudeMessage):
            return "input_tokens" in (entry.message.usage or ())
        return entry.type in ("user", "progress", "cost-state", "result")

    def read(self, entry: _ClaudeEntry, line: int) -> Iterable[Logged]:
        if entry.type not in ("user", "assistant"):
            if not entry.uuid:
                self._requests.note(entry)
                return ()
            if isinstance(entry.message, _ClaudeMessage):
                raise Malformed(
                    f'an entry with a message must be of type "user" or "assistant", not {entry.type!r:.40}'
                )
        agent = str(entry.agent_id) if entry.is_sidechain else ""
        self._project = self._project or entry.cwd or ""
        position = self._parent(entry, agent)
        if entry.type == "assistant" and not entry.is_api_error_message:
            position = self._after_reply(position, entry, line)
        if entry.uuid in self._positions:  # Resuming can write old entries again.
            return ()
        if entry.type == "user":
            position = self._after_user(position, entry, _message_of(entry).content)
            result = entry.tool_use_result
            if isinstance(result, _ToolResult) and result.agent_id and result.usage:
                self.ties.reported_subagents.add(str(result.agent_id))
        elif entry.subtype == "local_command":
            position = self._after_user(position, entry, entry.content)
        elif entry.subtype == "compact_boundary":
            position = self._after_compaction(self._latest_of_agent.get(agent, position), entry)
        elif entry.type != "assistant":
            position = self._after_notice(position, entry)
        self._remember(position, entry, agent)
        if len(self._open) > _MOST_OPEN:
            return [self._finish_oldest()]
        return ()

    def close(self) -> Iterator[Logged]:
        while self._open:
            yield self._finish_oldest()

    def _finish_oldest(self) -> Logged:
        reply = self._open.popleft()
        usage = read_usage(reply.usage)
        reply.usage = {}  # frees it, since the reply itself stays in `_replies`
        reply.logged.id = unique_id(reply.logged.id, (usage.input, usage.read))
        reply.logged.set_usage(usage)
        self._guess_subscription(reply.logged)
        return reply.logged

    def _guess_subscription(self, logged: Logged) -> None:
        """Assume a subscription from the first 1-hour entry on, if the log does not say what paid.

        Claude Code writes such entries by default on a subscription, and with a key only if it is told to.
        """
        if "1h" in logged.sent.usage.written_by_lifetime and not logged.id.startswith(_CLOUD_REPLY_IDS):
            self._wrote_for_an_hour = True
        if self._wrote_for_an_hour and self._requests.credential is None:
            logged.subscription = True

    def _remember(self, position: Position, entry: _ClaudeEntry, agent: str) -> None:
        if entry.uuid:
            if entry.uuid in self._kept_after:
                position = self._with_kept(position, self._kept_after.pop(entry.uuid))
            self._positions[entry.uuid] = position
        self._latest_of_agent[agent] = position
        if not self.keeps_text and len(self._positions) + len(self._replies) > 2 * _MOST_REMEMBERED:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        """Drop the oldest entries, so that a file of any size takes little memory."""
        requests = self._requests
        remembered: list[dict[str, Any]] = [self._positions, self._replies, self._latest_of_agent]
        for entries in (*remembered, requests.unanswered, requests.answered):
            surplus = max(len(entries) - _MOST_REMEMBERED // 2, 0)
            for key in list(islice(entries, surplus)):
                del entries[key]

    def _after_notice(self, position: Position, entry: _ClaudeEntry) -> Position:
        """Return the position after an entry that the client itself put into the conversation."""
        # A first request, and the one after a compaction, are told of all MCP servers anew.
        if isinstance(entry.attachment, claude_events.Attachment) and position.sent and not position.compacted:
            return position.after(claude_events.in_attachment(entry.attachment))
        if entry.subtype == "microcompact_boundary":
            return position.after([Occurred(Occurrence.RESULTS_CLEARED)])
        if entry.subtype == "api_error":  # The request is sent again, no earlier than now.
            return replace(position, asked=seconds(entry.timestamp))
        if entry.subtype == "away_summary":  # It comes from a request that reads the conversation and is not logged.
            self._recap_at = seconds(entry.timestamp)
        return position

    def _parent(self, entry: _ClaudeEntry, agent: str) -> Position:
        known = self._positions.get(entry.parent_uuid or "")
        if known:
            return known
        if entry.parent_uuid in (None, ""):
            return Position()
        # The client sometimes names an entry that it never wrote; the same agent's previous one stands in.
        return self._latest_of_agent.get(agent, Position())

    def _after_reply(self, position: Position, entry: _ClaudeEntry, line: int) -> Position:
        message = _message_of(entry)
        if message.model == _CLIENT_MADE:
            return replace(position, turn=self.turn_after(position.turn, "assistant", self._blocks(message.content)))
        usage = message.usage or {}
        reply_id = message.id or entry.uuid or f"{line} {entry.timestamp}"
        reply = self._replies.get(reply_id)
        if reply is None:
            reply = _OpenReply(self._request(position, entry, reply_id, line), usage, _size_of(usage))
            self._replies[reply_id] = reply
            self._open.append(reply)
        elif usage != reply.usage and _size_of(usage) > reply.size:
            reply.usage = usage
            reply.size = _size_of(usage)
        if message.diagnostics or message.input_transformations or message.context_management:
            _note_providers_remarks(reply.logged, message)
        turn = reply.logged.reply
        if self.keeps_text:
            self._add_to_reply(turn, self._blocks(message.content))
        if position.sent is reply.logged.sent:
            return position
        return Position(turn, reply.logged.sent)

    def _add_to_reply(self, turn: Turn, blocks: list[Json]) -> None:
        for block in blocks:
            if block not in turn.blocks:  # Some versions repeat a reply's earlier blocks in each entry.
                turn.blocks.append(block)
                if block.get("type") == "tool_use":
                    self._callers[str(block.get("id"))] = turn

    def _request(self, position: Position, entry: _ClaudeEntry, reply_id: str, line: int) -> Logged:
        sent = Sent(None, _message_of(entry).model or "")
        sent.effort = str(entry.effort or "")
        sent.version = str(entry.version or "")
        logged = Logged(
            id=reply_id,
            sent=sent,
            earlier=position.sent,
            reply=self.turn_after(position.turn, "assistant", []),
            conversation=entry.session_id or "",
            project=self._project,
            line=line,
            compacted=position.compacted,
            subagent=bool(entry.is_sidechain),
            new_prompt=position.new_prompt,
            occurred=position.occurred,
            maybe_renewed=None if entry.is_sidechain else self._recap_at,
        )
        self._requests.describe(logged, entry.request_ref)
        sent.at = sent.at or position.asked or seconds(entry.timestamp)
        if entry.is_sidechain:
            self.ties.subagents.add(str(entry.agent_id))
        if entry.forked_from or follows_copy(logged):
            self.ties.forked_at = sent.at or 0.0
        return logged

    def _after_user(self, position: Position, entry: _ClaudeEntry, content: Raw) -> Position:
        turn = self._turn_with(position.turn, self._blocks(content)) if self.keeps_text else position.turn
        is_prompt, occurred = claude_events.in_content(content)
        new_prompt = position.new_prompt or is_prompt
        asked = seconds(entry.timestamp)
        position = Position(turn, position.sent, asked, position.compacted, new_prompt, position.occurred)
        return position.after(occurred) if occurred else position

    def _turn_with(self, newest: Turn | None, blocks: list[Json]) -> Turn | None:
        """Return the newest turn after a user's blocks. Each result joins the reply that called for it instead.

        In that way every later branch finds it.
        """
        others = []
        for block in blocks:
            caller = self._callers.pop(str(block.get("tool_use_id", "")), None)
            if caller:
                caller.results.append(block)
            else:
                others.append(block)
        return Turn(newest, "user", others) if others else newest

    def _after_compaction(self, position: Position, entry: _ClaudeEntry) -> Position:
        segment = entry.compact_metadata and entry.compact_metadata.preserved_segment
        if segment:
            self._kept_after[segment.anchor_uuid] = segment
        return Position(None, position.sent, compacted=True)

    def _with_kept(self, position: Position, segment: _KeptSegment) -> Position:
        """Append the turns that a compaction kept. Later entries may name either the anchor or the last of those."""
        head = self._positions.get(segment.head_uuid, Position()).turn
        tail = self._positions.get(segment.tail_uuid, Position()).turn
        if tail:
            for kept in tail.since(head):
                position = replace(position, turn=replace(kept, parent=position.turn))
        self._positions[segment.tail_uuid] = position
        return position

    def _blocks(self, content: Raw) -> list[Json]:
        if not self.keeps_text:
            return []
        return as_blocks(self.text_of(content) or [])


def _message_of(entry: _ClaudeEntry) -> _ClaudeMessage:
    if not isinstance(entry.message, _ClaudeMessage):
        raise Malformed('"message" must be an object')
    return entry.message


def _note_providers_remarks(logged: Logged, message: _ClaudeMessage) -> None:
    """Fill in what the provider said of the request: why it missed, and what it took out. Any entry may say so."""
    logged.diagnosis = word(dig(message.diagnostics, "cache_miss_reason", "type")) or logged.diagnosis
    dropped = [change.get("type") for change in objects(message.input_transformations)].count("thinking_dropped")
    edits = objects(dig(message.context_management, "applied_edits"))
    dropped += sum(count(edit.get("cleared_thinking_turns")) or 0 for edit in edits)
    cleared = sum(count(edit.get("cleared_tool_uses")) or 0 for edit in edits)
    logged.sent.thinking_dropped = dropped or logged.sent.thinking_dropped
    logged.sent.results_cleared = cleared or logged.sent.results_cleared


def _size_of(usage: Json) -> int:
    """Return the sum of a reply's counts, and check that they are numbers of tokens."""
    counts = msgspec.convert(usage, _ClaudeCounts)
    cached = (counts.cache_read_input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
    return cached + (counts.input_tokens or 0) + (counts.output_tokens or 0)
