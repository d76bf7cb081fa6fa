"""Content encodings, decoded in pieces so that a small body cannot swell to fill the memory."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import brotli
import numpy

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
    "the old blocks went in their original form, so the cache and any bound thinking are lost"
)

_SEPARATORS = b",[{"
_GZIP_OR_ZLIB, _GZIP = zlib.MAX_WBITS | 32, zlib.MAX_WBITS | 16


class _Brotli:
    """Brotli's decompressor, in the shape of the others."""

    unused_data = b""

    def __init__(self) -> None:
        self._inner = brotli.Decompressor()
        self.decompress = self._inner.process

    @property
    def eof(self) -> bool:
        return bool(self._inner.is_finished())


class _Coding(NamedTuple):
    decompressor: Callable[[], Any]
    bite: int  # the most input that cannot swell past some tens of megabytes
    compress: Callable[[bytes], bytes]


_CODINGS = {
    "gzip": _Coding(lambda: zlib.decompressobj(_GZIP_OR_ZLIB), 16_384, lambda data: zlib.compress(data, 1, _GZIP)),
    "deflate": _Coding(lambda: zlib.decompressobj(_GZIP_OR_ZLIB), 16_384, lambda data: zlib.compress(data, 1)),
    "br": _Coding(_Brotli, 16, lambda data: brotli.compress(data, quality=1)),
    "zstd": _Coding(zstd.ZstdDecompressor, 512, zstd.compress),
}


class Decoder:
    """Decodes in pieces. Raises Unreadable for an unknown encoding or damaged data."""

    def __init__(self, encoding: str) -> None:
        self._coding = _find(encoding)
        self._stream: Any = None  # None between the members of a body

    @property
    def is_cut_short(self) -> bool:
        return self._stream is not None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._coding is None:
            yield data
            return
        for start in range(0, len(data), self._coding.bite):
            rest = data[start : start + self._coding.bite]
            while rest:
                stream = self._stream or self._coding.decompressor()
                try:
                    piece = stream.decompress(rest)
                except Exception:  # each library has its own
                    raise Unreadable("not valid in its content encoding") from None
                self._stream, rest = (None, stream.unused_data) if stream.eof else (stream, b"")
                yield piece


def decode(data: bytes, encoding: str) -> bytes:
    """Return the decoded body. Raises Unreadable if it is damaged or past a limit."""
    decoder, pieces, size = Decoder(encoding), [], 0
    for piece in decoder.feed(data):
        size += len(piece)
        if max(size, len(data)) > MAX_BODY_BYTES:
            raise Unreadable(TOO_LARGE)
        pieces.append(piece)
    if decoder.is_cut_short:
        raise Unreadable("cut short in its content encoding")
    if reason := past_limit(body := b"".join(pieces)):
        raise Unreadable(reason)
    return body


def past_limit(data: bytes) -> str:
    """Return why parsing this JSON would take too much memory, or "" if it would not."""
    if len(data) <= MAX_VALUES:
        return ""
    if len(data) > MAX_BODY_BYTES:
        return TOO_LARGE
    separators, escaped = _count(data, _SEPARATORS), _escaped(data) if len(data) > MAX_SEPARATORS else b""
    if separators + _count(escaped, b"n") > MAX_SEPARATORS:
        return TOO_DENSE
    may_be_wide = len(data) > MAX_WIDE_BYTES and (b"u" in escaped or not data.isascii())
    if separators <= MAX_VALUES and not may_be_wide:
        return ""
    parts = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_VALUES)
    if _count(b"".join(parts[::2]), _SEPARATORS) > MAX_VALUES:  # those outside strings
        return TOO_DENSE
    wide = sum(len(text) for text in parts[1::2] if not text.isascii() or b"\\u" in text)
    return TOO_WIDE if wide > MAX_WIDE_BYTES else ""


def _count(data: bytes, wanted: bytes) -> int:
    """Return how many bytes are among `wanted`. Unlike `bytes.count`, numpy lets other requests run meanwhile."""
    view = numpy.frombuffer(data, numpy.uint8)
    return sum(int(numpy.count_nonzero(view == byte)) for byte in wanted)


def _escaped(data: bytes) -> bytes:
    """Return the bytes that follow a backslash."""
    view = numpy.frombuffer(data, numpy.uint8)
    return bytes(view[1:][view[:-1] == ord("\\")])


def encode(data: bytes, encoding: str) -> bytes:
    coding = _find(encoding)
    return coding.compress(data) if coding else data


def _find(encoding: str) -> _Coding | None:
    name = encoding.strip().lower().removeprefix("x-")
    if name not in ("", "identity", *_CODINGS):
        raise Unreadable(f"in a content encoding other than {', '.join(_CODINGS)}")
    return _CODINGS.get(name)
