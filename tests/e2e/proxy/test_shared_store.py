"""Three proxies that share nothing but PostgreSQL, and take a conversation's requests in turn."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median

import httpx2
import pytest

from pxcache_addon.storage.waiting import wait_until
from tests.fakes.clients import KEY, Clients
from tests.fakes.conversation import Conversation, render
from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.provider import FakeProvider
from tests.fakes.proxy import Proxy
from tests.fakes.relay import Relay
from tests.fakes.renewing import converse, renewed
from tests.fakes.rereading import extends, first_read, reread
from tests.fakes.script import PATIENCE, Hold
from tests.fakes.work import WORDY, busy, long_talk

WITH_KEY = {"x-api-key": KEY}


class Agent(Driver):
    """Talks to a model that binds its thinking, so the provider refuses any change to what it was sent before."""

    def __init__(self, provider, talk):
        super().__init__(model=BOUND, markers=True)
        self.provider, self.talk, self.steps = provider, talk, list(talk.steps())

    def ask(self, clients):
        """Send the next request, and return what the provider saw of it."""
        step = self.steps.pop(0)
        self.provider.queue(reply_to(step, self.talk))
        response = clients.post(self.request(step, stream=True))
        assert response.status_code == 200, response.text
        self.remember(step, seen := self.provider.requests[-1])
        return seen


def at_once(work, proxies):
    with ThreadPoolExecutor(len(proxies)) as threads:
        list(threads.map(work, proxies))


def get(proxy, path):
    with httpx2.Client(trust_env=False, verify=False, timeout=PATIENCE) as http:  # loading the roots is slow
        return http.get(f"{proxy.url}/pxcache{path}")


def until_ready(proxy):
    """So that no request spends its wait for the database on the first connection and the schema."""
    assert wait_until(lambda: get(proxy, "/health").status_code == 200, PATIENCE)


@pytest.fixture(scope="module")
def others(tmp_path_factory, mitmproxy_ca, authority, postgres):
    with ExitStack() as running:
        options = {"ca_folder": mitmproxy_ca, "trust": [authority.ca_file], "control": True}
        proxies = [Proxy(tmp_path_factory.mktemp("other"), **options) for _ in range(2)]
        at_once(running.enter_context, proxies)
        yield proxies


@pytest.fixture
def fleet(store, proxy, others, tmp_path):
    for number, each in enumerate(proxies := [proxy, *others]):
        if each.process.poll() is not None:
            each.restart(pxcache_store="")
        each.clear_console()
        each.set(pxcache_dir=tmp_path / str(number), pxcache_store=store, pxcache_profile="max")
    at_once(until_ready, proxies)
    yield proxies
    for each in others:
        if each.process.poll() is None:
            each.do("reset")
        print(each.console)
    assert not any("hunter" in each.console or "Traceback" in each.console for each in proxies)


@pytest.fixture
def senders(fleet, connect):
    return [connect(each) for each in fleet]


def take_turns(agent, proxies, senders, count):
    """Each reply is stored before the next request, which a busy machine might take over a second to do."""
    for turn in range(count):
        agent.ask(senders[turn % len(proxies)])
        proxies[turn % len(proxies)].do("catch_up")


def bill(provider):
    """In plain input tokens, by the provider's own count."""
    return sum(seen.usage.fresh + 1.25 * seen.usage.written + 0.1 * seen.usage.read for seen in provider.requests)


def recorded(postgres, store, count):
    """The ids in the store's history, and the number of requests in its sums, once it has `count` events."""
    assert wait_until(lambda: postgres.run("SELECT to_regclass('history_events')", store)[0][0], PATIENCE)
    assert wait_until(lambda: postgres.run("SELECT count(*) FROM history_events", store)[0][0] >= count, PATIENCE)
    [(summed,)] = postgres.run("SELECT sum(requests) FROM history_by_conversation WHERE part = ''", store)
    return sorted(name for (name,) in postgres.run("SELECT id FROM history_events", store)), summed


def test_three_proxies_of_which_one_is_killed_cost_what_one_does(fleet, senders, provider, authority, tmp_path):
    talk = long_talk(24, 60, thinks=True)
    agent = Agent(provider, talk)
    take_turns(agent, fleet, senders, 11)
    fleet[2].do("plant", "pxcache_core.engine:Engine.settle", "stall")
    agent.ask(senders[2])
    fleet[2].kill()  # which has answered, and has not stored that
    take_turns(agent, fleet[:2], senders, 13)
    assert [seen.refusal for seen in provider.requests] == [None] * 25
    assert any(block.pictures for block in provider.requests[-1].blocks)

    fleet[0].set(pxcache_store="", pxcache_dir=tmp_path / "alone")
    with FakeProvider(tls=authority) as alone, Clients(alone, fleet[0]) as clients:
        agent = Agent(alone, talk)
        while agent.steps:
            agent.ask(clients)
    print(f"three proxies: {bill(provider):.0f}; one: {bill(alone):.0f}")
    assert bill(provider) == pytest.approx(bill(alone), rel=0.02)
    assert [seen.raw for seen in provider.requests[:12]] == [seen.raw for seen in alone.requests[:12]]


