"""While a call that the provider runs itself is pending, it accepts nothing but the client's results."""

import pytest
from msgspec import structs

from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.steps.options import Options
from pxcache_core.steps.step import Step
from tests.fakes.conversation import random_id
from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.echoing import EchoingClient, text, tool_result, tool_use
from tests.fakes.script import Verbatim
from tests.fakes.work import WORDY, at_minute, busy, prose

FIRST, SECOND, SERVER = (random_id(name) for name in ("first", "second", "server"))
KINDS = {"server_tool_use": "web_search_tool_result", "mcp_tool_use": "mcp_tool_result"}
every_kind = pytest.mark.parametrize("kind", KINDS)


def server_call(kind):
    return {"type": kind, "id": SERVER, "name": "search", "input": {"query": "cache"}}


def server_result(kind):
    return {"type": KINDS[kind], "tool_use_id": SERVER, "content": []}


def saying(*parts):
    return Verbatim(thinking="Let me see.", parts=parts)


def last_parts(sent):
    return [part["type"] for part in sent.body["messages"][-1]["content"]]


@every_kind
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_note_on_a_clock_waits_until_the_call_has_its_result(kind, stream, restarts):
    driver = Driver(model=BOUND)
    client = EchoingClient(driver, ticks=True, stream=stream)
    first = client.send([text("Look it up.")], saying(server_call(kind), tool_use(FIRST)))
    second = client.send([tool_result(FIRST, "a.py")], saying(server_result(kind), tool_use(SECOND)))
    if restarts:
        driver.restart()
    client.ticks = False
    third = client.send([tool_result(SECOND, "b.py")])
    assert last_parts(second) == ["tool_result"]
    assert second.event.warnings == []
    assert second.extends(first)
    assert third.extends(second)
    assert third.blocks[-1].text.endswith("Current time: 10:02")


@every_kind
def test_a_call_that_has_its_result_holds_up_no_note(kind):
    client = EchoingClient(Driver(model=BOUND), ticks=True)
    client.send([text("Look it up.")], saying(server_call(kind), server_result(kind), tool_use(FIRST)))
    assert last_parts(client.send([tool_result(FIRST, "a.py")])) == ["tool_result", "text"]


@every_kind
@pytest.mark.parametrize("model", [BOUND, "claude-fable-5"])
def test_a_paused_turn_goes_on_under_the_head_and_notes_that_it_began_with(kind, model):
    client = EchoingClient(Driver(model=model), ticks=True)
    client.send([text("Begin.")], saying(tool_use(FIRST)))
    paused = client.send([tool_result(FIRST, "a.py")], saying(server_call(kind)))
    resumed = client.send([], Verbatim(parts=(server_result(kind), tool_use(SECOND))))
    client.ticks = False
    later = client.send([tool_result(SECOND, "b.py")])
    assert resumed.extends(paused)
    assert later.extends(resumed)
    assert later.blocks[-1].text.endswith("Current time: 10:03")


NO_PAGES_IN_RESULTS = """
[models.claude-fable-5]
vision = { in_results = false }
"""


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("is_pending", [False, True])
def test_no_pages_follow_the_results(delta, is_pending):
    driver = Driver(profile="max", model="claude-fable-5", models=NO_PAGES_IN_RESULTS, image_system=False)
    client = EchoingClient(driver, stores=delta)
    calls = [server_call("mcp_tool_use")] if is_pending else []
    client.send([text("Look it up.")], saying(*calls, tool_use(FIRST, command="./notes")))
    sent = client.send([tool_result(FIRST, prose(1, 130))], delta=delta)
    assert ("image" in last_parts(sent)) is not is_pending
    assert sent.event.warnings == []


def add_a_note(outgoing, options, context):
    last = outgoing.blocks[-1]
    note = Block(Kind.TEXT, "user", "A note.", message=last.message, edited=True, index=last.index, turn=last.turn)
    return structs.replace(outgoing, blocks=[*outgoing.blocks, note.seal()])


def test_the_check_stops_whatever_a_step_adds_there():
    driver = Driver(model="claude-fable-5")
    client = EchoingClient(driver, ticks=True)
    client.send([text("Look it up.")], saying(server_call("mcp_tool_use"), tool_use(FIRST)))
    driver.settings.request_steps.append((Step("note", Options, add_a_note), None))
    sent = client.send([tool_result(FIRST, "a.py")])
    assert last_parts(sent) == ["tool_result"]
    assert "must stand alone" in sent.event.warnings[0]


def test_converse_gets_no_note_beside_a_pending_call_either():
    def add_server_call(body):
        call = {"toolUseId": SERVER, "name": "search", "input": {}, "type": "server_tool_use"}
        for message in body["messages"][1:2]:
            message["content"].insert(0, {"toolUse": call})

    driver = Driver("converse", edit=add_server_call)
    first = driver.send(at_minute(0, WORDY), reply_to(WORDY, busy(WORDY, 1)))
    second = driver.send(at_minute(1, busy(WORDY, 1)))
    assert second.extends(first)
    assert second.blocks[-1].kind == "result"
