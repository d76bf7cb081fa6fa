"""Requests from an HTTP Archive, as browsers and proxies export it."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.offline.fields import Malformed, member, seconds
from pxcache_addon.offline.recordings.recorded import Recorded, is_billed_post, is_request_frame, sent_to
from pxcache_core.prompt.jsonio import Json


def is_har(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("log"), dict) and "entries" in value["log"]


def read_har(archive: Json, name: str) -> Iterator[Recorded]:
    for number, entry in enumerate(member(archive["log"], "entries", list), 1):
        try:
            yield from _requests(entry, f"{name}:entry {number}")
        except ValueError as error:
            raise UnreadableFile(name, str(error), f"entry {number}") from error


def _requests(entry: Any, source: str) -> Iterator[Recorded]:
    request = member(entry, "request", dict)
    url = member(request, "url", str)
    body, response = _body(member(request, "postData", dict, {})), member(entry, "response", dict, {})
    if is_billed_post(_method(request), _status(response), body):
        answer = _body(member(response, "content", dict, {}))
        yield sent_to(url, body, seconds(entry.get("startedDateTime")), source, answer)
    for number, frame in enumerate(member(entry, "_webSocketMessages", list, []), 1):
        data = _as_sent(member(frame, "data", str, ""))
        if frame.get("type") == "send" and is_request_frame(data):
            yield sent_to(url, data, seconds(frame.get("time")), f"{source}:frame {number}")


def _body(content: Json) -> bytes:
    text = member(content, "text", str, "")
    return base64.b64decode(text) if content.get("encoding") == "base64" else _as_sent(text)


def _method(request: Json) -> str:
    method: str = member(request, "method", str).strip()
    if not re.fullmatch("[A-Za-z_-]*", method):
        raise Malformed(f"{method!r:.40} is not an HTTP method")
    return method


def _status(response: Json) -> int:
    try:
        return int(response.get("status") or 0)
    except (TypeError, ValueError, OverflowError):
        raise Malformed('"status" must be a number') from None


def _as_sent(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.
