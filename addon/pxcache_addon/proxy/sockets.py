"""Responses over WebSocket: each `response.create` frame is a request, and the frames that follow are its reply."""

import contextlib
import json
import re
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

from mitmproxy import ctx, http
from mitmproxy.websocket import WebSocketMessage

from pxcache_addon.proxy import codings, refusals, signals
from pxcache_addon.proxy.service import Service, host_of, new_id
from pxcache_core import wire
from pxcache_core.engine import Ended
from pxcache_core.jsonio import Json, Unreadable, parse, try_parse
from pxcache_core.pipeline.job import Request
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.usage import Reply, count
from pxcache_core.wire.base import dig, word
from pxcache_core.wire.stream import MAX_EVENT_BYTES

_KEPT_MESSAGES = 50  # on the flow, for mitmweb; mitmproxy would keep them all
_MOST_UNANSWERED = 64  # in one lane
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


@dataclass
class _Call:
    exchange: Exchange
    reply: Reply = field(default_factory=Reply)


_Lanes = defaultdict[str, deque[_Call]]  # by stream id, oldest first


class Sockets:
    name = "pxcache-sockets"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._open: dict[str, _Lanes] = {}  # by flow id

    def request(self, flow: http.HTTPFlow) -> None:
        is_upgrade = flow.request.headers.get("upgrade", "").lower() == "websocket"
        if is_upgrade and not self._service.config.websocket and self._speaks_responses(flow):
            flow.response = http.Response.make(426)
            self._service.console.say("refused a WebSocket, as pxcache_websocket asks; the client should use HTTP")

    def websocket_start(self, flow: http.HTTPFlow) -> None:
        if self._speaks_responses(flow):
            self._open[flow.id] = defaultdict(deque)

    async def websocket_message(self, flow: http.HTTPFlow) -> None:
        if flow.websocket is None or (lanes := self._open.get(flow.id)) is None:
            return
        del flow.websocket.messages[:-_KEPT_MESSAGES]
        message = flow.websocket.messages[-1]
        if not message.injected:
            await (self._ask if message.from_client else self._hear)(flow, lanes, message)

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        for lane in self._open.pop(flow.id, {}).values():
            for call in lane:
                self._settle(flow, call, 200 if call.reply.id else None, aborted=True)

    def _speaks_responses(self, flow: http.HTTPFlow) -> bool:
        route = self._service.route(flow) if flow.live else None
        return route is not None and route.wire is wire.RESPONSES

    async def _ask(self, flow: http.HTTPFlow, lanes: _Lanes, message: WebSocketMessage) -> None:
        try:
            prepared = await self._service.rewrite(partial(self._prepare, flow, message.content))
        except Unreadable as error:
            self._service.skip(flow, str(error))
            return
        if prepared:
            exchange, message.content = prepared
            lane = lanes[word(exchange.document.value.get("stream_id"))]
            lane.append(_Call(exchange))
            if len(lane) > _MOST_UNANSWERED:
                self._settle(flow, lane.popleft(), None, aborted=True)

    def _prepare(self, flow: http.HTTPFlow, content: bytes) -> tuple[Exchange, bytes] | None:
        """None for a frame that is no request."""
        frame = parse(codings.decode(content, "")).value
        if dig(frame, "type") != "response.create":
            return None
        is_warm_up = frame.get("generate") is False and not frame.get("input")
        bypass = signals.is_bypassed(flow)
        request = Request(host_of(flow), flow.request.path, content, time.time(), auxiliary=is_warm_up, bypass=bypass)
        exchange = self._service.engine.prepare(request, self._service.config.settings)
        return exchange, _in_ascii(exchange.body) if exchange.changed else content

    async def _hear(self, flow: http.HTTPFlow, lanes: _Lanes, message: WebSocketMessage) -> None:
        frame = try_parse(message.content) if len(message.content) <= MAX_EVENT_BYTES else None
        if not isinstance(frame, dict):
            return
        name, is_last = word(frame.get("stream_id")), frame.get("type") in _ENDINGS
        if not (lane := lanes.get(name)):
            return
        with contextlib.suppress(*wire.SHAPE_ERRORS):
            wire.RESPONSES.hear(frame, lane[0].reply)
        if not is_last:
            return
        call, status = lane.popleft(), _status(frame)
        if again := await self._retract(call, status):
            message.drop()
            lane.append(_Call(again))
            ctx.master.commands.call("inject.websocket", flow, False, _in_ascii(again.body), True)
        if not lane:
            del lanes[name]
        self._settle(flow, call, status)

    async def _retract(self, call: _Call, status: int) -> Exchange | None:
        has_begun = bool(call.reply.id)
        if status not in refusals.REFUSALS or has_begun or call.reply.error == "previous_response_not_found":
            return None
        return await refusals.unless_it_fails(self._service.rewrite(partial(refusals.retract, call.exchange, status)))

    def _settle(self, flow: http.HTTPFlow, call: _Call, status: int | None, *, aborted: bool = False) -> None:
        ended = Ended(new_id(), call.reply, status, aborted)
        self._service.in_background(self._service.settle(flow, call.exchange, lambda: ended))


def _status(frame: Json) -> int:
    return count(frame.get("status")) or 200


def _in_ascii(body: bytes) -> bytes:
    """mitmproxy cuts an edited message into fragments at any byte, which would garble a character on the cut."""
    return body if body.isascii() else _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], body.decode()).encode()
