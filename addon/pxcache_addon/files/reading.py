"""Reads text, JSON and JSON Lines, and says what is wrong with a file that cannot be used.

A file may be UTF-8, UTF-16 or UTF-32, and may be gzipped. The path "-" is standard input. A log may be very large and
partly damaged, so it is read a line at a time, and a bad line is passed over.
"""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TextIO, cast

_GZIP_MAGIC = b"\x1f\x8b"
_BUFFER_BYTES = 1 << 18
# A power cut can leave zeros in a log, and files that were joined keep their byte-order marks.
_PADDING = " \t\r\n\0\ufeff"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")
_NOT_JSON = {"//": "a comment", "/*": "a comment", "#": "a comment", "```": "a Markdown fence"}


class UnreadableFile(Exception):
    """A file that cannot be used. The message gives the file, the place in it (if there is one) and the cause."""

    def __init__(self, name: Path | str, cause: str, place: str = "") -> None:
        where = f"{name}, {place}" if place else name
        super().__init__(f"{where}: {cause}")


def name_of(path: Path | str) -> str:
    """Return the file's name for messages."""
    return "standard input" if str(path) == "-" else str(path)


@contextmanager
def open_binary(path: Path | str) -> Iterator[BinaryIO]:
    """Open a file as a seekable stream, unpacking it if it is gzipped. Errors become `UnreadableFile`."""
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
    """Return the first bytes of a stream, and leave it at its start."""
    stream.seek(0)
    head = stream.read(64)
    stream.seek(0)
    return head


def text_stream(stream: BinaryIO, errors: str = "replace") -> TextIO:
    """Return a seekable stream as text, with every line ending in a plain newline.

    By default, bytes that are not text are replaced, so that they spoil at most their own line.
    """
    return io.TextIOWrapper(stream, json.detect_encoding(peek(stream).rstrip(b"\0")), errors)


def read_text(path: Path | str) -> str:
    """Return the text of a file, with every line ending in a plain newline."""
    with open_binary(path) as stream:
        return decode_text(stream.read(), name_of(path))


def decode_text(data: bytes, name: str) -> str:
    """Return the text in a file's bytes. Raises UnreadableFile unless they are all text."""
    try:
        text = text_stream(io.BytesIO(data), "strict").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{error.object[error.start]:02x} is not text; unpack a binary file, or save text as UTF-8"
        raise UnreadableFile(name, cause, f"line {line}") from error
    if "\0" in text.strip(_PADDING):
        raise UnreadableFile(name, "this is a binary file, not text; if it is an archive, unpack it first")
    return text


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def read_json(path: Path | str) -> Any:
    """Return the one JSON value that a file holds."""
    name = name_of(path)
    values = list(json_documents(read_text(path), name, may_end_torn=False))
    if not values:
        raise UnreadableFile(name, "the file is empty")
    if len(values) > 1:
        raise UnreadableFile(name, "a second JSON value starts here; expected only one", f"line {values[1][0]}")
    return values[0][1]


def json_documents(text: str, name: str, *, may_end_torn: bool = True) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in a text with the number of its first line. A value may take several lines.

    Invalid JSON raises `UnreadableFile`, except in an unfinished last line, which a recorder may still be writing.
    """
    line = 1
    start = end = 0
    while found := _NOT_PADDING.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if may_end_torn and end > 0 and _is_torn_line(text[start:]):
                return
            raise _syntax_error(error, name, line) from error
        except RecursionError as error:
            raise UnreadableFile(name, "the JSON is nested too deeply", f"line {line}") from error
        except ValueError as error:
            raise UnreadableFile(name, f"not valid JSON ({str(error).partition(';')[0]})", f"line {line}") from error
        yield line, value


def _is_torn_line(rest: str) -> bool:
    """Return whether the rest of a file is a single line that starts a JSON object and does not close it."""
    rest = rest.strip(_PADDING)
    return rest.startswith("{") and "\n" not in rest and not (rest.endswith("}") and rest.count("{") == rest.count("}"))


def _syntax_error(error: json.JSONDecodeError, name: str, first_line: int) -> UnreadableFile:
    rest = error.doc[error.pos :].rstrip(_PADDING)
    if not rest or error.msg.startswith("Unterminated string"):
        cause = "the file ends in the middle of the JSON value that starts here"
        return UnreadableFile(name, cause, f"line {first_line}")
    complaint = error.msg.removesuffix(" at")
    for start, what in _NOT_JSON.items():
        if rest.startswith(start):
            complaint = f"this is {what}; remove it"
    return UnreadableFile(name, f"not valid JSON ({complaint})", f"line {error.lineno}, column {error.colno}")


class JsonLines:
    """Iterates over JSON Lines as (line number, value), skipping and counting the lines that cannot be decoded.

    `decode` turns one line into a value, and raises ValueError if it cannot. Blank lines are not counted, and
    neither is an unfinished last line, which may still be being written.
    """

    def __init__(self, lines: Iterable[str], decode: Callable[[str], Any] = _DECODER.decode) -> None:
        self._lines = lines
        self._decode = decode
        self.bad_lines = 0
        self.first_bad_line: int | None = None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(self._lines, 1):
            content = line.strip(_PADDING)
            if not content:
                continue
            try:
                value = self._decode(content)
            except (ValueError, RecursionError):
                is_torn = content.startswith("{") and not line.endswith("\n")
                if not is_torn:
                    self.bad_lines += 1
                    self.first_bad_line = self.first_bad_line or number
            else:
                yield number, value
