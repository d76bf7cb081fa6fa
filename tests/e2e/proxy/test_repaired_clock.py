"""Thinking is bound to a system prompt whose clock is repaired, so no fallback may send the client's own."""

import sqlite3
from contextlib import closing

import pytest

from tests.fakes.conversation import Request, random_id, render
from tests.fakes.driver import BOUND
from tests.fakes.echoing import text, tool_result, tool_use
from tests.fakes.rereading import extends
from tests.fakes.script import Verbatim
from tests.fakes.work import WORDY


class Agent:
    """Its clock advances by a minute with each request, and every reply holds thinking."""

    def __init__(self, provider, clients):
        self.provider = provider
        self.clients = clients
        self.messages = [{"role": "user", "content": [text("Go.")]}]

    def work(self, turns):
        """Each request must be taken at its first try, and extend the one before."""
        for _ in range(turns):
            requests = self.provider.requests
            minute = len(self.messages) // 2
            call = random_id(minute)
            self.provider.queue(Verbatim(thinking=f"Minute {minute}.", parts=(tool_use(call),)))
            own = {"system": f"{WORDY.system}\nCurrent time: 10:{minute:02}", "messages": self.messages}
            self.clients.post(Request("", "/v1/messages", render(WORDY, "anthropic", model=BOUND).body | own))
            assert [seen.status for seen in requests] == [200] * (minute + 1)
            assert not minute or extends(requests[-1], requests[-2])
            self.messages.append({"role": "assistant", "content": requests[-1].response["content"]})
            self.messages.append({"role": "user", "content": [tool_result(call, "a.py")]})

    @property
    def knows_the_time(self):
        return f"10:{len(self.provider.requests) - 1:02}" in self.provider.requests[-1].blocks[-1].text


@pytest.fixture
def agent(provider, clients):
    return Agent(provider, clients)


@pytest.mark.parametrize("before", [1, 2])
def test_a_locked_ledger(proxy, agent, before):
    agent.work(before)
    proxy.events(before)
    with closing(sqlite3.connect(proxy.state_dir / "ledger.sqlite3", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        agent.work(3)
    proxy.wait_for_console("warning: .*is locked")
    agent.work(1)


@pytest.mark.parametrize("before", [1, 2])
@pytest.mark.parametrize("fault", ["raise", "panic"])
def test_a_fault_of_pxcache(proxy, agent, fault, before):
    agent.work(before)
    proxy.do("plant", "pxcache_core.conversation.epochs:obstacle", fault)
    agent.work(2)
    assert agent.knows_the_time
    proxy.wait_for_console("warning: .*so new blocks went as they came")
    proxy.do("heal")
    agent.work(1)


@pytest.mark.parametrize("option", [{"pxcache_profile": "observe"}, {"pxcache_repair": "false"}], ids=str)
def test_repair_is_switched_off(proxy, agent, option):
    agent.work(2)
    proxy.set(**option)
    agent.work(3)
    assert agent.knows_the_time
