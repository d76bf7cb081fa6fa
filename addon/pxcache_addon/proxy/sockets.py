"""Responses over WebSocket: each `response.create` frame is a request, and the frames that follow are its reply."""

import contextlib
import json
import re
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from mitmproxy import ctx, http
from mitmproxy.websocket import WebSocketMessage

from pxcache_addon.proxy import codings, refusals, signals
from pxcache_addon.proxy.service import Service, host_of, new_id
from pxcache_core import wire
from pxcache_core.diagnose.ending import Ended
from pxcache_core.jsonio import Json, Unreadable, parse, try_parse
from pxcache_core.pipeline.job import Request
from pxcache_core.pipeline.prepare import REFUSED, Exchange
from pxcache_core.usage import Reply, count
from pxcache_core.wire.base import dig, identifier, word
from pxcache_core.wire.stream import MAX_EVENT_BYTES

_KEPT_MESSAGES = 50  # on the flow, for mitmweb; mitmproxy would keep them all
_MOST_UNANSWERED = 64  # in one lane
_REQUEST = "response.create"
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")
_NEVER_OURS = ("previous_response_not_found", "websocket_connection_limit_reached")
_UNASKED = "a response that no request frame asked for, as after response.steer"
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


@dataclass
class _Call:
    exchange: Exchange | None = None  # None if its request could not be read, or if there was none
    reply: Reply = field(default_factory=Reply)
    is_asked: bool = True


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
        return follows_steered and not (exchange and exchange.job.prompt.continues == self.steered)


_Lanes = defaultdict[str, _Lane]


class Sockets:
    name = "pxcache-sockets"
    _open: ClassVar[dict[str, _Lanes]] = {}  # by flow id; the class outlives a reload of the script, as flows do

    def __init__(self, service: Service) -> None:
        self._service = service

    def request(self, flow: http.HTTPFlow) -> None:
        is_upgrade = flow.request.headers.get("upgrade", "").lower() == "websocket"
        if is_upgrade and not self._service.config.websocket and self._speaks_responses(flow):
            flow.response = http.Response.make(426)
            self._service.console.say("refused a WebSocket, as pxcache_websocket asks; the client should use HTTP")

    def websocket_start(self, flow: http.HTTPFlow) -> None:
        if self._speaks_responses(flow):
            self._open[flow.id] = defaultdict(_Lane)

    async def websocket_message(self, flow: http.HTTPFlow) -> None:
        if flow.websocket is None or (lanes := self._open.get(flow.id)) is None:
            return
        del flow.websocket.messages[:-_KEPT_MESSAGES]
        message = flow.websocket.messages[-1]
        if not message.injected:
            await (self._ask if message.from_client else self._hear)(flow, lanes, message)

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        for lane in self._open.pop(flow.id, {}).values():
            for call in lane.calls:
                self._abandon(flow, call)

    def _speaks_responses(self, flow: http.HTTPFlow) -> bool:
        route = self._service.route(flow) if flow.live else None
        return route is not None and route.wire is wire.RESPONSES

    async def _ask(self, flow: http.HTTPFlow, lanes: _Lanes, message: WebSocketMessage) -> None:
        try:
            if not (prepared := await self._service.rewrite(partial(self._prepare, flow, message.content))):
                return
            exchange, message.content = prepared
            frame, call = exchange.document.value, _Call(exchange)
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

    def _prepare(self, flow: http.HTTPFlow, content: bytes) -> tuple[Exchange, bytes] | None:
        """None for a frame that is no request."""
        frame = parse(codings.decode(content, "")).value
        if dig(frame, "type") != _REQUEST:
            return None
        is_warm_up = frame.get("generate") is False and not frame.get("input")
        bypass = signals.is_bypassed(flow)
        request = Request(host_of(flow), flow.request.path, content, time.time(), auxiliary=is_warm_up, bypass=bypass)
        exchange = self._service.prepare(request)
        return exchange, _in_ascii(exchange.body) if exchange.changed else content

    async def _hear(self, flow: http.HTTPFlow, lanes: _Lanes, message: WebSocketMessage) -> None:
        frame = _glance(message)
        name, kind = word(frame.get("stream_id")), frame.get("type")
        lane = lanes[name]
        if kind == "response.steer.accepted":
            lane.steered = identifier(dig(frame, "steer", "previous_response_id"))
        elif isinstance(frame.get("response"), dict) and (kind == "response.created" or not lane.calls):
            self._begin(flow, lane, frame["response"])
        if lane.calls and not str(kind).startswith("response.steer."):  # its errors are not the response's
            with contextlib.suppress(Unreadable, *wire.SHAPE_ERRORS):
                wire.RESPONSES.hear(frame, lane.calls[0].reply)
            if kind in _ENDINGS:
                await self._end(flow, lane, message, _status(frame))
        if not (lane.calls or lane.steered):
            del lanes[name]

    def _begin(self, flow: http.HTTPFlow, lane: _Lane, response: Json) -> None:
        if lane.calls and lane.calls[0].reply.id not in ("", identifier(response.get("id"))):
            self._abandon(flow, lane.calls.popleft())  # its last frame was unreadable
        if lane.is_unasked(response):
            lane.calls.appendleft(_Call(is_asked=False))

    async def _end(self, flow: http.HTTPFlow, lane: _Lane, message: WebSocketMessage, status: int) -> None:
        call = lane.calls.popleft()
        if again := await self._retract(call, status):
            message.drop()
            lane.calls.append(_Call(again))
            ctx.master.commands.call("inject.websocket", flow, False, _in_ascii(again.body), True)
        self._settle(flow, call, status)

    async def _retract(self, call: _Call, status: int) -> Exchange | None:
        has_begun = bool(call.reply.id)
        if call.exchange is None or status not in REFUSED or has_begun or call.reply.error in _NEVER_OURS:
            return None
        return await refusals.unless_it_fails(self._service.rewrite(partial(refusals.retract, call.exchange, status)))

    def _abandon(self, flow: http.HTTPFlow, call: _Call) -> None:
        self._settle(flow, call, 200 if call.reply.id else None, aborted=True)

    def _settle(self, flow: http.HTTPFlow, call: _Call, status: int | None, *, aborted: bool = False) -> None:
        if call.exchange:
            ended = Ended(new_id(), call.reply, status, aborted)
            self._service.in_background(self._service.settle(flow, call.exchange, lambda: ended))
        elif not call.is_asked:
            self._service.skip(flow, _UNASKED, call.reply)


def _glance(message: WebSocketMessage) -> Json:
    """Empty for a frame that is no JSON object, or too large to read on the event loop."""
    frame = try_parse(message.content) if len(message.content) <= MAX_EVENT_BYTES else None
    return frame if isinstance(frame, dict) else {}


def _status(frame: Json) -> int:
    return count(frame.get("status")) or 200


def _in_ascii(body: bytes) -> bytes:
    """mitmproxy cuts an edited message into fragments at any byte, which would garble a character on the cut."""
    return body if body.isascii() else _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], body.decode()).encode()
