"""Content encodings, decoded in pieces so that a small body cannot swell to fill the memory."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import brotli

from pxcache_addon.proxy.compat import zstd, zstd_decompressor
from pxcache_core.jsonio import Unreadable

MAX_BODY_BYTES = 512 * 2**20  # as sent, and once decoded
TOO_LARGE = f"larger than {MAX_BODY_BYTES >> 20} MiB"

_USUAL_BYTES = 32 * 2**20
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
    "zstd": _Coding(zstd_decompressor, 512, zstd.compress),
}


class Decoder:
    """Raises Unreadable for an unknown encoding or for damaged data."""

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
    """Raises Unreadable."""
    decoder, pieces, size = Decoder(encoding), [], 0
    for piece in decoder.feed(data):
        size += len(piece)
        if size > MAX_BODY_BYTES:
            raise Unreadable(TOO_LARGE)
        if size <= _USUAL_BYTES:  # a larger body is measured before any memory is spent on it
            pieces.append(piece)
    if decoder.is_cut_short:
        raise Unreadable("cut short in its content encoding")
    return b"".join(pieces if size <= _USUAL_BYTES else Decoder(encoding).feed(data))


def encode(data: bytes, encoding: str) -> bytes:
    coding = _find(encoding)
    return coding.compress(data) if coding else data


def _find(encoding: str) -> _Coding | None:
    name = encoding.strip().lower().removeprefix("x-")
    if name not in ("", "identity", *_CODINGS):
        raise Unreadable(f"in a content encoding other than {', '.join(_CODINGS)}")
    return _CODINGS.get(name)
