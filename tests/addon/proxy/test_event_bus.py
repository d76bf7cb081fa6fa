import asyncio

import pytest

from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.event_bus import EventBus, Report
from pxcache_core.diagnostics.event import Event
from tests.fakes.script import PATIENCE


@pytest.fixture
def audience():
    return EventBus(Console())


def listen(listeners):
    heard = []
    listeners.append(lambda report: heard.append(report.event.id))
    return heard


def announce(audience, *names):
    for name in names:
        audience.announce(Report(Event(id=name, time=0, kind="turn", host="example.test"), flow=None))


def test_those_who_can_wait_hear_later_in_order_and_unasked(audience):
    urgent, patient = listen(audience.immediate), listen(audience.deferred)

    async def scenario():
        told = asyncio.Event()
        audience.deferred.append(lambda _: told.set())
        announce(audience, "a", "b")
        assert (urgent, patient) == (["a", "b"], [])
        audience.catch_up()
        assert patient == ["a", "b"]
        told.clear()
        announce(audience, "c")
        await asyncio.wait_for(told.wait(), PATIENCE)

    asyncio.run(scenario())
    assert urgent == patient == ["a", "b", "c"]


def test_once_closing_nobody_waits_and_a_faulty_listener_silences_no_other(audience, caplog):
    audience.deferred.append(lambda _: 1 / 0)
    patient = listen(audience.deferred)

    async def scenario():
        announce(audience, "a")
        audience.close()
        announce(audience, "b")
        assert patient == ["a", "b"]

    asyncio.run(scenario())
    assert caplog.text.count("ZeroDivisionError") == 1
