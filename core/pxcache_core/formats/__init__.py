"""Tells which wire format a request is in, and reads its body as a Prompt."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from pxcache_core.formats.anthropic import Anthropic
from pxcache_core.formats.converse import NATIVE_FIELDS, Converse
from pxcache_core.formats.fields import SHAPE_ERRORS as SHAPE_ERRORS
from pxcache_core.formats.fields import dig, objects, word
from pxcache_core.formats.gemini import Gemini
from pxcache_core.formats.openai_chat import OpenAIChat
from pxcache_core.formats.openai_responses import OpenAIResponses
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Prompt
from pxcache_core.prompt.jsonio import Unreadable

ANTHROPIC = Anthropic()
CHAT = OpenAIChat()
RESPONSES = OpenAIResponses()
GEMINI = Gemini()
CONVERSE = Converse()


class Purpose(StrEnum):
    GENERATE = "generate"
    COUNT = "count"
    COMPACT = "compact"


@dataclass(frozen=True)
class Route:
    """What a URL path says of a request."""

    wire: Wire
    purpose: Purpose = Purpose.GENERATE
    model: str = ""  # where the path names it

    def read(self, body: Any) -> Prompt:
        """Return the body as a Prompt. Raises Unreadable."""
        try:
            prompt = self.wire.read(body)
        except SHAPE_ERRORS:
            raise Unreadable(f"not shaped like a request in the {self.wire.name} format") from None
        prompt.model = self.model or prompt.model
        return prompt


_PATHS: list[tuple[str, Wire, Purpose]] = [
    (r"/messages/count_tokens$|/models/count-tokens:rawPredict$", ANTHROPIC, Purpose.COUNT),
    (r"(?:^|/v1)/messages$|/workspaces/[^/]+/invoke$", ANTHROPIC, Purpose.GENERATE),
    (r"/anthropic/models/(?P<model>[^/:]+):(?:streamR|r)awPredict$", ANTHROPIC, Purpose.GENERATE),
    (r"^/model/(?=.{0,200}anthropic)(?P<model>.+)/invoke(?:-with-response-stream)?$", ANTHROPIC, Purpose.GENERATE),
    (r"/model/(?P<model>.{1,2048})/converse(?:-stream)?$", CONVERSE, Purpose.GENERATE),
    (r"/model/(?P<model>.{1,2048})/count-tokens$", CONVERSE, Purpose.COUNT),  # its body tells the format that it holds
    (r"/chat/completions$", CHAT, Purpose.GENERATE),
    (r"/responses$", RESPONSES, Purpose.GENERATE),
    (r"/responses/input_tokens$", RESPONSES, Purpose.COUNT),
    (r"/responses/compact$", RESPONSES, Purpose.COMPACT),
    (r"(?:/models/(?P<model>[^/:]+))?:(?:streamG|g)enerateContent$", GEMINI, Purpose.GENERATE),
    (r"(?:/models/(?P<model>[^/:]+))?:countTokens$", GEMINI, Purpose.COUNT),
]
_WHOLE_REPLY_PATHS = {
    ":streamGenerateContent": ":generateContent",
    ":streamRawPredict": ":rawPredict",
    "/invoke-with-response-stream": "/invoke",
    "/converse-stream": "/converse",
}
_ANTHROPIC_PARTS = frozenset({"tool_use", "tool_result", "thinking", "image"})
_CONVERSE_FIELDS = frozenset({"modelId", "toolConfig", "inferenceConfig", "guardrailConfig", NATIVE_FIELDS})


def route(path: str) -> Route | None:
    """Return the route of a URL path, or None for one that is no LLM call."""
    return _route(path.partition("?")[0])  # the query may hold a key, so it stays out of the cache


@lru_cache(256)
def _route(path: str) -> Route | None:
    path = unquote(path).rstrip("/")
    for pattern, wire, purpose in _PATHS:
        found = re.search(pattern, path)
        if found:
            return Route(wire, purpose, word(found.groupdict().get("model")))
    return None


def unstreamed(path: str) -> str:
    """Return the path that asks for a whole reply, on hosts where the path decides whether it is streamed."""
    path, _, query = path.partition("?")
    for streamed, whole in _WHOLE_REPLY_PATHS.items():
        path = path.replace(streamed, whole)
    query = "&".join(pair for pair in query.split("&") if pair != "alt=sse")
    if query:
        return f"{path}?{query}"
    return path


def usual_path(body: Any) -> str:
    """Return the path that a body of this shape is usually sent to, for a request that comes without one."""
    if not isinstance(body, dict):
        raise Unreadable("not a request body: expected a JSON object")
    if dig(body, "request", "contents") is not None:
        return "/v1internal:generateContent"
    if "contents" in body:
        return f"/v1beta/models/{word(body.get('model')).rpartition('/')[2] or 'unknown'}:generateContent"
    if "messages" in body and _is_converse(body):
        return f"/model/{word(body.get('modelId')) or 'unknown'}/converse"
    if "messages" in body and _is_anthropic(body):
        return "/v1/messages"
    if "messages" in body:
        return "/v1/chat/completions"
    if "input" in body:
        return "/v1/responses"
    raise Unreadable("not a request body: it has no `messages`, `input` or `contents`")


def guess_route(body: Any) -> Route:
    """Return the route for a body that comes without a path. Raises Unreadable."""
    found = route(usual_path(body))
    assert found is not None
    return found


def _is_converse(body: dict[str, Any]) -> bool:
    """Return whether the body has one of Converse's own fields, or parts with a single key, as only it has."""
    contents = [body.get("system"), *(message.get("content") for message in objects(body["messages"]))]
    parts = [part for content in contents for part in objects(content)]
    has_bare_parts = bool(parts) and all(len(part) == 1 and "type" not in part for part in parts)
    return has_bare_parts or not _CONVERSE_FIELDS.isdisjoint(body)


def _is_anthropic(body: dict[str, Any]) -> bool:
    """Return whether a body with `messages` looks more like Anthropic's than like Chat Completions."""
    messages = objects(body["messages"])
    tools = objects(body.get("tools"))
    if any("function" in tool for tool in tools) or any("tool_calls" in message for message in messages):
        return False
    if "system" in body or any("input_schema" in tool for tool in tools):
        return True
    if messages and messages[0].get("role") in ("system", "developer"):
        return False
    kinds = {str(part.get("type")) for message in messages for part in objects(message.get("content"))}
    return bool(kinds & _ANTHROPIC_PARTS) or ("max_tokens" in body and "image_url" not in kinds)
