"""Writes the body that goes out. The messages that the last request sent are copied as bytes, and not encoded again."""

from itertools import compress, count
from operator import is_, is_not
from typing import Any

import orjson
from msgspec import Struct

from pxcache_core.conversation.reading import Reading, with_messages
from pxcache_core.prompt.jsonio import Json

_GAP_BYTE = b"\0"  # no JSON holds it
_GAP_LIST = [orjson.Fragment(_GAP_BYTE)]


class Encoded(Struct, frozen=True):
    """A body as it went out, with the place of each message in it."""

    body: bytes = b""
    start: int = 0  # where the first message begins
    messages: list[Any] = []
    ends: list[int] = []  # of the messages, counted from `start`
    shell: Json = {}  # the value that was written, with a gap in place of its messages


def encode(reading: Reading, value: Json, earlier: Encoded) -> Encoded:
    """Return the bytes of `value`, which is an edited copy of the reading's body.

    A message is taken from `earlier` if it and all before it are the same objects there. Equality would not do, since
    Python takes `1` for `1.0`.
    """
    document = reading.document
    if reading.shell is None:
        return Encoded(document.encode(value))
    wire = reading.route.wire
    messages = wire.messages(value)
    differences = map(is_not, earlier.messages, messages)
    kept = next(compress(count(), differences), min(len(earlier.messages), len(messages)))

    shell = with_messages(value, wire, _GAP_LIST)
    if earlier.ends and _has_same_members(shell, earlier.shell):
        before = earlier.body[: earlier.start]
        after = earlier.body[earlier.start + earlier.ends[-1] :]
    else:
        before, after = document.encode(shell).split(_GAP_BYTE)
    pieces: list[bytes | memoryview] = [before]
    ends = earlier.ends[:kept]
    size = ends[-1] if ends else 0
    pieces.append(memoryview(earlier.body)[earlier.start : earlier.start + size])
    for message in messages[kept:]:
        separator = b"," if ends else b""
        data = document.encode(message)
        pieces += [separator, data]
        size += len(separator) + len(data)
        ends.append(size)
    pieces.append(after)
    return Encoded(b"".join(pieces), len(before), messages, ends, shell)


def _has_same_members(one: Json, other: Json) -> bool:
    """Return whether two objects hold the very same values, under the same keys and in the same order."""
    return list(one) == list(other) and all(map(is_, one.values(), other.values()))
