"""LLM calls over HTTP: rewrite the request, read a copy of the reply, settle once."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from mitmproxy import http

from pxcache_addon.proxy import codings, outbound, refusals, signals
from pxcache_addon.proxy.keep_alive import KeepAlive
from pxcache_addon.proxy.outbound import HANDLED
from pxcache_addon.proxy.probe import Probe
from pxcache_addon.proxy.service import Service, host_of, new_id
from pxcache_addon.proxy.tee import Tee
from pxcache_core.diagnose.ending import Ended
from pxcache_core.jsonio import Unreadable
from pxcache_core.pipeline.job import Request
from pxcache_core.pipeline.prepare import Exchange


@dataclass
class _Call:
    exchange: Exchange
    encoded: bytes  # the body to send, in the client's content encoding
    id: str = field(default_factory=new_id)
    client_headers: http.Headers = field(default_factory=http.Headers)
    probe: Probe | None = None
    tee: Tee | None = None
    settled: bool = False

    @classmethod
    def of(cls, exchange: Exchange, raw: bytes, encoding: str) -> "_Call":
        return cls(exchange, codings.encode(exchange.body, encoding) if exchange.changed else raw)


class Calls:
    name = "pxcache-calls"
    _open: ClassVar[dict[str, _Call]] = {}  # by flow id; the class outlives a reload of the script, as flows do

    def __init__(self, service: Service, keep_alive: KeepAlive) -> None:
        self._service, self._keep_alive = service, keep_alive

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        signals.take_bypass_header(flow)
        length = flow.request.headers.get("content-length", "")
        if length.isdecimal() and int(length) > codings.MAX_BODY_BYTES and self._is_new_call(flow):
            flow.request.stream, flow.metadata[HANDLED] = True, ""
            self._service.skip(flow, codings.TOO_LARGE)

    async def request(self, flow: http.HTTPFlow) -> None:
        if not self._is_new_call(flow):
            return
        if flow.request.stream:
            self._service.skip(flow, "stream_large_bodies sent it on before it could be read")
            return
        try:
            call = await self._service.rewrite(partial(self._prepare, flow))
        except Unreadable as error:
            self._service.skip(flow, str(error))
            return
        self._keep_alive.stop(call.exchange)
        if self._service.config.probe and call.exchange.changed:
            call.probe = Probe(self._service, flow, call.exchange)
        self._begin(flow, call)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        call, response = self._open.get(flow.id), flow.response
        if response is None or response.raw_content is not None:  # another addon made it, whole
            return
        if call is None:
            # mitmproxy would hold back a stream that pxcache does not read, too.
            may_be_stream = response.status_code == 200 and "content-length" not in response.headers
            response.stream = response.stream or (may_be_stream and flow.live and not flow.is_replay)
        elif call.exchange.changed and refusals.may_be_ours(response):
            response.stream = False
        else:
            wire, body = call.exchange.job.route.wire, call.exchange.job.prompt.body
            # The client's next request may build on this reply before the stream has closed.
            on_stop = partial(self._settle, flow, call) if wire.stores_responses(body) else None
            response.stream = call.tee = Tee(wire, response.headers.get("content-encoding", ""), on_stop)

    async def response(self, flow: http.HTTPFlow) -> None:
        call = self._open.get(flow.id)
        again = await self._retract(flow, call) if call and call.tee is None else None
        self._end(flow)
        if call is None or again is None:
            return
        if refusals.is_worth_redirecting(flow.request, call.exchange):
            flow.response = refusals.redirect(flow.request)
            return
        flow.request.headers, flow.response = call.client_headers, None
        self._begin(flow, again)
        try:
            flow.response = await outbound.resend(flow)
        finally:
            self._end(flow)
            flow.response = flow.response or refusals.unanswered()

    def error(self, flow: http.HTTPFlow) -> None:
        self._end(flow)

    def _is_new_call(self, flow: http.HTTPFlow) -> bool:
        is_waiting = flow.live and not (flow.response or flow.error or HANDLED in flow.metadata)
        return is_waiting and flow.request.method == "POST" and self._service.route(flow) is not None

    def _prepare(self, flow: http.HTTPFlow) -> _Call:
        raw, encoding = flow.request.raw_content or b"", flow.request.headers.get("content-encoding", "")
        request = Request(
            host_of(flow),
            flow.request.path,
            codings.decode(raw, encoding),
            time.time(),
            signed=signals.is_signed(flow.request),
            auxiliary=signals.is_auxiliary(flow.request),
            bypass=signals.is_bypassed(flow),
        )
        return _Call.of(self._service.prepare(request), raw, encoding)

    async def _retract(self, flow: http.HTTPFlow, call: _Call) -> _Call | None:
        if flow.response is None or not refusals.may_be_ours(flow.response):
            return None
        status, encoding = flow.response.status_code, flow.request.headers.get("content-encoding", "")

        def work() -> _Call | None:
            again = refusals.retract(call.exchange, status)
            return _Call(again, codings.encode(again.body, encoding)) if again else None

        return await refusals.unless_it_fails(self._service.rewrite(work))

    def _begin(self, flow: http.HTTPFlow, call: _Call) -> None:
        call.client_headers = flow.request.headers.copy()
        if call.encoded is not flow.request.raw_content:
            outbound.keep_original(flow)
            outbound.set_body(flow.request, call.encoded)
        signals.ask_for_beta(flow.request, call.exchange.rewrite.beta)
        flow.metadata[HANDLED] = call.id
        self._open[flow.id] = call
        self._service.once_sent(call.exchange)

    def _end(self, flow: http.HTTPFlow) -> None:
        call, response = self._open.pop(flow.id, None), flow.response
        if call is None:
            return
        if response and call.tee:
            response.raw_content, response.stream = bytes(call.tee.raw), True
        elif response:
            call.tee = Tee(call.exchange.job.route.wire, response.headers.get("content-encoding", ""))
            call.tee(response.raw_content or b"")
        self._settle(flow, call)
        call.tee = None  # it may refer back to the call, and a cycle would keep the bodies until the next collection

    def _settle(self, flow: http.HTTPFlow, call: _Call) -> None:
        if not call.settled:
            call.settled = True
            tee = call.tee or Tee(call.exchange.job.route.wire)
            status = flow.response.status_code if flow.response else None
            self._service.in_background(self._account(flow, call, tee, status, broke=flow.error is not None))

    async def _account(self, flow: http.HTTPFlow, call: _Call, tee: Tee, status: int | None, *, broke: bool) -> None:
        counted = await call.probe.result() if call.probe else None
        call.exchange.warnings += tee.warnings

        def ending() -> Ended:
            reply = tee.close()
            # Some clients hang up as soon as they have the last event.
            return Ended(call.id, reply, status, aborted=broke and not reply.stop, counted=counted)

        await self._service.settle(flow, call.exchange, ending)
