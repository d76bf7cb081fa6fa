"""Requests that pxcache sends itself, by the way that the client's went: same mode, trust and credentials."""

import asyncio

from mitmproxy import ctx, http
from mitmproxy.addons.clientplayback import ReplayHandler

from pxcache_core.errands import Errand

HANDLED = "pxcache"  # the key in a flow's metadata of its event's id; pxcache leaves a flow that has one alone

_ERRAND_TIMEOUT_S = 60


def like(flow: http.HTTPFlow) -> http.HTTPFlow:
    """A new flow with this one's request."""
    twin = http.HTTPFlow(flow.client_conn.copy(), flow.server_conn.copy())
    twin.request, twin.is_replay = flow.request.copy(), "request"
    twin.metadata[HANDLED] = ""
    return twin


async def send(flow: http.HTTPFlow) -> http.Response | None:
    """None if no whole reply came."""
    # The `replay.client` command sends one flow at a time, so that one long reply would hold up all others.
    await ReplayHandler(flow, ctx.options).replay()
    return None if flow.error else flow.response


async def run_errand(flow: http.HTTPFlow, errand: Errand) -> http.Response | None:
    """Send `errand` with the headers of `flow`."""
    twin = like(flow)
    twin.request.path = errand.path
    twin.request.headers["accept-encoding"] = "identity"
    twin.request.headers.pop("content-encoding", None)
    set_body(twin.request, errand.body)
    try:
        return await asyncio.wait_for(asyncio.shield(send(twin)), _ERRAND_TIMEOUT_S)
    except TimeoutError:
        return None


def set_body(request: http.Request, encoded: bytes) -> None:
    request.raw_content = encoded
    if "transfer-encoding" not in request.headers:
        request.headers["content-length"] = str(len(encoded))
