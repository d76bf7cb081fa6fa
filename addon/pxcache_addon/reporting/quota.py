"""A subscription's quota, in words."""

from collections.abc import Iterable
from datetime import datetime

from pxcache_core.prompt.usage import Quota


def describe_quota(quotas: Iterable[Quota], now: float) -> str:
    """Return each limit's use and the local time of its reset, as in `5h 42% used, resets 14:30`."""
    return "; ".join(_describe(quota, now) for quota in quotas)


def _describe(quota: Quota, now: float) -> str:
    if quota.resets is None:
        return f"{quota.window} {quota.used:.0%} used"
    reset = datetime.fromtimestamp(quota.resets)
    when = f"{reset:%H:%M}"
    if reset.date() != datetime.fromtimestamp(now).date():
        when = f"{reset:%b %d} {when}"
    if quota.resets <= now:
        return f"{quota.window} was {quota.used:.0%} used, reset {when}"
    return f"{quota.window} {quota.used:.0%} used, resets {when}"
