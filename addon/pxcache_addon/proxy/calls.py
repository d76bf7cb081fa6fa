"""LLM calls over HTTP: rewrite the request, read a copy of the reply, settle once."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from mitmproxy import ctx, http

from pxcache_addon.proxy import codings, logins, outbound, refusals, resends, signals
from pxcache_addon.proxy.aws_signing import NotSignable, OwnCredentials, Signer
from pxcache_addon.proxy.holds import Holds
from pxcache_addon.proxy.keep_alive import KeepAlive
from pxcache_addon.proxy.outbound import HANDLED
from pxcache_addon.proxy.probe import Probe
from pxcache_addon.proxy.service import Service, host_of, new_id
from pxcache_addon.proxy.shared_store import lacks_forms, with_stored_forms
from pxcache_addon.proxy.tee import Tee
from pxcache_addon.proxy.tenants import tenant_of
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats import ANTHROPIC, quota
from pxcache_core.pipeline.exchange import Exchange, Role
from pxcache_core.pipeline.recalls import HistoryNeeded
from pxcache_core.pipeline.request import Request
from pxcache_core.prompt.jsonio import Unreadable


@dataclass
class _Call:
    exchange: Exchange
    encoded: bytes  # the body to send, in the client's content encoding
    signer: Signer | None = None
    id: str = field(default_factory=new_id)
    client_headers: http.Headers = field(default_factory=http.Headers)
    probe: Probe | None = None
    tee: Tee | None = None
    settled: bool = False

    @classmethod
    def of(cls, exchange: Exchange, raw: bytes, encoding: str, signer: Signer | None) -> "_Call":
        return cls(exchange, codings.encode(exchange.body, encoding) if exchange.changed else raw, signer)


class Calls:
    name = "pxcache-calls"
    _open: ClassVar[dict[str, _Call]] = {}  # by flow id; the class outlives a reload of the script, as flows do
    _holds: ClassVar[Holds] = Holds()

    def __init__(self, service: Service, keep_alive: KeepAlive) -> None:
        self._service, self._keep_alive = service, keep_alive
        self._aws_credentials = OwnCredentials()

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        signals.take_bypass_header(flow)
        if signals.is_grpc(flow.request):  # a call that streams both ways waits for answers before its body ends
            flow.request.stream = True
        length = flow.request.headers.get("content-length", "")
        if length.isdecimal() and int(length) > codings.MAX_BODY_BYTES and self._is_new_call(flow):
            flow.request.stream, flow.metadata[HANDLED] = True, ""
            self._service.skip(flow, codings.TOO_LARGE)

    async def request(self, flow: http.HTTPFlow) -> None:
        if not self._is_new_call(flow):
            return
        if flow.request.stream:
            by_user = ctx.options.has_changed("stream_large_bodies")
            reason = "stream_large_bodies sent it on before it could be read" if by_user else codings.TOO_LARGE
            self._service.skip(flow, reason)
            return
        try:
            call = await self._service.rewrite(partial(self._prepare, flow))
            if (seconds := self._service.config.hold_seconds) and call.exchange.role is not Role.COUNT:
                call = await self._hold(flow, call, seconds)
        except HistoryNeeded as needed:
            flow.response = resends.thread_not_found(str(needed))
            return
        except Unreadable as error:
            self._service.skip(flow, str(error))
            return
        if turn := call.exchange.turn:
            self._keep_alive.stop((tenant_of(flow), turn.conversation))
        if self._service.config.probe and call.exchange.changed and not call.signer:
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
        elif (call.exchange.changed or lacks_forms(self._service, call.exchange)) and refusals.may_be_ours(response):
            response.stream = False
        else:
            # The client's next request may build on this reply before the stream has closed.
            encoding, on_stop = response.headers.get("content-encoding", ""), partial(self._settle, flow, call)
            on_start = partial(self._holds.answered, flow.id) if response.status_code == 200 else None
            response.stream = call.tee = Tee(call.exchange.wire, encoding, on_stop, on_start)

    async def response(self, flow: http.HTTPFlow) -> None:
        call = self._open.get(flow.id)
        again = await self._retract(flow, call) if call and call.tee is None else None
        self._end(flow)
        if call is None or again is None:
            return
        # The client's own second try would be rewritten like its first, unless the ledger has the request.
        if again.exchange.turn and refusals.is_worth_redirecting(flow.request, call.exchange):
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

    async def _hold(self, flow: http.HTTPFlow, call: _Call, seconds: float) -> _Call:
        """Return the call when it may leave, with a marker on what it shares with the requests under way."""
        if shared := self._holds.newly_shared(call.exchange):
            call = await self._service.rewrite(partial(self._prepare, flow, shared))
        await self._holds.wait(flow.id, call.exchange, seconds)
        return call

    def _prepare(self, flow: http.HTTPFlow, shared_blocks: int = 0) -> _Call:
        raw, encoding = flow.request.raw_content or b"", flow.request.headers.get("content-encoding", "")
        signer, warnings = self._signer(flow)
        route = self._service.route(flow)
        request = Request(
            host_of(flow),
            flow.request.path,
            codings.decode(raw, encoding),
            time.time(),
            tenant=tenant_of(flow),
            signed=signals.is_signed(flow.request) and signer is None,
            auxiliary=signals.is_auxiliary(flow.request),
            bypass=signals.is_bypassed(flow),
            can_resend=route is not None and route.wire is ANTHROPIC,  # its only deltas are those of threads
            credential=signals.credential(flow.request),
            renewable=self._is_renewable(flow),
            subagent=signals.is_subagent(flow.request),
            shared_blocks=shared_blocks,
        )
        exchange = self._service.prepare(request)
        exchange.warnings += warnings
        return _Call.of(exchange, raw, encoding, signer)

    def _signer(self, flow: http.HTTPFlow) -> tuple[Signer | None, list[str]]:
        """Return what signs the request again where the user wants that, or else a warning of why nothing can."""
        if not (self._service.config.aws_resign and signals.is_signed(flow.request)):
            return None, []
        try:
            return self._aws_credentials.signer_of(flow), []
        except NotSignable as reason:
            return None, [f"a signed request went as it came: {reason}"]

    def _is_renewable(self, flow: http.HTTPFlow) -> bool:
        limit = self._service.config.of_tenant(tenant_of(flow)).renewal_limit
        if limit is None or signals.is_bypassed(flow):
            return False
        return logins.has_api_key(flow.request, self._service.engine.models.find(host_of(flow), "").host)

    async def _retract(self, flow: http.HTTPFlow, call: _Call) -> _Call | None:
        if flow.response is None or flow.response.stream or not refusals.may_be_ours(flow.response):
            return None
        status, encoding = refusals.status_of(flow.response), flow.request.headers.get("content-encoding", "")

        async def second_try() -> _Call | None:
            service = self._service
            if status == 400 and lacks_forms(service, call.exchange):
                again = await with_stored_forms(service, call.exchange)
            else:
                again = await service.rewrite(partial(refusals.retract, service.engine, call.exchange, status))
            if again is None:
                return None
            return _Call(again, await service.rewrite(partial(codings.encode, again.body, encoding)), call.signer)

        return await refusals.unless_it_fails(second_try())

    def _begin(self, flow: http.HTTPFlow, call: _Call) -> None:
        call.client_headers = flow.request.headers.copy()
        if call.encoded is not flow.request.raw_content:
            outbound.keep_original(flow)
            outbound.set_body(flow.request, call.encoded)
        signals.ask_for_beta(flow.request, call.exchange.beta)
        if call.signer:
            call.signer.sign(flow.request)
        flow.metadata[HANDLED] = call.id
        self._open[flow.id] = call
        self._service.once_sent(call.exchange)

    def _end(self, flow: http.HTTPFlow) -> None:
        self._holds.end(flow.id)
        call, response = self._open.pop(flow.id, None), flow.response
        if call is None:
            return
        if response and call.tee:
            response.raw_content, response.stream = bytes(call.tee.raw), True
        elif response:
            call.tee = Tee(call.exchange.wire, response.headers.get("content-encoding", ""))
            call.tee(response.raw_content or b"")
        self._settle(flow, call)
        call.tee = None  # it may refer back to the call, and a cycle would keep the bodies until the next collection

    def _settle(self, flow: http.HTTPFlow, call: _Call) -> None:
        if not call.settled:
            call.settled = True
            tee = call.tee or Tee(call.exchange.wire)
            status = flow.response.status_code if flow.response else None
            headers = flow.response.headers if flow.response else http.Headers()
            broke, probe = flow.error is not None, call.probe

            def ending() -> Outcome:
                reply = tee.close()
                reply.quota = quota.from_headers(headers)
                call.exchange.warnings += tee.warnings
                # Some clients hang up as soon as they have the last event.
                return Outcome(call.id, reply, status, broke and not reply.stop, probe.counted if probe else None)

            self._service.settle(flow, call.exchange, ending, probe.finish() if probe else None)
