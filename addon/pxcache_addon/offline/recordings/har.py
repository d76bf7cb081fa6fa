"""Requests from an HTTP Archive, as browsers and proxies export it."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.offline.fields import Malformed, seconds
from pxcache_addon.offline.passed_over import Omissions
from pxcache_addon.offline.recordings.recorded import (
    DAMAGED_BODY,
    Recorded,
    is_billed_post,
    is_damaged_post,
    is_request_frame,
    sent_to,
)
from pxcache_core.prompt.jsonio import Json, as_bytes


class _HarContent(Struct):
    text: str | None = None
    encoding: Any = None


class _HarRequest(Struct, rename="camel"):
    method: str
    url: str
    post_data: _HarContent | None = None


class _HarResponse(Struct):
    status: int | None = None
    content: _HarContent | None = None


class _HarFrame(Struct):
    type: Any = None
    time: Any = None
    data: str | None = None


class _HarEntry(Struct, rename="camel"):
    request: _HarRequest
    response: _HarResponse | None = None
    started_date_time: Any = None
    frames: list[_HarFrame] | None = field(default=None, name="_webSocketMessages")


def is_har(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("log"), dict) and "entries" in value["log"]


def read_har(archive: Json, name: str, omissions: Omissions) -> Iterator[Recorded]:
    entries = archive["log"]["entries"]
    if not isinstance(entries, list):
        raise Malformed('"entries" must be a list')
    for number, entry in enumerate(entries, 1):
        try:
            # Some exporters write the status as a string.
            yield from _requests(msgspec.convert(entry, _HarEntry, strict=False), name, number, omissions)
        except ValueError as error:
            raise UnreadableFile(name, str(error), f"entry {number}") from error


def _requests(entry: _HarEntry, name: str, place: int, omissions: Omissions) -> Iterator[Recorded]:
    source = f"{name}:entry {place}"
    request = entry.request
    response = entry.response or _HarResponse()
    method = request.method.strip()
    if not re.fullmatch("[A-Za-z_-]*", method):
        raise Malformed(f"{method!r:.40} is not an HTTP method")
    body = _bytes_of(request.post_data)
    if is_billed_post(method, response.status, body):
        yield sent_to(request.url, body, seconds(entry.started_date_time), source, _bytes_of(response.content))
    elif is_damaged_post(method, response.status, request.url, body):
        omissions.add(place, DAMAGED_BODY)
    for number, frame in enumerate(entry.frames or [], 1):
        data = as_bytes(frame.data or "")
        if frame.type == "send" and is_request_frame(data):
            yield sent_to(request.url, data, seconds(frame.time), f"{source}:frame {number}")


def _bytes_of(content: _HarContent | None) -> bytes:
    if content is None or content.text is None:
        return b""
    if content.encoding == "base64":
        return base64.b64decode(content.text)
    return as_bytes(content.text)
