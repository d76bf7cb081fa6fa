"""The one place that reads users' files, as people really save them."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, cast

import orjson

_GZIP_MAGIC = b"\x1f\x8b"
_SNIFF_BYTES = 4096
_BUFFER_BYTES = 1 << 18
# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_BYTE_ORDER_MARK = "\ufeff"

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_HUGE_INTEGER = b"0" * 19
_GAP = re.compile(r"[\s\ufeff]*")
_CUT_TOKEN = re.compile(r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|-|\.|[eE][+-]?|\\|\\?u[0-9a-fA-F]{0,4})?\s*")
_NOT_JSON = {"//": "a comment", "/*": "a comment", "#": "a comment", "```": "a Markdown fence"}


class UnreadableFile(Exception):
    """A file that cannot be used. The message gives the file, the place in it (if there is one) and the cause."""

    def __init__(self, name: Path | str, cause: str, place: str = "") -> None:
        super().__init__(f"{name}, {place}: {cause}" if place else f"{name}: {cause}")


def read_text(path: Path | str) -> str:
    """Return the text of a file, or of standard input for "-", with plain newlines."""
    with open_binary(path) as stream:
        return _decode(_as_utf8(stream, name_of(path)).read(), name_of(path), first_line=1)


def read_excerpt(path: Path, max_bytes: int) -> str:
    """Return the whole lines within a file's first `max_bytes`, with bytes that are not text replaced."""
    with open_binary(path) as stream:
        data = stream.read(max_bytes)
        is_cut = bool(stream.read(1))
    text = _plain(data.decode(_wide_encoding(data[:_SNIFF_BYTES]) or "utf-8", "replace"))
    return text[: text.rfind("\n") + 1] if is_cut else text


def read_json(path: Path | str) -> Any:
    """Return the one JSON value that a file holds."""
    with open_binary(path) as stream:
        values = _JsonValues(stream, name_of(path), may_end_torn=False).read()
        first, second = next(values, None), next(values, None)
    if first is None:
        raise UnreadableFile(name_of(path), "the file is empty")
    if second is not None:
        raise UnreadableFile(name_of(path), "a second JSON value starts here; expected only one", f"line {second[0]}")
    return first[1]


