"""Reads a Codex rollout.

A rollout lists the conversation's Responses items in order. Each reply's usage follows in a `token_count` event, which
is written again whenever the rate limits change, and in recent versions first in a `token_usage_record`. The rollout of
a fork or a sub-agent opens with a copy of its parent's, in older versions with the usage too.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from pxcache_addon.offline.fields import as_blocks, member, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn, tokens_in, unique_id
from pxcache_core.formats import RESPONSES
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Reply

_KINDS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted", "token_usage_record")
_COUNTS = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")
_NOT_SENT = ("ghost_snapshot", "other")


class Codex(Reader):
    agent = "Codex"

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._position = Position()
        self._reply: tuple[Turn, float | None] | None = None  # that has no usage yet, and when it was asked for
        self._session: Json = {}
        self._family = ""  # the conversation that this one was first forked from, or itself
        self._settings: Json = {}
        self._counted: list[int] = []  # the running totals in the last `token_count`
        self._recorded: Logged | None = None  # from a `token_usage_record` whose `token_count` is still to come
        self._subscription = False

    @staticmethod
    def writes(entry: Json) -> bool:
        return entry["type"] in _KINDS and "payload" in entry

    def read(self, entry: Json, line: int) -> Iterator[Logged]:
        if entry["type"] not in _KINDS:
            return
        payload = member(entry, "payload", dict)
        match entry["type"], payload.get("type"):
            case "response_item", kind if kind not in _NOT_SENT:
                self._add(payload, entry)
            case "session_meta", _:
                self._session = self._session or payload
                self._family = member(payload, "forked_from_id", str, "") or member(payload, "id", str, "")
            case "turn_context", _:
                self._settings = self._settings | payload
            case "event_msg", "thread_settings_applied":
                self._settings = self._settings | member(payload, "thread_settings", dict, {})
            case "compacted", _:
                self._compact(payload)
            case "token_usage_record", _:
                yield from self.close()
                reply_id = unique_id(member(payload, "response_id", str, ""), f"{self._family} {payload.get('usage')}")
                self._recorded = self._request(reply_id, member(payload, "usage", dict), entry, line)
            case "event_msg", "token_count":
                yield from self._count(payload, entry, line)

    def close(self) -> Iterator[Logged]:
        if logged := self._recorded:
            self._recorded = None
            yield self._on_its_plan(logged)

    def _count(self, payload: Json, entry: Json, line: int) -> Iterator[Logged]:
        limits, info = member(payload, "rate_limits", dict, {}), member(payload, "info", dict, {})
        self._subscription |= bool(limits.get("primary") or limits.get("plan_type"))
        last, total = (member(info, name, dict, {}) for name in ("last_token_usage", "total_token_usage"))
        before, totals = self._counted, tokens_in(total or last, *_COUNTS)
        if totals == before or not any(totals):
            return
        self._counted = totals
        if self._recorded:
            yield from self.close()
            return
        if not last:
            last = {
                name: max(now - then, 0) for name, now, then in zip(_COUNTS, totals, before or [0] * 4, strict=True)
            }
        # Running totals tell a family's replies apart, and a fork's copies have new times.
        reply_id = f"{(total and self._family) or entry.get('timestamp')} {totals}"
        yield self._on_its_plan(self._request(reply_id, last, entry, line))

    def _on_its_plan(self, logged: Logged) -> Logged:
        """Say whether a subscription paid, which only the rate limits after the reply show."""
        if self._subscription:
            logged.subscription, logged.provider = True, "openai-codex"
        return logged

    def _add(self, item: Json, entry: Json) -> None:
        kind, newest = str(item.get("type")), self._position.turn
        items = [item] if self.keeps_text else []
        if not (item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")):
            turn, asked = self.turn_after(newest, "user", items), seconds(entry.get("timestamp"))
            self._position = replace(self._position, turn=turn, asked=asked)
        elif self._reply and self._reply[0] is newest:
            newest.blocks += items
        else:
            self._reply = self.turn_after(newest, "assistant", items), self._position.asked
            self._position = replace(self._position, turn=self._reply[0], asked=None)

    def _compact(self, payload: Json) -> None:
        summary = {"type": "message", "role": "user", "content": payload.get("message") or "Summary."}
        items = as_blocks(member(payload, "replacement_history", list, [summary]), "replacement_history")
        self._position, self._reply = Position(Turn(None, "user", items), self._position.sent, compacted=True), None

    def _request(self, reply_id: str, usage: Json, entry: Json, line: int) -> Logged:
        position, settings, session = self._position, self._settings, self._session
        turn, asked = self._reply or (self.turn_after(position.turn, "assistant", []), position.asked)
        sent = Sent(
            at=asked or seconds(entry.get("timestamp")),
            model=member(entry["payload"], "model", str, "") or member(settings, "model", str, ""),
            effort=str(settings.get("effort") or ""),
        )
        self._position, self._reply = replace(position, sent=sent, compacted=False), None
        total, read, written, output = tokens_in(usage, *_COUNTS)
        details, reply = {"cached_tokens": read, "cache_write_tokens": written}, Reply()
        counts = {"input_tokens": total, "input_tokens_details": details, "output_tokens": output}
        RESPONSES.hear({"usage": counts, "service_tier": settings.get("service_tier")}, reply)
        provider, source = member(session, "model_provider", str, "openai"), session.get("source")
        return Logged(
            id=reply_id,
            sent=sent,
            earlier=position.sent,
            reply=turn,
            conversation=member(session, "id", str, ""),
            project=member(session, "cwd", str, "") or member(settings, "cwd", str, ""),
            line=line,
            provider=provider,
            wire=RESPONSES,
            compacted=position.compacted,
            subagent=isinstance(source, dict) and "subagent" in source,
            websocket=provider == "openai",
        ).billed(reply.usage)
