"""What the model would not see: results that a program reads, and pages at a low resolution."""

import json
from dataclasses import replace

import pytest

from tests.fakes.driver import DAY, Driver, reply_to
from tests.fakes.work import START, WORDY, busy, log, prose, read, run, source

ROWS = json.dumps([{"id": at, "line": line} for at, line in enumerate(log("rows", 300).split("\n"))], indent=1)
CALLERS = {
    "anthropic": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"},
    "responses": {"type": "program", "caller_id": "prog_1"},
}


def by_program(body):
    """Make code execution the caller of each call that mentions "scripted"."""
    calls = [part for message in body.get("messages", []) for part in message["content"]] + body.get("input", [])
    for call in calls:
        if "scripted" in str(call.get("input") or call.get("arguments")):
            call["caller"] = CALLERS["anthropic" if "messages" in body else "responses"]


@pytest.mark.parametrize("wire_format", CALLERS)
def test_a_result_that_a_program_reads_goes_untouched_and_uncounted(wire_format):
    talk = run(run(START, "scripted", ROWS), "scripted", ROWS)
    first, _, last = Driver(wire_format, "max", edit=by_program).play(talk)
    assert last.results == [ROWS, ROWS]
    assert [layer.reason for layer in last.event.layers if layer.kind == "result"] == ["read by a program"] * 2
    estimator = last.exchange.context.estimator
    assert sum(estimator.blocks(last.exchange.blocks)) < sum(estimator.blocks(first.exchange.blocks)) + 100


@pytest.mark.parametrize("wire_format", CALLERS)
@pytest.mark.parametrize("commands", [("scripted", "direct"), ("direct", "scripted")])
def test_no_pointer_leads_to_it_or_from_it(wire_format, commands):
    talk = run(run(START, commands[0], log(1)), commands[1], log(1))
    assert Driver(wire_format, "lossless", edit=by_program).play(talk)[-1].results == [log(1)] * 2
    assert Driver(wire_format, "lossless").play(talk)[-1].results != [log(1)] * 2


def test_an_epoch_neither_masks_nor_collapses_it():
    driver, talk = Driver("anthropic", "max", edit=by_program), busy(run(WORDY, "scripted", ROWS), 10)
    driver.play(talk)
    driver.clock.advance(DAY)
    [sent] = driver.play(busy(talk, 1))
    assert sent.event.epoch
    assert sent.results[0] == ROWS


def test_a_note_on_the_system_prompt_waits_until_the_model_is_asked_again():
    def at(clock, talk):
        return replace(talk, system=f"{talk.system}\nCurrent time: {clock}")

    driver, scripted = Driver("anthropic", "lossless", edit=by_program), run(WORDY, "scripted", "[]")
    talk = run(scripted, "ls", "a.py")
    first = driver.send(at("09:00", WORDY), reply_to(WORDY, talk))
    second = driver.send(at("09:05", scripted), reply_to(scripted, talk))
    third = driver.send(at("09:05", talk))
    assert second.body["messages"][-1]["content"] == second.exchange.prompt.body["messages"][-1]["content"]
    assert second.extends(first)
    assert third.extends(second)
    assert "09:05" in third.blocks[-1].text


@pytest.mark.parametrize(
    ("config", "drawn"),
    [
        ({}, True),
        ({"generationConfig": {"mediaResolution": "MEDIA_RESOLUTION_HIGH"}}, True),
        ({"generationConfig": {"mediaResolution": "MEDIA_RESOLUTION_LOW"}}, False),
        ({"generation_config": {"media_resolution": "MEDIA_RESOLUTION_MEDIUM"}}, False),
    ],
)
def test_gemini_gets_pages_only_at_full_resolution(config, drawn):
    sent = Driver("gemini", "max", edit=lambda body: body.update(config)).play(run(START, "./notes", prose(1, 130)))
    assert bool(sent[-1].pictures) is drawn
    assert (sent[-1].results == [prose(1, 130)]) is not drawn


def test_earlier_pages_become_text_when_the_resolution_drops():
    driver, talk = Driver("gemini", "max"), read(START, "a.py", source(1, 200))
    assert driver.play(talk)[-1].pictures
    low = {"generationConfig": {"mediaResolution": "MEDIA_RESOLUTION_LOW"}}
    sent = driver.send(busy(talk, 1), edit=lambda body: body.update(low))
    assert not sent.pictures
    assert source(1, 200).split("\n")[100] in sent.results[0]
