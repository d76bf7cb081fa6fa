"""The simulated provider as an HTTP server on loopback."""

import itertools
import json
import sys
import threading
import time
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from pxcache_addon.demo import messages
from pxcache_addon.demo.cache import PromptCache
from pxcache_addon.demo.prompt import Json, Prompt, Refusal, Reply, refusing_malformed, require

_COUNT = "/v1/messages/count_tokens"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self) -> bytes:
        return self.rfile.read(int(self.headers.get("content-length", 0)))

    def send_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def send_whole(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self.send_head(status, {**headers, "content-length": str(len(body))})
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing."""


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free port for the length of a `with` block."""

    request_queue_size = 128

    def __init__(self, handler: type[Handler]) -> None:
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may leave at any time
            super().handle_error(request, client_address)


class Simulator(LoopbackServer):
    """Answers `POST /v1/messages`, unstreamed, with what `model` says to the prompt, and counts tokens."""

    def __init__(self, model: Callable[[Prompt], Reply], clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(_MessagesHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._model = model
        self._cache = PromptCache(clock)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def answer(self, path: str, raw: bytes) -> tuple[int, Json]:
        route = path.partition("?")[0]
        if route not in ("/v1/messages", _COUNT):
            return 404, messages.error(404, "The simulator serves only /v1/messages")
        try:
            with refusing_malformed():
                body = json.loads(raw)
                require(not body.get("stream"), "The simulator does not stream")
                prompt = messages.read(body)
        except Refusal as refusal:
            return 400, messages.error(400, str(refusal))
        if route == _COUNT:
            return 200, {"input_tokens": prompt.tokens}
        with self._lock:
            return 200, messages.write(next(self._numbers), prompt, self._model(prompt), self._cache.bill(prompt))


class _MessagesHandler(Handler):
    server: Simulator

    def do_POST(self) -> None:
        status, body = self.server.answer(self.path, self.read_body())
        self.send_whole(status, {"content-type": "application/json"}, json.dumps(body).encode())
