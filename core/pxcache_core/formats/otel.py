"""Reads OpenTelemetry GenAI input messages, for comparing requests that were only traced."""

from collections.abc import Iterator
from typing import Any

from pxcache_core.formats.fields import (
    SHAPE_ERRORS,
    dig,
    listed,
    objects,
    string,
    word,
)
from pxcache_core.formats.parts import (
    mark_leading_system,
    text_block,
    tool_blocks,
    unknown_block,
)
from pxcache_core.prompt.blocks import Block, Call, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, Unreadable, spelled, try_parse

_MESSAGES = "gen_ai.input.messages"


def is_trace(value: Any) -> bool:
    return _MESSAGES in _attributes(value)


def read(value: Any) -> Prompt:
    """Return the Prompt in a list of messages, a span's attributes, or a span."""
    attributes = _attributes(value)
    try:
        blocks = tool_blocks(_decoded(attributes.get("gen_ai.tool.definitions") or []))
        blocks += _read_parts(_decoded(attributes.get("gen_ai.system_instructions") or []), "system", None)
        for index, message in enumerate(_decoded(attributes[_MESSAGES])):
            blocks += _read_parts(listed(message["parts"]), string(message["role"]), index)
    except SHAPE_ERRORS:
        raise Unreadable("not OpenTelemetry GenAI input messages: each needs a `role` and a list of `parts`") from None
    return Prompt({}, mark_leading_system(blocks), word(attributes.get("gen_ai.request.model")))


def _attributes(value: Any) -> Json:
    if isinstance(value, list):
        return {_MESSAGES: value}
    attributes = value
    if isinstance(value, dict):
        attributes = value.get("attributes", value)
    if isinstance(attributes, dict):
        return attributes
    # OTLP exports them as a list of pairs.
    return {spelled(pair.get("key")): dig(pair, "value", "stringValue") for pair in objects(attributes)}


def _decoded(value: Any) -> list[Any]:
    """Return a list that an attribute holds as it is, or as JSON text."""
    if isinstance(value, str):
        value = try_parse(value)
    return listed(value)


def _read_parts(parts: list[Any], role: str, message: int | None) -> Iterator[Block]:
    for part in parts:
        ident = spelled(part.get("id") or "")
        match part.get("type"):
            case "text":
                yield text_block(string(part["content"]), role, message)
            case "tool_call":
                call = Call(string(part["name"]), spelled(part.get("arguments")))
                yield Block(Kind.CALL, role, call.source, part, message, call.name, ident, call)
            case "tool_call_response":
                text = spelled(part.get("response", part.get("result")))
                yield Block(Kind.RESULT, "user", text, part, message, "tool_call_response", ident)
            case _:
                yield unknown_block(part, role, message)
