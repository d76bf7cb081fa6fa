"""Asks for a reply that leaves nothing behind at the provider, and reads the calls in it."""

from typing import Any

from pxcache_core.formats import CHAT, CONVERSE, GEMINI, RESPONSES, Route
from pxcache_core.formats.converse import NATIVE_FIELDS
from pxcache_core.formats.fields import dig, objects, without
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Block, Call, Kind
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import count

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
_GEMINI_CONFIGS = ("generationConfig", "generation_config")
# These hold the system prompt and the tools, or say how to treat the prompt that they came with.
_PROMPT_FIELDS = """
    system instructions systemInstruction system_instruction tools tool_choice toolConfig tool_config functions
    function_call parallel_tool_calls max_tool_calls cache_control context_management diagnostics
"""
_USUAL_LIMITS = {RESPONSES: "max_output_tokens", CHAT: "max_completion_tokens"}


def unstored(wire: Wire, body: Json) -> Json:
    """Return `body` asking the provider to store nothing, and to try no other model, whose price would differ."""
    body = without(body, "background", "background_options", "fallbacks")
    if wire is CHAT and body.get("store"):
        body = without(body, "metadata")  # it describes a stored completion, and may be refused without one
    if wire is RESPONSES or "store" in body:
        return body | {"store": False}
    return body


def single_reply(wire: Wire, body: Json, most: int) -> tuple[Json, int]:
    """Return `body` asking for one unstreamed, unstored reply of about `most` tokens at most, and its exact limit."""
    if wire is GEMINI:
        inner = body.get("request", body)
        key = next((key for key in _GEMINI_CONFIGS if key in inner), _GEMINI_CONFIGS[0])
        config = inner.get(key) or {}
        limit = _limit(config, most)
        config = without(config, *_OUTPUT_LIMITS, "candidateCount", "candidate_count") | {"maxOutputTokens": limit}
        if "request" in body:
            return body | {"request": inner | {key: config}}, limit
        return body | {key: config}, limit
    if wire is CONVERSE:
        config = body.get("inferenceConfig") or {}
        least = output_limit(wire.shortest_reply(body)) or 1
        limit = _limit(config, most + least - 1)  # the shortest reply is one token more than the thinking budget
        return body | {"inferenceConfig": config | {"maxTokens": limit}}, limit
    limit = _limit(body, most + (count(dig(body, "thinking", "budget_tokens")) or 0))
    usual = _USUAL_LIMITS.get(wire, "max_tokens")
    limits = dict.fromkeys([name for name in _OUTPUT_LIMITS if name in body] or [usual], limit)
    return without(unstored(wire, body), "stream", "stream_options", "n") | limits, limit


def output_limit(body: Json) -> int | None:
    """Return the most output tokens that a body asks for, in any format, or None if it sets no limit."""
    if dig(body, "prompt_cache_options", "prewarm") is True:
        return 0
    return token_limit(body)


def token_limit(body: Json) -> int | None:
    """Return the body's limit on output tokens. It is what remains if a gateway drops `prewarm`."""
    inner = body.get("request", body)
    holders = [body, body.get("inferenceConfig"), *(dig(inner, key) for key in _GEMINI_CONFIGS)]
    limits = (count(dig(holder, name)) for holder in holders for name in _OUTPUT_LIMITS)
    return max((limit for limit in limits if limit is not None), default=None)


def with_prewarm(body: Json) -> Json:
    """Return a Responses request that only fills the cache, and has the model produce nothing."""
    return body | {"prompt_cache_options": (body.get("prompt_cache_options") or {}) | {"prewarm": True}}


def with_least_output(body: Json) -> Json:
    """Return a request for no output as one for the least, which is all that some gateways take."""
    if body.get("max_tokens") == 0:
        return body | {"max_tokens": 1}
    options = without(body["prompt_cache_options"], "prewarm")
    if options:
        return body | {"prompt_cache_options": options}
    return without(body, "prompt_cache_options")


def with_only_question(wire: Wire, body: Json, question: str) -> Json:
    """Return a request with the settings of `body`, whose whole prompt is one question."""
    written = wire.write(Route(wire).read(body), [Block(Kind.TEXT, "user", question, edited=True)])
    bare = without(written, *_PROMPT_FIELDS.split())
    for wrapper in ("request", NATIVE_FIELDS):
        if isinstance(bare.get(wrapper), dict):
            bare[wrapper] = without(bare[wrapper], *_PROMPT_FIELDS.split())
    return bare


def _limit(holder: Json, most: int) -> int:
    """Return `most`, or the limit on output that `holder` sets if that is lower."""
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
    elif wire is RESPONSES:
        messages = objects(dig(reply, "output"))
    else:
        messages = [reply]
    return [block.call for block in Route(wire).read({wire.messages_key: messages}).blocks if block.call]
