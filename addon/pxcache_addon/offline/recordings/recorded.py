"""One recorded request, and the rules that all readers share in making one."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import orjson

from pxcache_core import formats
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.prompt.jsonio import Json, try_parse
from pxcache_core.prompt.usage import Reply

_PROMPT_FIELDS = {"messages": (list,), "contents": (list, dict), "input": (list, str)}


@dataclass(frozen=True)
class Recorded:
    host: str
    """Empty if the file names none."""
    path: str
    """The URL's path without its query, which may hold a key. Empty if the file does not tell."""
    body: bytes
    at: float | None
    """Seconds since the epoch. A conversation file may count from its own start."""
    source: str
    reply: Reply | None = None
    """What the provider answered and billed, if the file tells."""
    key: int | None = None
    """For a request that an agent's log shows as billed, a number that only its copies share."""
    subagent: bool = False
    renewable: bool = False
    """It is known to have gone over HTTP with an API key, so the proxy could have renewed its cache."""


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
    return method.upper() == "POST" and (status or 0) < 400 and is_request(try_parse(body))


def is_request_frame(frame: bytes) -> bool:
    """Return whether a WebSocket message asks for a response."""
    value = try_parse(frame)
    return isinstance(value, dict) and value.get("type") == "response.create"


def sent_to(url: str, body: bytes, at: float | None, source: str, response: bytes = b"") -> Recorded:
    parts, reply = urlsplit(url), None
    if route := formats.route(parts.path):
        reader = ReplyReader(route.wire)
        reader.feed(response)
        reply = reader.close()
    return Recorded(parts.hostname or "", parts.path, body, at, source, reply if reply and reply.usage.input else None)


def encode(body: Json) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:  # A huge integer, a lone surrogate or deep nesting.
        return json.dumps(body, separators=(",", ":")).encode()
