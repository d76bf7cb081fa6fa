"""Which requests a query is about."""

import math
import re
import time
from dataclasses import dataclass
from datetime import datetime

_SPAN = re.compile(r"(\d{1,6}) ?([mhdw])")
_UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class Selection:
    """The requests from `since` and before `until` that meet every other condition given."""

    since: float = -math.inf
    until: float = math.inf
    tenant: str | None = None  # "" is the one user of a proxy without tenants
    tags: tuple[str, ...] = ()  # each as name=value
    conversation: str | None = None  # "" holds the requests that belong to none


def parse_time(text: str) -> float:
    """Return the time that a date, or a span before now, stands for. Raises ValueError."""
    if span := _SPAN.fullmatch(text):
        return time.time() - int(span[1]) * _UNIT_SECONDS[span[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise ValueError("give a date such as 2026-03-31, or a span such as 90m, 12h, 7d or 2w") from None
