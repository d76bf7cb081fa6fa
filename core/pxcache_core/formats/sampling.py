"""Asks for a reply that leaves nothing behind at the provider, and reads the calls in it."""

from typing import Any

from pxcache_core.formats import ANTHROPIC, CHAT, CONVERSE, GEMINI, RESPONSES, Route
from pxcache_core.formats.base import Wire, dig, objects, without
from pxcache_core.formats.converse import NATIVE_FIELDS
from pxcache_core.prompt.blocks import Call, Prompt
from pxcache_core.prompt.jsonio import Json, spelled
from pxcache_core.prompt.usage import count

_CLIENT_TOOLS = ("function", "custom", "namespace")
_ANTHROPIC_CLIENT_TOOLS = ("bash_", "text_editor_", "computer_", "memory_")
# Fields that switch on tools at the provider, or bring in stored content that may.
_SERVER_FIELDS = ("mcp_servers", "container", "web_search_options", "search_parameters", "plugins", "prompt")
_SEARCHING_MODELS = ("search", ":online", "sonar", "compound")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
_GEMINI_CONFIGS = ("generationConfig", "generation_config")


def may_run_server_tools(wire: Wire, prompt: Prompt) -> bool:
    """Return whether the provider might run a tool by itself. A tool of an unknown type counts as such a tool."""
    body = prompt.body
    if wire is GEMINI:
        inner = body.get("request", body)
        tools = inner.get("tools") or []
        kinds = {kind for group in objects(tools if isinstance(tools, list) else [tools]) for kind in group}
        is_stored = "cachedContent" in inner or "cached_content" in inner
        return is_stored or bool(kinds - {"functionDeclarations", "function_declarations"})
    if wire is CONVERSE:
        native = {"tools", *_SERVER_FIELDS}.intersection(body.get(NATIVE_FIELDS) or ())
        return bool(native) or any(b.name == "toolAddition" or (b.static and b.fixed) for b in prompt.blocks)
    if any(field in body for field in _SERVER_FIELDS) or any(mark in prompt.model for mark in _SEARCHING_MODELS):
        return True
    added = (tool for item in objects(wire.messages(body)) for tool in objects(item.get("tools")))
    types = {spelled(tool.get("type") or "custom") for tool in (*objects(body.get("tools")), *added)}
    own = _ANTHROPIC_CLIENT_TOOLS if wire is ANTHROPIC else ()
    changes_tools = any(block.name == "tool_addition" for block in prompt.blocks)
    return changes_tools or any(kind not in _CLIENT_TOOLS and not kind.startswith(own) for kind in types)


def single_reply(wire: Wire, body: Json, most: int) -> tuple[Json, int]:
    """Return `body` asking for one unstreamed, unstored reply of about `most` tokens at most, and its exact limit."""
    if wire is GEMINI:
        inner = body.get("request", body)
        key = next((key for key in _GEMINI_CONFIGS if key in inner), _GEMINI_CONFIGS[0])
        config = inner.get(key) or {}
        limit = _limit(config, most)
        config = without(config, *_OUTPUT_LIMITS, "candidateCount", "candidate_count") | {"maxOutputTokens": limit}
        return body | ({"request": inner | {key: config}} if "request" in body else {key: config}), limit
    if wire is CONVERSE:
        config, least = body.get("inferenceConfig") or {}, output_limit(wire.shortest_reply(body)) or 1
        limit = _limit(config, most + least - 1)  # the shortest reply is one token more than the thinking budget
        return body | {"inferenceConfig": config | {"maxTokens": limit}}, limit
    limit = _limit(body, most + (count(dig(body, "thinking", "budget_tokens")) or 0))
    usual = "max_output_tokens" if wire is RESPONSES else "max_completion_tokens" if wire is CHAT else "max_tokens"
    limits = dict.fromkeys([name for name in _OUTPUT_LIMITS if name in body] or [usual], limit)
    unstored = {"store": False} if wire is RESPONSES or "store" in body else {}
    return without(body, "stream", "stream_options", "background", "n") | limits | unstored, limit


def output_limit(body: Json) -> int | None:
    """Return a body's cap on output, in the formats where a thinking budget must fit under that cap."""
    return count(body.get("max_tokens", dig(body, "inferenceConfig", "maxTokens")))


def _limit(holder: Json, most: int) -> int:
    return min(count(holder.get(name)) or most for name in _OUTPUT_LIMITS)


def calls_in(wire: Wire, reply: Any) -> list[Call]:
    """Return the calls of a whole reply, read as a later request would hold them. Raises Unreadable."""
    if wire is GEMINI:
        candidates = objects(dig(reply, "candidates") or dig(reply, "response", "candidates"))
        messages = [candidate.get("content") or {} for candidate in candidates[:1]]
    elif wire is CHAT:
        messages = [choice.get("message") for choice in objects(dig(reply, "choices"))[:1]]
    elif wire is CONVERSE:
        messages = [dig(reply, "output", "message")]
    else:
        messages = objects(dig(reply, "output")) if wire is RESPONSES else [reply]
    return [block.call for block in Route(wire).read({wire.messages_key: messages}).blocks if block.call]
