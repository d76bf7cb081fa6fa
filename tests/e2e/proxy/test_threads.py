"""Anthropic's message threads, with the SDK's own thread helper as the client."""

import secrets
from itertools import pairwise

import anthropic
import pytest

from pxcache_addon.reporting.figures import Figures
from pxcache_addon.storage.event_log import read_events
from tests.fakes.conversation import render
from tests.fakes.driver import BOUND
from tests.fakes.formats.threads import BETA
from tests.fakes.renewing import cheap_to_renew, converse, renewals, renewed
from tests.fakes.script import Call, Reply, Status
from tests.fakes.work import WORDY, hidden_ids, log, passes, recall_ids

EAGER = {"pxcache_expected_turns": 60, "pxcache_epoch_min_tokens": 0, "pxcache_drop_thinking_min_tokens": 0}
NEVER = {"pxcache_epoch_min_tokens": 10**6}
UNBOUND = "claude-fable-5"
MARKER = {"type": "ephemeral"}
WITH_LOGIN = {"x-api-key": anthropic.omit, "authorization": "Bearer sk-ant-oat01-made-up"}


class Agent:
    """Works through tasks in one thread. `statuses` holds that of every response that it got."""

    def __init__(self, clients, provider, model=UNBOUND, **fields):
        self.provider = provider
        self.statuses = []
        self.before_resending = lambda: None
        self.outputs = 0
        clients.http.event_hooks["response"].append(self._note)
        head = render(WORDY, "anthropic").body
        self.thread = clients.anthropic.beta.messages.thread(
            model=model,
            max_tokens=1000,
            system=head["system"],
            tools=head["tools"],
            messages=[],
            unsupported_request_behavior="continue_unthreaded",  # it then gives up threads if it is asked twice
            **fields,
        )

    def _note(self, response):
        self.statuses.append(response.status_code)
        if response.status_code == 404:
            self.before_resending()

    def send(self, content, command=None):
        """Send a user's turn, which the model answers with this command, or else in words."""
        self.call = Call(f"toolu_{secrets.token_hex(12)}", "Bash", {"command": command})
        thinking = f"This is request {len(self.statuses)}."
        reply = Reply(calls=(self.call,), thinking=thinking) if command else Reply("That is done.", thinking=thinking)
        self.provider.script = lambda _: reply
        with self.thread.stream({"role": "user", "content": content}) as stream:
            stream.until_done()
        return self.provider.requests[-1]

    def answer(self, output, command=None):
        return self.send([{"type": "tool_result", "tool_use_id": self.call.id, "content": output}], command)

    def task(self, rounds=4):
        self.send(f"Build the parts from {self.outputs} on.", f"make part{self.outputs}")
        for left in reversed(range(rounds)):
            self.outputs += 1
            self.answer(log(self.outputs, 60), f"make part{self.outputs}" if left else None)

    def work_until_asked(self):
        asked = self.statuses.count(404)
        while self.statuses.count(404) == asked:
            assert self.outputs < 120
            self.task()

    @property
    def continues_between_resends(self):
        asked = [at for at, status in enumerate(self.statuses) if status == 404]
        return [later - earlier - 2 for earlier, later in pairwise(asked)]


@pytest.fixture(params=[BOUND, UNBOUND])
def agent(request, proxy, provider, clients):
    proxy.set(**EAGER)
    return Agent(clients, provider, request.param, cache_control=MARKER)


def kinds(provider):
    return [seen.body.get("thread", {}).get("type") for seen in provider.requests]


def breaks(provider):
    """The numbers of the answered requests whose prompt does not begin with that of the one before."""
    seen = [request.blocks for request in provider.requests if request.status == 200]
    return [at for at in range(1, len(seen)) if seen[at][: len(seen[at - 1])] != seen[at - 1]]


def holds(seen, text):
    return any(text in block.text for block in seen.blocks)


