"""A mitmproxy script, loaded ahead of pxcache, that notes each request as it came and how it left."""

import hashlib
import json
import os
from pathlib import Path

from mitmproxy import http
from mitmproxy.websocket import WebSocketMessage

_frames: dict[str, tuple[bytes, WebSocketMessage]] = {}  # by flow id: the one that awaits its reply


def request(flow: http.HTTPFlow) -> None:
    flow.metadata["as_it_came"] = flow.request.get_content(strict=False)


def responseheaders(flow: http.HTTPFlow) -> None:
    if flow.request.method == "POST":
        _note(flow.metadata["as_it_came"], flow.request.raw_content or b"")


def websocket_message(flow: http.HTTPFlow) -> None:
    assert flow.websocket
    message = flow.websocket.messages[-1]
    if message.from_client:
        _frames[flow.id] = message.content, message
    elif asked := _frames.pop(flow.id, None):
        _note(asked[0], asked[1].content, withheld=asked[1].dropped)


def _note(came: bytes, left: bytes, *, withheld: bool = False) -> None:
    line = json.dumps(
        {"came": came.decode(errors="replace"), "left": hashlib.sha256(left).hexdigest(), "withheld": withheld}
    )
    with Path(os.environ["PXCACHE_DIR"]).with_name("client.jsonl").open("a") as log:
        print(line, file=log)
