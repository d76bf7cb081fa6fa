"""A provider that costs next to nothing: it notes when a request arrives, and streams an answer given beforehand."""

import asyncio
import contextlib
import re
import time
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import orjson

from pxcache_addon.demo.prompt import Json

from .talk import MODEL

TICKET_HEADER = "x-ticket"

_BYTES_PER_TOKEN = 3.3
_PAGE_TOKENS = 1500
_MARKER = re.compile(rb',"cache_control":\{[^}]*\}')
_IMAGE_DATA = re.compile(rb'"data":"[^"]*"')
_TICK_S = 0.005


@dataclass
class Ticket:
    """One request: what to answer, and what the upstream saw of it."""

    conversation: int
    answer: list[Json]
    hold: asyncio.Event | None = None  # until it is set, the reply goes on in small events
    usage: Json | None = None  # to report, where working it out would hold up other clients
    arrived: float = 0.0
    images: int = 0
    ticks: list[float] = field(default_factory=list)  # when each of those events left


class Upstream:
    def __init__(self) -> None:
        self.tickets: dict[str, Ticket] = {}
        self._cached: dict[int, tuple[int, int]] = {}  # by conversation, the length and checksum of its last prompt

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        async with await asyncio.start_server(self._serve, "127.0.0.1", 0, limit=2**24) as server:
            yield server.sockets[0].getsockname()[1]

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
                headers = dict(line.split(": ", 1) for line in lines[1:-2])
                body = await reader.readexactly(int(headers["content-length"]))
                ticket = self.tickets.pop(headers[TICKET_HEADER])
                ticket.arrived = time.perf_counter()
                await _stream(writer, ticket, ticket.usage or self.usage(ticket, body))

    def usage(self, ticket: Ticket, body: bytes) -> Json:
        """Return the usage to report. A prompt that extends the last one reads all of that; any other, its head."""
        page = b" " * round(_PAGE_TOKENS * _BYTES_PER_TOKEN)
        prompt, ticket.images = _IMAGE_DATA.subn(page, _MARKER.sub(b"", body).removesuffix(b"]}"))
        length, checksum = self._cached.get(ticket.conversation, (0, 0))
        read = length if zlib.crc32(prompt[:length]) == checksum else prompt.index(b'"messages"')
        self._cached[ticket.conversation] = len(prompt), zlib.crc32(prompt)
        return {
            "input_tokens": 3,
            "cache_read_input_tokens": round(read / _BYTES_PER_TOKEN),
            "cache_creation_input_tokens": round((len(prompt) - read) / _BYTES_PER_TOKEN),
            "output_tokens": 1,
        }


async def _stream(writer: asyncio.StreamWriter, ticket: Ticket, usage: Json) -> None:
    message = {"id": f"msg_{ticket.arrived}", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    writer.write(head + _chunk(_event("message_start", message=message | {"usage": usage})))
    while ticket.hold and not ticket.hold.is_set():
        ticket.ticks.append(time.perf_counter())
        writer.write(_chunk(_event("ping")))
        await asyncio.sleep(_TICK_S)
    events = [event for index, block in enumerate(ticket.answer) for event in _block_events(index, block)]
    output = {"output_tokens": round(len(orjson.dumps(ticket.answer)) / _BYTES_PER_TOKEN)}
    events += [_event("message_delta", delta={"stop_reason": "tool_use"}, usage=output), _event("message_stop")]
    writer.write(_chunk(b"".join(events)) + _chunk(b""))


def _block_events(index: int, block: Json) -> list[bytes]:
    if block["type"] == "text":
        empty = block | {"text": ""}
        delta = {"type": "text_delta", "text": block["text"]}
    else:
        arguments = orjson.dumps(block["input"]).decode()
        empty = block | {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": arguments}
    return [
        _event("content_block_start", index=index, content_block=empty),
        _event("content_block_delta", index=index, delta=delta),
        _event("content_block_stop", index=index),
    ]


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
