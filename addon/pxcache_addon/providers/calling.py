"""Sends a command's request to a provider, without a proxy's help."""

import secrets
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import requests
import urllib3
from requests.adapters import HTTPAdapter

from pxcache_addon.providers.endpoints import Endpoint
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.fields import dig
from pxcache_core.formats.stream import MAX_EVENT_BYTES, ReplyReader
from pxcache_core.prompt.jsonio import try_parse
from pxcache_core.prompt.usage import Reply

TIMEOUT_S = 300

_RETRIES = 2
_PAUSE_S = 2
_LONGEST_PAUSE_S = 60
_BUSY = (429, 500, 502, 503, 529)
_KEY_REFUSED = (401, 403)
_AFTER_SENDING = (urllib3.exceptions.ReadTimeoutError, urllib3.exceptions.ProtocolError)
_MESSAGE_CHARS = 300
# The request may pass through a running pxcache, which must leave it as it is.
_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": "pxcache",
    "x-pxcache": "off",
}


class CallFailed(OSError):
    """A call got no usable reply. The message names the cause and holds no key."""


@dataclass(frozen=True)
class CallResult:
    status: int
    reply: Reply
    message: str  # the provider's words on an error, which may quote the prompt

    def check(self, endpoint: Endpoint, *, quote: bool) -> None:
        """Raise CallFailed unless the request was answered. `quote` adds the provider's message."""
        host = endpoint.host
        reply = self.reply
        if self.status < 300 and not reply.error:
            if reply.text or reply.stop or reply.refused or reply.usage.input is not None:
                return
            raise CallFailed(f"what {host} sent is not a reply in the {endpoint.wire.name} format; check the base URL")
        failure = f"{host} answered {self.status}"
        if reply.error:
            failure += f" ({reply.error})"
        if self.status in _KEY_REFUSED:  # Such a message may hold part of the key.
            failure += ": check the API key"
        elif self.message and quote:
            failure += f": {self.message}"
        elif self.message:
            failure += "; --show-text gives its message"
        raise CallFailed(failure)


def call(
    endpoint: Endpoint,
    body: bytes,
    headers: Mapping[str, str] | None = None,
    on_attempt: Callable[[Outcome], None] = lambda outcome: None,
) -> CallResult:
    """Post `body`, retrying while the provider says that it is busy. Raises CallFailed if no reply comes.

    `on_attempt` is told how each attempt ended, since one that failed may be billed too.
    """
    headers = headers or {}

    def read(response: urllib3.BaseHTTPResponse) -> tuple[bytes, Reply]:
        data = response.read(MAX_EVENT_BYTES, decode_content=True)
        reader = ReplyReader(endpoint.wire)
        reader.feed(data)
        reply = reader.close()
        on_attempt(Outcome(secrets.token_hex(6), reply, response.status))
        return data, reply

    status = None
    try:
        with _session(on_retry=read) as session:
            response = session.post(
                endpoint.origin + endpoint.path,
                data=body,
                headers={**_HEADERS, **endpoint.headers, **headers},
                timeout=TIMEOUT_S,
                stream=True,
                allow_redirects=False,  # A redirect would carry the key to another host.
                proxies=_proxies(endpoint.origin),
                verify=_system_certificates(),
            )
            status = response.status_code
            data, reply = read(response.raw)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        cause = _cause_of(error)
        was_sent = status is not None or isinstance(cause, _AFTER_SENDING)
        on_attempt(Outcome(secrets.token_hex(6), Reply(), status, aborted=True, was_sent=was_sent))
        raise CallFailed(f"no whole reply from {endpoint.host}: {cause}") from None
    message = str(dig(try_parse(data), "error", "message") or "")
    for secret in filter(None, (endpoint.key, *headers.values())):
        message = message.replace(secret, "[hidden]")
    return CallResult(status, reply, message[:_MESSAGE_CHARS])


def _session(on_retry: Callable[[urllib3.BaseHTTPResponse], object]) -> requests.Session:
    """Return a client that retries only after a busy status, and hands each such response to `on_retry`."""

    class ReportingRetry(urllib3.Retry):
        def increment(self, *args: Any, **kwargs: Any) -> Self:
            retry = super().increment(*args, **kwargs)  # This raises unless another attempt follows.
            on_retry(kwargs["response"])
            return retry

        def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
            asked = response.headers.get("retry-after", "") if response else ""
            time.sleep(min(int(asked), _LONGEST_PAUSE_S) if asked.isdecimal() else _PAUSE_S * len(self.history))

    retry = ReportingRetry(
        status=_RETRIES,
        status_forcelist=_BUSY,
        allowed_methods=["POST"],
        raise_on_status=False,
        respect_retry_after_header=False,
        connect=0,
        read=False,  # The provider may have taken the request.
        other=0,
    )
    session = requests.Session()
    session.trust_env = False  # Otherwise a login in ~/.netrc would replace the API key.
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session


def _proxies(url: str) -> dict[str, str]:
    """Return the proxies that HTTP_PROXY, HTTPS_PROXY and NO_PROXY name for a URL. Their scheme may be left out."""
    named = requests.utils.get_environ_proxies(url)
    return {
        scheme: proxy if "://" in proxy else f"http://{proxy}"
        for scheme, proxy in named.items()
        if scheme in ("http", "https")
    }


def _system_certificates() -> str | bool:
    """Return the certificates that OpenSSL trusts, which SSL_CERT_FILE can name. requests would use its own."""
    paths = ssl.get_default_verify_paths()
    return paths.cafile or paths.capath or True


def _cause_of(error: Exception) -> object:
    """Return urllib3's own error, which requests and the retries wrap."""
    if isinstance(error, requests.exceptions.InvalidURL | urllib3.exceptions.LocationParseError):
        return "its address or the proxy's is not valid"  # The error would quote the proxy's password.
    cause = error.args[0] if isinstance(error, requests.RequestException) else error
    return cause.reason if isinstance(cause, urllib3.exceptions.MaxRetryError) else cause
