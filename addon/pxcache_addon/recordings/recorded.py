"""One recorded request, and the rules that all readers share in making one."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

import orjson

from pxcache_core.jsonio import Json, try_parse

_PROMPT_FIELDS = {"messages": (list,), "contents": (list, dict), "input": (list, str)}
_LATEST_S = 1e11  # beyond the year 5000, so a larger time is in milliseconds
_KIND_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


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


class Malformed(ValueError):
    """A record lacks the shape of its kind. The message names the cause; the reader adds the place."""


def is_request(value: Any) -> bool:
    """Whether a JSON value has the shape of an LLM request in any of the wire formats."""
    if not isinstance(value, dict):
        return False
    wrapped = value.get("request")  # Gemini's Code Assist endpoint
    return (
        any(isinstance(value.get(name), kind) for name, kind in _PROMPT_FIELDS.items())
        or value.get("type") == "response.create"
        or (isinstance(wrapped, dict) and "contents" in wrapped)
    )


def is_billed_post(method: str, status: int | None, body: bytes) -> bool:
    """Whether an HTTP exchange is an LLM request. A refused one cost nothing, and its retry is recorded too."""
    return method.upper() == "POST" and (status or 0) < 400 and is_request(try_parse(body))


def is_request_frame(frame: bytes) -> bool:
    """Whether a client's WebSocket message asks for a response."""
    value = try_parse(frame)
    return isinstance(value, dict) and value.get("type") == "response.create"


def sent_to(url: str, body: bytes, at: float | None, source: str) -> Recorded:
    parts = urlsplit(url)
    return Recorded(parts.hostname or "", parts.path, body, at, source)


def encode(body: Json) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:  # A huge integer, a lone surrogate or deep nesting.
        return json.dumps(body, separators=(",", ":")).encode()


def seconds(time: Any) -> float | None:
    """Read a time given as a number of seconds or milliseconds, or in ISO 8601, where no zone means UTC."""
    if time is None or time == "":
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(time) < 1000 * _LATEST_S:
            return float(time) / (1 if float(time) < _LATEST_S else 1000)
    try:
        moment = datetime.fromisoformat(time)
    except (TypeError, ValueError):
        raise Malformed(f"the time {time!r:.40} is neither a number of seconds nor an ISO 8601 date") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def member(record: Any, name: str, kind: type, default: Any = None) -> Any:
    """Return a field of a JSON object, checking its type. Without a default, the field is required."""
    if not isinstance(record, dict):
        raise Malformed(f'expected an object with "{name}"')
    value = default if record.get(name) is None else record[name]
    if not isinstance(value, kind):
        raise Malformed(f'"{name}" must be {_KIND_NAMES[kind]}')
    return value
