"""The first-seen system prompt goes out while the ledger is away, since the cache and bound thinking rest on it."""

from dataclasses import replace
from itertools import pairwise

import pytest

from tests.core.conversation.test_faults import Flaky
from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.work import WORDY, busy


@pytest.mark.parametrize("failing", [("write",), ("read", "write")])
@pytest.mark.parametrize("model", [None, BOUND])
@pytest.mark.parametrize("before", [0, 1, 2])
def test_a_repaired_clock_stays_during_a_fault_and_is_told_after_it(failing, model, before):
    driver = Driver(profile="lossless", ledger=Flaky(), model=model)
    talk = busy(WORDY, before + 3, thinks=True)
    sent = []
    for minute, step in enumerate(talk.steps()):
        driver.ledger.failing = failing if before <= minute < before + 3 else ()
        own = replace(step, system=f"{WORDY.system}\nCurrent time: 10:{minute:02}")
        if minute:
            assert driver.count(own).extends(sent[-1])
        sent.append(driver.send(own, reply_to(step, talk)))
    assert all(later.extends(earlier) for earlier, later in pairwise(sent))
    assert f"10:{minute:02}" in sent[-1].blocks[-1].text
    driver.restart()
    assert driver.send(own).blocks == sent[-1].blocks
