"""Reads a reply in whatever pieces it arrives: server-sent events, one JSON value, or AWS event frames.

The framing is told from the first bytes, since some backends send no content type and errors to a streamed
request are plain JSON.
"""

import contextlib
import re
from collections.abc import Callable

from pxcache_core.formats import SHAPE_ERRORS
from pxcache_core.formats.aws_events import AwsEvents
from pxcache_core.formats.base import Wire, objects
from pxcache_core.prompt.jsonio import Unreadable, try_parse
from pxcache_core.prompt.usage import Reply

MAX_EVENT_BYTES = 64 * 2**20

_LINE_END = re.compile(rb"\r\n|\n|\r")
_PADDING = b"\xef\xbb\xbf \t\r\n"


class ReplyReader:
    def __init__(self, wire: Wire) -> None:
        self.reply = Reply()
        self.overflowed = False
        self._wire = wire
        self._pending = bytearray()
        self._data = bytearray()
        self._after_carriage_return = False
        self._frames: AwsEvents | None = None
        self._take: Callable[[bytes], None] | None = None

    def feed(self, chunk: bytes) -> None:
        if self._take is None:
            chunk = chunk.lstrip(_PADDING)
            if not chunk:
                return
            framings = {b"{": self._take_json, b"[": self._take_json, b"\0": self._take_frames}
            self._take = framings.get(chunk[:1], self._take_events)
        if chunk and not self.overflowed:
            self._take(chunk)
        self._fits(len(self._pending))

    def close(self) -> Reply:
        if self._take == self._take_json:
            self._hear(bytes(self._pending))
        elif self._take == self._take_events:
            self._take_events(b"\n\n\n")
        self._pending.clear()
        return self.reply

    def _fits(self, size: int) -> bool:
        """Whether the current event can take `size` more bytes. If not, the rest of the reply goes unread."""
        if len(self._data) + size > MAX_EVENT_BYTES:
            self.overflowed = True
            self._pending.clear()
            self._data.clear()
        return not self.overflowed

    def _take_json(self, chunk: bytes) -> None:
        self._pending += chunk

    def _take_events(self, chunk: bytes) -> None:
        completes_line_end = self._after_carriage_return and chunk.startswith(b"\n")
        self._after_carriage_return = chunk.endswith(b"\r")
        *lines, rest = _LINE_END.split(chunk[completes_line_end:])
        if lines:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        self._pending += rest
        for line in lines:
            if not self._fits(len(line)):
                return
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif not line and self._data:
                self._hear(bytes(self._data))
                self._data.clear()

    def _take_frames(self, chunk: bytes) -> None:
        self._frames = self._frames or AwsEvents()
        for event in self._frames.feed(chunk):
            if not self._fits(len(event)):
                return
            self._hear(event)

    def _hear(self, data: bytes) -> None:
        value = try_parse(data)
        for event in objects(value if isinstance(value, list) else [value]):
            with contextlib.suppress(Unreadable, *SHAPE_ERRORS):  # one odd event must not cost the usage in the next
                self._wire.hear(event, self.reply)
