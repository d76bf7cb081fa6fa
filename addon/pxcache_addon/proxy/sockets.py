"""Responses over WebSocket: each `response.create` frame is a request, and the frames that follow are its reply."""

import json
import re
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from mitmproxy import ctx, http
from mitmproxy.websocket import WebSocketMessage

from pxcache_addon.proxy import codings, faults, refusals, resends, signals
from pxcache_addon.proxy.resends import Backoff, resending_thread
from pxcache_addon.proxy.service import Service, host_of, new_id
from pxcache_addon.proxy.tenants import tenant_of
from pxcache_addon.proxy.transcripts import Transcript, Transcripts
from pxcache_core import formats
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats import quota
from pxcache_core.formats.base import dig, identifier, word
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.prepare import REFUSED
from pxcache_core.pipeline.recalls import HistoryNeeded
from pxcache_core.pipeline.request import Request
from pxcache_core.prompt.jsonio import Document, Json, Unreadable, parse, try_parse
from pxcache_core.prompt.usage import Quota, Reply, count

_KEPT_MESSAGES = 50  # on the flow, for mitmweb; mitmproxy would keep them all
_MOST_UNANSWERED = 64  # in one lane
_REQUEST = "response.create"
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")
_NEVER_OURS = ("previous_response_not_found", "websocket_connection_limit_reached")
_UNASKED = "a response that no request frame asked for, as after response.steer"
_BACKING_OFF = "the last resend brought no epoch"
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


@dataclass
class _Call:
    exchange: Exchange | None = None  # None if its request could not be read, or if there was none
    reply: Reply = field(default_factory=Reply)
    is_asked: bool = True
    transcript: Transcript | None = None  # kept only for a client that may be asked to resend


@dataclass
class _Lane:
    """The calls with one stream id, which are answered in order."""

    calls: deque[_Call] = field(default_factory=deque)
    steered: str = ""  # the id of a response that the provider may follow with another, unasked

    def is_unasked(self, response: Json) -> bool:
        if not self.calls:
            return True
        exchange = self.calls[0].exchange
        follows_steered = bool(self.steered) and identifier(response.get("previous_response_id")) == self.steered
        return follows_steered and not (exchange and exchange.prompt.continues == self.steered)


_Lanes = defaultdict[str, _Lane]


