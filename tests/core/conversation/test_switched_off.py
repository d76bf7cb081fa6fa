"""A request with `x-pxcache: off` goes as the client sent it, unless bound thinking rests on the earlier forms."""

from dataclasses import replace

import pytest

from tests.fakes.conversation import ALL_FORMATS, random_id
from tests.fakes.driver import BOUND, DAY, Driver, reply_to
from tests.fakes.follower import expanded
from tests.fakes.script import Call, Reply
from tests.fakes.work import WORDY, at_minute, busy, log, long_talk, read, run, source

every_format = pytest.mark.parametrize("wire_format", ALL_FORMATS)
LONG, FILE = log(1, 300), source("a.py")
INPUT = run(WORDY, "make", LONG)


def cutting(wire_format="anthropic", **options):
    return Driver(wire_format, "lossless", budget=True, **options)


@every_format
@pytest.mark.parametrize("talk", [WORDY, INPUT], ids=["an opening", "a result"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_fixed_input_goes_as_it_came_with_the_header_and_as_before_without_it(wire_format, talk, restarts):
    driver = Driver(wire_format, "max", context_pack=lambda: "A pack.")
    first = driver.play(talk)[-1]
    assert not first.untouched
    for _ in range(2):
        assert driver.send(talk, bypass=True).untouched
        if restarts:
            driver.restart()
        assert driver.send(talk).blocks == first.blocks


@pytest.mark.parametrize("how", [{"auxiliary": True}, {"path": "/v1/messages/count_tokens"}], ids=["side", "count"])
def test_so_does_a_side_request_or_a_count(how):
    driver = cutting()
    driver.play(INPUT)
    assert driver.prepare(INPUT, **how).changed
    assert not driver.prepare(INPUT, bypass=True, **how).changed


def test_epochs_and_notes_are_left_out_too():
    driver = Driver(profile="max", mask_window=3, expected_turns=1)
    talk = busy(long_talk(), 1)
    driver.play(at_minute(0, long_talk()))
    driver.clock.advance(DAY)
    shortened = driver.send(at_minute(1, talk))
    assert shortened.event.epoch
    assert driver.send(at_minute(1, talk), bypass=True).untouched
    assert driver.send(at_minute(1, talk)).blocks == shortened.blocks


@pytest.mark.parametrize("wire_format", ["anthropic", "converse"])
@pytest.mark.parametrize("restarts", [False, True])
def test_each_reply_is_continued_under_the_forms_that_its_thinking_is_bound_to(wire_format, restarts):
    driver = cutting(wire_format, model=BOUND)
    talk = run(WORDY, "make", LONG, thinking="Build it.")
    driver.send(WORDY, reply_to(WORDY, talk))
    branches = {}
    for is_off in (False, True):
        answered = talk.assistant("Built.", thinking=f"Off: {is_off}").user("Go on.")
        sent = driver.send(talk, reply_to(talk, answered), bypass=is_off)
        driver.request(answered)  # the client now holds the signature
        branches[is_off] = (answered, sent)
        assert sent.untouched is is_off
    for turn in range(3):
        for is_off, (step, before) in branches.items():
            if restarts:
                driver.restart()
            longer = run(step, f"make {turn} {is_off}", "ok")
            sent = driver.send(step, reply_to(step, longer))
            assert sent.extends(before)
            branches[is_off] = (longer, sent)


def test_forms_that_bound_thinking_rests_on_stay():
    driver = cutting(model=BOUND)
    talk = run(INPUT, "make all", log(2, 300), thinking="Once more.")
    before = driver.play(talk)[-1]
    assert before.results[0] != LONG
    assert driver.send(talk, bypass=True).blocks == before.blocks


def test_so_does_the_system_prompt_that_it_is_bound_to():
    driver = cutting(model=BOUND)
    talk = busy(WORDY, 1, thinks=True)
    first = driver.send(replace(WORDY, system="Current time: 10:00"), reply_to(WORDY, talk))
    sent = driver.send(replace(talk, system="Current time: 10:01"), bypass=True)
    assert sent.extends(first)
    assert "[pxcache" not in sent.text


@pytest.mark.parametrize(("profile", "model"), [("observe", BOUND), ("lossless", None)])
def test_observe_repairs_no_clock_unless_bound_thinking_rests_on_an_earlier_repair(profile, model):
    driver = Driver(profile=profile, model=model)
    talk = busy(WORDY, 2, thinks=True)
    for minute, step in enumerate(talk.steps()[:2]):
        own = replace(step, system=f"Current time: 10:0{0 if model else minute}")
        driver.send(own, reply_to(step, talk))
    driver.configure("observe")
    assert "10:02" in str(driver.prepare(replace(talk, system="Current time: 10:02")).value["system"])


def test_no_pointer_counts_the_lines_of_a_cut_that_was_switched_off():
    driver = cutting()
    kept = driver.play(INPUT)[-1].results[0].split("\n")
    tail = "\n".join(line for line in kept if not line.startswith("[pxcache"))
    talk = run(INPUT, "make tail", tail)
    assert driver.send(talk).results[1] != tail
    driver.send(INPUT, reply_to(INPUT, talk), bypass=True)
    sent = driver.send(talk)
    assert sent.results[0] == LONG
    assert expanded(sent.blocks) == [LONG, tail]


def test_a_delta_goes_as_it_came_and_a_resend_repeats_that():
    driver = cutting("responses")
    earlier = read(read(WORDY, "a.py", FILE), "a.py", FILE)
    talk = run(earlier, "make", LONG)
    previous = driver.send(earlier, reply_to(earlier, talk)).seen.response["id"]
    other_reply = Reply(calls=(Call(random_id("other"), "Bash", {}),))
    assert not driver.send(talk, other_reply, previous_response_id=previous).untouched
    off = driver.send(talk, reply_to(talk, busy(talk, 1)), previous_response_id=previous, bypass=True)
    assert off.untouched
    assert driver.send(busy(talk, 1)).extends(off)
