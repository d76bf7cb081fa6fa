"""One recorded request, and the rules that all readers share in making one."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pxcache_core import formats
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.prompt.jsonio import try_parse
from pxcache_core.prompt.usage import Reply

DAMAGED_BODY = "the body of this LLM request is missing or is not valid JSON"

_PROMPT_FIELDS = {"messages": (list,), "contents": (list, dict), "input": (list, str)}


@dataclass(frozen=True)
class Recorded:
    """A request from a recording or an agent's log, with as much else as that tells."""

    host: str  # empty if the file names none
    path: str  # without the query, which may hold a key; empty if the file does not tell
    body: bytes
    at: float | None  # in seconds since 1970, though a conversation file may count from its own start
    source: str  # its place in the file
    reply: Reply | None = None  # what the provider answered and billed
    key: int | None = None  # for a request that a log shows as billed, a number that only its copies share
    subagent: bool = False
    has_unseen_change: bool = False  # it broke the cache in a way that its body does not show
    subscription: bool = False
    betas: str = ""  # as in the header `anthropic-beta`
    renewable: bool = False  # it went over HTTP with an API key, so the proxy could have renewed its cache
    model: str | None = None  # the model that the body names, if that is known without parsing it


def is_request(value: Any) -> bool:
    """Return whether a JSON value looks like an LLM request in any format."""
    if not isinstance(value, dict):
        return False
    wrapped = value.get("request")  # Gemini's Code Assist endpoint
    return (
        any(isinstance(value.get(name), kind) for name, kind in _PROMPT_FIELDS.items())
        or value.get("type") == "response.create"
        or (isinstance(wrapped, dict) and "contents" in wrapped)
    )


def is_billed_post(method: str, status: int | None, body: bytes) -> bool:
    """Return whether this is an accepted LLM request. A refused one cost nothing."""
    return _is_accepted_post(method, status) and is_request(try_parse(body))


def is_damaged_post(method: str, status: int | None, url: str, body: bytes) -> bool:
    """Return whether an LLM API accepted this request, and yet its recorded body is missing or is not JSON."""
    route = formats.route(urlsplit(url).path)
    is_llm_call = route is not None and route.purpose is not formats.Purpose.COUNT
    return is_llm_call and _is_accepted_post(method, status) and try_parse(body) is None


def _is_accepted_post(method: str, status: int | None) -> bool:
    return method.upper() == "POST" and (status or 0) < 400


def is_request_frame(frame: bytes) -> bool:
    """Return whether a WebSocket message asks for a response."""
    value = try_parse(frame)
    return isinstance(value, dict) and value.get("type") == "response.create"


def sent_to(url: str, body: bytes, at: float | None, source: str, response: bytes = b"") -> Recorded:
    """Return a request that went to this URL. Its reply is kept only if that reports the usage."""
    parts = urlsplit(url)
    route = formats.route(parts.path)
    reply = None
    if route:
        reader = ReplyReader(route.wire)
        reader.feed(response)
        reply = reader.close()
        if not reply.usage.input:
            reply = None
    return Recorded(parts.hostname or "", parts.path, body, at, source, reply)
