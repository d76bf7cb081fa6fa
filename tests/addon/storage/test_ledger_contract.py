"""What every ledger does: in memory, in SQLite and in PostgreSQL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from pxcache_addon.storage.postgres.ledger import PostgresLedger
from pxcache_addon.storage.pruning import LedgerStats
from pxcache_addon.storage.sqlite import SqliteLedger
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.storage.waiting import waiting_at_most
from pxcache_core.store.ledger import MemoryLedger
from tests.fakes.script import PATIENCE

DAY = 86_400
lasting = pytest.mark.parametrize("connect", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def connect(request, tmp_path, clock):
    """Returns a function that opens one empty ledger, once for each call, as several proxies would."""
    if request.param == "memory":
        only = MemoryLedger()
        yield lambda: only
        return
    kind, place = SqliteLedger, tmp_path / "ledger"
    if request.param == "postgres":
        kind, place = PostgresLedger, StoreUrl.parse(request.getfixturevalue("store"))
    with ExitStack() as opened, waiting_at_most(PATIENCE):
        yield lambda: opened.enter_context(closing(kind(place, lambda: clock.now)))


@pytest.fixture
def ledger(connect):
    return connect()


def at_once(work, values):
    barrier = threading.Barrier(len(values))

    @waiting_at_most(PATIENCE)
    def run(value):
        barrier.wait()
        return work(value)

    with ThreadPoolExecutor(len(values)) as threads:
        return list(threads.map(run, values))


def test_the_first_writer_wins_and_put_overwrites(ledger, connect):
    assert ledger.add(b"s", {b"a": b"1"})
    assert not ledger.add(b"t", {b"b": b"2", b"a": b"3"})
    assert ledger.read([b"a", b"b"]) == {b"a": b"1"}
    ledger.put(b"t", {b"a": b""})
    assert connect().read([b"a", b"a"]) == {b"a": b""}


def test_any_bytes_and_any_number_of_keys(ledger):
    records = {b"%d" % n: b"v" for n in range(40_000)} | {b"": b"\0", bytes(range(256)): bytes(range(256)) * 20_000}
    assert ledger.add(b"\0'\\", records)
    assert ledger.add(b"", {})
    assert ledger.read(list(records)) == records
    assert ledger.read([]) == {}


def test_of_several_that_start_at_once_one_stores_all_its_records(connect):
    ledgers, keys = [connect() for _ in range(6)], [b"%d" % n for n in range(200)]

    def add(n):
        return ledgers[n].add(bytes([n]), dict.fromkeys(keys[:: 1 if n % 2 else -1], bytes([n])))

    won = at_once(add, range(6))
    assert won.count(True) == 1
    assert ledgers[0].read(keys) == dict.fromkeys(keys, bytes([won.index(True)]))


def test_threads_share_one_ledger(ledger):
    assert sum(at_once(lambda _: sum(ledger.add(b"s", {b"%d" % n: b"v"}) for n in range(30)), range(8))) == 30


@lasting
def test_records_outlast_a_close(ledger):
    ledger.put(b"s", {b"key": b"value"})
    ledger.put(b"t", {})
    ledger.close()
    assert ledger.stats() == LedgerStats(scopes=2, bytes=8)


@lasting
def test_prune_goes_by_last_use_and_spares_scopes_in_use(ledger, clock):
    names = [b"a", b"b", b"c", b"d"]
    for name in reversed(names):
        ledger.put(name, {name: bytes(99)})
    for name, day in zip(names, (1, 20, 38, 39.5), strict=True):
        clock.now = day * DAY
        ledger.add(name, {})
    clock.now = 40 * DAY
    for days, size, dropped, kept in [
        (99, 400, 0, b"abcd"),
        (30, 400, 1, b"bcd"),
        (99, 299, 1, b"cd"),
        (0, 0, 1, b"d"),
    ]:
        assert ledger.prune(days * DAY, size) == dropped
        assert b"".join(sorted(ledger.read(names))) == kept
    assert ledger.add(b"a", {b"a": b"again"})


@lasting
def test_purge_takes_the_scopes_with_a_prefix_or_all(ledger):
    scopes = [b"/\0%1", b"/\0%2", b"/\0x", b"a/\0%", b""]
    for scope in scopes:
        ledger.put(scope, {scope: b"v"})
    ledger.purge(b"/\0%")
    assert set(ledger.read(scopes)) == set(scopes[2:])
    ledger.purge()
    assert (ledger.read(scopes), ledger.stats()) == ({}, LedgerStats(0, 0))
