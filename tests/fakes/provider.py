"""A provider on loopback that speaks every format, over HTTP or TLS, and Responses over WebSocket.

with FakeProvider([Reply("Hello"), Status(529)], tls=Authority(folder), encoding="br") as provider:
    ...  # send to provider.url
    provider.requests[-1].blocks
"""

import json
import sys

import wsproto
from wsproto import events as websocket
from wsproto.extensions import PerMessageDeflate

from pxcache_addon.demo.server import Handler, LoopbackServer
from tests.fakes.content_encoding import compress, compress_stream
from tests.fakes.formats.responses import Responses
from tests.fakes.judge import Judge
from tests.fakes.script import Die, Hold, Status


class FakeProvider(Judge):
    """`encoding`, `content_type` and `websockets` may be changed between requests."""

    def __init__(self, script=(), *, tls=None, encoding=None, content_type=True, websockets=True):
        super().__init__(script)
        self.tls = tls
        self.encoding = encoding
        self.content_type = content_type
        self.websockets = websockets  # if false, an upgrade is answered with 426
        self.reply_headers = {}  # added to every reply, and to a WebSocket's handshake
        self.preamble = []  # frames that precede every response on a WebSocket
        self.reads_bodies = True  # if false, every request is refused unread
        self._server = _Server(self)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://localhost:{self.port}"

    def _read(self, exchange):
        if self.reads_bodies:
            super()._read(exchange)
        else:
            exchange.status, exchange.response = 413, b""

    def __enter__(self):
        self._server.__enter__()
        return self

    def __exit__(self, *exception):
        for exchange in self.requests:
            if isinstance(exchange.action, Hold):
                exchange.action.release()
        self._server.__exit__(*exception)
        if self._server.failures:
            raise ExceptionGroup("the fake provider or its script failed", self._server.failures)


class _Server(LoopbackServer):
    def __init__(self, provider):
        super().__init__(_Handler)
        self.provider = provider
        self.failures = []

    def finish_request(self, request, client_address):
        if self.provider.tls is None:
            super().finish_request(request, client_address)
            return
        with self.provider.tls.server_context.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, client_address)

    def handle_error(self, request, client_address):
        if not isinstance(error := sys.exception(), OSError):  # a connection may break at any time
            self.failures.append(error)


class _Handler(Handler):
    @property
    def provider(self):
        return self.server.provider

    def read_body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return super().read_body()
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return bytes(body)

    def do_POST(self):
        exchange = self.provider.ask(self.path, self.read_body(), self.headers)
        if exchange.events is None:
            self._send_body(exchange)
        else:
            self._send_stream(exchange)

    def do_GET(self):
        if self.headers.get("upgrade", "").lower() != "websocket" or not Responses.serves(self.path):
            self.do_POST()
        elif self.provider.websockets:
            self.close_connection = True
            self._serve_websocket()
        else:
            self.send_whole(426, {}, b"")

    def _headers(self, exchange, content_type):
        headers = {"request-id": f"req_{len(self.provider.requests):06}"} | self.provider.reply_headers
        if self.provider.content_type:
            headers["content-type"] = content_type
        if self.provider.encoding:
            headers["content-encoding"] = self.provider.encoding
        return headers | (exchange.action.headers if isinstance(exchange.action, Status) else {})

    def _send_body(self, exchange):
        body = exchange.response if isinstance(exchange.response, bytes) else json.dumps(exchange.response).encode()
        body = compress(body, self.provider.encoding)
        if isinstance(exchange.action, Hold):
            exchange.action.pause()
        self.send_head(exchange.status, self._headers(exchange, "application/json") | {"content-length": len(body)})
        if isinstance(exchange.action, Die):
            body, self.close_connection = body[: len(body) // 2], True
        self.wfile.write(body)

    def _send_stream(self, exchange):
        self.send_head(200, self._headers(exchange, exchange.format.stream_type) | {"transfer-encoding": "chunked"})
        frames = _interrupted(exchange.format.frames(exchange.events), exchange.action)
        for chunk in filter(None, compress_stream(frames, self.provider.encoding)):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _serve_websocket(self):
        connection = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
        headers = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
        connection.initiate_upgrade_connection(headers, self.path)
        successors = []  # of steered responses: they begin as late as they can, just ahead of the next request's
        slow = []  # requests in the lane "slow", which the next request overtakes
        for message in self._websocket_messages(connection):
            if message.startswith('{"type": "response.steer"'):
                successors.append(self._accept_steering(connection, json.loads(message)))
            elif '"stream_id": "slow"' in message:
                slow.append(message)
            else:
                for request in (*successors, message, *slow):
                    self._answer_frame(connection, request)
                successors, slow = [], []

    def _accept_steering(self, connection, frame):
        steer = {"id": "steer_1", "previous_response_id": frame["previous_response_id"]}
        self._send_frame(connection, {"type": "response.steer.accepted", "steer": steer})
        return json.dumps(self.provider.requests[-1].body | frame | {"type": "response.create"})

    def _answer_frame(self, connection, message):
        exchange = self.provider.ask(self.path, message.encode(), self.headers)
        if exchange.status >= 400 and exchange.body and exchange.body.get("store") is False:
            exchange.format.state.pop(exchange.body.get("previous_response_id"), None)  # only the connection held it
        lane = {name: value for name, value in (exchange.body or {}).items() if name == "stream_id"}
        events = exchange.events or [{"type": "error", "status": exchange.status, **exchange.response, **lane}]
        for event in _interrupted([*self.provider.preamble, *events], exchange.action):
            self._send_frame(connection, event)

    def _send_frame(self, connection, event):
        self.wfile.write(connection.send(websocket.TextMessage(json.dumps(event))))

    def _websocket_messages(self, connection):
        pieces = []
        while True:
            for event in connection.events():
                match event:
                    case websocket.Request():
                        headers = [(name.encode(), text.encode()) for name, text in self.provider.reply_headers.items()]
                        accepted = websocket.AcceptConnection(extensions=[PerMessageDeflate()], extra_headers=headers)
                        self.wfile.write(connection.send(accepted))
                    case websocket.Ping():
                        self.wfile.write(connection.send(event.response()))
                    case websocket.CloseConnection():
                        self.wfile.write(connection.send(event.response()))
                        return
                    case websocket.TextMessage():
                        pieces.append(event.data)
                        if event.message_finished:
                            yield "".join(pieces)
                            pieces.clear()
            if not (data := self.rfile.read1()):
                return
            connection.receive_data(data)


def _interrupted(events, action):
    events = list(events)
    if not isinstance(action, Die | Hold):
        yield from events
        return
    yield from events[: action.after]
    if isinstance(action, Die):
        raise ConnectionAbortedError("scripted")
    action.pause()
    yield from events[action.after :]
