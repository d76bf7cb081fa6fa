"""Sends one request of pxcache's own to a provider."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from pxcache_addon.providers.endpoints import Endpoint
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.base import dig
from pxcache_core.formats.stream import MAX_EVENT_BYTES, ReplyReader
from pxcache_core.prompt.jsonio import try_parse
from pxcache_core.prompt.usage import Reply

_SENDING = {"retries": False, "timeout": 300, "preload_content": False}
_ATTEMPTS = 3
_PAUSE_S, _LONGEST_PAUSE_S = 2, 60
_BUSY = (429, 500, 502, 503, 529)
_KEY_REFUSED = frozenset({401, 403})
_AFTER_SENDING = (urllib3.exceptions.ReadTimeoutError, urllib3.exceptions.ProtocolError)
_MESSAGE_CHARS = 300
# The request may pass through a running pxcache, which must leave it as it is.
_HEADERS = {"content-type": "application/json", "user-agent": "pxcache", "x-pxcache": "off"}


class CallFailed(OSError):
    """A call got no usable reply. The message names the cause and holds no key."""


@dataclass(frozen=True)
class Answer:
    status: int
    reply: Reply
    message: str  # the provider's words on an error, which may quote the prompt

    def check(self, endpoint: Endpoint, *, quote: bool) -> None:
        """Raise CallFailed unless the request was answered; `quote` adds the provider's message."""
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


def call(
    endpoint: Endpoint,
    body: bytes,
    headers: Mapping[str, str] | None = None,
    on_attempt: Callable[[Outcome], None] = lambda outcome: None,
) -> Answer:
    """Post `body`, retrying while the provider is busy. Raises CallFailed if no reply comes.

    `on_attempt` is told how each attempt ended, since one that failed may be billed too.
    """
    sent = {name.lower(): value for name, value in {**_HEADERS, **endpoint.headers, **(headers or {})}.items()}
    url = endpoint.origin + endpoint.path
    for attempt in range(1, _ATTEMPTS + 1):
        event_id = secrets.token_hex(6)
        status = None
        try:
            with _pool(url) as pool:  # a redirect would carry the key to another host
                response = pool.urlopen("POST", url, redirect=False, body=body, headers=sent, **_SENDING)
                status = response.status
                data = response.read(MAX_EVENT_BYTES)
        except urllib3.exceptions.HTTPError as error:
            was_sent = status is not None or isinstance(error, _AFTER_SENDING)
            on_attempt(Outcome(event_id, Reply(), status, aborted=True, was_sent=was_sent))
            raise CallFailed(f"no whole reply from {endpoint.host}: {error}") from None
        reader = ReplyReader(endpoint.wire)
        reader.feed(data)
        reply = reader.close()
        on_attempt(Outcome(event_id, reply, status))
        if status not in _BUSY or attempt == _ATTEMPTS:
            break
        asked = response.headers.get("retry-after", "")
        time.sleep(min(int(asked), _LONGEST_PAUSE_S) if asked.isdecimal() else _PAUSE_S * attempt)
    message = str(dig(try_parse(data), "error", "message") or "")
    for secret in filter(None, (endpoint.key, *(headers or {}).values())):
        message = message.replace(secret, "[hidden]")
    return Answer(response.status, reply, message[:_MESSAGE_CHARS])


def _pool(url: str) -> urllib3.PoolManager:
    """Return a client that follows the proxy variables, which urllib3 does not read."""
    target = urlsplit(url)
    if not (named := getproxies().get(target.scheme)) or proxy_bypass(target.netloc):
        return urllib3.PoolManager()
    proxy = urlsplit(named if "://" in named else f"http://{named}")
    login, _, address = proxy.netloc.rpartition("@")
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login, "latin-1"))
    return urllib3.ProxyManager(f"{proxy.scheme}://{address}", proxy_headers=headers)
