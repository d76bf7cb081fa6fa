"""Anthropic Messages, also as served by Vertex, Bedrock, Azure and DeepSeek."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import structs

from pxcache_core.formats import base
from pxcache_core.formats.base import dig, opaque, word
from pxcache_core.prompt.blocks import Block, Call, Image, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, Unreadable, as_text, parse, spelled
from pxcache_core.prompt.usage import REGIONAL, Pass, Reply, StreamedPart, Usage, count, tiers_of

BILLING_LINE = "x-anthropic-billing-header:"

_COUNTED_FIELDS = ("model", "messages", "system", "tools", "tool_choice", "thinking")
_CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json")
_Counts = TypeVar("_Counts", Usage, Pass)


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
            is_cleared = role == "system" and message.get("clear_at") == "next_user_message"
            for block in self._read_content(content, role, index) if content else [opaque(message, role, index)]:
                block.hidden = is_cleared  # it is shown once, and never cached
                blocks.append(block)
        edits = [spelled(edit.get("type")) for edit in base.objects(dig(body, "context_management", "edits"))]
        continues = base.identifier(dig(body, "thread", "previous_message_id"))
        return Prompt(
            body,
            blocks,
            model=word(body.get("model")),
            settings=base.settings_of(
                body, "tool_choice", "thinking.type", "thinking.budget_tokens", "output_config.effort", "speed"
            ),
            marker=base.marker_of(body),
            continues=continues,
            held_sections=tuple(name for name in ("tools", "system") if continues and not body.get(name)),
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
                    call = _read_call(part)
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
                    block = base.unknown_block(part, role, message)
                    block.server_call = _server_call(part)
                    yield block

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
        if "anthropic_version" in body:  # Bedrock refuses `stream`, and neither it nor Vertex is known to take zero
            return base.without(body, "stream") | {"max_tokens": (budget or 0) + 1}
        return body | {"stream": False, "max_tokens": budget + 1 if budget else int(bool(forced))}

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        if not path.endswith("/messages"):
            return None
        return f"{path}/count_tokens", {field: body[field] for field in _COUNTED_FIELDS if field in body}

    def stores_responses(self, body: Json) -> bool:
        return "thread" in body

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
        if isinstance(usage := message.get("usage"), dict):
            _hear_usage(usage, reply)
        # A thread's next request leaves this reply out, so its blocks are kept for comparing with a later resend.
        whole_parts = base.objects(message.get("content") or [_follow_stream(event, reply)])
        reply.blocks += [block.seal() for block in self._read_content(whole_parts, "assistant", 0)]


def _read_call(part: Json) -> Call:
    """Return the call of a `tool_use` block, in a request or in a reply. A model may garble the tool's name."""
    return Call(base.string(part["name"]), as_text(part.get("input", {})), by_program=base.has_program_caller(part))


def _server_call(part: Json) -> str:
    """Return the id of the provider's own call that a block makes or answers, or "" if it does neither."""
    ident = part.get("id" if part.get("type") in _SERVER_CALLS else "tool_use_id")
    return ident if isinstance(ident, str) else ""


def _hear_part(part: Json, reply: Reply) -> None:
    if part.get("type") in _SERVER_CALLS:
        reply.server_tools.append(word(part.get("name")))
        reply.pending.add(_server_call(part))
    elif answered := _server_call(part):
        reply.pending.discard(answered)
    elif isinstance(text := part.get("text"), str):
        reply.text.append(text)
    elif isinstance(ident := part.get("id") or part.get("signature") or part.get("data"), str) and ident:
        reply.idents.append(ident)
        if part.get("type") == "tool_use" and isinstance(part.get("name"), str):
            reply.calls[ident] = _read_call(part)


