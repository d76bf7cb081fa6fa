"""Epochs for a WebSocket client that sends only new items, and sends them all when the provider has lost the rest."""

import secrets
from contextlib import ExitStack, closing

import pytest

from tests.e2e.proxy.test_sockets import OPENING, answer, ask
from tests.fakes.rereading import is_pointer
from tests.fakes.script import Call, Hold, Reply, Status
from tests.fakes.work import digest_ids, log

CODEX = "codex_exec/0.177.3 (Debian 13.0.0; x86_64) xterm"
EAGER = {"pxcache_expected_turns": 60, "pxcache_fold_window": 2, "pxcache_epoch_min_tokens": 0}


class Client:
    """Behaves as Codex does. `asked_at` holds the turn of each `previous_response_not_found` that it got."""

    def __init__(self, clients, provider, agent=CODEX):
        self.clients = clients
        self.provider = provider
        self.sockets = ExitStack()
        self.headers = {"user-agent": agent, "thread-id": secrets.token_hex(8)}
        self.history = []
        self.asked_at = []
        self.turn = 0
        self.before_resending = lambda: None
        self.connect()
        self.send(OPENING)

    def connect(self):
        self.close()
        self.socket = self.sockets.enter_context(self.clients.socket(headers=self.headers))
        self.previous = None

    def close(self):
        self.sockets.close()

    def send(self, items, **fields):
        self.turn += 1
        call = Call(f"call_{secrets.token_hex(12)}", "exec_command", {"cmd": f"make step{self.turn}"})
        self.provider.script = lambda _: Reply(calls=(call,), thinking=f"Step {self.turn} is next.")
        ask(self.socket, input=items, previous_response_id=self.previous, **fields)
        if (frame := answer(self.socket))["type"] == "error":
            assert (frame["status"], frame["error"]["code"]) == (400, "previous_response_not_found")
            self.asked_at.append(self.turn)
            self.before_resending()
            self.connect()
            ask(self.socket, input=self.history + items)
            frame = answer(self.socket)
        self.history += items + frame["response"]["output"]
        self.previous = frame["response"]["id"]

    def result(self, text):
        return [{"type": "function_call_output", "call_id": self.history[-1]["call_id"], "output": text}]

    def work(self, turns):
        for _ in range(turns):
            self.send(self.result(log(self.turn, 40)))

    def work_until_asked(self):
        asked = len(self.asked_at)
        while len(self.asked_at) == asked:
            assert self.turn < 60
            self.work(1)


@pytest.fixture
def codex(proxy, provider, clients):
    proxy.set(**EAGER)
    with closing(Client(clients, provider)) as client:
        yield client


def folded_calls(request):
    return digest_ids("\n".join(block.text for block in request.blocks))


def breaks(provider):
    """The turns whose prompt does not begin with the one before, as the provider saw them."""
    seen = [request.blocks for request in provider.requests]
    return [turn for turn in range(2, len(seen) + 1) if seen[turn - 1][: len(seen[turn - 2])] != seen[turn - 2]]


def test_each_resend_begins_an_epoch_which_explains_the_only_misses(proxy, provider, codex):
    codex.work_until_asked()
    codex.work_until_asked()
    codex.work(1)
    assert codex.asked_at[0] <= 16  # the tests that expect no resend go on for that long
    assert len(provider.requests) == codex.turn
    assert breaks(provider) == codex.asked_at
    assert folded_calls(provider.requests[-1])
    assert len(provider.requests[-1].body["input"]) == 1
    events = proxy.events(codex.turn)
    assert [event["turn"] for event in events if event["epoch"]] == codex.asked_at
    misses = {event["turn"]: event["miss"]["cause"] for event in events[3:] if event["miss"]}  # once it can be cached
    assert misses == dict.fromkeys(codex.asked_at, "pxcache epoch")
    assert len({event["conversation"] for event in events}) == 1
    assert not any(event["warnings"] for event in events)


def test_after_an_epoch_a_delta_points_at_what_stayed_and_not_at_what_went(provider, codex):
    codex.work_until_asked()
    codex.send(codex.result(log(codex.turn - 1, 40)))
    codex.send(codex.result(log(1, 40)))
    assert is_pointer(provider.requests[-1].results[-2])
    assert provider.requests[-1].results[-1] == log(1, 40)