def test_a_request_that_overtakes_the_booking_of_its_reply_waits_for_it(fleet, senders, provider, tmp_path):
    (workspace := tmp_path / "workspace").mkdir()
    (workspace / "README.md").write_text("Only the first proxy can read this.")
    fleet[0].set(pxcache_context_pack=workspace)  # which only a proven parent passes on
    fleet[0].do("plant", "pxcache_core.engine:Engine.settle", "stall")
    fleet[1].do("plant", "pxcache_core.conversation.append:wait_for_reply", "stall")
    agent = Agent(provider, busy(WORDY, 1, thinks=True))
    first = agent.ask(senders[0])
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(agent.ask, senders[1])
        fleet[1].do("wait_for_stall")
        for each in fleet[:2]:
            each.do("heal")
            each.do("catch_up")
    assert b"README.md" in first.raw
    assert extends(second.result(), first)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_of_the_database_reaches_no_client_and_loses_no_event(
    postgres, store, fleet, senders, provider, mode
):
    agent = Agent(provider, long_talk(6, 120, thinks=True))
    take_turns(agent, fleet, senders, 4)
    with ThreadPoolExecutor(1) as thread:
        with postgres.stopped(mode):
            rest = thread.submit(lambda: [agent.ask(senders[at]) for at in (1, 2, 0)])
            if mode == "immediate":  # so long that a request has gone out without its forms, and been refused
                assert wait_until(lambda: provider.requests[-1].refusal, PATIENCE)
        assert extends(rest.result()[-1], provider.requests[3])
    logged = sorted(event["id"] for each in fleet for event in each.all_events())
    assert len(logged) == len(provider.requests)
    assert recorded(postgres, store, len(logged))[0] == logged


def test_an_outage_is_bridged_from_memory_and_made_up_for(postgres, store, fleet, senders, provider):
    agent = Agent(provider, long_talk(5, 120, thinks=True))
    seen = [agent.ask(senders[0]) for _ in range(2)]
    fleet[0].do("catch_up")
    with postgres.stopped():
        seen += [agent.ask(senders[0]) for _ in range(2)]
        fleet[0].wait_for_console(r"warning: The ledger in postgresql://team@\S+ cannot be used")
    turns = "SELECT count(*) FROM records WHERE substr(key, 1, 1) = 't'"
    assert wait_until(lambda: postgres.run(turns, store) == [(4,)], PATIENCE)
    take_turns(agent, fleet, senders, 2)
    assert extends(provider.requests[-1], seen[-1])
    assert [block.kind for block in provider.requests[-1].blocks if block.pictures][-1:] == ["result"]
    assert recorded(postgres, store, 6) == (sorted(event["id"] for each in fleet for event in each.all_events()), 6)


@pytest.mark.parametrize("proxies", [1, 3])
def test_a_usual_request_makes_at_most_three_round_trips_before_it_leaves(
    postgres, store, fleet, senders, provider, proxies
):
    agent, trips = Agent(provider, long_talk(3 * proxies + 2, thinks=True)), []
    with Relay(postgres.port) as relay:
        for each in fleet[:proxies]:
            each.set(pxcache_store=relay.before(store), pxcache_profile="balanced")
            # No request waits for these two, and on a busy machine they would be counted with one.
            each.do("assign", "pxcache_addon.proxy.service:_QUICK_REPLY_S", PATIENCE)
            each.do("plant", "pxcache_addon.storage.history:History.add", "deny")
        at_once(until_ready, fleet[:proxies])
        usual = provider.ask
        provider.ask = lambda *request: trips.append(relay.round_trips - before) or usual(*request)
        while agent.steps:
            before = relay.round_trips
            agent.ask(senders[at := len(trips) % proxies])
            fleet[at].do("catch_up")
    assert 2 <= median(trips[proxies:]) <= 3, trips  # a proxy's first finds nothing in memory


def test_the_password_is_in_no_page_status_or_option(fleet, senders):
    senders[0].post(render(reread(), "anthropic"))
    shown = [get(fleet[0], path).text for path in ("", "/status", "/health", "/metrics")]
    assert json.loads(shown[1])["store"].startswith("postgresql://team@127.0.0.1:")
    option = fleet[0].do("get_option", "pxcache_store")
    assert option.startswith("postgresql://team@")
    assert "hunter" not in "".join([*shown, option, json.dumps(fleet[0].events(1))])


