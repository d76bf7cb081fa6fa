"""Responses over WebSocket, in the shape that Codex gives it."""

import json
from dataclasses import dataclass, field

import pytest
from mitmproxy.io import read_flows_from_paths
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.fakes.conversation import render
from tests.fakes.rereading import is_pointer, reread, text_of
from tests.fakes.script import PATIENCE, Call, Die, Hold, Reply, Status
from tests.fakes.work import source

STORED_RESPONSES = ("response.completed", "error")
TOOLS = [{"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec", "description": "JS"}]}]
OPENING = [
    {"type": "additional_tools", "role": "developer", "tools": TOOLS},
    {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "You are a coding agent."}]},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix the failing test."}]},
]


def ask(socket, **fields):
    frame = {"type": "response.create", "model": "gpt-6.3-astra", "store": False, **fields}
    socket.send(json.dumps(frame, ensure_ascii=False))


def answer(socket):
    """The frame that ends the next response."""
    while (frame := json.loads(socket.recv(PATIENCE)))["type"] not in STORED_RESPONSES:
        pass
    return frame


def whole(talk):
    return render(talk, "responses").body


@dataclass
class Codex:
    provider: object
    socket: object
    history: list = field(default_factory=list)
    previous: str | None = None

    def send(self, items, next_command):
        script = f"text(await tools.exec_command({{cmd: {json.dumps(next_command)}}}))"
        self.provider.queue(Reply(calls=(Call(f"call_{len(self.history)}", "exec", script),)))
        ask(self.socket, input=items, previous_response_id=self.previous)
        response = answer(self.socket)["response"]
        self.history += items + response["output"]
        self.previous = response["id"]

    def output(self, text):
        result = {"chunk_id": f"{len(self.history):06x}", "wall_time_seconds": 0.1, "exit_code": 0, "output": text}
        parts = ("Script completed\nWall time 0.1 seconds\nOutput:\n", json.dumps(result))
        output = [{"type": "input_text", "text": part} for part in parts]
        return [{"type": "custom_tool_call_output", "call_id": self.history[-1]["call_id"], "output": output}]


def test_deltas_are_rewritten_and_a_full_resend_gets_the_same_forms(each_mode, proxy, provider, clients):
    text = source("a.py", 150)
    with clients.socket() as socket:
        ask(socket, generate=False, input=[])
        codex = Codex(provider, socket, previous=answer(socket)["response"]["id"])
        codex.send(OPENING, "cat a.py")
        codex.send(codex.output(text), "git status")
        codex.send(codex.output("clean"), "cat a.py")
        codex.send(codex.output(text), "ls")
    by_deltas = provider.requests[-1]
    assert len(by_deltas.body["input"]) == 1
    assert is_pointer(by_deltas.results[-1])

    with clients.socket() as socket:
        ask(socket, input=codex.history + codex.output("a.py"))
        answer(socket)
    resent = provider.requests[-1]
    assert resent.blocks[: len(by_deltas.blocks)] == by_deltas.blocks
    warm_up, *turns = proxy.events(6)
    assert (warm_up["kind"], {event["kind"] for event in turns}) == ("side", {"turn"})
    assert [event["usage"]["input"] for event in turns] == [seen.usage.total for seen in provider.requests[1:]]
    assert len({event["conversation"] for event in turns}) == 1
    assert [(event["divergence"], event["miss"]) for event in turns] == [(None, None)] * 5
    assert turns[-1]["usage"]["read"] == by_deltas.usage.total


def test_the_sdks_socket_works(proxy, provider, clients):
    with clients.responses_socket() as socket:
        socket.response.create(**whole(reread()))
        received = [socket.recv().to_dict() for _ in range(10)]
    assert received == provider.requests[0].events
    assert is_pointer(provider.requests[0].results[-1])
    assert proxy.events(1)[0]["outcome"] == "ok"


def test_text_beyond_ascii_survives_in_a_large_edited_frame(provider, clients):
    words = "Größe 完了 🎉 \\é " * 5000
    with clients.socket() as socket:
        ask(socket, **whole(reread().user(words)))
        answer(socket)
    assert is_pointer(provider.requests[0].results[-1])
    assert provider.requests[0].blocks[-1].text == words


def test_a_long_lived_flow_keeps_few_messages(proxy, clients, tmp_path):
    proxy.set(save_stream_file=tmp_path / "flows")
    with clients.socket() as socket:
        for number in range(20):
            ask(socket, input=f"Question {number}")
            answer(socket)
        assert len(proxy.events(20)) == 20
        proxy.set(save_stream_file=None)
    [flow] = read_flows_from_paths([tmp_path / "flows"])
    assert len(flow.websocket.messages) == 50


def test_a_refusal_of_a_new_form_is_hidden_and_the_frame_sent_again(proxy, provider, clients):
    provider.queue(Status(400))
    with clients.socket() as socket:
        ask(socket, **whole(reread().user("Größe 🎉" * 2000)))
        assert answer(socket)["type"] == "response.completed"
    refused, again = provider.requests
    assert (is_pointer(refused.results[-1]), again.results[-1]) == (True, text_of("a.py"))
    assert again.blocks[-1] == refused.blocks[-1]
    assert [event["outcome"] for event in proxy.events(2)] == ["rejected", "ok"]


