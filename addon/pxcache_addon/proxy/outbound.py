"""Sends pxcache's own requests with the client's proxy mode, trust and credentials."""

import asyncio
import copy

from mitmproxy import ctx, http
from mitmproxy.addons.clientplayback import ReplayHandler
from mitmproxy.connection import ConnectionState

from pxcache_addon.proxy.labels import TAGS
from pxcache_addon.proxy.tenants import TENANT, tenant_of
from pxcache_core.pipeline.synthetic import SyntheticRequest

HANDLED = "pxcache"  # the key in a flow's metadata of its event's id; pxcache leaves a flow that has one alone

_SYNTHETIC_TIMEOUT_S = 60
_CLIENT_POLL_S = 0.2


def like(flow: http.HTTPFlow) -> http.HTTPFlow:
    """Return a new flow with a copy of this one's request, its tags and its tenant."""
    twin = http.HTTPFlow(flow.client_conn.copy(), flow.server_conn.copy())
    twin.request, twin.is_replay = flow.request.copy(), "request"
    twin.metadata[HANDLED], twin.metadata[TAGS] = "", flow.metadata.get(TAGS, "")
    twin.metadata[TENANT] = tenant_of(flow)
    return twin


async def resend(flow: http.HTTPFlow) -> http.Response | None:
    """Send the request of a client that is waiting. None if no whole reply came, or if the client left first."""
    sending = asyncio.create_task(_send(like(flow)))
    # No hook tells of a hang-up while another hook of that connection is running.
    while not sending.done() and ConnectionState.CAN_READ in flow.client_conn.state:
        await asyncio.wait([sending], timeout=_CLIENT_POLL_S)
    return None if sending.cancel() else sending.result()


async def run_synthetic(
    flow: http.HTTPFlow, synthetic: SyntheticRequest, seconds: float | None = None
) -> http.Response | None:
    """Send `synthetic` with the headers of `flow`."""
    twin = like(flow)
    twin.request.path = synthetic.path
    twin.request.headers["accept-encoding"] = "identity"
    twin.request.headers["accept"] = "application/json"  # the client may have asked for a stream
    for name in ("content-encoding", "idempotency-key"):  # they are about the client's body
        twin.request.headers.pop(name, None)
    set_body(twin.request, synthetic.body)
    try:
        return await asyncio.wait_for(_send(twin), seconds or _SYNTHETIC_TIMEOUT_S)
    except TimeoutError:
        return None


async def _send(flow: http.HTTPFlow) -> http.Response | None:
    # The `replay.client` command sends one flow at a time, so that one long reply would hold up all others.
    options = copy.copy(ctx.options)
    options.update(stream_large_bodies=None)  # a streamed reply would be thrown away
    handler = ReplayHandler(flow, options)
    try:
        await handler.replay()
    finally:  # when cancelled, hang up
        for transport in handler.transports.values():
            if transport.handler:
                transport.handler.cancel()
    return None if flow.error or flow.response is None or flow.response.raw_content is None else flow.response


def keep_original(flow: http.HTTPFlow) -> None:
    """Back up the request for `pxcache.diff`, replay and reverting. That is slow, so only if flows are kept."""
    if ctx.master.addons.get("view") is not None or ctx.options.save_stream_file:
        flow.backup()


def set_body(request: http.Request, encoded: bytes) -> None:
    request.raw_content = encoded
    if "transfer-encoding" not in request.headers:
        request.headers["content-length"] = str(len(encoded))
