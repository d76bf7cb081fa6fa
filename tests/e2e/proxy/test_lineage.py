"""Shared transcripts, pending server calls, threads and refused markers, through the proxy with its defaults."""

import json
from dataclasses import replace

import pytest

from tests.fakes.conversation import Request, random_id, render
from tests.fakes.driver import BOUND, reply_to
from tests.fakes.echoing import text, tool_result, tool_use
from tests.fakes.rereading import extends, is_pointer, reread, text_of
from tests.fakes.script import PATIENCE, Status, Verbatim
from tests.fakes.work import WORDY, busy, prose

GARBLED = 'Task" >\n<parameter name="x'
CALLS = [random_id(number) for number in range(3)]
FILE = text_of("a.py")


def post(clients, messages, **fields):
    body = render(WORDY, "anthropic", model=BOUND).body | {"messages": messages} | fields
    return clients.post(Request("", "/v1/messages", {name: value for name, value in body.items() if value}))


def user(*parts):
    return {"role": "user", "content": list(parts)}


def said(seen):
    return {"role": "assistant", "content": seen.response["content"]}


@pytest.mark.parametrize("details", ["Session ID: {}", "<env>\nWorking directory: /home/{}\n</env>"])
@pytest.mark.parametrize("talk", [busy(WORDY, 1), WORDY.assistant(prose(1, 9)).user("Go.")], ids=["shared", "cached"])
def test_a_second_user_gets_nothing_of_the_first_ones_system_prompt(provider, clients, details, talk):
    provider.queue(reply_to(WORDY, talk))
    for name, step in (("alice1", WORDY), ("bob2", talk)):
        clients.post(render(replace(step, system=f"{WORDY.system}\n{details.format(name)}"), "anthropic"))
    assert b"bob2" in provider.requests[1].raw
    assert b"alice1" not in provider.requests[1].raw


def test_results_go_alone_while_an_mcp_call_is_pending(provider, clients):
    pending = {"type": "mcp_tool_use", "id": CALLS[1], "name": "find", "server_name": "docs", "input": {}}
    provider.queue(Verbatim(thinking="Both.", parts=(pending, tool_use(CALLS[0]))))
    messages = [user(text("Look it up."))]
    post(clients, messages, system="Current time: 10:00", stream=True)
    messages += [said(provider.requests[0]), user(tool_result(CALLS[0], "a.py"))]
    post(clients, messages, system="Current time: 10:01", stream=True)
    assert [seen.status for seen in provider.requests] == [200, 200]


def test_a_thread_with_a_garbled_call_is_resent_as_the_provider_held_it(provider, clients):
    calls = [tool_use(CALLS[0], "Read", file_path="a.py"), tool_use(CALLS[1], GARBLED), tool_use(CALLS[2], "Read")]
    calls[2]["input"] = calls[0]["input"]
    provider.queue(*(Verbatim(thinking=f"Now {call['id']}.", parts=(call,)) for call in calls))
    provider.queue(Verbatim("Read.", thinking="The same."))
    messages = [user(text("Read it."))]
    post(clients, messages, thread={"type": "create"}, stream=True)

    def go_on(*parts):
        last = provider.requests[-1]
        messages.extend([said(last), user(*parts)])
        thread = {"type": "continue", "previous_message_id": last.response["id"]}
        return post(clients, messages[-1:], thread=thread, system=None, tools=None, stream=True)

    for ident, output in zip(CALLS, (FILE, "No such tool.", FILE), strict=True):
        go_on(tool_result(ident, output))
    held = provider.requests[-1]
    provider.forget_responses()
    assert go_on(text("Go on.")).status_code == 404
    assert post(clients, messages, thread={"type": "create"}).status_code == 200
    assert is_pointer(held.results[-1])
    assert extends(provider.requests[-1], held)


def test_a_resend_after_frames_meets_their_forms_although_it_spells_the_calls_anew(proxy, provider, clients):
    talk = reread()
    provider.queue(*(reply_to(step, talk) for step in talk.steps()))
    previous = None
    with clients.socket() as socket:
        for step in talk.steps():
            body = render(step, "responses", previous_response_id=previous).body
            socket.send(json.dumps(body | {"type": "response.create", "store": False}))
            while (frame := json.loads(socket.recv(PATIENCE)))["type"] != "response.completed":
                pass
            previous = frame["response"]["id"]
    assert is_pointer(provider.requests[-1].results[-1])
    proxy.set(pxcache_profile="observe")  # so that the pointer can come only from the ledger
    resend = render(busy(talk, 1), "responses")
    for item in resend.body["input"]:
        if "arguments" in item:
            item["arguments"] = json.dumps(json.loads(item["arguments"]), separators=(",", ":"))
    clients.post(resend)
    assert is_pointer(provider.requests[-1].results[-2])


def test_converse_is_cached_again_after_a_refused_cache_point(provider, clients):
    talk = busy(WORDY, 4)
    steps = talk.steps()
    replies = [reply_to(step, talk) for step in steps]
    provider.queue(*replies[:2], Status(400, "No cache point here"), *replies[2:])
    assert [clients.post(render(step, "converse")).status_code for step in steps] == [200] * 5
    *_, refused, again, marked, last = provider.requests
    assert b"cachePoint" in refused.raw
    assert b"cachePoint" not in again.raw
    assert last.usage.read == marked.usage.total


def test_the_proxy_sends_a_side_requests_second_try_itself(provider, clients):
    talk = busy(WORDY, 1)
    provider.queue(reply_to(WORDY, talk))
    provider.script = lambda seen: Status(400, "No notes") if seen.blocks[-1].text.startswith("[pxcache") else None
    clients.post(render(replace(WORDY, system="Current time: 10:00"), "anthropic"))
    side = render(replace(talk, system="Current time: 10:01"), "anthropic", stream=True)
    events = clients.anthropic.messages.create(**side.body, extra_headers={"x-claude-code-request-class": "auxiliary"})
    assert [event.type for event in events][-1] == "message_stop"
    assert [seen.status for seen in provider.requests] == [200, 400, 200]
