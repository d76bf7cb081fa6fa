"""A request does not wait for the last reply's accounts, and sends what it would have sent with them."""

from functools import cache

import pytest

from pxcache_core.ledger.interface import MemoryLedger, WouldWait
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.work import WORDY, busy, log, long_talk, read, run, source


def play_like_a_proxy(driver, talk):
    """Settle each reply only once the next request has left. Return the bodies, and which requests were quick."""
    engine, bodies, quick = driver.engine, [], []
    settle_last = None
    for step in talk.steps():
        driver.clock.advance(5)
        request = driver.own_request(step)
        exchange = engine.try_prepare(request, driver.settings)
        quick.append(exchange is not None)
        exchange = exchange or engine.prepare(request, driver.settings)
        if settle_last:
            settle_last()
        seen, outcome = driver.answer(exchange, reply_to(step, talk))
        driver.remember(step, seen)
        bodies.append(seen.raw)
        settle_last = cache(lambda exchange=exchange, outcome=outcome: engine.settle(exchange, outcome))
        engine.record_reply(exchange, outcome, settle_last)
    return bodies, quick


def tell_the_time(body):
    body["system"] = f"Today is 2026-01-01 10:{len(body['messages']) % 60:02}:00\n{WORDY.system}"


@pytest.mark.parametrize(
    ("options", "talk"),
    [
        *(({"wire_format": name, "mask_window": 2, "expected_turns": 100}, long_talk(30)) for name in FORMATS),
        ({"model": BOUND, "edit": tell_the_time}, long_talk(8, 10, thinks=True)),
    ],
    ids=[*FORMATS, "repaired clock"],
)
def test_the_bytes_are_those_of_a_caller_who_settles_at_once(options, talk):
    at_once = Driver(**options).play(talk)
    bodies, _ = play_like_a_proxy(Driver(**options), talk)
    assert any(one.event.epoch or "repair" in one.event.steps for one in at_once)
    assert bodies == [one.seen.raw for one in at_once]


def test_only_the_opening_and_the_requests_that_may_begin_an_epoch_are_slow():
    talk, options = long_talk(60), {"markers": True, "expected_turns": 100}
    epochs = sum(one.event.epoch is not None for one in Driver(**options).play(talk))
    _, quick = play_like_a_proxy(Driver(**options), talk)
    assert epochs
    assert not quick[0]
    assert quick[24:].count(False) <= 2 * epochs < 60 / 4


def test_a_large_new_result_is_not_worked_on_in_a_hurry():
    driver, talk = Driver(), busy(WORDY, 3, 1)
    driver.play(talk)
    request = driver.own_request(run(talk, "make", log("long", 3000)))
    assert driver.engine.try_prepare(request, driver.settings) is None
    assert driver.engine.prepare(request, driver.settings).turn


class Busy(MemoryLedger):
    """Fails every call of one kind while `busy_for` names it."""

    busy_for = ""

    def __getattribute__(self, name):
        if name == object.__getattribute__(self, "busy_for"):
            raise WouldWait("it would have to wait")
        return object.__getattribute__(self, name)


@pytest.mark.parametrize("is_delta", [False, True], ids=["whole", "delta"])
@pytest.mark.parametrize("call", ["read", "add"])
def test_a_ledger_that_is_busy_for_a_moment_is_no_fault(call, is_delta):
    file = source("a.py")
    earlier = busy(read(WORDY, "a.py", file), 2, 1)
    talk = read(earlier, "a.py", file)
    driver = Driver("responses", "lossless", ledger=Busy())
    driver.play(earlier.steps()[-2])
    response = driver.send(earlier, reply_to(earlier, talk)).seen.response["id"]
    request = driver.own_request(talk, **({"previous_response_id": response} if is_delta else {}))
    driver.ledger.busy_for = call
    assert driver.engine.try_prepare(request, driver.settings) is None
    driver.ledger.busy_for = ""
    sent = driver.deliver(driver.engine.prepare(request, driver.settings))
    assert sent.results[-1].startswith("[pxcache")
    assert sent.event.warnings == []
