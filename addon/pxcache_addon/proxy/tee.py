"""Reads a copy of a reply while the reply itself passes to the client."""

from collections.abc import Callable

from pxcache_addon.proxy.codings import MAX_BODY_BYTES, TOO_LARGE, Decoder
from pxcache_core.jsonio import Unreadable
from pxcache_core.usage import Reply
from pxcache_core.wire.base import Wire
from pxcache_core.wire.stream import MAX_EVENT_BYTES, ReplyReader

_SHOWN_BYTES = 32 * 2**20  # of a reply, for mitmweb and saved flows
# Reading is done on the event loop, so it must not cost much more than receiving did.
_MOST_SWELLING, _FREE_BYTES = 200, 2**20


class Tee:
    """A value for `response.stream`. `on_stop` is called as soon as the reply says why it stopped."""

    def __init__(self, wire: Wire, encoding: str = "", on_stop: Callable[[], None] | None = None) -> None:
        self.raw = bytearray()
        self._reader, self._on_stop = ReplyReader(wire), on_stop
        self._received_bytes = self._decoded_bytes = 0
        self._problem = ""
        self._closed = False
        try:
            self._decoder = Decoder(encoding)
        except Unreadable as error:
            self._problem = str(error)

    def __call__(self, chunk: bytes) -> bytes:
        if len(self.raw) < _SHOWN_BYTES:
            self.raw += chunk
        try:
            if not (self._problem or self._closed):
                self._read(chunk)
        except Exception as error:  # if this raised, mitmproxy would drop the chunk and carry on
            self._problem = str(error) if isinstance(error, Unreadable) else f"unreadable ({type(error).__name__})"
        return chunk

    def _read(self, chunk: bytes) -> None:
        self._received_bytes += len(chunk)
        for piece in self._decoder.feed(chunk):
            self._decoded_bytes += len(piece)
            if self._decoded_bytes > _FREE_BYTES + _MOST_SWELLING * self._received_bytes:
                raise Unreadable(f"compressed more than {_MOST_SWELLING} times")
            self._reader.feed(piece)
            if self._reader.overflowed:
                raise Unreadable(f"sent with an event larger than {MAX_EVENT_BYTES >> 20} MiB")
            if self._decoded_bytes > MAX_BODY_BYTES:
                raise Unreadable(TOO_LARGE)
        if self._on_stop and self._reader.reply.stop:
            self._closed = True
            self._on_stop()

    @property
    def warnings(self) -> list[str]:
        return [f"the reply was passed on unread: it is {self._problem}"] if self._problem else []

    def close(self) -> Reply:
        return self._reader.close()
