"""Which requests wait for which. A request that has not left after a few turns of the event loop is held."""

import asyncio
import functools
import time

import pytest

from pxcache_addon.proxy.holds import Holds
from tests.fakes.conversation import Conversation
from tests.fakes.driver import HOUR, Driver
from tests.fakes.habits import document


def on_a_loop(test):
    return functools.wraps(test)(lambda *arguments, **named: asyncio.run(test(*arguments, **named)))


class Batch:
    def __init__(self, wire_format="anthropic", **how):
        self.driver, self.holds, self.waits = Driver(wire_format, "observe", **{"markers": True} | how), Holds(), {}

    def send(self, name, system=None, seconds=HOUR, **how):
        exchange = self.driver.prepare(Conversation(system or document(), ()).user(name), **how)
        self.waits[name] = asyncio.create_task(self.holds.wait(name, exchange, seconds))

    async def left(self):
        for _ in range(5):
            await asyncio.sleep(0)
        return "".join(name for name, wait in self.waits.items() if wait.done())


@pytest.mark.parametrize("target", [{}, {"wire_format": "chat", "model": "gpt-5.5", "markers": False}], ids=str)
@on_a_loop
async def test_the_others_leave_when_the_first_has_begun_to_answer(target):
    batch = Batch(**target)
    for name in "abc":
        batch.send(name)
    assert await batch.left() == "a"
    batch.holds.answered("a")
    assert await batch.left() == "abc"


@on_a_loop
async def test_one_takes_the_place_of_a_request_that_failed():
    batch = Batch()
    for name in "abc":
        batch.send(name)
    await batch.left()
    batch.holds.end("a")
    assert await batch.left() == "ab"


@on_a_loop
async def test_the_wait_is_bounded():
    batch = Batch()
    batch.send("a")
    batch.send("b", seconds=0.01)
    await asyncio.wait_for(batch.waits["b"], 60)
    assert await batch.left() == "ab"


@pytest.mark.parametrize(("idle", "left"), [(0, "abc"), (HOUR, "ab")])
@on_a_loop
async def test_nobody_waits_while_the_entry_is_warm(monkeypatch, idle, left):
    batch, now = Batch(), time.time()
    batch.send("a")
    await batch.left()
    batch.holds.answered("a")
    batch.holds.end("a")
    monkeypatch.setattr(time, "time", lambda: now + idle)
    batch.send("b")
    batch.send("c")
    assert await batch.left() == left


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"tenant": "other"}),
        ({}, {"credential": "other"}),
        ({}, {"model": "claude-sonnet-4-6"}),
        ({}, {"system": document("other")}),
        ({"markers": False}, {}),
        ({}, {"markers": False}),
        ({"system": "Be brief."}, {"system": "Be brief."}),
    ],
    ids=["tenant", "credential", "model", "prefix", "writes nothing", "reads nothing", "short"],
)
@on_a_loop
async def test_nobody_waits_for_an_entry_that_is_of_no_use(first, second):
    batch = Batch()
    batch.send("a", **first)
    batch.send("b", **second)
    assert await batch.left() == "ab"