@pytest.fixture
def renewing(fleet, tmp_path):
    """Entries are so cheap to read that renewing them pays. Renewals fall due when the test says so."""
    for number, each in enumerate(fleet):
        (folder := tmp_path / f"cheap{number}").mkdir()
        rules = '{ lifetime = "5m", write = { 5m = 1.25 }, read = 0.001 }'
        host = "[hosts.localhost]\nfirst_party = true\n"
        (folder / "models.toml").write_text(f'[models."claude-fable-5"]\ncache = {rules}\n{host}')
        each.set(pxcache_dir=folder, pxcache_profile="lossless", pxcache_keep_alive_pause_renewals=1)
        each.do("hold_renewals")
    at_once(until_ready, fleet)
    return fleet


def request_of(words, turn):
    return render(turn(Conversation().user(words), f"{words}.py"), "anthropic", markers=True, stream=True)


def say(proxy, clients, words, turn):
    assert clients.post(request_of(words, turn), headers=WITH_KEY).status_code == 200
    proxy.do("catch_up")


def release_renewals(proxies):
    at_once(lambda each: each.do("release_renewals"), proxies)


def renewals(proxy):
    return sum(event["kind"] == "keep_alive" for event in proxy.all_events())


def test_only_the_proxy_that_served_last_renews_and_none_while_a_reply_is_under_way(
    postgres, store, renewing, senders, provider
):
    def further(talk, path):
        return reread(talk, path).assistant("Done.").user("Go on.")

    say(renewing[0], senders[0], "busy", first_read)
    say(renewing[1], senders[1], "busy", reread)
    before = postgres.run(latest_requests := "SELECT value FROM records WHERE substr(key, 1, 1) = 'L'", store)
    provider.queue(Hold())
    with closing(senders[0].stream(request_of("busy", further), headers=WITH_KEY)):
        assert wait_until(lambda: postgres.run(latest_requests, store) != before, PATIENCE)
        for each, clients, turn in zip(renewing, senders, (first_read, reread, further), strict=True):
            say(each, clients, "idle", turn)
        release_renewals(renewing)
        assert [renewals(each) for each in renewing] == [0, 0, 1]
    # Once the reply is interrupted its conversation is idle too. That renewal must not run into the next test.
    assert wait_until(lambda: renewals(renewing[0]) == 1, PATIENCE)


def test_the_days_cap_holds_across_proxies(renewing, senders, provider):
    for each, clients in zip(renewing, senders, strict=True):
        each.set(pxcache_keep_alive_day_renewals=1)
        for turn in (first_read, reread):
            say(each, clients, f"port{each.port}", turn)
    release_renewals(renewing)
    assert wait_until(lambda: sum("cap for the day" in each.console for each in renewing) == 2, PATIENCE)
    assert sum(map(renewals, renewing)) == 1
    assert sum(seen.body["max_tokens"] == 0 for seen in provider.requests) == 1


def test_the_days_dollars_hold_when_the_renewals_of_several_proxies_miss_at_once(renewing, senders, provider):
    for each, clients in zip(renewing, senders, strict=True):
        each.set(pxcache_keep_alive_day_usd="0.1")
        for number in range(3):
            converse(clients, f"port{each.port} {number}", {"x-api-key": f"key-{each.port}-{number}"})
    provider.forget_cache()
    release_renewals(renewing)
    written = sum(seen.usage.written for seen in provider.requests if seen.body["max_tokens"] == 0)
    assert 0 < written * 1.25 * 10 / 1e6 <= 0.1


def test_a_history_that_is_summarised_through_another_proxy_is_not_renewed(renewing, senders, provider):
    for words in ("compacted", "idle"):
        converse(senders[0], words, WITH_KEY | {"x-session-id": words})
    summary = Conversation("Summarize the conversation.", ()).user("The user asked for a fix.")
    senders[1].post(render(summary, "anthropic"), headers=WITH_KEY | {"x-session-id": "compacted"})
    renewing[1].events(1)
    release_renewals(renewing[1:])
    release_renewals(renewing[:1])
    assert renewed(provider) == ["idle"]


def test_a_proxy_that_is_stopped_waits_for_its_last_events_or_says_where_they_are(postgres, store, fleet, senders):
    patient, hasty = fleet[1:]
    for each, seconds in ((patient, PATIENCE), (hasty, 0.1)):
        each.do("assign", "pxcache_addon.proxy.service:_LAST_EVENTS_S", seconds)
    say(patient, senders[1], "first", first_read)
    recorded(postgres, store, 1)
    with postgres.connect(store) as db, db.transaction():
        db.execute("LOCK history_events IN EXCLUSIVE MODE")
        for each, clients in zip(fleet[1:], senders[1:], strict=True):
            say(each, clients, "last", first_read)
            each.process.terminate()
        hasty.process.wait(PATIENCE)
        with pytest.raises(subprocess.TimeoutExpired):
            patient.process.wait(1)
    patient.process.wait(PATIENCE)
    assert recorded(postgres, store, 2)[0] == sorted(event["id"] for event in patient.events())
    hasty.wait_for_console(re.escape(f"start a proxy on {hasty.state_dir} again"))
    assert "have not reached" not in patient.console