def test_each_resend_begins_an_epoch_and_the_thread_goes_on(proxy, provider, agent):
    agent.work_until_asked()
    agent.work_until_asked()
    agent.task(1)
    creates = [at for at, kind in enumerate(kinds(provider)) if kind == "create"]
    events = proxy.events(len(provider.requests))
    assert breaks(provider) == creates[1:] == [at for at, event in enumerate(events) if event["epoch"]]
    assert len(creates) == 1 + agent.statuses.count(404)
    assert min(agent.continues_between_resends) >= 1
    assert not holds(provider.requests[-1], log(1, 60))
    assert {(event["outcome"], event["conversation"]) for event in events} == {("ok", events[0]["conversation"])}
    assert {event["miss"]["cause"] for event in events if event["miss"]} == {"pxcache epoch"}


def test_resends_that_bring_no_epoch_become_rarer(proxy, provider, agent):
    agent.before_resending = lambda: proxy.set(**NEVER)
    for _ in range(2):
        agent.work_until_asked()
        proxy.set(**EAGER)
    for _ in range(4):
        agent.task()
    [between] = agent.continues_between_resends
    assert between >= 8
    assert breaks(provider) == []
    assert "the last resend shortened nothing" in [event["no_epoch"] for event in proxy.all_events()[-20:]]


def test_the_first_continue_after_the_provider_s_own_404_goes_through(proxy, provider, agent):
    proxy.set(**NEVER)
    for _ in range(6):
        agent.task()
    for _ in range(4):  # a warm conversation is not reviewed at every turn
        provider.forget_responses()
        agent.send("Are you there?")
        proxy.set(**EAGER)
        agent.send("Then go on.")
        assert agent.statuses[-3:] == [404, 200, 200]
        proxy.set(**NEVER)
        agent.send("And on.")
    assert "the client has just been asked to resend" in [event["no_epoch"] for event in proxy.all_events()]
    proxy.set(**EAGER)
    agent.work_until_asked()
    assert all(kinds(provider))


def test_a_client_that_only_repeats_its_continue_gets_through(provider, clients, agent):
    def repeat(response):
        if response.status_code == 404:
            repeats.append(clients.http.send(response.request).status_code)
            raise InterruptedError

    repeats = []
    clients.http.event_hooks["response"].append(repeat)
    with pytest.raises((anthropic.APIConnectionError, InterruptedError)):
        agent.work_until_asked()
    assert (repeats, kinds(provider)[-1], breaks(provider)) == ([200], "continue", [])


@pytest.mark.parametrize("profile", ["observe", "lossless"])
def test_a_profile_without_epochs_asks_for_nothing(proxy, provider, agent, profile):
    proxy.set(pxcache_profile=profile)
    for _ in range(6):
        agent.task()
    assert (set(agent.statuses), breaks(provider)) == ({200}, [])


def test_the_provider_s_own_404_after_a_pause_is_neither_a_failure_nor_a_miss(proxy, provider, clients):
    agent = Agent(clients, provider, cache_control=MARKER | {"ttl": "1h"})
    agent.task(2)
    provider.clock.advance(600)
    agent.task(1)
    assert (agent.statuses, breaks(provider)) == ([200, 200, 200, 404, 200, 200], [])
    assert proxy.events(6)[3]["error"] == "thread_not_found"
    figures = Figures.of(read_events(proxy.state_dir))
    assert (figures.requests, figures.failed, figures.lost.requests) == (5, 0, 0)
    assert "rejected" not in proxy.whole_console()


class TestRestarts:
    @pytest.fixture
    def proxy(self, start_proxy):
        return start_proxy(control=True)

    @pytest.mark.parametrize("restarts", [False, True])
    def test_what_an_epoch_hid_is_recalled(self, proxy, provider, agent, restarts):
        agent.work_until_asked()
        proxy.set(**NEVER)
        agent.task(1)
        before = provider.requests[-1]
        assert not holds(before, log(1, 60))
        ident = hidden_ids("\n".join(block.text for block in before.blocks))[0]
        agent.send("What did the first part print?", f"echo pxcache recall {ident}")
        if restarts:
            proxy.events(len(provider.requests))
            proxy.restart()
        asked = agent.statuses.count(404)
        assert log(1, 60) in agent.answer(f"pxcache recall {ident}\n").results[-1]
        agent.task(1)
        assert agent.statuses.count(404) == asked + restarts
        assert provider.requests[-1].blocks[: len(before.blocks)] == before.blocks
        assert all(kinds(provider))

    def test_the_thread_goes_on_and_gets_epochs_again_once_it_has_come_whole(self, proxy, provider, agent):
        agent.work_until_asked()
        proxy.events(len(provider.requests))
        proxy.restart()
        epochs = breaks(provider)
        agent.task()
        assert (breaks(provider), kinds(provider)[-5:]) == (epochs, ["continue"] * 5)
        provider.clock.advance(301)
        agent.task()
        agent.work_until_asked()
        assert len(breaks(provider)) > len(epochs)


