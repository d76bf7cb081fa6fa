"""Reads the kinds of field that recordings and agents' logs have in common: counts, times and content."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from pxcache_core.prompt.jsonio import Json

MARKER = "cache_control"

Tokens = Annotated[int, msgspec.Meta(ge=0, lt=2**53)] | None

_LATEST_S = 1e11  # beyond the year 5000, so a larger time is in milliseconds


class Malformed(msgspec.ValidationError):
    """A record has a fault that its type cannot express. The message names the cause, and the reader adds the place."""


def seconds(time: Any) -> float | None:
    """Return a time in seconds since 1970. It may be in seconds, milliseconds or ISO 8601, where no zone means UTC."""
    if time is None or time == "":
        return None
    try:
        at = _date_in_seconds(time) if _is_date(time) else _number_in_seconds(time)
    except (TypeError, ValueError, OverflowError):
        raise Malformed(f"the time {time!r:.40} is neither a number of seconds nor an ISO 8601 date") from None
    if not 0 <= at < _LATEST_S:
        raise Malformed(f"the time {time!r:.40} is before 1970 or far in the future")
    return at


def _is_date(time: Any) -> bool:
    return isinstance(time, str) and (":" in time or not time.strip().replace(".", "", 1).isdigit())


def _date_in_seconds(time: str) -> float:
    moment = datetime.fromisoformat(time)
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return moment.timestamp()


def _number_in_seconds(time: Any) -> float:
    number = float(time)
    return number if number < _LATEST_S else number / 1000


def as_blocks(content: Any, field: str = "content") -> list[Json]:
    """Return content as a list of blocks. Cache markers are removed, since old ones would add up to too many."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise Malformed(f'"{field}" must be a string or a list of objects')
    return [{name: value for name, value in block.items() if name != MARKER} for block in content]


@lru_cache(maxsize=256)
def as_name(text: str) -> str:
    """Return a logged name as it can be shown, without the halves of characters that JSON allows and UTF-8 does not."""
    return text.encode(errors="replace").decode() or "unknown"