@pytest.mark.parametrize(
    ("status", "code", "sent"),
    [
        (400, "context_length_exceeded", 2),
        (400, "previous_response_not_found", 1),
        (400, "websocket_connection_limit_reached", 1),
        (429, "rate_limit_exceeded", 1),
    ],
)
def test_a_refusal_that_is_not_ours_reaches_the_client(proxy, provider, clients, status, code, sent):
    provider.script = lambda _: Status(status, {"error": {"code": code}})
    with clients.socket() as socket:
        ask(socket, **whole(reread()))
        assert answer(socket) == {"type": "error", "status": status, "error": {"code": code}}
    assert len(provider.requests) == sent
    assert [(event["outcome"], event["error"]) for event in proxy.all_events()] == [("rejected", code)] * sent


def test_the_client_closes_in_mid_reply(proxy, provider, clients):
    provider.queue(Hold())
    with clients.socket() as socket:
        ask(socket, **whole(reread()))
        socket.recv()
    proxy.events(1)
    assert [(event["outcome"], event["status"]) for event in proxy.all_events()] == [("aborted", 200)]


def test_the_provider_dies_in_mid_reply(proxy, provider, clients):
    provider.queue(Die())
    with clients.socket() as socket:
        ask(socket, **whole(reread()))
        with pytest.raises(ConnectionClosed):
            answer(socket)
    proxy.events(1)
    assert [(event["outcome"], event["status"]) for event in proxy.all_events()] == [("aborted", 200)]


def test_an_option_makes_the_client_fall_back_to_http(proxy, provider, clients):
    proxy.set(pxcache_websocket=False)
    with pytest.raises(InvalidStatus, match="426"), clients.socket():
        pass
    proxy.wait_for_console("refused a WebSocket")
    clients.post(render(reread(), "responses", stream=True))
    assert is_pointer(provider.requests[0].results[-1])


def billed(proxy, count):
    proxy.events(count)
    return [(event["kind"], event["usage"].get("input")) for event in proxy.all_events()]


def test_a_response_that_follows_steering_is_logged_by_itself(proxy, provider, clients):
    with clients.socket() as socket:
        ask(socket, model="gpt-5.6-sol", input="Count to ten.")
        steered = answer(socket)["response"]["id"]
        socket.send(json.dumps({"type": "response.steer", "previous_response_id": steered, "input": "In French."}))
        ask(socket, **whole(reread()))
        assert [answer(socket)["response"]["previous_response_id"] for _ in range(2)] == [steered, None]
    totals = [seen.usage.total for seen in provider.requests]
    expected = zip(["turn", "skipped", "turn"], totals, strict=True)
    assert sorted(billed(proxy, 3)) == sorted(expected)  # the steered response may begin after the last request
    proxy.wait_for_console("no request frame asked for")


def test_an_unreadable_frame_passes_and_its_reply_goes_to_no_other_request(proxy, provider, clients):
    unreadable = '{"type": "response.create", "model": "gpt-5.6-sol", "input": "One", "input": "Two"}'
    provider.queue(hold := Hold(after=0))
    with clients.socket() as socket:
        socket.send(unreadable)
        ask(socket, **whole(reread()))
        proxy.events(1)
        hold.release()
        answer(socket), answer(socket)
    assert provider.requests[0].raw == unreadable.encode()
    assert billed(proxy, 2) == [("skipped", None), ("turn", provider.requests[1].usage.total)]


def test_a_request_that_cannot_be_rewritten_waits_in_its_own_lane(proxy, provider, clients):
    with clients.socket() as socket:
        socket.send('{"type": "response.create", "stream_id": "slow", "input": "One", "input": "Two"}')
        ask(socket, **whole(reread()))
        answer(socket), answer(socket)
    assert billed(proxy, 2) == [("skipped", None), ("turn", provider.requests[0].usage.total)]


def test_each_lane_has_its_own_order(proxy, provider, clients):
    with clients.socket() as socket:
        ask(socket, input="A short one.", stream_id="slow")
        ask(socket, **whole(reread()), stream_id="quick")
        assert [answer(socket)["stream_id"] for _ in range(2)] == ["quick", "slow"]
    # The two are separate conversations, so either may reach the log first.
    logged = {event["model"]: (event["kind"], event["usage"]["input"]) for event in proxy.events(2)}
    assert logged == {seen.body["model"]: ("turn", seen.usage.total) for seen in provider.requests}


def test_a_resume_after_a_warm_up_is_the_same_conversation_with_a_warm_cache(proxy, provider, clients):
    with clients.socket() as socket:
        ask(socket, generate=False, input=[])
        codex = Codex(provider, socket, previous=answer(socket)["response"]["id"])
        codex.send(OPENING, "make 0")
        for step in range(1, 14):
            codex.send(codex.output(source(step, 40)), f"make {step}")
    before = provider.requests[-1]
    with clients.socket() as socket:
        ask(socket, generate=False, input=[])
        ask(socket, input=codex.history + codex.output("ok"), previous_response_id=answer(socket)["response"]["id"])
        answer(socket)
    assert provider.requests[-1].usage.read == before.usage.total
    *_, last, _, resumed = proxy.events(17)
    assert (resumed["relation"], resumed["conversation"], resumed["epoch"]) == ("extends", last["conversation"], None)


def test_a_socket_says_that_it_is_a_sub_agents_as_a_post_does(proxy, clients):
    with clients.socket(headers={"x-openai-subagent": "review"}) as socket:
        ask(socket, input=OPENING)
        answer(socket)
    assert proxy.events(1)[0]["subagent"] is True
