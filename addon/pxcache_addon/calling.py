"""Sends one request of pxcache's own to a provider."""

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pxcache_addon.endpoints import Endpoint
from pxcache_core.jsonio import try_parse
from pxcache_core.usage import Reply
from pxcache_core.wire.base import dig
from pxcache_core.wire.stream import MAX_EVENT_BYTES, ReplyReader

_TIMEOUT_S = 300
_ATTEMPTS = 3
_PAUSE_S, _LONGEST_PAUSE_S = 2, 60
_PASSING = frozenset({429, 500, 502, 503, 529})
_KEY_REFUSED = frozenset({401, 403})
_MESSAGE_CHARS = 300
# The request may pass through a running pxcache, which must leave it as it is.
_HEADERS = {"content-type": "application/json", "user-agent": "pxcache", "x-pxcache": "off"}


class CallFailed(OSError):
    """The message names the cause, and holds no key."""


@dataclass(frozen=True)
class Answer:
    status: int
    reply: Reply
    message: str  # the provider's words on an error, which may quote the prompt

    def check(self, endpoint: Endpoint, *, quote: bool) -> None:
        """Raises CallFailed unless the request was answered. With `quote`, that gives the provider's message."""
        host, reply = endpoint.host, self.reply
        if self.status < 300 and not reply.error:
            if reply.text or reply.stop or reply.refused or reply.usage.input is not None:
                return
            raise CallFailed(f"what {host} sent is not a reply in the {endpoint.wire.name} format; check the base URL")
        name = f" ({reply.error})" if reply.error else ""
        if self.status in _KEY_REFUSED:  # such a message may hold part of the key
            advice = ": check the API key"
        else:
            advice = "" if not self.message else f": {self.message}" if quote else "; --show-text gives its message"
        raise CallFailed(f"{host} answered {self.status}{name}{advice}")


class _StayPut(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to another host."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def call(endpoint: Endpoint, body: bytes, headers: Mapping[str, str] | None = None) -> Answer:
    """Tries again while the provider is busy. Raises CallFailed if no reply comes."""
    sent = _HEADERS | endpoint.headers | dict(headers or {})
    request = urllib.request.Request(endpoint.origin + endpoint.path, body, sent)
    for attempt in range(1, _ATTEMPTS + 1):
        status, retry_after, data = _send(request, endpoint.host)
        if status not in _PASSING or attempt == _ATTEMPTS:
            break
        time.sleep(min(int(retry_after), _LONGEST_PAUSE_S) if retry_after.isdecimal() else _PAUSE_S * attempt)
    reader = ReplyReader(endpoint.wire)
    reader.feed(data)
    message = str(dig(try_parse(data), "error", "message") or "")
    for secret in filter(None, (endpoint.key, *(headers or {}).values())):
        message = message.replace(secret, "[hidden]")
    return Answer(status, reader.close(), message[:_MESSAGE_CHARS])


def _send(request: urllib.request.Request, host: str) -> tuple[int, str, bytes]:
    try:
        try:
            response = urllib.request.build_opener(_StayPut).open(request, timeout=_TIMEOUT_S)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            data = response.read(MAX_EVENT_BYTES)
            if getattr(response, "length", None):
                raise CallFailed("the connection ended in the middle of the reply")
            return response.status, response.headers.get("retry-after", ""), data
    except (OSError, http.client.HTTPException) as error:
        raise CallFailed(f"no reply from {host}: {getattr(error, 'reason', error)}") from None
