"""Content encodings, and the limits that keep one request from filling the memory.

A small compressed body can swell to any size, so it is decompressed in pieces. Parsed JSON takes many times the room
of its text, so a body is measured before it is parsed.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import brotli
from mitmproxy import http

from pxcache_addon.storage.zstd_binding import zstd
from pxcache_core.prompt.jsonio import Unreadable

MAX_BODY_BYTES = 32 * 2**20  # as sent, and once decoded; orjson reserves 12 times that, and crashes if it cannot
MAX_VALUES = 200_000  # each may cost kilobytes once parsed
MAX_SEPARATORS = 2_000_000  # in strings too, which steps split into lines or parse as JSON
MAX_WIDE_BYTES = 12 * 2**20  # of strings that are not pure ASCII, which take up to 4 bytes a character
TOO_LARGE = f"larger than {MAX_BODY_BYTES >> 20} MiB"
TOO_DENSE = "made of too many JSON values or lines"
TOO_WIDE = f"made of more than {MAX_WIDE_BYTES >> 20} MiB of non-ASCII text"
LIMITS = (TOO_LARGE, TOO_DENSE, TOO_WIDE)
LOSES_FORMS = (
    "a request past the size limits went out unread; if its conversation was rewritten before, "
    "the old blocks went in their original form, so the cache and any bound thinking are lost, "
    "and it may not fit the context window; pxcache_body_mb raises the limit on bytes"
)

_SEPARATORS = (b",", b"[", b"{")
_GZIP = zlib.MAX_WBITS | 16
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_PIECE_BYTES = 2**17  # of output
_BROTLI_INPUT_BYTES = 16  # which cannot swell past some tens of megabytes
_COUNTED_BYTES = 2**18  # at a time, since other threads cannot run during a count


class _BrotliStream:
    """Brotli's decompressor, in the shape of zlib's.

    The release of Brotli that mitmproxy 11 demands cannot limit its output, so this limits its input.
    """

    unused_data = b""

    def __init__(self) -> None:
        self._inner = brotli.Decompressor()
        self.unconsumed_tail = memoryview(b"")

    def decompress(self, data: bytes, _: int) -> bytes:
        self.unconsumed_tail = memoryview(data)[_BROTLI_INPUT_BYTES:]
        return bytes(self._inner.process(bytes(data[:_BROTLI_INPUT_BYTES])))

    @property
    def eof(self) -> bool:
        return bool(self._inner.is_finished()) and not self.unconsumed_tail


class _Coding(NamedTuple):
    decompressor: Callable[[], Any]
    compress: Callable[[bytes], bytes]


_CODINGS = {
    "gzip": _Coding(lambda: zlib.decompressobj(_GZIP_OR_ZLIB), lambda data: zlib.compress(data, 1, _GZIP)),
    "deflate": _Coding(lambda: zlib.decompressobj(_GZIP_OR_ZLIB), lambda data: zlib.compress(data, 1)),
    "br": _Coding(_BrotliStream, lambda data: brotli.compress(data, quality=1)),
    "zstd": _Coding(zstd.ZstdDecompressor, zstd.compress),
}


class Decompressor:
    """Decompresses a body as it arrives. Raises Unreadable for an unknown encoding or damaged data."""

    def __init__(self, encoding: str) -> None:
        self._coding = _find(encoding)
        self._stream: Any = None  # None between the members of a body

    @property
    def is_cut_short(self) -> bool:
        return self._stream is not None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield what `data` decompresses to, in pieces of a bounded size."""
        if self._coding is None:
            yield data
            return
        for start in range(0, len(data), _PIECE_BYTES):  # the libraries copy their unused input at every call
            yield from self._decompress(self._coding, data[start : start + _PIECE_BYTES])

    def _decompress(self, coding: _Coding, data: bytes) -> Iterator[bytes]:
        has_more_output = False
        while data or has_more_output:
            self._stream = self._stream or coding.decompressor()
            try:
                piece = self._stream.decompress(data, _PIECE_BYTES)
            except Exception:  # each library has its own
                raise Unreadable("not valid in its content encoding") from None
            if self._stream.eof:
                data = self._stream.unused_data
                self._stream = None
            else:
                data = getattr(self._stream, "unconsumed_tail", b"")  # zstd keeps that itself
            has_more_output = self._stream is not None and len(piece) == _PIECE_BYTES
            yield piece


def decompress(data: bytes, encoding: str, most_bytes: int | None = None) -> bytes:
    """Return a body without its content encoding. Raises Unreadable if it is damaged or too large."""
    decompressor = Decompressor(encoding)
    pieces = []
    size = 0
    for piece in decompressor.feed(data):
        size += len(piece)
        if max(size, len(data)) > (most_bytes or MAX_BODY_BYTES):
            raise Unreadable(TOO_LARGE)
        pieces.append(piece)
    if decompressor.is_cut_short:
        raise Unreadable("cut short in its content encoding")
    return b"".join(pieces)


def decode(data: bytes, encoding: str) -> bytes:
    """Return a decompressed body that is safe to parse. Raises Unreadable if it is damaged or past a limit."""
    body = decompress(data, encoding)
    check_limits(body)
    return body


def encoding_of(message: http.Message) -> str:
    return str(message.headers.get("content-encoding", ""))


def body_of(request: http.Request) -> bytes:
    """Return a request's body as `decode` does."""
    return decode(request.raw_content or b"", encoding_of(request))


def encode(data: bytes, encoding: str) -> bytes:
    coding = _find(encoding)
    if coding is None:
        return data
    return coding.compress(data)


def check_limits(data: bytes, most_bytes: int | None = None) -> None:
    """Raise Unreadable if parsing this JSON would take too much memory."""
    if len(data) <= MAX_VALUES:
        return
    if len(data) > (most_bytes or MAX_BODY_BYTES):
        raise Unreadable(TOO_LARGE)
    separators = _count(data, *_SEPARATORS)
    if len(data) > MAX_SEPARATORS and separators + _count(data, b"\\n") > MAX_SEPARATORS:
        raise Unreadable(TOO_DENSE)
    may_be_wide = len(data) > MAX_WIDE_BYTES and _is_wide(data)
    if separators <= MAX_VALUES and not may_be_wide:
        return
    without_escaped_quotes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = without_escaped_quotes.split(b'"', 4 * MAX_VALUES)
    outside_strings = b"".join(parts[::2])
    if _count(outside_strings, *_SEPARATORS) > MAX_VALUES:
        raise Unreadable(TOO_DENSE)
    if sum(len(string) for string in parts[1::2] if _is_wide(string)) > MAX_WIDE_BYTES:
        raise Unreadable(TOO_WIDE)


def _count(data: bytes, *wanted: bytes) -> int:
    starts = range(0, len(data), _COUNTED_BYTES)
    return sum(data.count(each, start, start + _COUNTED_BYTES + len(each) - 1) for start in starts for each in wanted)


def _is_wide(data: bytes) -> bool:
    return not data.isascii() or b"\\u" in data


def _find(encoding: str) -> _Coding | None:
    name = encoding.strip().lower().removeprefix("x-")
    if name not in ("", "identity", *_CODINGS):
        raise Unreadable(f"in a content encoding other than {', '.join(_CODINGS)}")
    return _CODINGS.get(name)