def read_json_lines(path: Path | str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value of a file, with the line on which it starts. A torn last line is left out."""
    with open_binary(path) as stream:
        yield from json_values(stream, name_of(path))


def json_values(stream: BinaryIO, name: str, *, skip_torn: bool = False) -> Iterator[tuple[int, Any]]:
    """`read_json_lines` for an open file. With `skip_torn`, a torn line is left out wherever it stands."""
    return _JsonValues(stream, name, may_end_torn=True, skip_torn=skip_torn).read()


def name_of(path: Path | str) -> str:
    """What messages call the file."""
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


def _as_utf8(stream: BinaryIO, name: str) -> BinaryIO:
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
        raise UnreadableFile(name, f"not valid {encoding.upper()} text", f"byte {error.start}") from error
    return io.BytesIO(text.encode())


def _wide_encoding(head: bytes) -> str | None:
    for encoding in _WIDE_ENCODINGS:
        if head.startswith(_BYTE_ORDER_MARK.encode(encoding)):
            return encoding
    if b"\0" in head:
        # Without a mark, the right encoding is the one that makes much of the text plain ASCII.
        for encoding in _WIDE_ENCODINGS:
            text = head.decode(encoding, "replace")
            is_text = "\0" not in text and "\ufffd" not in text[:-1]
            if is_text and 3 * sum(" " <= character <= "~" for character in text) >= len(text):
                return encoding
    return None


def _decode(data: bytes, name: str, first_line: int, *, may_be_torn: bool = False) -> str:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data, final=not may_be_torn)
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        cause = f"byte 0x{data[error.start]:02x} is not UTF-8 text; save the file as UTF-8"
        raise UnreadableFile(name, cause, f"line {line}") from error
    return _plain(text)


def _plain(text: str) -> str:
    return text.lstrip(_BYTE_ORDER_MARK).replace("\r\n", "\n").replace("\r", "\n")


class _NotANumber(Exception):
    """NaN or Infinity, which the standard decoder would let through."""


def _refuse_constant(name: str) -> NoReturn:
    raise _NotANumber(f"not valid JSON ({name} is not a number)")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def _complaint(error: json.JSONDecodeError) -> str:
    for start, what in _NOT_JSON.items():
        if error.doc.startswith(start, error.pos):
            return f"this is {what}; remove it"
    return error.msg.removesuffix(" at")


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether the text is good JSON as far as it goes."""
    return error.msg.startswith("Unterminated string") or _CUT_TOKEN.fullmatch(error.doc, error.pos) is not None


class _JsonValues:
    """Reads a line at a time with orjson; what that refuses or would alter goes to the standard decoder."""

    def __init__(self, stream: BinaryIO, name: str, *, may_end_torn: bool, skip_torn: bool = False) -> None:
        self._stream = _as_utf8(stream, name)
        self._name = name
        self._may_end_torn = may_end_torn
        self._skip_torn = skip_torn
        self._line = 1
        self._has_read_a_value = False

    def read(self) -> Iterator[tuple[int, Any]]:
        while data := self._stream.readline():
            try:
                value = orjson.loads(data)
            except orjson.JSONDecodeError:
                yield from self._read_exactly(data)
                continue
            if _HUGE_INTEGER in data.translate(_DIGITS_TO_ZERO):  # orjson makes a float of one.
                yield from self._read_exactly(data)
                continue
            yield self._line, value
            self._has_read_a_value = True
            self._line += 1

    def _read_exactly(self, data: bytes) -> Iterator[tuple[int, Any]]:
        """Yield the values that start on the line `data`, reading on until a value and a line end together."""
        text = self._text(data, self._line)
        position = 0
        while True:
            gap = _GAP.match(text, position)
            start = gap.end() if gap else position
            self._line += text.count("\n", position, start)
            if start == len(text):
                return
            try:
                value, position = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                text, position = self._recover(error, start)
                continue
            except _NotANumber as error:
                raise UnreadableFile(self._name, str(error), f"line {self._line}") from error
            except RecursionError as error:
                raise UnreadableFile(self._name, "the JSON is nested too deeply", f"line {self._line}") from error
            except ValueError as error:
                raise UnreadableFile(self._name, "a number has too many digits", f"line {self._line}") from error
            yield self._line, value
            self._has_read_a_value = True
            self._line += text.count("\n", start, position)

    def _recover(self, error: json.JSONDecodeError, start: int) -> tuple[str, int]:
        """Return the text and position to go on from, after the value at `start` failed to parse."""
        text = error.doc
        unfinished = text[start:]
        if not _ran_out(error) or unfinished[0] not in "{[":
            line = self._line + text.count("\n", start, error.pos)
            cause = f"not valid JSON ({_complaint(error)})"
            raise UnreadableFile(self._name, cause, f"line {line}, column {error.colno}") from error
        is_one_line = "\n" not in unfinished.rstrip()
        if self._skip_torn and is_one_line and not self._next_line_continues():
            self._line += unfinished.count("\n")
            return "", 0
        # Multiplying what is held keeps the repeated parsing of a long value linear.
        if more := self._stream.read(7 * len(unfinished)) + self._stream.readline():
            line_start = text.rfind("\n", 0, start) + 1
            return text[line_start:] + self._text(more, self._line + unfinished.count("\n")), start - line_start
        if self._may_end_torn and self._has_read_a_value and is_one_line:
            return "", 0
        cause = "the file ends in the middle of the JSON value that starts here"
        raise UnreadableFile(self._name, cause, f"line {self._line}") from error

    def _next_line_continues(self) -> bool:
        """Whether the next line is the inside of a pretty-printed value, and not a new record."""
        position = self._stream.tell()
        first = self._stream.read(1)
        self._stream.seek(position)
        return first in (b" ", b"\t", b'"')

    def _text(self, data: bytes, first_line: int) -> str:
        # A tear can fall inside a character, and a power cut can leave zeros in place of the rest.
        is_ended = data.endswith(b"\n")
        content = data.removesuffix(b"\n").removesuffix(b"\r").strip(b"\0")
        return _decode(content, self._name, first_line, may_be_torn=True) + "\n" * is_ended
