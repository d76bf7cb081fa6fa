"""The queue of reports: when its thread starts, in which order it works, and that it loses nothing."""

import asyncio
import threading

import pytest
from mitmproxy.test import tflow

from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.reports import Report, Reporter, ReportJob
from pxcache_core.diagnostics.event import Event
from tests.fakes.script import PATIENCE


class Desk:
    """A reporter, and the names of the events that it has made and logged."""

    def __init__(self):
        self.reporter = Reporter(Console())
        self.made = []
        self.logged = []

    def add(self, name, conversation=None, *, after=None, size=0, first=lambda: None):
        def make():
            first()
            self.made.append(name)
            return Report(Event(id=name, time=0, kind="turn", host="example.test"), tflow.tflow())

        job = ReportJob(make, lambda event: self.logged.append(event.id), conversation, size)
        self.reporter.add(job, after)
        return job


@pytest.fixture
def desk():
    return Desk()


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), PATIENCE))


def test_reports_are_made_later_unasked_in_order_and_on_one_other_thread(desk):
    threads = set()
    desk.reporter.listen(lambda _: threads.add(threading.current_thread()))

    async def scenario():
        on_loop = asyncio.Queue()
        desk.reporter.listen_on_loop(on_loop.put_nowait)
        for name in "abc":
            desk.add(name)
        desk.reporter.thread.submit(lambda: None).result()
        assert desk.made == []
        assert [(await on_loop.get()).event.id for _ in "abc"] == ["a", "b", "c"]

    run(scenario)
    assert desk.logged == ["a", "b", "c"]
    assert len(threads - {threading.current_thread()}) == len(threads) == 1


def test_a_worker_makes_its_conversations_reports_once_while_anothers_hangs(desk):
    may_end = threading.Event()

    async def scenario():
        desk.add("slow", "theirs", first=lambda: may_end.wait(PATIENCE))
        desk.add("earlier", "mine")
        job = desk.add("needed", "mine")
        desk.reporter.start()
        await asyncio.to_thread(desk.reporter.make_now, job)
        assert (desk.made, desk.logged) == (["earlier", "needed"], [])
        may_end.set()
        await desk.reporter.until_reported()

    run(scenario)
    assert desk.made == ["earlier", "needed", "slow"]
    assert desk.logged == ["slow", "earlier", "needed"]


def test_a_report_waits_for_its_count_only_until_its_conversations_next(desk):
    async def scenario():
        desk.add("counting", "mine", after=asyncio.Event().wait())
        await desk.add("other", "theirs").finished
        assert desk.logged == ["other"]
        await desk.add("next", "mine").finished

    run(scenario)
    assert desk.logged == ["other", "counting", "next"]


def test_a_full_queue_makes_requests_wait_for_it(desk):
    async def scenario():
        desk.add("small")
        await desk.reporter.until_room()
        assert desk.logged == []
        desk.add("huge", size=2**27)
        await desk.reporter.until_room()
        assert desk.logged == ["small", "huge"]

    run(scenario)


def test_closing_loses_nothing_and_a_fault_silences_nobody_else(desk, caplog):
    heard = []
    desk.reporter.listen(lambda _: 1 / 0)
    desk.reporter.listen(lambda report: heard.append(report.event.id))

    async def scenario():
        desk.add("faulty", first=lambda: [][0])
        desk.add("queued")
        desk.add("counting", "mine", after=asyncio.Event().wait())
        desk.reporter.close()
        assert heard == ["queued", "counting"]
        desk.add("late")
        desk.reporter.thread.shutdown()

    run(scenario)
    assert desk.logged == heard == ["queued", "counting", "late"]
    assert caplog.text.count("ZeroDivisionError") == caplog.text.count("IndexError") == 1
