"""An ordinary turn's diagnosis and markers take as much work late in a conversation as early."""

import sys
from collections import Counter
from dataclasses import replace

import pytest

from pxcache_core.conversation.recurrence import MARKER_STATS, PREVIOUS_REQUESTS, SEEN_PREFIXES, WARMED
from pxcache_core.store.interface import MemoryLedger
from tests.core.diagnostics.talks import RULES, opened, worked
from tests.fakes.driver import Driver

MODULES = ("diagnostics", "costs", "recurrence.py", "branch_store.py", "breakpoints.py", "layers.py")


def lines_run(work):
    """The lines that `work` runs in the modules that diagnose a request or plan its markers."""
    counts = Counter()

    def trace(frame, event, _):
        counts[event] += 1
        return trace

    def enter(frame, *_):
        path = frame.f_code.co_filename.partition("pxcache_core")[2]
        return trace if any(name in path for name in MODULES) else None

    before = sys.gettrace()
    sys.settrace(enter)
    try:
        work()
    finally:
        sys.settrace(before)
    return counts["line"]


@pytest.mark.parametrize(("wire_format", "markers"), [("anthropic", True), ("anthropic", False), ("responses", False)])
def test_a_late_turn_runs_hardly_more_lines_than_an_early_one(wire_format, markers):
    def lines_at(rounds):
        driver = Driver(wire_format, "lossless", markers=markers)
        *earlier, last = worked(opened(), rounds, tokens=10).steps()[-6:]
        for step in earlier:
            driver.send(step)
        return lines_run(lambda: driver.send(last))

    assert 0 < lines_at(403) < 1.15 * lines_at(43)


class ListeningLedger(MemoryLedger):
    def __init__(self):
        super().__init__()
        self.asked = []
        self.written = 0

    def put(self, scope, records):
        self.written += sum(map(len, records.values()))
        return super().put(scope, records)

    def read(self, keys):
        self.asked += keys
        return super().read(keys)


@pytest.mark.parametrize("markers", [True, False])
def test_the_markers_of_an_appended_turn_need_no_read_of_the_ledger(markers):
    driver = Driver(profile="lossless", markers=markers, ledger=ListeningLedger())
    talk = worked(opened(), 4, tokens=10)
    driver.play(talk)
    driver.ledger.asked.clear()
    sent = driver.prepare(worked(talk, tokens=10))

    tables = tuple(table.prefix for table in (MARKER_STATS, PREVIOUS_REQUESTS, SEEN_PREFIXES, WARMED))
    assert [key for key in driver.ledger.asked if key.startswith(tables)] == []
    assert sent.changed is not markers


def test_a_clock_in_the_system_prompt_does_not_have_the_history_stored_again():
    def bytes_at(rounds):
        driver = Driver(profile="observe", markers=True, ledger=ListeningLedger())
        for minute, step in enumerate(worked(opened(), rounds, tokens=10).steps()[-3:]):
            driver.ledger.written = 0
            driver.send(replace(step, system=f"{RULES}\nCurrent time: 2027-01-01T10:0{minute}:00Z"))
        return driver.ledger.written

    assert 0 < bytes_at(403) < 1.15 * bytes_at(43)
