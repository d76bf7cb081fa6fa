"""A request makes few trips to the ledger, and never goes by an answer that it knows to be old."""

from collections import Counter

import pytest

from pxcache_core.store.interface import MemoryLedger
from pxcache_core.store.table import Table
from pxcache_core.store.view import CachedLedger, LedgerView
from tests.fakes.driver import Driver, reply_to
from tests.fakes.work import busy, long_talk

LISTS = Table(b"~", list[int])


class Counting(MemoryLedger):
    def __init__(self):
        super().__init__()
        self.trips, self.bytes_written = Counter(), 0

    def read(self, keys):
        self.trips["read"] += 1
        return super().read(keys)

    def add(self, scope, records):
        self.trips["write"] += 1
        self.bytes_written += sum(map(len, records.values()))
        return super().add(scope, records)

    def put(self, scope, records):
        self.bytes_written += sum(map(len, records.values()))
        super().put(scope, records)


@pytest.fixture
def ledger():
    return Counting()


def store(ledger, key, value):
    """As another process."""
    LedgerView(CachedLedger(ledger)).put(b"scope", LISTS.record(key, value))


def test_an_ordinary_turn_takes_one_read_and_one_write(ledger):
    driver = Driver(ledger=ledger, markers=True)
    driver.play(long_talk(8))
    driver.send(long_talk(), reply_to(long_talk(), busy(long_talk(), 1)))
    ledger.trips.clear()
    driver.prepare(busy(long_talk(), 1))
    assert ledger.trips == {"read": 1, "write": 1}


def test_an_expected_record_comes_with_the_next_read_and_is_read_once(ledger):
    session = LedgerView(CachedLedger(ledger))
    store(ledger, b"a", [1])
    session.expect(LISTS, b"a", b"absent")
    assert [session.get(LISTS, key) for key in (b"other", b"a", b"absent", b"a")] == [None, [1], None, [1]]
    assert ledger.trips["read"] == 1
    session.put(b"scope", LISTS.record(b"a", [2]))
    assert session.get(LISTS, b"a") == [2]


def test_a_record_is_decoded_again_only_once_it_has_changed(ledger):
    cached, value = CachedLedger(ledger), [1]
    LedgerView(cached).put(b"scope", LISTS.record(b"a", value))
    assert LedgerView(cached).get(LISTS, b"a") is value
    store(ledger, b"a", [2])
    assert LedgerView(cached).get(LISTS, b"a") == [2]


def test_what_a_turn_writes_does_not_grow_with_the_conversation(ledger):
    driver, talk, written = Driver(profile="lossless", ledger=ledger, markers=True), long_talk(0), []
    for turns in (100, 200):
        talk = busy(talk, turns, 1)
        driver.send(talk)
        before = ledger.bytes_written
        for more in range(1, 9):
            driver.send(busy(talk, more, 1))
        written.append(ledger.bytes_written - before)
    assert written[1] < 1.4 * written[0]
