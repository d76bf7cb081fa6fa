"""When the check fails, a step raises, or the provider refuses what pxcache did."""

from dataclasses import replace

import pytest

from pxcache_core.steps.options import Options
from pxcache_core.steps.step import Step
from pxcache_core.store.records import ANSWERED, Form, Pointer
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import BOUND, DAY, Driver
from tests.fakes.follower import expanded
from tests.fakes.script import Status
from tests.fakes.work import START, WORDY, busy, log, long_talk, passes, read, run, source

FILE, LONG = source("a.py"), passes(1)
TWICE = read(read(WORDY, "a.py", FILE), "a.py", FILE)
BUILT = run(TWICE, "make", LONG)


def at(talk, minute):
    return replace(talk, system=f"{WORDY.system}\nThe time is 10:{minute:02}.")


def broken(*_, **__):
    raise RuntimeError("a secret from the prompt")


def refused(driver, talk, status=400):
    """What is sent in place of `talk`, if anything."""
    return driver.engine.retract(driver.send(talk, Status(status)).exchange, status)


@pytest.mark.parametrize(
    ("step", "warning"),
    [
        (broken, "a step raised RuntimeError"),
        (lambda *_: Form(("budget",), text=" "), "the check failed (a result has lost its text)"),
        (
            lambda *_: Form(("repeats",), text="See above.", pointers=(Pointer(b"nowhere"),)),
            "the check failed (a pointer's target is not there as text)",
        ),
    ],
)
def test_a_faulty_step_costs_neither_the_request_nor_the_cache(step, warning):
    driver = Driver(model=BOUND)
    before = driver.play(at(TWICE, 0))[-1]
    talk = run(TWICE, "make", LONG, thinking="Build it.")
    driver.settings.block_steps.append((Step("faulty", Options, step), None))
    sent = driver.send(at(talk, 1))
    driver.configure("balanced")
    assert sent.results[-1] == LONG
    assert sent.seen.usage.read == before.seen.usage.total
    assert sent.event.warnings == [f"{warning}, so new blocks went as they came"]
    assert driver.send(at(busy(talk, 1, thinks=True), 2)).extends(sent)


@pytest.mark.parametrize(
    ("culprit", "steps"), [("steps.breakpoints.place", ["repair"]), ("steps.repair.note_on", ["breakpoints"])]
)
def test_a_fault_in_a_step_that_runs_on_every_request_drops_only_that_one(monkeypatch, culprit, steps):
    driver = Driver()
    before = driver.play(at(TWICE, 0))[-1]
    monkeypatch.setattr(f"pxcache_core.{culprit}", broken)
    sent = driver.send(at(BUILT, 1))
    assert sent.results == [*before.results, LONG]
    assert sent.event.steps == steps


def test_a_panic_in_the_tokenizer_changes_nothing(monkeypatch):
    panics = []

    def panic():
        panics.append(True)
        raise BaseException("PanicException")

    monkeypatch.setattr("pxcache_core.costs.tokens.vocabulary", panic)
    sent = Driver(profile="max").send(run(WORDY, "make", log("panic", 200)))
    assert panics
    assert "image" in sent.event.steps
    assert sent.event.warnings == []


def test_a_fault_of_the_clients_own_does_not_fail_the_check():
    exchange = Driver().prepare(TWICE.assistant("Done.").user(" "))
    assert exchange.changed
    assert exchange.warnings == []


@pytest.mark.parametrize("wire_format", FORMATS)
def test_after_a_refusal_the_new_forms_go_and_never_return(wire_format):
    driver = Driver(wire_format, "lossless", budget=True)
    before = driver.play(TWICE)[-1]
    again = driver.deliver(refused(driver, BUILT))
    assert again.results == [*before.results, LONG]
    steps = "breakpoints, budget" if wire_format == "anthropic" else "budget"
    assert again.event.warnings == [f"the provider refused a request after new {steps}; it was sent again without"]
    assert driver.engine.retract(again.exchange, 400) is None
    driver.restart()
    assert driver.send(BUILT).seen.raw == again.seen.raw
    later = driver.play(read(run(busy(BUILT, 2), "make all", log(2, 300)), "a.py", FILE))[-1]
    assert later.extends(again)
    assert later.results[-2] == log(2, 300)
    assert later.results[-1].startswith("[pxcache: this result is identical")


