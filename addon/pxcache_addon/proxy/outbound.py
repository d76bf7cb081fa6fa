"""Sends pxcache's own requests with the client's proxy mode, trust and credentials."""

import asyncio
import copy
from contextlib import suppress
from dataclasses import dataclass, field

from mitmproxy import ctx, http
from mitmproxy.addons.clientplayback import ReplayHandler
from mitmproxy.connection import ConnectionState
from mitmproxy.options import Options
from mitmproxy.proxy.commands import StartHook

from pxcache_addon.proxy import codings
from pxcache_addon.proxy.labels import TAGS
from pxcache_addon.proxy.tee import Tee
from pxcache_addon.proxy.tenants import TENANT, tenant_of
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.base import Wire
from pxcache_core.pipeline.synthetic import SyntheticRequest

HANDLED = "pxcache"  # the key in a flow's metadata of its event's id; pxcache leaves a flow that has one alone

_SYNTHETIC_TIMEOUT_S = 60
_CLIENT_POLL_S = 0.2


@dataclass
class Answer:
    """What came back for a request of pxcache's own, as far as it came in time and within the size limit."""

    was_sent: bool = False
    status: int | None = None
    encoding: str = ""
    body: bytearray = field(default_factory=bytearray)  # in that encoding
    is_whole: bool = False

    def decoded(self) -> bytes:
        """Return the decoded body. Raises Unreadable if it is damaged or past a limit."""
        return codings.decode(bytes(self.body), self.encoding)

    def outcome(self, event_id: str, wire: Wire) -> Outcome:
        """Read the reply under the same limits as a reply to a client."""
        tee = Tee(wire, self.encoding)
        tee(bytes(self.body))
        return Outcome(event_id, tee.close(), self.status, not self.is_whole, was_sent=self.was_sent)


class _Collector(ReplayHandler):
    """Sends a request and fills in its answer as that arrives. mitmproxy itself would hold a reply of any size."""

    def __init__(self, flow: http.HTTPFlow) -> None:
        super().__init__(flow, _replay_options())
        self.answer = Answer()

    async def handle_hook(self, hook: StartHook) -> None:
        answer = self.answer
        response = self.flow.response
        if hook.name == "server_connected":
            answer.was_sent = True
        elif response and hook.name == "responseheaders":
            answer.was_sent = True
            answer.status = response.status_code
            answer.encoding = response.headers.get("content-encoding", "")
            if response.raw_content is None:
                response.stream = self._collect
            else:  # another addon made it, whole
                self._collect(response.raw_content)
        elif response and hook.name == "response" and not self.done.is_set():
            answer.is_whole = True
            response.raw_content = bytes(answer.body)  # for mitmweb and saved flows
        await super().handle_hook(hook)

    def _collect(self, chunk: bytes) -> bytes:
        if len(self.answer.body) + len(chunk) > codings.MAX_BODY_BYTES:
            self.done.set()
        if not self.done.is_set():
            self.answer.body += chunk
        return chunk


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


async def run_synthetic(flow: http.HTTPFlow, synthetic: SyntheticRequest, seconds: float | None = None) -> Answer:
    """Send `synthetic` with the headers of `flow`."""
    twin = like(flow)
    twin.request.path = synthetic.path
    twin.request.headers["accept-encoding"] = "identity"
    twin.request.headers["accept"] = "application/json"  # the client may have asked for a stream
    for name in ("content-encoding", "idempotency-key"):  # they are about the client's body
        twin.request.headers.pop(name, None)
    set_body(twin.request, synthetic.body)
    collector = _Collector(twin)
    with suppress(TimeoutError):
        await asyncio.wait_for(_replay(collector), seconds or _SYNTHETIC_TIMEOUT_S)
    return collector.answer


async def _send(flow: http.HTTPFlow) -> http.Response | None:
    await _replay(ReplayHandler(flow, _replay_options()))
    return None if flow.error or flow.response is None or flow.response.raw_content is None else flow.response


def _replay_options() -> Options:
    options = copy.copy(ctx.options)
    options.update(stream_large_bodies=None)  # a reply that mitmproxy streams by itself would be thrown away
    return options


async def _replay(handler: ReplayHandler) -> None:
    # The `replay.client` command sends one flow at a time, so that one long reply would hold up all others.
    try:
        await handler.replay()
    finally:  # when cancelled, hang up
        for transport in handler.transports.values():
            if transport.handler:
                transport.handler.cancel()


def keep_original(flow: http.HTTPFlow) -> None:
    """Back up the request for `pxcache.diff`, replay and reverting. That is slow, so only if flows are kept."""
    if ctx.master.addons.get("view") is not None or ctx.options.save_stream_file:
        flow.backup()


def set_body(request: http.Request, encoded: bytes) -> None:
    request.raw_content = encoded
    if "transfer-encoding" not in request.headers:
        request.headers["content-length"] = str(len(encoded))
