"""Reads how much of a subscription's limits is used, from a reply's headers or from Codex's event for it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pxcache_core.formats.base import dig
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Quota

CODEX_EVENT = "codex.rate_limits"

_CLAUDE_HEADER = re.compile(r"(anthropic-ratelimit-unified-(\w{1,32}))-utilization")
_CODEX_LIMITS = ("primary", "secondary")
_CODEX_FIELDS = ("used_percent", "window_minutes", "reset_at")
_LARGEST = 10**10  # as seconds since 1970, a date that every platform can show


def from_headers(headers: Mapping[str, str]) -> list[Quota]:
    """Return the limits that a reply's headers report."""
    quotas, headers = [], {name.lower(): value for name, value in headers.items()}
    for found in filter(None, map(_CLAUDE_HEADER.fullmatch, headers)):
        if (used := _number(headers[found[0]])) is not None:
            quotas.append(Quota(found[2], used, _number(headers.get(f"{found[1]}-reset")) or None))
    limits = {
        name: {field: headers.get(f"x-codex-{name}-{field.replace('_', '-')}") for field in _CODEX_FIELDS}
        for name in _CODEX_LIMITS
    }
    return quotas + from_event({"rate_limits": limits})


def from_event(event: Json) -> list[Quota]:
    """Return the limits that Codex's event reports."""
    quotas = []
    for name in _CODEX_LIMITS:
        percent, minutes, resets = (_number(dig(event, "rate_limits", name, field)) for field in _CODEX_FIELDS)
        if percent is not None and (percent or minutes or resets):  # a plan without this limit gets zeros
            quotas.append(Quota(_period(round(minutes)) if minutes else name, percent / 100, resets or None))
    return quotas


def _period(minutes: int) -> str:
    return f"{minutes}m" if minutes % 60 else f"{minutes // 60}h" if minutes % 1440 else f"{minutes // 1440}d"


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    return number if 0 <= number < _LARGEST else None