def _follow_stream(event: Json, reply: Reply) -> Json | None:
    """Add a stream's event to the content block that it belongs to, and return that block if the event ends it."""
    index = spelled(event.get("index"))
    if isinstance(start := event.get("content_block"), dict):
        reply.streamed[index] = StreamedPart(start, defaultdict(list))
    if (part := reply.streamed.get(index)) is None:
        return None
    for field in _STREAMED_FIELDS:
        if (piece := dig(event, "delta", field)) and isinstance(piece, str):
            part.pieces[field].append(piece)
    if "partial_json" in part.pieces:
        reply.unfinished.add(spelled(part.start.get("id")))
    if event.get("type") == "content_block_stop":
        return _finish_part(reply.streamed.pop(index), reply)
    return None


def _finish_part(part: StreamedPart, reply: Reply) -> Json:
    """Return a streamed block whole, and give its call the input. If that is not valid JSON, it stays unfinished."""
    texts = {field: "".join([part.start.get(field) or "", *pieces]) for field, pieces in part.pieces.items()}
    source = texts.pop("partial_json", None)
    whole = part.start | texts
    if source is None:
        return whole
    with suppress(Unreadable):
        whole["input"] = parse(source.encode()).value
        ident = spelled(whole.get("id"))
        reply.unfinished.discard(ident)
        if ident in reply.calls:
            reply.calls[ident] = _read_call(whole)
    return whole


def _hear_usage(report: Json, reply: Reply) -> None:
    # A gateway may open with the whole input as fresh, and say only at the end that all of it was cached.
    if report.get("input_tokens") == 0 and _cached(report) > _cached(reply.reported):
        reply.reported["input_tokens"] = 0
    reply.usage = read_usage(reply.report(report), ran_tools=bool(reply.server_tools))


def read_usage(fields: Json, *, ran_tools: bool = False) -> Usage:
    """Return the usage that a whole reply reports. `ran_tools` says that it is known to have run server-side tools."""
    region = REGIONAL if fields.get("inference_geo") == "us" else ""
    tiers = tiers_of(fields.get("service_tier"), fields.get("speed"), region)
    iterations, ran = base.objects(fields.get("iterations")), fields.get("server_tool_use")
    summed = not iterations and (ran_tools or (isinstance(ran, dict) and any(ran.values())))
    usage = structs.replace(_counts(Usage, fields), tiers=tiers, summed=summed)
    if not iterations or (len(iterations) == 1 and iterations[0].get("type") == "message"):
        return usage
    passes = [_pass(one, usage) for one in iterations]
    messages = [one for one in passes if one.kind == "message"]
    if usage.read is not None and messages and all(one.read is None for one in messages):
        # Only the reply's own counts, which add up these passes, say what was cached.
        passes = [*(one for one in passes if one.kind != "message"), _counts(Pass, fields)]
        return structs.replace(usage.with_passes(passes), summed=len(messages) > 1)
    return usage.with_passes(passes)


def _pass(fields: Json, whole: Usage) -> Pass:
    """Return one iteration. If it does not say how long its writes live, they live as long as the reply's."""
    one = structs.replace(_counts(Pass, fields), kind=word(fields.get("type")), model=word(fields.get("model")))
    if one.written and not one.written_by_lifetime and len(whole.written_by_lifetime) == 1 and one.kind == "message":
        return structs.replace(one, written_by_lifetime=dict.fromkeys(whole.written_by_lifetime, one.written))
    return one


def _counts(kind: type[_Counts], fields: Json) -> _Counts:
    fresh, (read, written) = count(fields.get("input_tokens")), map(fields.get, _CACHE_COUNTS)
    split = created if isinstance(created := fields.get("cache_creation"), dict) else {}
    lifetimes = {"5m": split.get("ephemeral_5m_input_tokens"), "1h": split.get("ephemeral_1h_input_tokens")}
    total = None if fresh is None else fresh + (count(read) or 0) + (count(written) or 0)
    return kind.of_total(total, read, written, lifetimes, fields.get("output_tokens"))


def _cached(fields: Json) -> int:
    return sum(count(fields.get(name)) or 0 for name in _CACHE_COUNTS)
