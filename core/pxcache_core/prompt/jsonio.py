"""JSON that survives a round trip: orjson where it is provably exact, a slower reader where it is not.

The slower reader hands on nothing that the rest of the core would trip over. A number that Python would respell
stays a fragment of source text, and a lone surrogate (half of a cut emoji) becomes a private-use character
until the document is written again.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import orjson

Json = dict[str, Any]

MAX_DEPTH = 512

_STAND_IN_OFFSET = 0x10F800 - 0xD800
_STAND_IN = re.compile("[\U0010f800-\U0010ffff]")
_STAND_IN_LEAD = b"\xf4"  # their first byte in UTF-8
_ESCAPE = re.compile(r"\\\\|\\u(?i:d[89ab]..)\\u(?i:d[c-f]..)|\\u((?i:d[89a-f][0-9a-f]{2}))")
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class Unreadable(ValueError):
    """The input is not what it should be. The message names the cause and never quotes the input."""


@dataclass(frozen=True)
class Document:
    """A parsed JSON text, with what is needed to write an edited copy of it in the same way."""

    value: Any
    has_stand_ins: bool = False  # private-use characters in its strings stand in for lone surrogates

    def encode(self, value: Any) -> bytes:
        """Return the bytes of `value`, which is an edited copy of this document."""
        data = dumps(value)
        if self.has_stand_ins and _STAND_IN_LEAD in data:
            return _STAND_IN.sub(lambda found: f"\\u{ord(found[0]) - _STAND_IN_OFFSET:04x}", data.decode()).encode()
        return data


def parse(data: bytes) -> Document:
    """Parse JSON so that every number and string is written back as it was. Raises Unreadable."""
    try:
        value = orjson.loads(data)
        if orjson.dumps(value) == data.strip():
            return Document(value)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        pass
    return _parse_exactly(data)


def dumps(value: Any, *, sort_keys: bool = False) -> bytes:
    """Return compact JSON. Raises Unreadable for a value that is nested too deeply."""
    option = orjson.OPT_SORT_KEYS if sort_keys else 0
    try:
        return orjson.dumps(value, option=option)
    except orjson.JSONEncodeError:  # orjson stops at 254 levels
        written = bytearray()
        _write_deep(value, written, sort_keys, 1)
        return bytes(written)


def as_bytes(body: Any) -> bytes:
    """Return a body as the bytes that a client would send. It may be bytes, JSON text or a parsed value.

    The value may be, or hold, the objects of a vendor's SDK. A lone surrogate becomes its JSON escape.
    Raises `Unreadable` for a value that JSON cannot express.
    """
    if isinstance(body, bytes):
        return body
    if isinstance(body, str):
        return body.encode(errors="backslashreplace")
    try:
        return orjson.dumps(body, default=_as_sent)
    except orjson.JSONEncodeError:  # it refuses huge integers, lone surrogates and deep nesting
        pass
    try:
        return as_bytes(json.dumps(body, separators=(",", ":"), ensure_ascii=False, default=_as_sent))
    except (TypeError, ValueError, RecursionError):
        raise Unreadable("holds a value that JSON cannot express; pass the bytes that would be sent") from None


def _as_sent(value: Any) -> Any:
    """Return an SDK's object, which is a pydantic model, as the JSON value that the SDK itself sends for it."""
    if hasattr(value, "to_json_dict"):  # Google's SDK sends no nulls, and keeps a reply's HTTP headers in the reply.
        return value.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"sdk_http_response"})
    if hasattr(value, "model_dump"):
        local_fields = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=local_fields, warnings=False)
    raise TypeError


def as_text(value: Any) -> str:
    return dumps(value).decode()


def spelled(value: Any) -> str:
    """Return a string as it is, and any other value as JSON. `str` of a number kept as source text is not stable."""
    if isinstance(value, str):
        return value
    return as_text(value)


def try_parse(text: str | bytes) -> Any:
    """Return the parsed value, or None for invalid JSON. Use it only for text that is never sent on."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    if isinstance(text, str):
        text = text.encode(errors="surrogatepass")
    try:
        return _parse_exactly(text).value
    except Unreadable:
        return None


def _parse_exactly(data: bytes) -> Document:
    try:
        source = data.decode("utf-8-sig")
        text = source
        if "\\ud" in source or "\\uD" in source:
            text = _ESCAPE.sub(_stand_in, source)
        value = json.loads(
            text, parse_int=_number, parse_float=_number, parse_constant=_constant, object_pairs_hook=_object
        )
    except UnicodeDecodeError as error:
        raise Unreadable(f"not UTF-8 at byte {error.start}") from None
    except json.JSONDecodeError as error:
        raise Unreadable(f"not JSON: {error.msg.lower()} (line {error.lineno}, column {error.colno})") from None
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    written = dumps(value)  # also where the limit on nesting is enforced
    if text == source:
        return Document(value)
    lone = sum(1 for found in _ESCAPE.finditer(source) if found[1])
    if len(_STAND_IN.findall(written.decode())) != lone:
        raise Unreadable("holds both lone surrogates and the private-use characters that stand in for them")
    return Document(value, has_stand_ins=True)


def _stand_in(escape: re.Match[str]) -> str:
    """Return the stand-in for the escape of a lone surrogate, and any other escape as it is."""
    if escape[1]:
        return chr(int(escape[1], 16) + _STAND_IN_OFFSET)
    return escape[0]


def _number(source: str) -> Any:
    """Return a number that is written back with the same spelling, or else a fragment that holds its source."""
    if len(source) < 19:
        value = json.loads(source)
        if orjson.dumps(value) == source.encode():
            return value
    return orjson.Fragment(source)


def _constant(name: str) -> Any:
    raise Unreadable(f"not JSON: {name} is not a number")


def _object(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise Unreadable("an object has the same key twice")
    return members


def _write_deep(value: Any, written: bytearray, sort_keys: bool, depth: int) -> None:
    if not isinstance(value, dict | list):
        written += orjson.dumps(value)
        return
    if depth > MAX_DEPTH:
        raise Unreadable(_TOO_DEEP)
    if isinstance(value, list):
        brackets = b"[]"
        members = [(b"", item) for item in value]
    else:
        brackets = b"{}"
        keys = sorted(value) if sort_keys else list(value)
        members = [(orjson.dumps(key) + b":", value[key]) for key in keys]
    written.append(brackets[0])
    for at, (label, member) in enumerate(members):
        if at:
            written += b","
        written += label
        _write_deep(member, written, sort_keys, depth + 1)
    written.append(brackets[1])
