"""When a refusal may be pxcache's doing, and how the request then goes out once more."""

import re
from collections.abc import Awaitable
from typing import TypeVar

from mitmproxy import http

from pxcache_core.engine import Engine
from pxcache_core.formats import unstreamed
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.prepare import REFUSED
from pxcache_core.pipeline.rewrite import Fallback
from pxcache_core.prompt.jsonio import Unreadable

T = TypeVar("T")

# SDKs that follow a 307 with their body and credentials, even with retries off.
_FOLLOWERS = re.compile(r"(?:Async)?(?:Anthropic|OpenAI)/Python|google-genai-sdk/\S+ gl-python")


def may_be_ours(response: http.Response) -> bool:
    """Return whether the head of a response may be that of a refusal. A real rate limit says when to come back."""
    status = response.status_code
    return status in (*REFUSED, 403) or (status == 429 and "retry-after" not in response.headers)


def status_of(response: http.Response) -> int:
    """Return the status that a response stands for. Bedrock answers 403 to a marker for a model without a cache."""
    is_about_markers = response.status_code == 403 and b"prompt caching" in (response.raw_content or b"")
    return 400 if is_about_markers else response.status_code


def retract(engine: Engine, refused: Exchange, status: int) -> Exchange | None:
    """The warning goes into the refusal's event, since after a redirect the second request is a stranger."""
    if again := engine.retract(refused, status):
        refused.warnings, again.warnings = refused.warnings + again.warnings, []
        refused.fallback = Fallback.REFUSED
    return again


def is_worth_redirecting(request: http.Request, refused: Exchange) -> bool:
    """A reply can stream only if the client sends the request again itself. Otherwise pxcache does, which is surer."""
    streams = refused.prompt.body.get("stream") or unstreamed(request.path) != request.path
    follows = _FOLLOWERS.match(request.headers.get("user-agent", "")) and not request.path.startswith("//")
    return bool(streams and follows)


def redirect(request: http.Request) -> http.Response:
    """An SDK that was given an HTTP client which follows no redirects still retries when told to."""
    return http.Response.make(307, headers=[(b"location", request.data.path), (b"x-should-retry", b"true")])


def unanswered() -> http.Response:
    """A status that clients retry, since the refusal that it replaces was not their fault."""
    return http.Response.make(502, "pxcache sent the request again and got no reply", {"content-type": "text/plain"})


async def unless_it_fails(retraction: Awaitable[T | None]) -> T | None:
    try:
        return await retraction
    except Unreadable:
        return None
