"""Anthropic Messages, also as served by Vertex, Bedrock, Azure and DeepSeek."""

from collections.abc import Iterator
from typing import Any

from pxcache_core.jsonio import Json, as_text, parse, spelled
from pxcache_core.prompt import Block, Call, Image, Kind, Prompt, opaque
from pxcache_core.usage import Reply, Usage, count
from pxcache_core.wire import base
from pxcache_core.wire.base import dig, word

BILLING_LINE = "x-anthropic-billing-header:"

_CONTEXT_EDITING_BETA = "context-management-2025-06-27"
_CLEAR_TOOL_USES = "clear_tool_uses_20250919"
_COUNTED_FIELDS = ("model", "messages", "system", "tools", "tool_choice", "thinking")


class Anthropic(base.Wire):
    name = "anthropic"
    takes_markers = True
    results_in_user_messages = True

    def read(self, body: Json) -> Prompt:
        blocks = [base.tool_block(tool) for tool in base.listed(body.get("tools") or [])]
        for block in self._read_content(body.get("system") or [], "system", None):
            block.static, block.hidden = True, block.text.startswith(BILLING_LINE)
            blocks.append(block)
        for index, message in enumerate(base.listed(body["messages"])):
            role, content = base.string(message["role"]), message.get("content")
            blocks += self._read_content(content, role, index) if content else [opaque(message, role, index)]
        edits = [spelled(edit.get("type")) for edit in base.objects(dig(body, "context_management", "edits"))]
        return Prompt(
            body,
            blocks,
            model=word(body.get("model")),
            settings=base.settings_of(
                body, "tool_choice", "thinking.type", "thinking.budget_tokens", "output_config.effort", "speed"
            ),
            marker=base.marker_of(body),
            continues=base.identifier(dig(body, "thread", "previous_message_id")),
            structured=bool(dig(body, "output_config", "format")),
            pinned=bool(dig(body, "resumption", "token") or body.get("fallback_credit_token")),
            trimmed="compaction" in body or any(not edit.startswith("clear_thinking") for edit in edits),
        )

    def _read_content(self, content: Any, role: str, message: int | None) -> Iterator[Block]:
        if isinstance(content, str):
            yield base.text_block(content, role, message)
            return
        for part in base.listed(content):
            match part.get("type"):
                case "text":
                    yield base.text_block(part, role, message)
                case "tool_result":
                    yield self._read_result(part, role, message)
                case "tool_use":
                    call = Call(base.string(part["name"]), as_text(part["input"]))
                    ident, marker = base.string(part["id"]), base.marker_of(part)
                    yield Block(Kind.CALL, role, call.source, part, message, call.name, ident, call, marker=marker)
                case "thinking" | "redacted_thinking":
                    text = base.string(part.get("thinking") or "")
                    ident = base.string(part.get("signature") or part.get("data") or "")
                    yield Block(Kind.THINKING, role, text, part, message, ident=ident, fixed=True)
                case "image":
                    source = part["source"]
                    image = Image(base.string(source.get("data") or as_text(source)), spelled(source.get("media_type")))
                    yield Block(Kind.IMAGE, role, "", part, message, images=(image,), marker=base.marker_of(part))
                case _:
                    yield base.unknown_block(part, role, message)

    def _read_result(self, part: Json, role: str, message: int | None) -> Block:
        content, ident = part.get("content") or "", base.string(part["tool_use_id"])
        result = Block(Kind.RESULT, role, "", part, message, "tool_result", ident, marker=base.marker_of(part))
        result.error = part.get("is_error") is True or part.get("status") == "failed"
        if isinstance(content, str):
            result.text = content
            return result
        return base.merged(self._read_content(content, role, message), result)

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def image_part(self, image: Image) -> Json:
        return {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.data}}

    def _tool_part(self, block: Block) -> Json:
        if block.kind is Kind.CALL:
            return base.with_marker(block.node | {"input": parse(block.text.encode()).value}, block.marker)
        content = {"content": self._content(block, block.node.get("content"))} if block.text or block.images else {}
        return base.with_marker(block.node | content, block.marker)

    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        body["system"] = [self._part(block) for block in blocks]

    def shortest_reply(self, body: Json) -> Json:
        # Zero output is refused with a thinking budget, a schema or a forced tool; those change the cache key too.
        budget = count(dig(body, "thinking", "budget_tokens"))
        forced = dig(body, "tool_choice", "type") in ("any", "tool") or dig(body, "output_config", "format")
        return body | {"stream": False, "max_tokens": budget + 1 if budget else int(bool(forced))}

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        if not path.endswith("/messages"):
            return None
        return f"{path}/count_tokens", {field: body[field] for field in _COUNTED_FIELDS if field in body}

    def stores_responses(self, body: Json) -> bool:
        return "thread" in body

    def with_context_editing(self, body: Json, keep: int, exclude: tuple[str, ...]) -> tuple[Json, str]:
        """`body`, asking the provider to clear old results itself, and the beta that this needs."""
        edit: Json = {"type": _CLEAR_TOOL_USES, "keep": {"type": "tool_uses", "value": keep}}
        edit |= {"exclude_tools": list(exclude)} if exclude else {}
        management = body.get("context_management") or {}
        management = management | {"edits": [*management.get("edits", []), edit]}
        return body | {"context_management": management}, _CONTEXT_EDITING_BETA

    def hear(self, event: Json, reply: Reply) -> None:
        message = event["message"] if isinstance(event.get("message"), dict) else event
        reply.id = base.identifier(message.get("id")) or reply.id
        reply.model = word(message.get("model")) or reply.model
        reply.error = base.error_name(event) or reply.error
        for holder in (message, event.get("delta")):
            reply.stop = word(dig(holder, "stop_reason")) or reply.stop
            reply.diagnosis = word(dig(holder, "diagnostics", "cache_miss_reason", "type")) or reply.diagnosis
        reply.refused = reply.stop == "refusal"
        for part in base.objects(message.get("content") or [event.get("content_block"), event.get("delta")]):
            _hear_part(part, reply)
        if event.get("type") == "content_block_stop":
            _finish_call(reply)
        if isinstance(usage := message.get("usage"), dict):
            reply.usage = _usage(reply.report(usage))


def _hear_part(part: Json, reply: Reply) -> None:
    if isinstance(text := part.get("text"), str):
        reply.text.append(text)
    elif isinstance(ident := part.get("id") or part.get("signature"), str) and ident:
        reply.idents.append(ident)
        if part.get("type") == "tool_use":
            reply.calls[ident] = Call(word(part.get("name")), as_text(part.get("input") or {}))
    elif isinstance(piece := part.get("partial_json"), str):
        reply.unfinished_input.append(piece)


def _finish_call(reply: Reply) -> None:
    """Spell a streamed call's input as `read` will, so that a delta and a full resend meet on the same keys."""
    source, reply.unfinished_input = "".join(reply.unfinished_input), []
    if source and (call := reply.calls.get(ident := reply.idents[-1])):
        reply.calls[ident] = Call(call.name, as_text(parse(source.encode()).value))


def _usage(fields: Json) -> Usage:
    fresh = count(fields.get("input_tokens"))
    read, written = count(fields.get("cache_read_input_tokens")), count(fields.get("cache_creation_input_tokens"))
    total = None if fresh is None else fresh + (read or 0) + (written or 0)
    lifetimes = {ttl: dig(fields, "cache_creation", f"ephemeral_{ttl}_input_tokens") for ttl in ("5m", "1h")}
    return Usage.of_total(total, read, written, lifetimes, fields.get("output_tokens"))
