"""Reads OpenTelemetry GenAI input messages, for comparing requests that were only traced."""

from collections.abc import Iterator
from typing import Any

from pxcache_core.formats import SHAPE_ERRORS, base
from pxcache_core.prompt.blocks import Block, Call, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, Unreadable, spelled, try_parse

_MESSAGES = "gen_ai.input.messages"


def is_trace(value: Any) -> bool:
    return isinstance(value, list) or _MESSAGES in _attributes(value)


def read(value: Any) -> Prompt:
    """Return the Prompt in a list of messages, a span's attributes, or a span."""
    attributes = {_MESSAGES: value} if isinstance(value, list) else _attributes(value)
    try:
        blocks = [base.tool_block(tool) for tool in _decoded(attributes.get("gen_ai.tool.definitions") or [])]
        blocks += _read_parts(_decoded(attributes.get("gen_ai.system_instructions") or []), "system", None)
        for index, message in enumerate(_decoded(attributes[_MESSAGES])):
            blocks += _read_parts(base.listed(message["parts"]), base.string(message["role"]), index)
    except SHAPE_ERRORS:
        raise Unreadable("not OpenTelemetry GenAI input messages: each needs a `role` and a list of `parts`") from None
    return Prompt({}, base.mark_leading_system(blocks), base.word(attributes.get("gen_ai.request.model")))


def _attributes(span: Any) -> Json:
    attributes = span.get("attributes", span) if isinstance(span, dict) else None
    if isinstance(attributes, list):  # as OTLP exports them
        return {spelled(pair.get("key")): base.dig(pair, "value", "stringValue") for pair in base.objects(attributes)}
    return attributes if isinstance(attributes, dict) else {}


def _decoded(value: Any) -> list[Any]:
    return base.listed(try_parse(value) if isinstance(value, str) else value)


def _read_parts(parts: list[Any], role: str, message: int | None) -> Iterator[Block]:
    for part in parts:
        ident = spelled(part.get("id") or "")
        match part.get("type"):
            case "text":
                yield base.text_block(base.string(part["content"]), role, message)
            case "tool_call":
                call = Call(base.string(part["name"]), spelled(part.get("arguments")))
                yield Block(Kind.CALL, role, call.source, part, message, call.name, ident, call)
            case "tool_call_response":
                text = spelled(part.get("response", part.get("result")))
                yield Block(Kind.RESULT, "user", text, part, message, "tool_call_response", ident)
            case _:
                yield base.unknown_block(part, role, message)
