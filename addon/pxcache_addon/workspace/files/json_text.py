"""Reads JSON and JSON Lines, and names the place of a fault."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NoReturn

import orjson

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.workspace.files.text import as_utf8, decode_lines

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_HUGE_INTEGER = b"0" * 19
_GAP = re.compile(r"[\s\ufeff]*")
_CUT_TOKEN = re.compile(r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|-|\.|[eE][+-]?|\\|\\?u[0-9a-fA-F]{0,4})?\s*")
_NOT_JSON = {"//": "a comment", "/*": "a comment", "#": "a comment", "```": "a Markdown fence"}


def json_values(stream: BinaryIO, name: str, *, skip_torn: bool = False) -> Iterator[tuple[int, Any]]:
    """Yield each value with its first line's number. A torn last line is left out; with `skip_torn`, any torn line."""
    return _JsonValues(stream, name, may_end_torn=True, skip_torn=skip_torn).read()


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
    """Return whether the text is valid JSON that ends too early."""
    return error.msg.startswith("Unterminated string") or _CUT_TOKEN.fullmatch(error.doc, error.pos) is not None


class _JsonValues:
    """Reads a line at a time with orjson; what that refuses or would alter goes to the standard decoder."""

    def __init__(self, stream: BinaryIO, name: str, *, may_end_torn: bool, skip_torn: bool = False) -> None:
        self._stream = as_utf8(stream, name)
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
        """Return whether the next line continues a pretty-printed value."""
        position = self._stream.tell()
        first = self._stream.read(1)
        self._stream.seek(position)
        return first in (b" ", b"\t", b'"')

    def _text(self, data: bytes, first_line: int) -> str:
        # A tear can fall inside a character, and a power cut can leave zeros in place of the rest.
        is_ended = data.endswith(b"\n")
        content = data.removesuffix(b"\n").removesuffix(b"\r").strip(b"\0")
        return decode_lines(content, self._name, first_line, may_be_torn=True) + "\n" * is_ended
