"""Content encodings, by the libraries that the installed mitmproxy brings."""

import zlib
from functools import cache

import brotli
from mitmproxy.net.encoding import custom_decode, zstd  # zstandard on mitmproxy 11, the standard library's on 12

ENCODINGS = ("gzip", "br", "zstd")
_BOMB_PIECE = 16 * 2**20


def compress(data, encoding):
    return b"".join(compress_stream([data], encoding))


def compress_stream(pieces, encoding):
    """One output for each piece, flushed so that it can be decoded on arrival, and then the trailer."""
    if encoding is None:
        yield from pieces
        return
    feed, flush, finish = _compressor(encoding)
    for piece in pieces:
        yield feed(piece) + flush()
    yield finish()


def _compressor(encoding):
    match encoding:
        case "gzip":
            stream = zlib.compressobj(wbits=31)
            return stream.compress, lambda: stream.flush(zlib.Z_SYNC_FLUSH), stream.flush
        case "br":
            stream = brotli.Compressor(quality=4)
            return stream.process, stream.flush, stream.finish
        case "zstd" if zstd.__name__ == "zstandard":
            stream = zstd.ZstdCompressor().compressobj()
            return stream.compress, lambda: stream.flush(zstd.COMPRESSOBJ_FLUSH_BLOCK), stream.flush
        case "zstd":
            stream = zstd.ZstdCompressor()
            return stream.compress, lambda: stream.flush(stream.FLUSH_BLOCK), stream.flush
    raise ValueError(f"{encoding!r} is not one of {ENCODINGS}")


def decompress(data, encoding):
    try:
        return custom_decode[encoding or "identity"](data)
    except Exception as error:  # each library has an error type of its own
        raise ValueError(f"cannot decode content encoding {encoding!r}") from error


@cache
def bomb(encoding, size):
    """`size` bytes of blank lines, in a megabyte or less."""
    piece = b"data:\n".ljust(_BOMB_PIECE, b"\n")
    if encoding != "br":  # these may be joined
        return compress(piece, encoding) * (size // _BOMB_PIECE)
    stream = brotli.Compressor(quality=2)
    first, again = (stream.process(piece) + stream.flush() for _ in range(2))
    return first + again * (size // _BOMB_PIECE - 1) + stream.finish()
