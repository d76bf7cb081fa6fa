"""Reads a copy of a reply while the reply itself passes to the client."""

from collections.abc import Callable

from pxcache_addon.proxy import faults
from pxcache_addon.proxy.codings import Decoder, past_limit
from pxcache_core.formats.base import Wire
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.prompt.usage import Reply

_MAX_STREAM_BYTES = 512 * 2**20  # only one event of it is in memory at a time
_MAX_EVENT_BYTES = 24 * 2**20  # less than a request, since it is copied several times
_TOO_LARGE = f"larger than {_MAX_EVENT_BYTES >> 20} MiB"
_SHOWN_BYTES = 32 * 2**20  # of a reply, for mitmweb and saved flows
# Reading is done on the event loop, so it must not cost much more than receiving did.
_MOST_SWELLING, _FREE_BYTES = 200, 2**20


class _BoundedReader(ReplyReader):
    excess = ""  # why an event was not parsed

    def _hear(self, data: bytes) -> None:
        if reason := _TOO_LARGE if len(data) > _MAX_EVENT_BYTES else past_limit(data):
            self.excess = reason
        else:
            super()._hear(data)


class Tee:
    """A value for `response.stream`.

    `on_start` is called at the reply's first bytes, and `on_stop` as soon as it says why it stopped and what it used.
    """

    def __init__(
        self,
        wire: Wire,
        encoding: str = "",
        on_stop: Callable[[], None] | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> None:
        self._on_start = on_start
        self.raw = bytearray()
        self._reader, self._on_stop = _BoundedReader(wire), on_stop
        self._received_bytes = self._decoded_bytes = 0
        self._problem = ""
        self._closed = False
        try:
            self._decoder = Decoder(encoding)
        except Unreadable as error:
            self._problem = str(error)

    def __call__(self, chunk: bytes) -> bytes:
        if self._on_start and chunk and not self.raw:
            self._on_start()
        if len(self.raw) < _SHOWN_BYTES:
            self.raw += chunk
        try:
            if not (self._problem or self._closed):
                self._read(chunk)
        except Unreadable as error:
            self._problem = str(error)
        except BaseException as error:  # if this raised, mitmproxy would drop the chunk and carry on
            self._problem = f"unreadable ({faults.note(error)})"
        return chunk

    def _read(self, chunk: bytes) -> None:
        self._received_bytes += len(chunk)
        for piece in self._decoder.feed(chunk):
            self._decoded_bytes += len(piece)
            if self._decoded_bytes > _FREE_BYTES + _MOST_SWELLING * self._received_bytes:
                raise Unreadable(f"compressed more than {_MOST_SWELLING} times")
            self._reader.feed(piece)
            if self._reader.overflowed:
                raise Unreadable(f"sent with an event {_TOO_LARGE}")
            if self._decoded_bytes > _MAX_STREAM_BYTES:
                raise Unreadable(f"larger than {_MAX_STREAM_BYTES >> 20} MiB")
        if self._on_stop and self._reader.reply.stop and self._reader.reply.usage.output is not None:
            self._closed = True
            self._on_stop()

    @property
    def warnings(self) -> list[str]:
        problem = self._problem or (self._reader.excess and f"sent with an event {self._reader.excess}")
        return [f"the reply was passed on unread: it is {problem}"] if problem else []

    def close(self) -> Reply:
        return self._reader.close()
