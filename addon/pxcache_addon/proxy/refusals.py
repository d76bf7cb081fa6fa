"""When a provider's refusal may be pxcache's doing, and how the request then goes out once more."""

import asyncio
import re
import time
from dataclasses import replace
from functools import partial

from mitmproxy import http

from pxcache_addon.proxy import codings
from pxcache_addon.proxy.service import SMALL_BYTES, Service
from pxcache_core.conversation.exchange import Exchange, Fallback
from pxcache_core.conversation.refusals import REFUSED
from pxcache_core.formats import unstreamed
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.store.interface import LedgerError

# SDKs that follow a 307 with their body and credentials, even with retries off.
_FOLLOWERS = re.compile(r"(?:Async)?(?:Anthropic|OpenAI)/Python|google-genai-sdk/\S+ gl-python")
_NEVER_OURS = (b"thread_already_continued", b"thread_continue_in_flight")
_OUTAGE_S = 20  # how long a request that was refused for lack of its forms waits for the store
_CHECK_EVERY_S = 0.2


def may_be_ours(response: http.Response) -> bool:
    """Return whether a response's head may be that of a refusal. A real rate limit says when to come back."""
    status = response.status_code
    return status in (*REFUSED, 403) or (status == 429 and "retry-after" not in response.headers)


def may_be_mended(service: Service, exchange: Exchange) -> bool:
    """Return whether pxcache could send other bytes for this request after a refusal."""
    return exchange.changed or lacks_forms(service, exchange) or _continues_changed_thread(exchange)


def is_never_ours(response: http.Response) -> bool:
    """Return whether a refusal is about which reply was continued, and not about what the request holds."""
    text = _text_of(response)
    return any(code in text for code in _NEVER_OURS)


def needs_new_thread(refused: Exchange, response: http.Response) -> bool:
    """Return whether a continue may clash with what pxcache sent when its thread began. Only a new thread mends that.

    It takes lost records, a step that was switched off on the way, or a client that begins to set markers itself.
    """
    if response.status_code != 400 or not _continues_changed_thread(refused):
        return False
    text = _text_of(response)
    is_about_markers = b"cache_control" in text or b"ttl=" in text
    return b"thread_fingerprint_mismatch" in text or (is_about_markers and bool(refused.prompt.head_markers))


def _continues_changed_thread(exchange: Exchange) -> bool:
    """Return whether a request continues a thread that pxcache has changed, or of which it has no record."""
    if not (exchange.prompt.in_thread and exchange.prompt.continues) or exchange.request.signed:
        return False
    parent = exchange.match.parent
    return parent is None or bool(parent.turn.accepted or parent.turn.tried)


def _text_of(response: http.Response) -> bytes:
    """Return a refusal's decoded body, or nothing if that is damaged or long."""
    try:
        return codings.decompress(response.raw_content or b"", codings.encoding_of(response), SMALL_BYTES)
    except Unreadable:
        return b""


def status_of(response: http.Response) -> int:
    """Return the status that a response stands for. Bedrock answers 403 to a marker for a model without a cache."""
    if response.status_code == 403 and b"prompt caching" in (response.raw_content or b""):
        return 400
    return response.status_code


async def retract(service: Service, refused: Exchange, status: int) -> Exchange | None:
    """Withdraw a refused request's new forms, and return its second try; None if pxcache did not cause the refusal.

    The warning goes into the refusal's own event, since a redirected second try arrives as an unrelated request.
    Raises Unreadable.
    """
    again = await service.rewrite(partial(service.engine.retract, refused, status))
    if again:
        refused.warnings = refused.warnings + again.warnings
        refused.fallback = Fallback.REFUSED
        again.warnings = []
    return again


def lacks_forms(service: Service, exchange: Exchange) -> bool:
    """Return whether bound thinking went out without the forms that it is bound to, because the store was away."""
    is_unknown = exchange.fallback is Fallback.LEDGER and exchange.turn is None
    return bool(service.state.store and is_unknown and exchange.context.frozen)


async def with_stored_forms(service: Service, refused: Exchange) -> Exchange | None:
    """Wait for the store, and return the request under its forms; None if it stays away, or they change nothing.

    Raises Unreadable.
    """
    deadline = time.monotonic() + _OUTAGE_S
    while time.monotonic() < deadline:
        if await service.rewrite(partial(_is_store_back, service)):
            again = await service.prepare(replace(refused.request, at=time.time()))
            if not lacks_forms(service, again):
                return again if again.body != refused.body else None
        await asyncio.sleep(_CHECK_EVERY_S)
    return None


def _is_store_back(service: Service) -> bool:
    try:
        service.state.ledger.read([])
    except LedgerError:
        return False
    return True


def is_worth_redirecting(request: http.Request, refused: Exchange) -> bool:
    """Return whether the client should send the second try itself, which is the only way for its reply to stream."""
    streams = refused.prompt.body.get("stream") or unstreamed(request.path) != request.path
    follows = _FOLLOWERS.match(request.headers.get("user-agent", "")) and not request.path.startswith("//")
    return bool(streams and follows)


def redirect(request: http.Request) -> http.Response:
    """Return a 307 to the same path. It also says to retry, for an SDK whose HTTP client follows no redirects."""
    return http.Response.make(307, headers=[(b"location", request.data.path), (b"x-should-retry", b"true")])


def unanswered() -> http.Response:
    """Return the answer for a second try that got no reply. Clients retry a 502, and the refusal was not theirs."""
    return http.Response.make(502, "pxcache sent the request again and got no reply", {"content-type": "text/plain"})