def test_resends_that_bring_no_epoch_become_rarer(proxy, provider, codex):
    codex.before_resending = lambda: proxy.set(pxcache_fold_window=1000)
    for _ in range(2):
        codex.work_until_asked()
        proxy.set(pxcache_fold_window=2)
    codex.work(20)
    first, second = codex.asked_at
    assert second - first > 8
    assert (breaks(provider), len(provider.requests)) == ([], codex.turn)
    assert proxy.events(codex.turn)[-1]["no_epoch"] == "the last resend shortened nothing"


def test_a_client_that_repeats_its_delta_gets_through(provider, codex):
    while True:
        assert len(provider.requests) < 60
        frame = {"input": codex.result(log(len(provider.requests), 40)), "previous_response_id": codex.previous}
        provider.queue(Reply(calls=(Call(f"call_{secrets.token_hex(12)}", "exec_command", {"cmd": "make"}),)))
        ask(codex.socket, **frame)
        if (ending := answer(codex.socket))["type"] == "error":
            break
        codex.history = ending["response"]["output"]
        codex.previous = ending["response"]["id"]
    ask(codex.socket, **frame)
    assert answer(codex.socket)["type"] == "response.completed"
    assert breaks(provider) == []


def test_a_refused_epoch_is_taken_back_and_the_turn_is_answered(provider, codex):
    codex.before_resending = lambda: provider.queue(Status(400))
    codex.work_until_asked()
    refused, again = provider.requests[-2:]
    assert (bool(folded_calls(refused)), folded_calls(again), again.results[0]) == (True, [], log(1, 40))
    codex.work(12)
    assert len(codex.asked_at) == 1


@pytest.mark.parametrize("agent", [CODEX, "OpenAI/Python 3.0.0"])
def test_after_a_refused_delta_the_client_resends_and_only_the_new_form_is_taken_back(proxy, provider, clients, agent):
    with closing(Client(clients, provider, agent)) as client:
        client.work(1)
        client.send(client.result(log(1, 40)))
        client.work(1)
        provider.queue(Status(400))
        client.send(client.result(log(3, 40)))
    *_, before, refused, resent = provider.requests
    assert (client.asked_at, len(provider.requests)) == ([5], 6)
    assert (is_pointer(refused.results[-1]), resent.results[-1]) == (True, log(3, 40))
    assert is_pointer(resent.results[1])
    assert resent.usage.read == before.usage.total
    assert [event["outcome"] for event in proxy.events(6)[-2:]] == ["rejected", "ok"]


def test_a_delta_s_own_fault_is_told_after_one_resend(provider, codex):
    codex.work(1)
    provider.script = lambda _: Status(400, {"error": {"code": "its_own"}})
    items = codex.result(log(1, 40))
    ask(codex.socket, input=items, previous_response_id=codex.previous, stream_id="main")
    frame = answer(codex.socket)
    assert (frame["error"]["code"], frame["stream_id"]) == ("previous_response_not_found", "main")
    ask(codex.socket, input=codex.history + items)
    assert answer(codex.socket)["error"] == {"code": "its_own"}


def test_a_refused_delta_on_a_stored_response_is_sent_again_unseen(provider, codex):
    codex.work(1)
    provider.queue(Status(400))
    codex.send(codex.result(log(1, 40)), store=True)
    assert (codex.asked_at, provider.requests[-1].results[-1]) == ([], log(1, 40))


def test_no_resend_is_asked_for_while_another_reply_is_awaited(proxy, provider, codex):
    proxy.set(pxcache_fold_window=1000)
    codex.work(16)
    proxy.set(pxcache_fold_window=2)
    provider.queue(hold := Hold(after=0))
    ask(codex.socket, input="A question on the side.")
    ask(codex.socket, input=codex.result("ok"), previous_response_id=codex.previous)
    hold.release()
    assert [answer(codex.socket)["type"] for _ in range(2)] == ["response.completed"] * 2


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ("OpenAI/Python 3.0.0", {}),
        ("codex_cli_rs/0.98.0 (Mac OS 15.1.0; arm64)", {}),
        (CODEX, {"pxcache_websocket_resend": False}),
        (CODEX, {"pxcache_profile": "lossless"}),
        (CODEX, {"pxcache_epoch_min_tokens": 50_000}),
    ],
)
def test_others_are_never_asked(proxy, provider, clients, agent, options):
    proxy.set(**EAGER | options)
    with closing(Client(clients, provider, agent)) as client:
        client.work(16)
    assert (client.asked_at, breaks(provider)) == ([], [])
