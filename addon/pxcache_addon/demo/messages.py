"""The Anthropic Messages format: a request read into a Prompt, and a reply written out."""

import json
import re
from collections.abc import Sequence

from pxcache_addon.demo import rules, thinking
from pxcache_addon.demo.cache import Usage
from pxcache_addon.demo.prompt import Block, Json, Picture, Prompt, Reply, canonical, require

LIFETIMES = {"5m": 300, "1h": 3600}
_BILLING_LINE = "x-anthropic-billing-header:"
_MINIMUM_PREFIXES = {r"opus-4-[56]|haiku-4": 4096, r"opus-4-7": 2048, r"-4\b|sonnet-5(?!-\d\b)": 1024, r"": 512}
_STOP_REASONS = {"done": "end_turn", "length": "max_tokens", "refusal": "refusal"}
_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error", 529: "overloaded_error"}


def read(body: Json, *, first_party: bool = True) -> Prompt:
    """Parse a request, or raise Refusal as the provider would. `first_party` strips the billing line."""
    system = _parts(body.get("system"))
    if first_party and system and system[0]["text"].startswith(_BILLING_LINE):
        system = system[1:]
    turns = [(message["role"], _parts(message.get("content"))) for message in body["messages"]]
    rules.check_turns(turns)
    for message, (_, parts) in zip(body["messages"], turns, strict=True):
        rules.check_cleared(message.get("clear_at"), parts)
    content = [(role, part) for role, parts in [("system", system), *turns] for part in parts]
    for role, part in content:
        rules.check_part(role, part)
    placed = [("tools", tool) for tool in body.get("tools") or [] if not tool.get("defer_loading")] + content
    prompt = Prompt(
        model=body["model"],
        blocks=tuple(_block(role, part) for role, part in placed),
        minimum=next(size for models, size in _MINIMUM_PREFIXES.items() if re.search(models, body["model"])),
        markers=_markers([part for _, part in placed], body.get("cache_control")),
        settings=canonical([body.get("tool_choice"), body.get("thinking"), body.get("output_config")]),
    )
    rules.check_images(prompt.blocks)
    thinking.verify(prompt)
    return prompt


def _parts(content: str | list[Json] | None) -> list[Json]:
    """Return content as blocks; a string is one text block."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    parts = []
    for part in content or []:
        if part["type"] == "tool_result":
            parts.append(part | {"content": _parts(part.get("content"))})
        else:
            parts.append(part)
    return parts


def _block(role: str, part: Json) -> Block:
    identity = canonical({name: value for name, value in part.items() if name != "cache_control" and value is not None})
    if role == "tools":
        return Block(role, "tool", identity, identity)
    match part["type"]:
        case "text":
            return Block(role, "text", part["text"], identity)
        case "thinking":
            return Block(role, "thinking", part["thinking"], identity)
        case "image" if part["source"]["type"] == "base64":
            picture = Picture.decode(part["source"]["media_type"], part["source"]["data"])
            return Block(role, "image", "", identity, pictures=(picture,))
        case "tool_use":
            return Block(role, "call", f"{part['name']} {json.dumps(part['input'])}", identity, part["id"])
        case "tool_result":
            inner = [_block(role, piece) for piece in part["content"]]
            text = "\n".join(piece.text for piece in inner if piece.text)
            pictures = tuple(picture for piece in inner for picture in piece.pictures)
            return Block(role, "result", text, identity, part["tool_use_id"], pictures)
        case _:
            return Block(role, "other", identity, identity)


def _markers(parts: Sequence[Json], top_level: Json | None) -> dict[int, int]:
    """Return each cache marker's lifetime by block index. A marker on the request stands on its last block."""
    markers = {index: _lifetime(part["cache_control"]) for index, part in enumerate(parts) if part.get("cache_control")}
    lifetimes = list(markers.values())
    if top_level:
        lifetime = _lifetime(top_level)
        require(markers.setdefault(len(parts) - 1, lifetime) == lifetime, "cache_control: the last block's ttl differs")
        lifetimes.append(lifetime)
    rules.check_markers(lifetimes)
    return markers


def _lifetime(marker: Json) -> int:
    ttl = marker.get("ttl", "5m")
    require(marker.get("type") == "ephemeral" and ttl in LIFETIMES, f"cache_control: invalid value {marker}")
    return LIFETIMES[ttl]


def write(number: int, prompt: Prompt, reply: Reply, usage: Usage) -> Json:
    """Return the body of a reply."""
    content: list[Json] = []
    if reply.thinking is not None:
        signature = thinking.sign(reply.thinking, prompt)
        content.append({"type": "thinking", "thinking": reply.thinking, "signature": signature})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    content += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    stop_reason = _STOP_REASONS[reply.stop]
    if reply.calls and reply.stop == "done":
        stop_reason = "tool_use"
    written = {
        f"ephemeral_{ttl}_input_tokens": usage.written_by_lifetime.get(seconds, 0) for ttl, seconds in LIFETIMES.items()
    }
    return {
        "id": f"msg_{number:06}",
        "type": "message",
        "role": "assistant",
        "model": prompt.model,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.fresh,
            "cache_read_input_tokens": usage.read,
            "cache_creation_input_tokens": usage.written,
            "cache_creation": written,
            "output_tokens": reply.tokens,
        },
    }


def error(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}
