"""LLM calls over HTTP: rewrite the request, read a copy of the reply, and settle it once."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from mitmproxy import ctx, http

from pxcache_addon.proxy import codings, faults, flows, outbound, refusals, replays, resends
from pxcache_addon.proxy.aws_signing import NotSignable, OwnCredentials, Signer
from pxcache_addon.proxy.faults import FaultPoint
from pxcache_addon.proxy.flows import HANDLED, RequestHeaders
from pxcache_addon.proxy.holds import Holds
from pxcache_addon.proxy.keep_alive import KeepAlive
from pxcache_addon.proxy.probe import Probe
from pxcache_addon.proxy.resends import ThreadResends
from pxcache_addon.proxy.service import SMALL_BYTES, Service, conversation_of, new_id
from pxcache_addon.proxy.tee import Tee
from pxcache_core import formats
from pxcache_core.conversation.exchange import Exchange, Role
from pxcache_core.conversation.recalls import HistoryNeeded
from pxcache_core.conversation.request import Request
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats import quota
from pxcache_core.prompt.jsonio import Unreadable


@dataclass
class _HttpCall:
    """One try at a request."""

    exchange: Exchange
    signer: Signer | None
    encoded: bytes | None  # the body to send, in the client's content encoding; None for the client's own bytes
    id: str = field(default_factory=new_id)
    client_headers: tuple[tuple[bytes, bytes], ...] = ()
    delay_s: float | None = None
    probe: Probe | None = None
    tee: Tee | None = None
    is_settled: bool = False


class Calls:
    """The hooks for HTTP requests and their replies."""

    name = "pxcache-calls"
    # The class outlives a reload of the script, as flows do.
    _open: ClassVar[dict[str, _HttpCall]] = {}  # by flow id
    _holds: ClassVar[Holds] = Holds()
    _resends: ClassVar[ThreadResends] = ThreadResends()

    def __init__(self, service: Service, keep_alive: KeepAlive) -> None:
        self._service = service
        self._keep_alive = keep_alive
        self._aws_credentials = OwnCredentials()

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        head = RequestHeaders(flow.request)
        flows.take_own_headers(flow, head)
        if head["content-type"].startswith("application/grpc"):
            flow.request.stream = True  # a call that streams both ways waits for answers before its body ends
        length = head["content-length"]
        is_too_large = length.isdecimal() and int(length) > self._service.config.most_body_bytes
        if is_too_large and _is_new_post(flow) and self._service.route(flow):
            flow.request.stream = True
            flow.metadata[HANDLED] = ""
            self._service.skip(flow, codings.TOO_LARGE)

    async def request(self, flow: http.HTTPFlow) -> None:
        if replays.is_replay_of_call(flow):
            try:
                replays.start_over(flow)
            except Unreadable as error:
                flow.metadata[HANDLED] = ""
                self._service.skip(flow, str(error))
        if not _is_new_post(flow):
            return
        head = RequestHeaders(flow.request)
        host = flows.host_of(flow, head)
        route = self._service.route(flow, host)
        if route is None:
            return
        if flow.is_replay:
            replays.note_edits(flow)
        try:
            call = await self._prepare(flow, head, host, route)
        except HistoryNeeded as needed:
            flow.response = resends.thread_not_found(str(needed))
            return
        except Unreadable as error:
            self._service.skip(flow, str(error), delay_s=_delay_of(flow))
            return
        conversation = conversation_of(call.exchange)
        if conversation and not call.exchange.request.is_replay:
            self._keep_alive.stop(conversation)
        if self._service.config.probe and call.exchange.changed and not call.signer:
            call.probe = Probe(self._service, flow, call.exchange)
        self._send(flow, call)
        call.delay_s = _delay_of(flow)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        response = flow.response
        if response is None or response.raw_content is not None:  # another addon made it, whole
            return
        call = self._open.get(flow.id)
        if call is None:  # mitmproxy would also hold back a stream that pxcache does not read
            may_be_stream = response.status_code == 200 and "content-length" not in response.headers
            if may_be_stream and flow.live and not (flow.is_replay or response.stream):
                response.stream = True
        elif refusals.may_be_ours(response) and refusals.may_be_mended(self._service, call.exchange):
            response.stream = False
        else:
            call.tee = Tee(call.exchange.wire, codings.encoding_of(response))
            # The client's next request may build on this reply before the stream has closed.
            call.tee.on_stop = partial(self._settle, flow, call)
            if response.status_code == 200:
                call.tee.on_start = partial(self._holds.answered, flow.id)
            response.stream = call.tee

    async def response(self, flow: http.HTTPFlow) -> None:
        call = self._open.get(flow.id)
        if call and call.tee is None and self._asks_for_new_thread(flow, call.exchange):
            self._end(flow)
            flow.response = resends.thread_not_found(resends.AFTER_CLASH)
            return
        again = None
        if call and call.tee is None:
            again = await self._second_try(flow, call)
        self._end(flow)
        if call is None or again is None:
            return
        # The client's own second try would be rewritten like its first, unless the ledger has the request.
        if again.exchange.turn and not flow.is_replay and refusals.is_worth_redirecting(flow.request, call.exchange):
            flow.response = refusals.redirect(flow.request)
            return
        flow.request.headers.fields = call.client_headers
        flow.response = None
        self._send(flow, again)
        try:
            flow.response = await outbound.resend(flow)
        finally:
            self._end(flow)
            flow.response = flow.response or refusals.unanswered()

    def error(self, flow: http.HTTPFlow) -> None:
        self._end(flow)

    async def _prepare(self, flow: http.HTTPFlow, head: RequestHeaders, host: str, route: formats.Route) -> _HttpCall:
        """Return the call once it may leave. Raises HistoryNeeded or Unreadable."""
        if flow.request.stream and ctx.options.has_changed("stream_large_bodies"):
            raise Unreadable("stream_large_bodies sent it on before it could be read")
        if flow.request.stream:
            raise Unreadable(codings.TOO_LARGE)
        service = self._service
        signer = None
        warnings: list[str] = []
        if service.config.aws_resign and head.is_signed:
            signer = await service.rewrite(partial(self._find_signer, flow, warnings))
        encoding = head["content-encoding"]
        body = await self._decompress(flow.request.raw_content or b"", encoding)
        is_signed = head.is_signed and signer is None
        # The only deltas of this format are those of threads. A replay has no client that could be asked.
        can_resend = route.wire is formats.ANTHROPIC and not flow.is_replay
        request = service.request_of(
            flow, head, host, body, signed=is_signed, can_resend=can_resend, resends_for_epoch=can_resend
        )
        exchange = await self._exchange_for(request)
        is_held = service.config.hold_seconds > 0 and exchange.role is not Role.COUNT
        if is_held and (shared := self._holds.newly_shared(exchange)):  # it needs a marker on what it shares
            exchange = await self._exchange_for(replace(exchange.request, at=time.time(), shared_blocks=shared))
        exchange.warnings += warnings
        encoded = await self._compress(exchange.body, encoding) if exchange.changed else None
        if is_held:
            await self._holds.wait(flow.id, exchange, service.config.hold_seconds)
        return _HttpCall(exchange, signer, encoded)

    async def _exchange_for(self, request: Request) -> Exchange:
        """Return what goes out. Raises HistoryNeeded if the client is to be asked to resend, or else Unreadable."""
        try:
            return await self._service.prepare(request)
        except HistoryNeeded as needed:
            objection = self._resends.objection(request, needed)
            if not objection:
                raise
            request = replace(request, can_resend=needed.is_for_epoch, resends_for_epoch=False)
        exchange = await self._service.prepare(request)
        exchange.changes.no_epoch = objection
        return exchange

    def _find_signer(self, flow: http.HTTPFlow, warnings: list[str]) -> Signer | None:
        try:
            return self._aws_credentials.signer_of(flow)
        except NotSignable as reason:
            warnings.append(f"a signed request went as it came: {reason}")
            return None

    async def _decompress(self, raw: bytes, encoding: str) -> bytes:
        """Return a body without its content encoding. Only a small one is decompressed on the event loop."""
        if not encoding:
            return raw
        try:
            return faults.contained(partial(codings.decompress, raw, encoding, SMALL_BYTES))
        except Unreadable:
            most_bytes = self._service.config.most_body_bytes
            return await self._service.rewrite(partial(codings.decompress, raw, encoding, most_bytes))

    async def _compress(self, body: bytes, encoding: str) -> bytes:
        if not encoding:
            return body
        compress = partial(codings.encode, body, encoding)
        if len(body) < SMALL_BYTES:
            return faults.contained(compress)
        return await self._service.rewrite(compress)

    def _asks_for_new_thread(self, flow: http.HTTPFlow, exchange: Exchange) -> bool:
        """Return whether the client is to be asked for a resend in place of the reply. Its event then says so."""
        if flow.is_replay or not (flow.response and refusals.needs_new_thread(exchange, flow.response)):
            return False
        if not self._resends.asks_after_refusal(exchange):
            return False
        exchange.warnings.append("the provider refused a continue, so the client was asked to begin a new thread")
        return True

    async def _second_try(self, flow: http.HTTPFlow, call: _HttpCall) -> _HttpCall | None:
        """Return what to send after a refusal that pxcache may have caused; None for any other reply."""
        if flow.response is None or flow.response.stream or not refusals.may_be_ours(flow.response):
            return None
        if refusals.is_never_ours(flow.response):
            return None
        status = refusals.status_of(flow.response)
        try:
            if status == 400 and refusals.lacks_forms(self._service, call.exchange):
                again = await refusals.with_stored_forms(self._service, call.exchange)
            else:
                again = await refusals.retract(self._service, call.exchange, status)
            if again is None:
                return None
            return _HttpCall(again, call.signer, await self._compress(again.body, codings.encoding_of(flow.request)))
        except Unreadable:
            return None

    def _send(self, flow: http.HTTPFlow, call: _HttpCall) -> None:
        """Put the call into the flow, which mitmproxy sends when the hook returns."""
        faults.reach(FaultPoint.BEFORE_SEND)
        call.client_headers = flow.request.headers.fields
        if call.encoded is not None:
            if self._service.keeps_flows:  # for `pxcache.diff`, replay and reverting
                flow.backup()
            outbound.set_body(flow.request, call.encoded)
        for beta in filter(None, call.exchange.beta.split(",")):
            _ask_for_beta(flow.request, beta)
        if call.signer:
            call.signer.sign(flow.request)
        if call.encoded is not None and self._service.keeps_flows:
            replays.note_rewritten(flow, call.exchange.value, http.Headers(call.client_headers))
        elif self._service.keeps_flows:
            replays.note_unchanged(flow)
        flow.metadata[HANDLED] = call.id
        self._open[flow.id] = call
        self._service.note_sent(call.exchange)

    def _end(self, flow: http.HTTPFlow) -> None:
        self._holds.end(flow.id)
        call = self._open.pop(flow.id, None)
        if call is None:
            return
        response = flow.response
        if response and call.tee:
            response.raw_content = bytes(call.tee.raw)
            response.stream = True
        elif response:
            call.tee = Tee(call.exchange.wire, codings.encoding_of(response))
            call.tee(response.raw_content or b"")
        self._settle(flow, call)
        call.tee = None  # it may refer back to the call, and a cycle would keep the bodies until the next collection

    def _settle(self, flow: http.HTTPFlow, call: _HttpCall) -> None:
        if call.is_settled:
            return
        call.is_settled = True
        tee = call.tee or Tee(call.exchange.wire)
        reply = tee.close()
        call.exchange.warnings += tee.warnings
        status = None
        if flow.response:
            status = flow.response.status_code
            reply.quota = quota.from_headers(flow.response.headers)
        is_aborted = flow.error is not None and not reply.stop  # some clients hang up right after the last event
        outcome = Outcome(call.id, reply, status, is_aborted)
        self._resends.note_outcome(call.exchange, outcome)
        self._service.settle(flow, call.exchange, outcome, call.delay_s, call.probe)


def _is_new_post(flow: http.HTTPFlow) -> bool:
    """Return whether a client waits for the answer to a POST that nobody has dealt with."""
    is_waiting = flow.live and not (flow.response or flow.error or HANDLED in flow.metadata)
    return is_waiting and flow.request.method == "POST"


def _delay_of(flow: http.HTTPFlow) -> float:
    now = time.time()
    return now - (flow.request.timestamp_end or now)


def _ask_for_beta(request: http.Request, beta: str) -> None:
    asked = request.headers.get("anthropic-beta", "")
    if beta not in asked:
        request.headers["anthropic-beta"] = f"{asked},{beta}" if asked else beta