class Sockets:
    name = "pxcache-sockets"
    _open: ClassVar[dict[str, _Lanes]] = {}  # by flow id; the class outlives a reload of the script, as flows do
    _quotas: ClassVar[dict[str, list[Quota]]] = {}  # by flow id; what was reported since its last event
    _transcripts: ClassVar[Transcripts] = Transcripts()
    _backoff: ClassVar[Backoff] = Backoff()

    def __init__(self, service: Service) -> None:
        self._service = service

    @property
    def awaits_reply(self) -> bool:
        """Whether a request on any socket has not been answered in full."""
        return any(lane.calls for lanes in self._open.values() for lane in lanes.values())

    def request(self, flow: http.HTTPFlow) -> None:
        is_upgrade = flow.request.headers.get("upgrade", "").lower() == "websocket"
        if is_upgrade and not self._service.config.websocket and self._speaks_responses(flow):
            flow.response = http.Response.make(426)
            self._service.console.say("refused a WebSocket, as pxcache_websocket asks; the client should use HTTP")

    def websocket_start(self, flow: http.HTTPFlow) -> None:
        if self._speaks_responses(flow):
            self._open[flow.id] = defaultdict(_Lane)
            self._quotas[flow.id] = quota.from_headers(flow.response.headers if flow.response else {})

    async def websocket_message(self, flow: http.HTTPFlow) -> None:
        if flow.websocket is None or (lanes := self._open.get(flow.id)) is None:
            return
        message = flow.websocket.messages[-1]
        del flow.websocket.messages[: -1 if len(message.content) > codings.MAX_BODY_BYTES else -_KEPT_MESSAGES]
        if not message.injected:
            await (self._ask if message.from_client else self._hear)(flow, lanes, message)

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        self._transcripts.forget(flow.id)
        for lane in self._open.pop(flow.id, {}).values():
            for call in lane.calls:
                self._abandon(flow, call)
        self._quotas.pop(flow.id, None)

    def _speaks_responses(self, flow: http.HTTPFlow) -> bool:
        route = self._service.route(flow) if flow.live else None
        return route is not None and route.wire is formats.RESPONSES

    async def _ask(self, flow: http.HTTPFlow, lanes: _Lanes, message: WebSocketMessage) -> None:
        try:
            if not (prepared := await self._service.rewrite(partial(self._prepare, flow, message.content, not lanes))):
                return
            call, content = prepared
            if (exchange := call.exchange) is None:
                message.drop()
                ctx.master.commands.call("inject.websocket", flow, True, content, True)
                return
            frame, message.content = exchange.prompt.body, content
            self._service.once_sent(exchange)
        except Unreadable as error:
            self._service.skip(flow, str(error))
            frame, call = _glance(message), _Call()  # it keeps its place, or its reply would go to the next request
            if frame.get("type", _REQUEST) != _REQUEST:
                return
        calls = lanes[word(frame.get("stream_id"))].calls
        calls.append(call)
        if len(calls) > _MOST_UNANSWERED:
            self._abandon(flow, calls.popleft())

    def _prepare(self, flow: http.HTTPFlow, content: bytes, is_idle: bool) -> tuple[_Call, bytes] | None:
        """Return the call and the frame to send, or None for a frame that is no request.

        If the call has no exchange, the frame is for the client, and asks it to resend. The client then closes the
        socket, so that is done only while it awaits no other reply there, which `is_idle` says.
        """
        document = parse(codings.decode(content, ""))
        if dig(frame := document.value, "type") != _REQUEST:
            return None
        is_warm_up = frame.get("generate") is False and not frame.get("input")
        request = Request(
            host_of(flow),
            flow.request.path,
            content,
            time.time(),
            tenant=tenant_of(flow),
            auxiliary=is_warm_up,
            bypass=signals.is_bypassed(flow),
            credential=signals.credential(flow.request),
        )
        config, thread = self._service.config.of_tenant(request.tenant), _thread(flow)
        can_resend = bool(thread) and is_idle and config.websocket_resend
        may_begin_epoch = can_resend and not config.settings.is_passive
        transcript = self._transcripts.extended(flow.id, document) if may_begin_epoch else None
        no_epoch = self._forecast(thread, request, document, transcript) if transcript else None
        if no_epoch == "":
            self._backoff.note_asked(thread)
            return _Call(), resends.resend_frame(resends.FOR_EPOCH)
        try:
            exchange = self._service.prepare(replace(request, can_resend=can_resend))
        except HistoryNeeded as needed:
            return _Call(), resends.resend_frame(str(needed), word(frame.get("stream_id")))
        exchange.changes.no_epoch = no_epoch or exchange.changes.no_epoch
        return _Call(exchange, transcript=transcript), _in_ascii(exchange.body) if exchange.changed else content

    def _forecast(self, thread: str, request: Request, frame: Document, transcript: Transcript) -> str | None:
        """Return why a resend would bring no epoch, or "" if it would. Return None where that is not the question."""
        if not transcript.is_delta or frame.value.get("generate") is False or frame.value.get("stream_id"):
            return None
        if not self._backoff.allows(thread):
            return _BACKING_OFF
        service, whole = self._service, replace(request, body=transcript.whole_request(frame))
        service.catch_up_with(request)
        settings = service.config.of_tenant(request.tenant).settings
        try:
            return faults.contained(partial(service.engine.why_no_epoch, whole, settings))
        except Unreadable:  # the request itself still goes out
            return None

    async def _hear(self, flow: http.HTTPFlow, lanes: _Lanes, message: WebSocketMessage) -> None:
        frame = _glance(message)
        name, kind = word(frame.get("stream_id")), frame.get("type")
        if kind == quota.CODEX_EVENT:  # it may come between responses
            self._quotas[flow.id] = quota.from_event(frame)
            return
        lane = lanes[name]
        if kind == "response.steer.accepted":
            lane.steered = identifier(dig(frame, "steer", "previous_response_id"))
        elif isinstance(frame.get("response"), dict) and (kind == "response.created" or not lane.calls):
            self._begin(flow, lane, frame["response"])
        if lane.calls and not str(kind).startswith("response.steer."):  # its errors are not the response's
            with faults.swallowed(Unreadable, *formats.SHAPE_ERRORS):
                formats.RESPONSES.hear(frame, lane.calls[0].reply)
            self._follow(flow, lane.calls[0], frame)
            if kind in _ENDINGS:
                await self._end(flow, lane, message, _status(frame))
        if not (lane.calls or lane.steered):
            del lanes[name]

    def _follow(self, flow: http.HTTPFlow, call: _Call, frame: Json) -> None:
        """Add a frame of the reply to the call's transcript, and keep that once the reply is complete."""
        if call.transcript is None:
            return
        call.transcript.hear(frame)
        if frame.get("type") == "response.completed":
            with faults.swallowed(Unreadable):
                self._transcripts.complete(flow.id, call.transcript, frame)
            if call.exchange and call.exchange.changes.epoch:
                self._backoff.note_epoch(_thread(flow))

    def _begin(self, flow: http.HTTPFlow, lane: _Lane, response: Json) -> None:
        if lane.calls and lane.calls[0].reply.id not in ("", identifier(response.get("id"))):
            self._abandon(flow, lane.calls.popleft())  # its last frame was unreadable
        if lane.is_unasked(response):
            lane.calls.appendleft(_Call(is_asked=False))

    async def _end(self, flow: http.HTTPFlow, lane: _Lane, message: WebSocketMessage, status: int) -> None:
        call = lane.calls.popleft()
        again = await self._retract(call, status)
        if again and resends.is_lost_once_refused(again.prompt.body):  # the client's resend meets the retraction
            message.content = resends.resend_frame(resends.AFTER_REFUSAL, word(again.prompt.body.get("stream_id")))
        elif again:
            message.drop()
            lane.calls.append(_Call(again, transcript=call.transcript))
            ctx.master.commands.call("inject.websocket", flow, False, _in_ascii(again.body), True)
        self._settle(flow, call, status)

    async def _retract(self, call: _Call, status: int) -> Exchange | None:
        has_begun = bool(call.reply.id)
        if call.exchange is None or status not in REFUSED or has_begun or call.reply.error in _NEVER_OURS:
            return None
        retraction = partial(refusals.retract, self._service.engine, call.exchange, status)
        return await refusals.unless_it_fails(self._service.rewrite(retraction))

    def _abandon(self, flow: http.HTTPFlow, call: _Call) -> None:
        self._settle(flow, call, 200 if call.reply.id else None, aborted=True)

    def _settle(self, flow: http.HTTPFlow, call: _Call, status: int | None, *, aborted: bool = False) -> None:
        if call.exchange:
            call.reply.quota = self._quotas.pop(flow.id, [])
            ended = Outcome(new_id(), call.reply, status, aborted)
            self._service.settle(flow, call.exchange, lambda: ended)
        elif not call.is_asked:
            self._service.skip(flow, _UNASKED, call.reply)


def _thread(flow: http.HTTPFlow) -> str:
    """Return the tenant's conversation on a socket, or "" unless its client is known to resend."""
    thread = resending_thread(flow.request)
    return thread and f"{tenant_of(flow)}\n{thread}"


def _glance(message: WebSocketMessage) -> Json:
    """Empty for a frame that is no JSON object, or too large to read on the event loop."""
    frame = None if codings.past_limit(message.content) else try_parse(message.content)
    return frame if isinstance(frame, dict) else {}


def _status(frame: Json) -> int:
    return count(frame.get("status")) or 200


def _in_ascii(body: bytes) -> bytes:
    """mitmproxy cuts an edited message into fragments at any byte, which would garble a character on the cut."""
    return body if body.isascii() else _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], body.decode()).encode()
