"""Planned renewals through a real proxy. Those of a later conversation show that an earlier one's are not to come."""

import pytest

from tests.fakes.clients import KEY
from tests.fakes.conversation import render
from tests.fakes.habits import remind_in_block, windows
from tests.fakes.renewing import WITH_KEY, billed_usd, cheap_to_renew, converse, renewals, renewed, talks
from tests.fakes.script import Hold
from tests.fakes.work import WORDY, busy

WITH_LOGIN = {"authorization": "Bearer sk-ant-oat01-made-up"}


@pytest.fixture
def proxy(proxy, tmp_path):
    proxy.set(pxcache_dir=cheap_to_renew(tmp_path / "short"), pxcache_keep_alive_pause_renewals=2)
    return proxy


def test_by_default_only_a_conversation_with_an_api_key_that_may_go_on_is_renewed(proxy, provider, clients):
    converse(clients, "login", WITH_LOGIN)
    converse(clients, "side", WITH_KEY | {"x-claude-code-request-class": "auxiliary"})
    converse(clients, "subagent", WITH_KEY | {"x-claude-code-request-class": "subagent"})
    converse(clients, "once", turns=slice(1, 2))
    converse(clients, "idle")
    events = proxy.events(11)
    assert renewed(provider) == ["idle", "idle"]
    real, *sent = provider.requests[-3:]
    assert [(seen.usage.read, seen.headers["x-api-key"]) for seen in sent] == [(real.usage.total, KEY)] * 2
    assert [event["kind"] for event in events[-3:]] == ["turn", "keep_alive", "keep_alive"]


def test_of_a_window_with_a_reminder_only_the_last_request_is_renewed(proxy, provider, clients):
    proxy.set(pxcache_keep_alive=1)
    for talk in windows(busy(WORDY, 5)):
        request = render(talk, "anthropic", markers=True)
        remind_in_block(request.body)
        clients.post(request, headers=WITH_KEY)
    last = len(provider.requests)
    converse(clients, "later")
    proxy.events(last + 4)
    window, later = (seen.blocks for seen in provider.requests[last + 2 :])
    assert (window, later) == (provider.requests[last - 1].blocks, provider.requests[last + 1].blocks)


def test_the_start_says_that_money_is_spent_and_how_to_stop_that(start_proxy):
    start_proxy().wait_for_console(r"renews .*\$20 a day.*pxcache_keep_alive=0 turns that off")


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


def test_memory_and_not_a_count_limits_the_conversations(proxy, provider, clients):
    proxy.set(pxcache_keep_alive_mb=1, pxcache_keep_alive_pause_renewals=1)
    converse(clients, "huge", metadata={"user_id": "x" * 2**20})
    names = [f"small{number}" for number in range(10)]
    for name in names:
        converse(clients, name)
    proxy.events(32)
    assert sorted(renewed(provider)) == names


def test_a_renewal_is_logged_with_its_cost_and_none_is_sent_while_a_reply_is_under_way(proxy, provider, clients):
    converse(clients, "busy")
    provider.queue(hold := Hold())
    further = talks("busy")[-1].assistant("Done.").user("Go on.")
    going_on = clients.stream(render(further, "anthropic", markers=True, stream=True), headers=WITH_KEY)
    converse(clients, "idle")
    *_, turn, first, second = proxy.events(6)

    assert renewed(provider) == ["idle", "idle"]
    for seen, event in zip(renewals(provider), (first, second), strict=True):
        assert (event["kind"], event["conversation"]) == ("keep_alive", turn["conversation"])
        assert event["bill"]["saved_usd"] == pytest.approx(-billed_usd(seen, 10))
        assert event["cache_expires"] == pytest.approx(event["time"] + 4, abs=0.01)
    proxy.wait_for_console(r"keep-alive .* saved -")
    hold.release()
    going_on.read()
