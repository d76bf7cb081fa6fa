"""Reads how much of a subscription's limits is used, from a reply's headers or from Codex's event for it."""

import re
from collections.abc import Mapping
from typing import Any

from pxcache_core.formats.fields import dig
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Quota

CODEX_EVENT = "codex.rate_limits"

_CLAUDE_HEADER = re.compile(r"(anthropic-ratelimit-unified-(\w{1,32}))-utilization")
_CODEX_LIMITS = ("primary", "secondary")
_LARGEST = 10**10  # as seconds since 1970, a date that every platform can show


def from_headers(headers: Mapping[str, str]) -> list[Quota]:
    """Return the limits that a reply's headers report."""
    lowered = {name.lower(): value for name, value in headers.items()}
    quotas = []
    for found in filter(None, map(_CLAUDE_HEADER.fullmatch, lowered)):
        used = _number(lowered[found[0]])
        if used is not None:
            quotas.append(Quota(found[2], used, _number(lowered.get(f"{found[1]}-reset")) or None))
    for name in _CODEX_LIMITS:
        limit = {
            "used_percent": lowered.get(f"x-codex-{name}-used-percent"),
            "window_minutes": lowered.get(f"x-codex-{name}-window-minutes"),
            "reset_at": lowered.get(f"x-codex-{name}-reset-at"),
        }
        quotas += from_event({"rate_limits": {name: limit}})
    return quotas


def from_event(event: Json) -> list[Quota]:
    """Return the limits that Codex's event reports."""
    quotas = []
    for name in _CODEX_LIMITS:
        limit = dig(event, "rate_limits", name)
        if not isinstance(limit, dict):
            continue
        percent = _number(limit.get("used_percent"))
        minutes = _number(limit.get("window_minutes"))
        resets = _number(limit.get("reset_at"))
        if percent is not None and (percent or minutes or resets):  # a plan without this limit gets zeros
            window = _period(round(minutes)) if minutes else name
            quotas.append(Quota(window, percent / 100, resets or None))
    return quotas


def _period(minutes: int) -> str:
    if minutes % 60:
        return f"{minutes}m"
    if minutes % 1440:
        return f"{minutes // 60}h"
    return f"{minutes // 1440}d"


def _number(value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < _LARGEST else None
