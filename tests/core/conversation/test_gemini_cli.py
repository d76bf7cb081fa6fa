"""What Gemini CLI does to its own history, and what follows from it."""

from dataclasses import replace

from pxcache_core.diagnostics.causes import Cause
from tests.fakes.conversation import Assistant
from tests.fakes.driver import DAY, Driver
from tests.fakes.work import WORDY, busy

TALK = busy(replace(WORDY, system=WORDY.system * 2), 12, 40)


def resumed(talk):
    unsigned = "skip_thought_signature_validator"
    turns = (replace(turn, signature=unsigned) if isinstance(turn, Assistant) else turn for turn in talk.turns)
    return replace(talk, turns=tuple(turns))


def masking():
    driver = Driver("gemini", "lossless", mask=True, mask_window=3, expected_turns=1)
    driver.play(TALK)
    return driver


def test_signatures_dropped_on_resume_are_the_clients_edit():
    driver = Driver("gemini", "observe")
    driver.play(TALK)
    event = driver.send(busy(resumed(TALK), 1)).event
    assert (event.miss.cause, event.divergence.section, event.divergence.index) == (Cause.HISTORY_EDITED, "messages", 1)


def test_the_epoch_comes_with_the_resume_that_loses_the_cache_and_not_after_it():
    driver, talk = masking(), busy(resumed(TALK), 1)
    first, second = driver.send(talk), driver.send(busy(talk, 1))
    assert first.event.epoch
    assert second.extends(first)


def test_one_eviction_does_not_make_a_cache_that_reports_no_writes_count_as_cold():
    driver, talk = masking(), busy(TALK, 1)
    other = driver.request(replace(TALK, turns=()).user("Another task."))
    driver.clock.advance(DAY)  # for the provider alone, which then holds only the head that the tasks share
    driver.judge.ask(other.path, other.raw)
    driver.clock.advance(-DAY)
    evicted, following = driver.send(talk), driver.send(busy(talk, 1))
    assert evicted.event.miss.cause is Cause.UNEXPLAINED
    assert following.extends(evicted)