def test_a_continue_that_clashes_with_what_pxcache_sent_leads_to_a_new_thread(proxy, provider, clients):
    agent = Agent(clients, provider)
    Agent(clients, provider).send("Say hello.")  # from now on, the head is known to recur
    agent.task(1)
    assert len(provider.requests[-1].prompt.markers) == 2  # one of them is on the system prompt
    agent.send([{"type": "text", "text": "From now on, cache for an hour.", "cache_control": MARKER | {"ttl": "1h"}}])
    agent.task(1)
    assert (agent.statuses, breaks(provider)) == ([200, 200, 200, 404, 200, 200, 200], [1])


def test_a_refusal_that_a_new_thread_does_not_mend_reaches_the_client(proxy, provider, clients):
    agent = Agent(clients, provider)
    agent.task(1)
    provider.queue(Status(400, "thread_fingerprint_mismatch"))
    agent.send("Go on.")
    provider.queue(*[Status(400, "thread_fingerprint_mismatch")] * 2)
    with pytest.raises(anthropic.BadRequestError, match="thread_fingerprint_mismatch"):
        agent.send("And on.")
    assert agent.statuses.count(404) == 1


@pytest.mark.parametrize("code", ["thread_already_continued", "thread_continue_in_flight"])
def test_a_refusal_of_the_reply_that_was_continued_is_not_blamed_on_a_step(proxy, provider, agent, code):
    agent.send("Run the tests.", "pytest -v")
    provider.queue(Status(400, code))
    assert recall_ids(agent.answer(passes(1)).results[-1])
    assert (agent.statuses, kinds(provider)) == ([200, 400, 200], ["create", "continue", "create"])


class TestRenewals:
    """The renewals of a later conversation show that a thread's are not to come."""

    @pytest.fixture
    def proxy(self, start_proxy, tmp_path):
        return start_proxy(pxcache_dir=cheap_to_renew(tmp_path / "short"), pxcache_keep_alive_pause_renewals=2)

    @pytest.mark.parametrize("fields", [{}, {"cache_control": MARKER}])
    def test_a_thread_is_renewed_whole_and_can_still_be_continued(self, proxy, provider, clients, fields):
        agent = Agent(clients, provider, **fields)
        agent.send("Run the tests.", "pytest -v")
        last = agent.answer(passes(1), "ls")
        proxy.events(4)
        for seen in renewals(provider):
            assert (seen.blocks, seen.usage.read) == (last.blocks, last.usage.total)
            assert ("thread" in seen.body, seen.headers["anthropic-beta"]) == (False, BETA)
        assert len(renewals(provider)) == 2
        agent.answer("a.py")
        assert agent.statuses == [200] * 3

    def test_a_subscription_s_thread_is_not(self, proxy, provider, clients):
        Agent(clients, provider, extra_headers=WITH_LOGIN).task(2)
        converse(clients, "later")
        proxy.events(7)
        assert renewed(provider) == ["later"] * 2

    def test_after_a_restart_none_is_sent_until_the_thread_has_come_whole(self, proxy, provider, clients):
        agent = Agent(clients, provider)
        agent.task(1)
        proxy.events(2)
        proxy.restart()
        agent.task(1)
        converse(clients, "later")
        proxy.events(8)
        assert renewed(provider) == ["later"] * 2
        provider.forget_responses()
        agent.task(1)
        last = provider.requests[-1]
        proxy.events(12)
        assert renewals(provider)[-1].blocks == last.blocks

    def test_one_that_misses_stops_them(self, proxy, provider, clients):
        agent = Agent(clients, provider)
        agent.task(2)
        provider.forget_cache()
        proxy.wait_for_console("found its cache entry gone")
        agent.task(1)
        converse(clients, "later", {"x-api-key": "another-key"})
        proxy.events(10)
        assert [seen.headers["x-api-key"] for seen in renewals(provider)[1:]] == ["another-key"] * 2
