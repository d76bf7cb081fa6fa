"""Opens a file whatever its compression, encoding and line ends."""

import codecs
import io
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes

from pxcache_addon.files.reading import UnreadableFile, open_binary

_GZIP_MAGIC = b"\x1f\x8b"
_SNIFF_BYTES = 4096
_BUFFER_BYTES = 1 << 18
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_BYTE_ORDER_MARK = "\ufeff"


def read_excerpt(path: Path, max_bytes: int) -> str:
    """Return the whole lines within a file's first `max_bytes`, with bytes that are not text replaced."""
    with open_binary(path) as stream:
        data = stream.read(max_bytes)
        is_cut = bool(stream.read(1))
    text = _plain(data.decode(_wide_encoding(data[:_SNIFF_BYTES]) or "utf-8", "replace"))
    return text[: text.rfind("\n") + 1] if is_cut else text


def peek(stream: BinaryIO) -> bytes:
    """Return the start of a stream and leave it rewound."""
    stream.seek(0)
    head = stream.read(_SNIFF_BYTES)
    stream.seek(0)
    return head


def as_utf8(stream: BinaryIO, name: str) -> BinaryIO:
    head = peek(stream)
    encoding = _wide_encoding(head)
    if encoding is None:
        # A log can hold runs of zeros after a power cut, so zeros alone do not make it binary.
        if b"\0" in head.lstrip(b"\0") and not head.startswith(b"{"):
            raise UnreadableFile(name, "this is a binary file, not text; if it is an archive, unpack it first")
        return stream
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(stream.read())
    except UnicodeDecodeError as error:
        raise UnreadableFile(name, f"not valid UTF-{encoding[4:6]} text", f"byte {error.start}") from error
    return io.BytesIO(text.encode())


def _wide_encoding(head: bytes) -> str | None:
    if b"\0" not in head.strip(b"\0") and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    ends = (len(head) // 4 * 4, len(head) // 4 * 4 - 2)  # one of them is not inside a character
    found = (match.encoding for end in ends for match in from_bytes(head[:end], cp_isolation=_WIDE_ENCODINGS))
    return next((encoding for encoding in found if encoding in _WIDE_ENCODINGS), None)


def decode_lines(data: bytes, name: str, first_line: int, *, may_be_torn: bool = False) -> str:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data, final=not may_be_torn)
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        cause = f"byte 0x{data[error.start]:02x} is not UTF-8 text; save the file as UTF-8"
        raise UnreadableFile(name, cause, f"line {line}") from error
    return _plain(text)


def _plain(text: str) -> str:
    return text.lstrip(_BYTE_ORDER_MARK).replace("\r\n", "\n").replace("\r", "\n")
