"""A request does not wait for the last reply's accounts, and sends what it would have sent with them."""

import math
from functools import cache
from itertools import count

import pytest

from pxcache_core.store.interface import MemoryLedger, WouldWait
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.script import Status
from tests.fakes.work import WORDY, at_minute, busy, log, long_talk, passes, read, run, source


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
    """Is busy for one call, after it has answered `free_calls` others."""

    free_calls = math.inf

    def __getattribute__(self, name):
        if name in ("read", "add", "put"):
            self.free_calls -= 1
            if self.free_calls == -1:
                raise WouldWait
        return super().__getattribute__(name)


FILE = source("a.py")
EARLIER = busy(read(WORDY, "a.py", FILE), 2, 1)
REREAD = read(EARLIER, "a.py", FILE)
INLINE = EARLIER.assistant("```bash\nmake\n```").user(f"<returncode>0</returncode>\n{passes(1)}")


def whole_request(driver):
    driver.play(REREAD.steps()[-2])
    return driver.own_request(REREAD)


def delta(driver, talk=REREAD):
    driver.play(EARLIER.steps()[-2])
    response = driver.send(EARLIER, reply_to(EARLIER, talk)).seen.response["id"]
    return driver.own_request(talk, previous_response_id=response, can_resend=True)


def delta_with_the_output_of_an_inline_command(driver):
    return delta(driver, INLINE)


def second_try_under_a_later_clock(driver):
    driver.send(at_minute(0, EARLIER), reply_to(EARLIER, REREAD))
    driver.send(at_minute(0, REREAD), Status(529))
    return driver.own_request(at_minute(1, REREAD))


@pytest.mark.parametrize(
    "lead_up", [whole_request, delta, delta_with_the_output_of_an_inline_command, second_try_under_a_later_clock]
)
def test_a_ledger_that_is_busy_for_any_one_call_changes_nothing(lead_up):
    results = []
    for free_calls in count():
        driver = Driver("responses", ledger=Busy(), mask=False)
        request = lead_up(driver)
        driver.ledger.free_calls = free_calls
        quick = driver.engine.try_prepare(request, driver.settings)
        driver.ledger.free_calls = math.inf
        sent = driver.deliver(quick or driver.engine.prepare(request, driver.settings))
        results.append((sent.seen.raw, sent.event.steps, sent.event.warnings))
        if quick:
            break
    assert free_calls >= 2
    assert "[pxcache" in sent.text
    assert results == [(sent.seen.raw, sent.event.steps, [])] * len(results)