def test_pointers_count_the_lines_that_went_after_a_retraction():
    driver, tail = Driver(profile="lossless", budget=True), "\n".join(LONG.split("\n")[-40:])
    driver.play(TWICE)
    driver.deliver(refused(driver, BUILT))
    sent = driver.send(run(BUILT, "make tail", tail))
    assert sent.results[-1] != tail
    assert expanded(sent.blocks)[-1] == tail


@pytest.mark.parametrize("status", [200, 401, 403, 404, 429, 500, 529])
def test_other_statuses_are_not_ours(status):
    driver = Driver()
    driver.play(TWICE)
    assert driver.engine.retract(driver.send(BUILT, Status(500)).exchange, status) is None


def test_a_refusal_is_not_ours_if_nothing_was_new():
    driver = Driver(markers=True)
    driver.play(TWICE)
    assert refused(driver, busy(TWICE, 1)) is None
    assert refused(driver, TWICE) is None


def test_a_refusal_that_stands_without_our_forms_teaches_nothing():
    driver = Driver(profile="lossless", budget=True)
    driver.play(TWICE)
    driver.deliver(refused(driver, BUILT), Status(400))
    driver.send(BUILT.user("Try again."))
    assert "budget" in driver.send(run(BUILT.user("Try again."), "make all", log(2, 300))).event.steps


@pytest.mark.parametrize("next_request", [at(BUILT, 2), at(BUILT.user("Still there?"), 1)], ids=["retry", "typed"])
def test_forms_of_a_request_that_was_never_answered_are_still_new(next_request):
    driver = Driver()
    driver.play(at(read(WORDY, "a.py", FILE), 0))
    before = driver.send(at(TWICE, 1))
    assert driver.send(at(BUILT, 1), Status(529)).results[-1] != LONG
    again = driver.deliver(refused(driver, next_request))
    assert again.extends(before)
    assert again.results[-1] == LONG


def test_forms_that_a_rival_got_through_with_stay():
    driver = Driver()
    driver.play(at(TWICE, 0))
    waiting = driver.prepare(at(BUILT, 0))
    rival = driver.send(at(BUILT, 1))
    assert driver.deliver(driver.engine.retract(waiting, 400)).results == rival.results
    assert driver.send(at(BUILT, 1)).blocks == rival.blocks


def test_a_refused_epoch_is_undone():
    driver, talk = Driver(mask_window=3, expected_turns=1), busy(long_talk(), 1)
    before = driver.play(long_talk())[-1]
    driver.clock.advance(DAY)
    with_epoch = driver.send(talk, Status(400))
    assert not with_epoch.extends(before)
    again = driver.deliver(driver.engine.retract(with_epoch.exchange, 400))
    assert again.extends(before)
    driver.clock.advance(DAY)
    assert driver.send(busy(talk, 1)).extends(again)


def test_a_bare_429_is_ours_only_after_the_system_prompt_was_reshaped():
    driver = Driver(profile="max")
    assert driver.deliver(refused(driver, WORDY, 429)).untouched
    assert not driver.send(run(WORDY, "make", LONG)).pictures
    driver = Driver(profile="max")
    driver.send(START)
    assert refused(driver, run(START, "make", LONG), 429) is None


@pytest.mark.parametrize("faulty", ["conversation.replies.mark_scopes", "diagnostics.diagnoser.Diagnoser.diagnose"])
def test_the_ledger_hears_of_a_reply_even_if_accounting_for_it_fails(monkeypatch, faulty):
    driver = Driver()
    exchange = driver.prepare(long_talk(1))
    monkeypatch.setattr(f"pxcache_core.{faulty}", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        driver.deliver(exchange)
    assert driver.ledger.read(list(ANSWERED.record(exchange.match.key, True)))
