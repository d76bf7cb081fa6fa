"""What a Claude Code log says of how its requests were sent and paid for."""

import pytest

from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.offline.logs.reading import LogReading
from tests.fakes.agent_logs import Billed, claude_code, save


@pytest.mark.parametrize(
    ("lifetime", "credential", "session", "is_subscription"),
    [
        ("1h", None, "one", True),
        ("5m", None, "one", False),
        ("1h", "key", "one", False),
        ("5m", "oauth", "one", True),
        ("1h", None, "bdrk", False),
    ],
)
def test_a_subscription_is_assumed_where_a_log_looks_like_one(audit, lifetime, credential, session, is_subscription):
    route = [{"type": "api-request-route", "sessionId": session, "credential": credential}] if credential else []
    requests = [Billed(0, written=9000, lifetime=lifetime), Billed(60, read=9000, written=100)]
    assert audit(save("a", route + claude_code(requests, session)))["subscription"] is is_subscription


def test_a_request_is_threaded_if_its_betas_say_so():
    entries = [
        {"type": "api-request", "sessionId": "one", "id": beta, "params": {"betas": [beta]}}
        for beta in ("message-threads-2026-08-12", "effort-2025-11-24")
    ]
    entries += claude_code([Billed(0, more={"requestRef": entry["id"]}) for entry in entries] + [Billed(0)])
    reading = LogReading(Log(save("a", entries)), keeps_text=False)
    assert [logged.threaded for logged in reading] == [True, False, False]
