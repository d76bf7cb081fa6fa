"""A forecast says what the request itself then does, and leaves no trace."""

from itertools import pairwise

import pytest

from tests.fakes.driver import DAY, Driver, reply_to
from tests.fakes.work import long_talk

OPTIONS = {"mask_window": 2, "expected_turns": 60}


def forecast(driver, talk):
    return driver.engine.why_no_epoch(driver.own_request(talk), driver.settings)


@pytest.mark.parametrize("profile", ["balanced", "max"])
def test_it_foretells_each_turn_that_changes_old_ones_and_alters_no_byte(profile):
    talk, plain, driver = (
        long_talk(24),
        Driver("responses", profile, **OPTIONS),
        Driver("responses", profile, **OPTIONS),
    )
    foretold, sent = [], []
    for step in talk.steps():
        foretold.append(not forecast(driver, step))
        sent.append(driver.send(step, reply_to(step, talk)))
    assert any(foretold)
    assert foretold == [False] + [not later.extends(earlier) for earlier, later in pairwise(sent)]
    assert [one.seen.raw for one in sent] == [one.seen.raw for one in plain.play(talk)]


def test_a_cold_cache_is_a_reason_for_an_epoch():
    *earlier, last = long_talk(6).steps()
    driver = Driver("responses", mask_window=2)
    driver.play(earlier[-1])
    assert forecast(driver, last)
    driver.clock.advance(2 * DAY)
    assert forecast(driver, last) == ""
    assert driver.send(last).event.epoch.trigger == "cold"


def test_a_conversation_that_was_never_seen_is_not_taken_for_a_cold_one():
    assert forecast(Driver("responses", **OPTIONS), long_talk(12)) == "the state of the cache is unknown"
