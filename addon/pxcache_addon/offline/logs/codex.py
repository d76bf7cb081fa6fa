"""Reads a Codex rollout.

A rollout lists the conversation's Responses items in order. Each reply's usage follows in a `token_count` event, which
is written again whenever the rate limits change, and in recent versions first in a `token_usage_record`. The rollout of
a fork or a sub-agent opens with a copy of its parent's, in older versions with the usage too.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypedDict

import msgspec
from msgspec import Raw, Struct
from msgspec.json import decode
from msgspec.structs import astuple, replace

from pxcache_addon.offline.fields import Tokens, as_blocks, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn, unique_id
from pxcache_core.diagnostics.miss_facts import Occurred, Occurrence
from pxcache_core.formats import RESPONSES
from pxcache_core.formats.fields import word
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Reply, Usage

_KINDS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted", "token_usage_record")
_NOT_SENT = ("ghost_snapshot", "other")
_REWIND = Occurred(Occurrence.REWIND)
# Older versions describe these in the tools or the instructions. Recent ones append a message when they change.
_MINOR_SETTINGS = {"sandbox_policy": "sandbox", "approval_policy": "approvals", "personality": "personality"}


class _CodexEntry(Struct, gc=False):
    """A line of a rollout. The classes below are its payloads."""

    type: Any = None
    timestamp: Any = None
    payload: Raw = Raw(b"null")


class _PayloadKind(Struct, gc=False):
    type: Any = None
    role: Any = None


class _SessionMeta(Struct):
    id: str | None = None
    forked_from_id: str | None = None
    cwd: str | None = None
    model_provider: str | None = None
    source: Any = None


class _TurnContext(TypedDict, total=False):
    model: str | None
    effort: Any
    service_tier: Any
    cwd: str | None
    sandbox_policy: Any
    approval_policy: Any
    personality: Any


class _SettingsApplied(Struct):
    thread_settings: _TurnContext | None = None


class _Compacted(Struct):
    message: Any = None
    replacement_history: list[Any] | None = None


class _CodexCounts(Struct, gc=False):
    input_tokens: Tokens = None
    cached_input_tokens: Tokens = None
    cache_write_input_tokens: Tokens = None
    output_tokens: Tokens = None


class _UsageRecord(Struct):
    usage: _CodexCounts
    response_id: str | None = None
    model: str | None = None


class _UsageInfo(Struct):
    last_token_usage: _CodexCounts | None = None
    total_token_usage: _CodexCounts | None = None


class _RateLimits(Struct):
    primary: Any = None
    plan_type: Any = None


class _TokenCount(Struct):
    info: _UsageInfo | None = None
    rate_limits: _RateLimits | None = None
    model: str | None = None


class Codex(Reader):
    agent = "Codex"
    decoder = msgspec.json.Decoder(_CodexEntry)

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._position = Position()
        self._reply: Turn | None = None  # that has no usage yet
        self._reply_asked: float | None = None
        self._session: _SessionMeta | None = None
        self._family = ""  # the conversation that this one was first forked from, or itself
        self._settings = _TurnContext()
        self._minor_settings: Json = {}
        self._totals = _numbers(None)  # the running totals in the last `token_count`
        self._recorded: Logged | None = None  # from a `token_usage_record` whose `token_count` is still to come
        self._subscription = False

    @staticmethod
    def writes(entry: Json) -> bool:
        """Return whether such an entry shows that a log is Codex's."""
        return entry["type"] in _KINDS and "payload" in entry

    def accounts_for(self, entry: _CodexEntry) -> bool:
        if entry.type == "event_msg":
            is_count = decode(entry.payload, type=_PayloadKind).type == "token_count"
            return is_count and b'_token_usage"' in bytes(entry.payload)
        return entry.type in _KINDS

    def read(self, entry: _CodexEntry, line: int) -> Iterator[Logged]:
        if entry.type not in _KINDS:
            return
        kind = decode(entry.payload, type=_PayloadKind)
        match entry.type, kind.type:
            case "response_item", _ if kind.type not in _NOT_SENT:
                self._add_item(entry, kind)
            case "session_meta", _:
                session = decode(entry.payload, type=_SessionMeta)
                if self._session is None and session.forked_from_id:
                    self.ties.forked_at = seconds(entry.timestamp) or 0.0
                self._session = self._session or session
                self._family = session.forked_from_id or session.id or ""
            case "turn_context", _:
                self._settings["effort"] = None  # The default effort is left out.
                self._settings |= decode(entry.payload, type=_TurnContext)
                self._minor_settings = {name: self._settings.get(key) for key, name in _MINOR_SETTINGS.items()}
            case "event_msg", "thread_rolled_back":
                self._position = self._position.after([_REWIND])
            case "event_msg", "thread_settings_applied":
                self._settings |= decode(entry.payload, type=_SettingsApplied).thread_settings or {}
            case "compacted", _:
                self._compact(decode(entry.payload, type=_Compacted))
            case "token_usage_record", _:
                yield from self.close()
                record = decode(entry.payload, type=_UsageRecord)
                counts = _numbers(record.usage)
                reply_id = unique_id(record.response_id or "", f"{self._family} {counts}")
                self._recorded = self._request(reply_id, record.model, counts, entry, line)
            case "event_msg", "token_count":
                yield from self._count(entry, line)

    def close(self) -> Iterator[Logged]:
        logged = self._recorded
        self._recorded = None
        if logged:
            yield self._with_subscription(logged)

    def _count(self, entry: _CodexEntry, line: int) -> Iterator[Logged]:
        """Yield the request whose reply a `token_count` follows, unless it only repeats the last one."""
        event = decode(entry.payload, type=_TokenCount)
        if event.rate_limits and (event.rate_limits.primary or event.rate_limits.plan_type):
            self._subscription = True
        info = event.info or _UsageInfo()
        before = self._totals
        totals = _numbers(info.total_token_usage or info.last_token_usage)
        if totals == before or not any(totals):
            return
        self._totals = totals
        if self._recorded:
            yield from self.close()
            return
        if info.last_token_usage:
            counts = _numbers(info.last_token_usage)
        else:
            counts = [max(now - then, 0) for now, then in zip(totals, before, strict=True)]
        # Running totals tell a family's replies apart, and a fork's copies have new times.
        scope = self._family if info.total_token_usage and self._family else entry.timestamp
        yield self._with_subscription(self._request(f"{scope} {totals}", event.model, counts, entry, line))

    def _with_subscription(self, logged: Logged) -> Logged:
        """Say whether a subscription paid, which only the rate limits after the reply show."""
        if self._subscription:
            logged.subscription = True
            logged.provider = "openai-codex"
        return logged

    def _add_item(self, entry: _CodexEntry, kind: _PayloadKind) -> None:
        newest = self._position.turn
        items = [decode(entry.payload)] if self.keeps_text else []
        is_from_model = kind.role == "assistant" or kind.type == "reasoning" or str(kind.type).endswith("_call")
        if not is_from_model:
            turn = self.turn_after(newest, "user", items)
            new_prompt = self._position.new_prompt or kind.role == "user"
            self._position = replace(self._position, turn=turn, asked=seconds(entry.timestamp), new_prompt=new_prompt)
        elif self._reply and self._reply is newest:
            self._reply.blocks += items
        else:
            self._reply = self.turn_after(newest, "assistant", items)
            self._reply_asked = self._position.asked
            self._position = replace(self._position, turn=self._reply, asked=None)

    def _compact(self, compacted: _Compacted) -> None:
        history = compacted.replacement_history
        if history is None:
            history = [{"type": "message", "role": "user", "content": compacted.message or "Summary."}]
        turn = Turn(None, "user", as_blocks(history, "replacement_history"))
        self._position = Position(turn, self._position.sent, compacted=True)
        self._reply = None

    def _request(self, reply_id: str, model: str | None, counts: list[int], entry: _CodexEntry, line: int) -> Logged:
        position = self._position
        session = self._session or _SessionMeta()
        asked = position.asked
        if self._reply:
            asked = self._reply_asked
        sent = Sent(
            at=asked or seconds(entry.timestamp),
            model=model or self._settings.get("model") or "",
            effort=str(self._settings.get("effort") or ""),
            minor_settings=self._minor_settings,
        )
        provider = session.model_provider or "openai"
        logged = Logged(
            id=reply_id,
            sent=sent,
            earlier=position.sent,
            reply=self._reply or self.turn_after(position.turn, "assistant", []),
            conversation=session.id or "",
            project=session.cwd or self._settings.get("cwd") or "",
            line=line,
            provider=provider,
            wire=RESPONSES,
            compacted=position.compacted,
            subagent=isinstance(session.source, dict) and "subagent" in session.source,
            websocket=provider == "openai",
            occurred=position.occurred,
            new_prompt=position.new_prompt,
            only_appended=not position.compacted and _REWIND not in position.occurred,
        )
        logged.set_usage(self._usage(counts))
        self._position = Position(position.turn, sent, position.asked)
        self._reply = None
        return logged

    def _usage(self, counts: list[int]) -> Usage:
        """Return the usage that the Responses API reports with these counts."""
        total, read, written, output = counts
        usage = Usage.of_total(total, read, written, {}, output)
        return replace(usage, tiers=_tiers(word(self._settings.get("service_tier"))))


@lru_cache(maxsize=16)
def _tiers(service_tier: str) -> tuple[str, ...]:
    """Return the tiers of a reply that names this service tier."""
    reply = Reply()
    RESPONSES.read_event({"usage": {}, "service_tier": service_tier}, reply)
    return reply.usage.tiers


def _numbers(counts: _CodexCounts | None) -> list[int]:
    """Return the counts in the order of their fields, with 0 for those that are missing."""
    return [count or 0 for count in astuple(counts or _CodexCounts())]
