"""Reads a copy of a reply while the reply itself passes to the client."""

from collections.abc import Callable

from pxcache_addon.proxy import codings, faults
from pxcache_addon.proxy.faults import FaultPoint
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.prompt.usage import Reply

_MAX_STREAM_BYTES = 512 * 2**20  # only one event of it is in memory at a time
_MAX_EVENT_BYTES = 24 * 2**20  # less than a request, since it is copied several times
_TOO_LARGE = f"larger than {_MAX_EVENT_BYTES >> 20} MiB"
_KEPT_BYTES = 32 * 2**20  # of a reply, for mitmweb, saved flows and other addons
# Reading is done on the event loop, so it must not cost much more than receiving did.
_MOST_COMPRESSION = 200
_FREE_BYTES = 2**20


class _EventLimits:
    """Keeps the reader from parsing an event that would take too much memory."""

    excess: str | None = None  # why an event was not parsed

    def admits(self, data: bytes) -> bool:
        if len(data) > _MAX_EVENT_BYTES:
            self.excess = _TOO_LARGE
            return False
        try:
            codings.check_limits(data)
        except Unreadable as error:
            self.excess = str(error)
            return False
        return True


class Tee:
    """A value for `response.stream`. It returns each chunk unchanged, and never raises."""

    def __init__(self, wire: Wire, encoding: str = "") -> None:
        self.raw = bytearray()
        self.on_start: Callable[[], None] | None = None  # is called at the reply's first bytes
        self.on_stop: Callable[[], None] | None = None  # as soon as the reply says why it stopped and what it used
        self._limits = _EventLimits()
        self._reader = ReplyReader(wire, self._limits.admits)
        self._received_bytes = 0
        self._decoded_bytes = 0
        self._problem: str | None = None
        self._has_stopped = False
        try:
            self._decompressor = codings.Decompressor(encoding)
        except Unreadable as error:
            self._problem = str(error)

    def __call__(self, chunk: bytes) -> bytes:
        if self.on_start and chunk and not self.raw:
            self.on_start()
        if len(self.raw) < _KEPT_BYTES:
            self.raw += chunk
        try:
            if not (self._problem or self._has_stopped):
                self._read(chunk)
        except Unreadable as error:
            self._problem = str(error)
        except BaseException as error:  # if this raised, mitmproxy would drop the chunk and carry on
            self._problem = f"unreadable ({faults.note(error)})"
        return chunk

    def _read(self, chunk: bytes) -> None:
        faults.reach(FaultPoint.IN_REPLY)
        self._received_bytes += len(chunk)
        for piece in self._decompressor.feed(chunk):
            self._decoded_bytes += len(piece)
            if self._decoded_bytes > _FREE_BYTES + _MOST_COMPRESSION * self._received_bytes:
                raise Unreadable(f"compressed more than {_MOST_COMPRESSION} times")
            self._reader.feed(piece)
            if self._reader.overflowed:
                raise Unreadable(f"sent with an event {_TOO_LARGE}")
            if self._decoded_bytes > _MAX_STREAM_BYTES:
                raise Unreadable(f"larger than {_MAX_STREAM_BYTES >> 20} MiB")
        reply = self._reader.reply
        if self.on_stop and reply.stop and reply.usage.output is not None:
            self._has_stopped = True
            self.on_stop()

    @property
    def warnings(self) -> list[str]:
        if self._problem:
            return [f"the reply was passed on unread: it is {self._problem}"]
        if self._limits.excess:
            return [f"the reply was passed on unread: it is sent with an event {self._limits.excess}"]
        return []

    def close(self) -> Reply:
        """Read what is left, and return all that is known of the reply."""
        try:
            return faults.contained(self._reader.close)
        except Unreadable as fault:
            self._problem = f"unreadable ({fault})"
            return self._reader.reply
