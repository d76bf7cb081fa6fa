"""Wire formats: which one a request speaks, and its body as a Prompt."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any
from urllib.parse import unquote

from pxcache_core.jsonio import Unreadable
from pxcache_core.prompt import Prompt
from pxcache_core.wire.anthropic import Anthropic
from pxcache_core.wire.base import Wire, dig, objects, word
from pxcache_core.wire.gemini import Gemini
from pxcache_core.wire.openai_chat import OpenAIChat
from pxcache_core.wire.openai_responses import OpenAIResponses

# What indexing into JSON of another shape raises. Readers assume the right shape and leave these to their callers.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError)

ANTHROPIC, CHAT, RESPONSES, GEMINI = Anthropic(), OpenAIChat(), OpenAIResponses(), Gemini()


class Purpose(StrEnum):
    GENERATE = "generate"
    COUNT = "count"
    COMPACT = "compact"


@dataclass(frozen=True)
class Route:
    wire: Wire
    purpose: Purpose = Purpose.GENERATE
    model: str = ""  # where the path names it

    def read(self, body: Any) -> Prompt:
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
    (r"/chat/completions$", CHAT, Purpose.GENERATE),
    (r"/responses$", RESPONSES, Purpose.GENERATE),
    (r"/responses/input_tokens$", RESPONSES, Purpose.COUNT),
    (r"/responses/compact$", RESPONSES, Purpose.COMPACT),
    (r"(?:/models/(?P<model>[^/:]+))?:(?:streamG|g)enerateContent$", GEMINI, Purpose.GENERATE),
    (r"(?:/models/(?P<model>[^/:]+))?:countTokens$", GEMINI, Purpose.COUNT),
]
_USUAL_PATHS = {ANTHROPIC: "/v1/messages", CHAT: "/v1/chat/completions", RESPONSES: "/v1/responses"}
_WHOLE_REPLY_PATHS = {
    ":streamGenerateContent": ":generateContent",
    ":streamRawPredict": ":rawPredict",
    "/invoke-with-response-stream": "/invoke",
}
_ANTHROPIC_PARTS = frozenset({"tool_use", "tool_result", "thinking", "image"})


def route(path: str) -> Route | None:
    """The route of a URL path, or None for one that is no LLM call."""
    path = unquote(path.partition("?")[0]).rstrip("/")
    for pattern, wire, purpose in _PATHS:
        if found := re.search(pattern, path):
            return Route(wire, purpose, word(found.groupdict().get("model")))
    return None


def unstreamed(path: str) -> str:
    """The path that takes the same request for a whole reply, on hosts where the path decides that."""
    path, _, query = path.partition("?")
    for streamed, whole in _WHOLE_REPLY_PATHS.items():
        path = path.replace(streamed, whole)
    query = "&".join(pair for pair in query.split("&") if pair != "alt=sse")
    return f"{path}?{query}" if query else path


def usual_path(body: Any) -> str:
    """The path that a body would be sent to, told from its shape: for requests that come without one."""
    if not isinstance(body, dict):
        raise Unreadable("not a request body: expected a JSON object")
    if dig(body, "request", "contents") is not None:
        return "/v1internal:generateContent"
    if "contents" in body:
        return f"/v1beta/models/{word(body.get('model')).rpartition('/')[2] or 'unknown'}:generateContent"
    if "messages" in body:
        return _USUAL_PATHS[ANTHROPIC if _is_anthropic(body) else CHAT]
    if "input" in body:
        return _USUAL_PATHS[RESPONSES]
    raise Unreadable("not a request body: it has no `messages`, `input` or `contents`")


def guess_route(body: Any) -> Route:
    found = route(usual_path(body))
    assert found is not None
    return found


def _is_anthropic(body: dict[str, Any]) -> bool:
    messages, tools = objects(body["messages"]), objects(body.get("tools"))
    if any("function" in tool for tool in tools) or any("tool_calls" in message for message in messages):
        return False
    if "system" in body or any("input_schema" in tool for tool in tools):
        return True
    if messages and messages[0].get("role") in ("system", "developer"):
        return False
    kinds = {str(part.get("type")) for message in messages for part in objects(message.get("content"))}
    return bool(kinds & _ANTHROPIC_PARTS) or ("max_tokens" in body and "image_url" not in kinds)
