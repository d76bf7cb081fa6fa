"""Planned renewals through a real proxy. Those of a later conversation show that an earlier one's are not to come."""

from dataclasses import replace

import pytest

from tests.fakes.clients import KEY
from tests.fakes.conversation import Conversation, render
from tests.fakes.habits import remind_in_block, windows
from tests.fakes.rereading import first_read, reread
from tests.fakes.work import WORDY, busy

WITH_KEY = {"x-api-key": KEY}
WITH_LOGIN = {"authorization": "Bearer sk-ant-oat01-made-up"}


@pytest.fixture
def proxy(proxy, tmp_path):
    """Entries last four seconds, and are so cheap to read that renewing them pays."""
    (folder := tmp_path / "short").mkdir()
    rules = '{ lifetime = "4s", write = { 4s = 1.25 }, read = 0.001 }'
    (folder / "models.toml").write_text(f'[models."claude-fable-5"]\ncache = {rules}\n')
    proxy.set(pxcache_dir=folder, pxcache_keep_alive_pause_renewals=2)
    return proxy


def converse(clients, words, headers=WITH_KEY, turns=(first_read, reread), **fields):
    for turn in turns:
        request = render(turn(Conversation().user(words), f"{words}.py"), "anthropic", markers=True, stream=True)
        assert clients.post(replace(request, body=request.body | fields), headers=headers).status_code == 200


def renewed(provider):
    return [seen.blocks[5].text for seen in provider.requests if seen.body["max_tokens"] == 0]


def test_by_default_only_a_conversation_with_an_api_key_that_may_go_on_is_renewed(proxy, provider, clients):
    converse(clients, "login", WITH_LOGIN)
    converse(clients, "side", WITH_KEY | {"x-claude-code-request-class": "auxiliary"})
    converse(clients, "subagent", WITH_KEY | {"x-claude-code-request-class": "subagent"})
    converse(clients, "once", turns=[reread])
    converse(clients, "idle")
    events = proxy.events(11)
    assert renewed(provider) == ["idle", "idle"]
    real, *renewals = provider.requests[-3:]
    assert [(seen.usage.read, seen.headers["x-api-key"]) for seen in renewals] == [(real.usage.total, KEY)] * 2
    assert [event["kind"] for event in events[-3:]] == ["turn", "keep_alive", "keep_alive"]


def test_of_a_window_with_a_reminder_only_the_last_request_is_renewed(proxy, provider, clients):
    proxy.set(pxcache_keep_alive=1)
    for talk in windows(busy(WORDY, 5)):
        request = render(talk, "anthropic", markers=True)
        remind_in_block(request.body)
        clients.post(request, headers=WITH_KEY)
    last = len(provider.requests)
    converse(clients, "later", turns=[reread])
    proxy.events(last + 3)
    window, later = (seen.blocks for seen in provider.requests[last + 1 :])
    assert (window, later) == (provider.requests[last - 1].blocks, provider.requests[last].blocks)


def test_the_start_says_that_money_is_spent_and_how_to_stop_that(start_proxy):
    start_proxy().wait_for_console(r"renews .*\$20 a day.*pxcache_keep_alive=0 turns that off")


def test_a_number_renews_a_login_too_and_warns(proxy, provider, clients):
    proxy.set(pxcache_keep_alive=1)
    converse(clients, "login", WITH_LOGIN, turns=[reread])
    proxy.events(2)
    assert renewed(provider) == ["login"]
    proxy.wait_for_console("warning: .*subscription's login")


@pytest.mark.parametrize("off", [{"pxcache_keep_alive": 0}, {"pxcache_profile": "observe"}])
def test_switching_off_ends_the_pauses_under_way(proxy, provider, clients, off):
    converse(clients, "before")
    proxy.set(**off)
    converse(clients, "during")
    proxy.do("catch_up")
    sent = renewed(provider)
    proxy.set(pxcache_keep_alive=None, pxcache_profile="lossless")
    converse(clients, "after")
    proxy.events(8 + len(sent))
    assert renewed(provider) == [*sent, "after", "after"]


def test_the_days_cap_stops_them_and_says_so(proxy, provider, clients):
    proxy.set(pxcache_keep_alive_day_renewals=1)
    converse(clients, "idle")
    proxy.wait_for_console("warning: renewals have reached their cap for the day")
    assert renewed(provider) == ["idle"]


def test_a_refused_renewal_is_the_last(proxy, provider, clients, monkeypatch):
    def ask(path, body, headers, usual=provider.ask):
        seen = usual(path, body, headers)
        if seen.body["max_tokens"] == 0 and seen.blocks[5].text == "refused":
            seen.status, seen.response = 400, seen.format.error(400, "Scripted failure")
        return seen

    monkeypatch.setattr(provider, "ask", ask)
    converse(clients, "refused")
    converse(clients, "idle")
    assert [event["status"] for event in proxy.events(7)].count(400) == 1
    assert sorted(renewed(provider)) == ["idle", "idle", "refused"]


def test_memory_and_not_a_count_limits_the_conversations(proxy, provider, clients):
    proxy.set(pxcache_keep_alive_mb=1, pxcache_keep_alive_pause_renewals=1)
    converse(clients, "huge", metadata={"user_id": "x" * 2**20})
    names = [f"small{number}" for number in range(10)]
    for name in names:
        converse(clients, name)
    proxy.events(32)
    assert sorted(renewed(provider)) == names
