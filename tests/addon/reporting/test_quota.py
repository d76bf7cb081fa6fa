from datetime import datetime

import pytest

from pxcache_addon.reporting.summary import describe_quota
from pxcache_core.formats import quota
from pxcache_core.prompt.usage import Quota

CLAUDE = "anthropic-ratelimit-unified"
NOON = datetime(2027, 1, 4, 12).timestamp()


def codex(name, *values):
    fields = ("used-percent", "window-minutes", "reset-at")
    return {f"x-codex-{name}-{field}": value for field, value in zip(fields, values, strict=False)}


@pytest.mark.parametrize(
    ("headers", "quotas"),
    [
        (
            {f"{CLAUDE}-5h-utilization": "0.42", f"{CLAUDE}-5h-reset": "1800000000", f"{CLAUDE}-7d-utilization": "0"},
            [Quota("5h", 0.42, 1_800_000_000), Quota("7d", 0)],
        ),
        (
            codex("primary", "42.5", "300", "1800000000") | codex("secondary", "7", "10080", ""),
            [Quota("5h", 0.425, 1_800_000_000), Quota("7d", 0.07)],
        ),
        (codex("primary", "3") | codex("secondary", "0", "0", ""), [Quota("primary", 0.03)]),
        (
            {f"{CLAUDE}-5h-utilization": "nan", f"{CLAUDE}-7d-utilization": "1", f"{CLAUDE}-7d-reset": "1e99"},
            [Quota("7d", 1)],
        ),
        ({"anthropic-ratelimit-requests-remaining": "5"}, []),
    ],
)
def test_quota_is_read_from_headers(headers, quotas):
    assert quota.from_headers(headers) == quotas


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (9000, "5h 42% used, resets 14:30"),
        (86_400, "5h 42% used, resets Jan 05 12:00"),
        (-60, "5h was 42% used, reset 11:59"),
    ],
)
def test_quota_is_shown_with_the_local_time_of_its_reset(later, words):
    assert describe_quota([Quota("5h", 0.42, NOON + later), Quota("7d", 0.07)], NOON) == f"{words}; 7d 7% used"
