"""Traffic flows whatever happens to the ledger, and no form goes out that could not be stored."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_core.store.interface import LedgerError, MemoryLedger
from tests.fakes.driver import BOUND, DAY, Driver
from tests.fakes.script import Status
from tests.fakes.work import START, WORDY, busy, log, numbered, passes, read, run, source

FILE = source("a.py")
TWICE = read(read(WORDY, "a.py", FILE), "a.py", FILE)
LONGER = read(busy(TWICE, 2), "a.py", FILE)


class Flaky(MemoryLedger):
    failing = ()
    then_failing = ()
    before_add = None

    def _try(self, call):
        if call in self.failing:
            raise LedgerError("The ledger is away")

    def read(self, keys):
        self._try("read")
        return super().read(keys)

    def add(self, scope, records):
        self._try("write")
        interruption, self.before_add = self.before_add, None
        if interruption:
            interruption()
        stored = super().add(scope, records)
        if "acknowledge" in self.failing:
            self.failing = self.then_failing
            raise LedgerError("The ledger timed out")
        return stored

    def put(self, scope, records):
        self._try("write")
        super().put(scope, records)


@pytest.fixture
def driver():
    return Driver(profile="lossless", ledger=Flaky())


@pytest.mark.parametrize("failing", [("write",), ("read", "write")])
def test_old_blocks_go_as_before_and_new_ones_as_they_came(driver, failing):
    before = driver.play(TWICE)[-1]
    driver.ledger.failing = failing
    sent = driver.play(LONGER)[-1]
    assert sent.extends(before)
    assert sent.results[-1] == numbered(FILE)
    assert sent.seen.usage.read > 0
    assert sent.event.warnings == ["The ledger is away; new blocks go as they came"]


@pytest.mark.parametrize("failing", [("write",), ("read", "write")])
def test_what_went_during_a_fault_is_stored_once_the_ledger_is_back(driver, failing):
    driver.play(TWICE)
    driver.ledger.failing = failing
    during = driver.play(LONGER)[-1]
    driver.ledger.failing = ()
    assert driver.send(busy(LONGER, 1)).event.warnings == []
    driver.restart()
    assert driver.send(busy(LONGER, 2)).extends(during)


def test_without_the_ledger_or_a_copy_the_original_goes_with_a_warning(driver):
    driver.markers = True
    driver.play(TWICE)
    driver.restart()
    driver.ledger.failing = ("read", "write")
    sent = driver.send(busy(TWICE, 1))
    assert sent.untouched
    assert "the cache and any bound thinking are lost" in sent.event.warnings[-1]


def test_bound_thinking_holds_again_when_the_ledger_returns(driver):
    driver.model, talk = BOUND, busy(TWICE, 1, thinks=True)
    driver.play(TWICE)
    driver.restart()
    driver.ledger.failing = ("read", "write")
    lost = driver.prepare(talk)
    assert "bound to a different conversation" in driver.judge.ask("/v1/messages", lost.body).refusal
    assert not driver.engine.retract(lost, 400).changed
    driver.ledger.failing = ()
    assert driver.send(talk).seen.status == 200


def test_where_the_copy_and_the_ledger_disagree_the_ledger_wins(driver):
    driver.play(read(WORDY, "a.py", FILE))
    driver.ledger.failing = ("write",)
    driver.play(TWICE)
    driver.ledger.failing = ()
    other = Driver(profile="lossless", ledger=driver.ledger)
    theirs = other.send(TWICE)
    ours = driver.send(LONGER)
    assert ours.extends(theirs)
    driver.restart()
    assert driver.send(LONGER).blocks == ours.blocks


@pytest.mark.parametrize("then_failing", [(), ("read",), ("read", "write")])
def test_a_write_that_commits_and_then_times_out_leaves_stored_what_was_sent(driver, then_failing):
    driver.play(read(WORDY, "a.py", FILE))
    driver.ledger.failing, driver.ledger.then_failing = ("acknowledge",), then_failing
    sent = driver.send(TWICE)
    assert (sent.results[-1] == numbered(FILE)) is bool(then_failing)
    driver.ledger.failing = ("write",)
    assert driver.send(TWICE).blocks == sent.blocks
    driver.ledger.failing = ()
    driver.send(START)
    assert Driver(ledger=driver.ledger).send(busy(TWICE, 1)).extends(sent)


@pytest.mark.parametrize("minute", [0, 1], ids=["same head", "rival"])
@pytest.mark.parametrize("turns", [0, 4], ids=["newest turn", "first met long after"])
def test_a_form_that_one_proxy_retracts_is_gone_for_another(driver, minute, turns):
    talk = busy(TWICE, turns)
    other = Driver(profile="lossless", ledger=driver.ledger)
    assert other.send(talk, Status(529)).results[1] != numbered(FILE)
    refused = driver.send(replace(talk, system=talk.system + " " * minute), Status(400))
    driver.engine.retract(refused.exchange, 400)
    assert other.send(talk, Status(529)).results[1] == other.send(busy(talk, 1)).results[1] == numbered(FILE)


def test_a_retraction_during_a_fault_is_stored_later(driver):
    refused = driver.send(TWICE, Status(400))
    driver.ledger.failing = ("write",)
    again = driver.deliver(driver.engine.retract(refused.exchange, 400))
    driver.ledger.failing = ()
    driver.send(busy(TWICE, 1))
    driver.restart()
    assert driver.send(busy(TWICE, 2)).extends(again)


@pytest.mark.parametrize("damage", [b"", b"\xc1", b"\x81\xa4text\xa1\xff", b"\x81\xa5steps\x91\x07"])
def test_a_damaged_record_costs_only_itself(driver, damage):
    before = driver.play(TWICE)
    driver.ledger.put(b"", {b"f" + before[0].exchange.match.chain.tip: damage})
    driver.restart()
    sent = driver.send(busy(TWICE, 1))
    assert sent.extends(before[-1])
    assert "damaged record" in sent.event.warnings[0]


@pytest.mark.parametrize(
    ("statement", "cause"), [("BEGIN IMMEDIATE", "is locked"), ("PRAGMA user_version = 99", "from a newer pxcache")]
)
def test_a_real_file_that_cannot_be_written(tmp_path, statement, cause):
    with closing(SqliteLedger(tmp_path / "ledger")) as ledger:
        driver = Driver(profile="lossless", ledger=ledger)
        before = driver.play(TWICE)[-1]
        with closing(sqlite3.connect(ledger.path, isolation_level=None)) as other:
            other.execute(statement)
            sent = driver.send(LONGER)
    assert sent.extends(before)
    assert sent.results[-1] == numbered(FILE)
    assert [cause in warning for warning in sent.event.warnings] == [True]


def test_pruning_spares_all_of_a_conversation_in_use(tmp_path):
    driver, idle = Driver(profile="lossless"), read(read(START, "b.py", FILE), "b.py", FILE)
    with closing(SqliteLedger(tmp_path / "ledger", driver.clock)) as driver.ledger:
        driver.restart()
        driver.play(idle)
        driver.play(busy(TWICE, 20, 1))
        driver.clock.advance(40 * DAY)
        before = driver.send(busy(TWICE, 21, 1))
        assert driver.ledger.prune(30 * DAY, 0)
        driver.configure("observe")
        driver.restart()
        assert driver.send(busy(TWICE, 22, 1)).extends(before)
        assert driver.send(idle).untouched


def test_the_loser_of_a_race_sends_the_winners_form(driver):
    talk, winner, won = run(START, "make", log(1, 300)), Driver(profile="max", ledger=driver.ledger), []
    driver.ledger.before_add = lambda: won.append(winner.send(talk))
    sent = driver.send(busy(talk, 1))
    assert won[0].pictures
    assert sent.extends(won[0])
    assert sent.event.warnings == []


@pytest.mark.parametrize("shared_engine", [False, True], ids=["processes", "threads"])
def test_all_who_meet_a_new_block_at_once_send_the_same_form(tmp_path, shared_engine):
    ledgers = [SqliteLedger(tmp_path / "ledger") for _ in range(4)]
    profiles = ("observe", "lossless", "balanced", "max")
    drivers = [Driver(profile=name, ledger=own, mask_window=99) for name, own in zip(profiles, ledgers, strict=True)]
    for driver in drivers if shared_engine else ():
        driver.engine = drivers[0].engine
    barrier, talk = threading.Barrier(4), busy(run(LONGER, "pytest -v", passes(1)), 3, 120)

    def work(driver):
        return [driver.send(step).blocks for step in talk.steps() if barrier.wait(60) >= 0]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(work, drivers)
    for ledger in ledgers:
        ledger.close()
    assert others == [first] * 3
