"""A subscription's quota, from the provider's reply to the event, the console and the report."""

import json
import time
from datetime import datetime

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main
from tests.e2e.proxy.test_sockets import OPENING, answer, ask
from tests.fakes.conversation import render
from tests.fakes.rereading import first_read
from tests.fakes.script import DEFAULT_REPLY, Status

RESET = int(time.time()) + 3 * 86_400


@pytest.mark.parametrize(("action", "stream"), [(DEFAULT_REPLY, True), (Status(429), False)])
def test_quota_in_a_reply_s_headers_is_recorded_and_shown(proxy, provider, clients, action, stream):
    provider.reply_headers = {
        "Anthropic-RateLimit-Unified-7d-Utilization": "0.42",
        "Anthropic-RateLimit-Unified-7d-Reset": str(RESET),
    }
    provider.queue(action)
    clients.post(render(first_read(), "anthropic", stream=stream))
    quota = [{"window": "7d", "used": 0.42, "resets": RESET}]
    words = f"7d 42% used, resets {datetime.fromtimestamp(RESET):%b %d %H:%M}"
    assert proxy.events(1)[0]["quota"] == quota
    proxy.wait_for_console(f"quota {words}")
    report = ["report", "--dir", str(proxy.state_dir)]
    assert words in CliRunner().invoke(main, report).stdout
    assert json.loads(CliRunner().invoke(main, [*report, "--json"]).stdout)["quota"] == {"localhost": quota}


def test_a_websocket_reports_quota_in_its_handshake_and_in_frames(proxy, provider, clients):
    provider.reply_headers = {"x-codex-primary-used-percent": "10", "x-codex-primary-window-minutes": "300"}
    limits = {"primary": {"used_percent": 12, "window_minutes": 300, "reset_at": RESET}}
    with clients.socket() as socket:
        for count, preamble in enumerate([[], [], [{"type": "codex.rate_limits", "rate_limits": limits}]], 1):
            provider.preamble = preamble
            ask(socket, input=OPENING)
            answer(socket)
            events = proxy.events(count)
    assert [event["quota"] for event in events] == [
        [{"window": "5h", "used": 0.1, "resets": None}],
        [],
        [{"window": "5h", "used": 0.12, "resets": RESET}],
    ]
