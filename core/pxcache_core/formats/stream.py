"""Reads a reply in whatever pieces it arrives: server-sent events, one JSON value, or AWS event frames.

The framing is told from the first bytes, since some backends send no content type and errors to a streamed
request are plain JSON. A framing only cuts bytes into events. The wire format then reads each event.
"""

import base64
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, cast

from pxcache_core.formats.fields import SHAPE_ERRORS, dig, objects
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.jsonio import Unreadable, dumps, try_parse
from pxcache_core.prompt.usage import Reply

if TYPE_CHECKING:
    from botocore.eventstream import EventStreamMessage

MAX_EVENT_BYTES = 64 * 2**20

_PADDING = b"\xef\xbb\xbf \t\r\n"
_AWS_PIECE_BYTES = 2**16  # botocore's decoder copies all that it holds for each event


class ReplyReader:
    """Fills in `reply` as the bytes arrive. An event for which `admits` returns false is passed over unparsed."""

    def __init__(self, wire: Wire, admits: Callable[[bytes], bool] = bool) -> None:
        self.reply = Reply()
        self.overflowed = False  # an event was longer than MAX_EVENT_BYTES, and the rest of the reply went unread
        self._wire = wire
        self._admits = admits
        self._framing: _Framing | None = None

    def feed(self, chunk: bytes) -> None:
        if self._framing is None:
            chunk = chunk.lstrip(_PADDING)
        if not chunk or self.overflowed:
            return
        self._framing = self._framing or _framing_of(chunk)
        self._read_all(self._framing.feed(chunk))

    def close(self) -> Reply:
        if self._framing:
            self._read_all(self._framing.close())
            self._framing = None
        return self.reply

    def _read_all(self, events: Iterable[bytes]) -> None:
        try:
            for data in events:
                self._read(data)
        except _EventTooLong:
            self.overflowed = True
            self._framing = None

    def _read(self, data: bytes) -> None:
        if not self._admits(data):
            return
        value = try_parse(data)
        events = [value] if isinstance(value, dict) else objects(value)
        for event in events:
            try:
                self._wire.read_event(event, self.reply)
            except (Unreadable, *SHAPE_ERRORS):
                continue  # one odd event must not cost the usage in the next


class _EventTooLong(Exception):
    pass


class _Framing(Protocol):
    """Both methods yield the JSON of the events that are complete, and may raise `_EventTooLong`."""

    def feed(self, chunk: bytes) -> Iterable[bytes]: ...

    def close(self) -> Iterable[bytes]: ...


def _framing_of(start: bytes) -> _Framing:
    if start.startswith((b"{", b"[")):
        return _WholeJson()
    if start.startswith(b"\0"):
        return _AwsFrames()
    return _ServerSentEvents()


class _WholeJson:
    def __init__(self) -> None:
        self._data = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._data += chunk
        if len(self._data) > MAX_EVENT_BYTES:
            raise _EventTooLong
        yield from ()

    def close(self) -> Iterator[bytes]:
        yield bytes(self._data)


class _ServerSentEvents:
    def __init__(self) -> None:
        self._open_line = bytearray()  # the start of a line whose end has not arrived
        self._data = bytearray()  # of the event that is being read
        self._after_carriage_return = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        data = self._data
        for line in self._whole_lines(chunk):
            if len(data) + len(line) > MAX_EVENT_BYTES:
                raise _EventTooLong
            if line.startswith(b"data:"):
                data += line[5:]
                data += b"\n"
            elif data and not line:
                yield bytes(data)
                data.clear()
        if len(data) + len(self._open_line) > MAX_EVENT_BYTES:
            raise _EventTooLong

    def close(self) -> Iterator[bytes]:
        return self.feed(b"\n\n\n")

    def _whole_lines(self, chunk: bytes) -> list[bytes]:
        """Return the lines that `chunk` ends. A chunk may end anywhere, even between the two bytes of a CRLF."""
        if self._after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_carriage_return = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = b""
        if lines and not chunk.endswith((b"\n", b"\r")):
            rest = lines.pop()
        if lines and self._open_line:
            lines[0] = bytes(self._open_line) + lines[0]
            self._open_line.clear()
        self._open_line += rest
        return lines


class _AwsFrames:
    """The binary event stream in which Bedrock replies. The decoder is botocore's."""

    def __init__(self) -> None:
        from botocore import eventstream  # slow to load, and most users never need it

        self._buffer = eventstream.EventStreamBuffer()
        self._errors = (eventstream.ParserError, struct.error, KeyError, UnicodeDecodeError)
        self._is_damaged = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Yield the events that `chunk` completes. None follows a damaged frame, since its length may be wrong."""
        for at in range(0, len(chunk), _AWS_PIECE_BYTES):
            if self._is_damaged:
                return
            self._buffer.add_data(chunk[at : at + _AWS_PIECE_BYTES])
            try:
                for event in map(_aws_event, self._buffer):
                    if len(event) > MAX_EVENT_BYTES:
                        raise _EventTooLong
                    yield event
            except self._errors:
                self._is_damaged = True

    def close(self) -> Iterable[bytes]:
        return ()


def _aws_event(frame: "EventStreamMessage") -> bytes:
    """Return an error, the model's own event that a `chunk` wraps, or else the payload under the event's name."""
    headers = cast("dict[str, object]", frame.headers)  # its stubs say int
    error = headers.get(":exception-type") or headers.get(":error-code")
    if error:
        return dumps({"error": {"type": str(error)}})
    name = headers.get(":event-type")
    if name != "chunk":
        return b"{%b:%b}" % (dumps(str(name)), frame.payload)
    try:
        return base64.b64decode(dig(try_parse(frame.payload), "bytes"))
    except (TypeError, ValueError):
        return b""
