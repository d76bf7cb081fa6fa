"""Opens a file whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from charset_normalizer import from_bytes

_GZIP_MAGIC = b"\x1f\x8b"
_SNIFF_BYTES = 4096
_BUFFER_BYTES = 1 << 18
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_BYTE_ORDER_MARK = "\ufeff"


class UnreadableFile(Exception):
    """A file that cannot be used. The message gives the file, the place in it (if there is one) and the cause."""

    def __init__(self, name: Path | str, cause: str, place: str = "") -> None:
        super().__init__(f"{name}, {place}: {cause}" if place else f"{name}: {cause}")


def read_text(path: Path | str) -> str:
    """Return the text of a file, or of standard input for "-", with plain newlines."""
    with open_binary(path) as stream:
        return decode_lines(as_utf8(stream, name_of(path)).read(), name_of(path), first_line=1)


def read_excerpt(path: Path, max_bytes: int) -> str:
    """Return the whole lines within a file's first `max_bytes`, with bytes that are not text replaced."""
    with open_binary(path) as stream:
        data = stream.read(max_bytes)
        is_cut = bool(stream.read(1))
    text = _plain(data.decode(_wide_encoding(data[:_SNIFF_BYTES]) or "utf-8", "replace"))
    return text[: text.rfind("\n") + 1] if is_cut else text


def name_of(path: Path | str) -> str:
    """Return the file's name for messages."""
    return "standard input" if str(path) == "-" else str(path)


@contextmanager
def open_binary(path: Path | str) -> Iterator[BinaryIO]:
    """Open a file, or standard input for "-", as a seekable stream with any gzip layer taken off."""
    name = name_of(path)
    try:
        with ExitStack() as stack:
            stream: BinaryIO
            if str(path) == "-":
                stream = io.BytesIO(sys.stdin.buffer.read())
            elif Path(path).is_dir():
                raise UnreadableFile(name, "this is a folder; name a file in it")
            else:
                stream = stack.enter_context(Path(path).open("rb", buffering=_BUFFER_BYTES))
            if not stream.seekable():
                stream = io.BytesIO(stream.read())
            if peek(stream).startswith(_GZIP_MAGIC):
                stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=stream)))
            yield stream
    except FileNotFoundError as error:
        raise UnreadableFile(name, "no such file") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UnreadableFile(name, f"the gzip data is cut off or damaged ({error})") from error
    except OSError as error:
        raise UnreadableFile(name, f"cannot be read ({error.strerror or error})") from error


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
