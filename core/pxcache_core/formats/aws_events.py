"""Decodes the binary event streams in which Bedrock replies. The decoder is botocore's."""

import base64
import contextlib
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from pxcache_core.formats.base import dig
from pxcache_core.prompt.jsonio import dumps, try_parse

if TYPE_CHECKING:
    from botocore.eventstream import EventStreamMessage

_PIECE_BYTES = 2**16  # the decoder copies all that it holds for each event


class AwsEvents:
    """Turns a stream's bytes into events as JSON."""

    def __init__(self) -> None:
        from botocore import eventstream  # slow to load, and most users never need it

        self._buffer = eventstream.EventStreamBuffer()
        self._damage = (eventstream.ParserError, struct.error, KeyError, UnicodeDecodeError)
        self._is_damaged = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Yield the events that `chunk` completes. None follows a damaged frame, since its length may be wrong."""
        for at in range(0, len(chunk), _PIECE_BYTES):
            if self._is_damaged:
                return
            self._buffer.add_data(chunk[at : at + _PIECE_BYTES])
            try:
                yield from map(_event, self._buffer)
            except self._damage:
                self._is_damaged = True


def _event(frame: "EventStreamMessage") -> bytes:
    """Return an error, the model's own event that a `chunk` wraps, or else the payload under the event's name."""
    headers = cast("dict[str, object]", frame.headers)  # its stubs say int
    if error := headers.get(":exception-type") or headers.get(":error-code"):
        return dumps({"error": {"type": str(error)}})
    if (name := headers.get(":event-type")) != "chunk":
        return b"{%b:%b}" % (dumps(str(name)), frame.payload)
    with contextlib.suppress(TypeError, ValueError):
        return base64.b64decode(dig(try_parse(frame.payload), "bytes"))
    return b""
