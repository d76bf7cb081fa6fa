"""Reads the fields of a recorded JSON object, and says what is wrong with one."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pxcache_core.prompt.jsonio import Json

MARKER = "cache_control"

_LATEST_S = 1e11  # beyond the year 5000, so a larger time is in milliseconds
_KIND_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}


class Malformed(ValueError):
    """A record lacks the shape of its kind. The message names the cause; the reader adds the place."""


def member(record: Any, name: str, kind: type, default: Any = None) -> Any:
    """Return a field of a JSON object, checking its type. Without a default, the field is required."""
    try:
        value = record.get(name)
    except AttributeError:
        raise Malformed(f'expected an object with "{name}"') from None
    if isinstance(value, kind):
        return value
    if value is None and default is not None:
        return default
    raise Malformed(f'"{name}" must be {_KIND_NAMES[kind]}')


def seconds(time: Any) -> float | None:
    """Read a time given as a number of seconds or milliseconds, or in ISO 8601, where no zone means UTC."""
    if time is None or time == "":
        return None
    if not (isinstance(time, str) and ":" in time):
        with suppress(TypeError, ValueError, OverflowError):
            if 0 <= float(time) < 1000 * _LATEST_S:
                return float(time) / (1 if float(time) < _LATEST_S else 1000)
    try:
        moment = datetime.fromisoformat(time)
    except (TypeError, ValueError):
        raise Malformed(f"the time {time!r:.40} is neither a number of seconds nor an ISO 8601 date") from None
    at = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if not 0 <= at < _LATEST_S:
        raise Malformed(f"the time {time!r:.40} is before 1970 or far in the future")
    return at


def as_blocks(content: Any, field: str = "content") -> list[Json]:
    """Return content as a list of blocks without markers, since old ones would add up to more than are allowed."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise Malformed(f'"{field}" must be a string or a list of objects')
    return [{name: value for name, value in block.items() if name != MARKER} for block in content]
