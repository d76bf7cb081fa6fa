"""A request makes few trips to the ledger, and never goes by an answer that it knows to be old."""

from collections import Counter

import pytest

from pxcache_core.ledger.session import Memory, Session, Table
from pxcache_core.ledger.store import MemoryLedger
from tests.fakes.driver import Driver
from tests.fakes.work import busy, long_talk

LISTS = Table(b"l", list[int], mutable=True)


class Counting(MemoryLedger):
    def __init__(self):
        super().__init__()
        self.trips = Counter()

    def read(self, keys):
        self.trips["read"] += 1
        return super().read(keys)

    def add(self, scope, records):
        self.trips["write"] += 1
        return super().add(scope, records)


@pytest.fixture
def ledger():
    return Counting()


def store(ledger, key, value):
    """As another process."""
    Session(Memory(ledger)).put(b"scope", LISTS.record(key, value))


def test_an_ordinary_turn_takes_two_reads_and_one_write(ledger):
    driver = Driver(ledger=ledger, markers=True)
    driver.play(long_talk())
    ledger.trips.clear()
    driver.prepare(busy(long_talk(), 1))
    assert ledger.trips == {"read": 2, "write": 1}


def test_an_expected_record_comes_with_the_next_read_and_serves_once(ledger):
    session = Session(Memory(ledger))
    store(ledger, b"a", [1])
    session.expect(LISTS, b"a")
    session.expect(LISTS, b"absent")
    assert [session.get(LISTS, key) for key in (b"other", b"a", b"absent")] == [None, [1], None]
    assert ledger.trips["read"] == 1
    store(ledger, b"a", [2])
    assert session.get(LISTS, b"a") == [2]


@pytest.mark.parametrize("since", ["expected again", "written"])
def test_what_was_read_ahead_gives_way(ledger, since):
    session = Session(Memory(ledger))
    store(ledger, b"a", [1])
    session.expect(LISTS, b"a")
    session.get(LISTS, b"other")
    if since == "written":
        session.put(b"scope", LISTS.record(b"a", [2]))
    else:
        store(ledger, b"a", [2])
        session.expect(LISTS, b"a")
    assert session.get(LISTS, b"a") == [2]


def test_a_record_is_decoded_again_only_once_it_has_changed(ledger):
    session, value = Session(Memory(ledger)), [1]
    session.put(b"scope", LISTS.record(b"a", value))
    assert session.get(LISTS, b"a") is value
    store(ledger, b"a", [2])
    assert session.get(LISTS, b"a") == [2]
