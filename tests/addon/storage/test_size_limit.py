"""Many calls with one long head take little room, and the ledger's size limit holds however recent they are."""

import gzip
import json
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest

from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_addon.storage.postgres.ledger import PostgresLedger
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.storage.waiting import waiting_at_most
from pxcache_core import transform
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.prompt.usage import Reply
from tests.fakes.conversation import TOOLS, Conversation
from tests.fakes.driver import BOUND, DAY, HOUR, Driver, reply_to
from tests.fakes.script import PATIENCE
from tests.fakes.work import WORDY, busy, log, prose

LONG = prose("manual", 1400)  # 98 kB
CALLS = 20
MONTH = 30 * DAY


@pytest.fixture(params=["sqlite", "postgres"])
def driver_of(request, tmp_path):
    """`driver_of(...)` is a Driver on a ledger that keeps its time."""
    kind, place = SqliteLedger, tmp_path / "ledger"
    if request.param == "postgres":
        kind, place = PostgresLedger, StoreUrl.parse(request.getfixturevalue("store"))

    def make(*arguments, **options):
        ledger = opened.enter_context(closing(kind(place, lambda: driver.clock())))
        driver = Driver(*arguments, ledger=ledger, **options)
        return driver

    with ExitStack() as opened, waiting_at_most(10 * PATIENCE):
        yield make


def one_shot(number, **head):
    return replace(Conversation(), **head).user(f"Question {number}?")


def flood(driver, calls=CALLS):
    """One-shot calls that have nothing in common."""
    for number in range(calls):
        driver.send(one_shot(number, system=log(number, 400)))


@pytest.mark.parametrize(
    ("wire_format", "profile", "head"),
    [
        ("anthropic", "balanced", lambda _: {"system": LONG}),
        ("anthropic", "max", lambda _: {"system": LONG}),
        ("chat", "balanced", lambda number: {"system": f"It is 10:{number:02}.\n{LONG}\nRequest {number}."}),
        ("gemini", "observe", lambda n: {"system": f"User {n}", "tools": (replace(TOOLS[0], description=LONG),)}),
    ],
    ids=["the same", "drawn", "with a clock", "in a tool"],
)
def test_a_long_head_is_not_stored_again_for_each_call(driver_of, wire_format, profile, head):
    driver = driver_of(wire_format, profile)
    driver.send(one_shot("first", **head(0)))
    first = driver.ledger.stats().bytes
    for number in range(1, CALLS):
        driver.send(one_shot(number, **head(number)))
    changes = head(0) != head(1)
    assert (driver.ledger.stats().bytes - first) / CALLS < len(LONG) * (0.3 if changes else 0.1)


def test_one_shot_calls_give_way_and_a_conversation_goes_on_byte_for_byte(driver_of):
    driver = driver_of("anthropic", "max", model=BOUND, markers=True)
    talk = busy(WORDY, 3, thinks=True)
    before = driver.play(talk)[-1]
    assert not before.untouched
    driver.clock.advance(3 * HOUR)
    limit, shortages = 3 * driver.ledger.stats().bytes, []
    for number in range(CALLS):
        driver.send(replace(WORDY, turns=()).user(f"Question {number}?"))  # with the conversation's own head
    flood(driver, 2 * CALLS)
    assert driver.ledger.stats().bytes > limit
    assert driver.ledger.prune(MONTH, limit, lambda: shortages.append(True)) > CALLS
    assert driver.ledger.stats().bytes <= limit
    assert shortages == []
    driver.restart()
    driver.configure("observe")
    assert driver.send(busy(talk, 1, thinks=True)).extends(before)


def test_calls_that_the_provider_turned_down_give_way_too(driver_of):
    driver = driver_of()
    for number in range(CALLS):
        exchange = driver.prepare(one_shot(number, system=log(number, 400)))
        driver.engine.settle(exchange, Outcome(f"event-{number}", Reply(), 429))
    driver.ledger.prune(MONTH, 100_000)
    assert 0 < driver.ledger.stats().bytes <= 100_000


def test_calls_after_the_same_examples_give_way_each_time(driver_of):
    driver, examples = driver_of("chat"), Conversation()
    for number in range(10):
        examples = examples.user(f"Example {number}?").assistant("Yes.")
    for round_ in range(2):
        for number in range(CALLS):
            driver.send(replace(examples, system=log((round_, number), 400)).user(f"Question {number}?"))
        driver.ledger.prune(MONTH, 100_000)
        assert driver.ledger.stats().bytes <= 100_000


@pytest.mark.parametrize("place", [0, 1, 2], ids=["the first", "the second", "a later one"])
def test_calls_that_open_like_a_conversation_give_way_under_their_own_heads(driver_of, place):
    driver = driver_of("anthropic", "max", model=BOUND, markers=True)
    for number in range(place):
        driver.send(replace(WORDY, system=f"Rule {number}."))
    talk = busy(WORDY, 3, thinks=True)
    before = [driver.send(step, reply_to(step, talk)) for step in talk.steps()][-1]
    assert WORDY.system not in before.text  # so only its stored head gives these bytes again
    limit = 2 * driver.ledger.stats().bytes
    shortages = []
    driver.configure("balanced")
    for number in range(2 * CALLS):
        driver.send(replace(WORDY, system=log(number, 400)))
    assert driver.ledger.stats().bytes > 2 * limit
    driver.ledger.prune(MONTH, limit, lambda: shortages.append(True))
    assert driver.ledger.stats().bytes <= limit
    assert shortages == []
    driver.restart()
    driver.configure("observe")
    assert driver.send(busy(talk, 1, thinks=True)).extends(before)


def test_a_conversation_in_use_stays_above_the_limit_and_an_idle_one_goes(driver_of):
    driver = driver_of("anthropic", "max", markers=True)
    talks = [busy(replace(WORDY, turns=()).user(task), 2) for task in ("Idle.", "In use.")]
    idle = driver.play(talks[0])[-1]
    driver.clock.advance(3 * HOUR)
    in_use = driver.play(talks[1])[-1]
    driver.clock.advance(HOUR - 60)
    shortages = []
    driver.ledger.prune(MONTH, 1000, lambda: shortages.append(True))
    assert shortages == [True]
    driver.restart()
    driver.configure("observe")
    assert not driver.send(busy(talks[0], 1)).extends(idle)
    assert driver.send(busy(talks[1], 1)).extends(in_use)


def test_a_recent_scope_of_no_conversation_stays(driver_of):
    driver = driver_of()
    driver.ledger.put(b"the day's spending", {b"spent": b"20"})
    flood(driver)
    driver.ledger.prune(0, 0)
    assert driver.ledger.read([b"spent"]) == {b"spent": b"20"}


def test_the_released_tables_in_postgresql_still_give_their_forms(postgres, store, first_ledger_tables, tmp_path):
    sample, path = Path(__file__).parents[2] / "samples" / "ledger-v2", tmp_path / "ledger"
    path.write_bytes(gzip.decompress((sample / "ledger.sqlite3.gz").read_bytes()))
    url = StoreUrl.parse(store)
    with closing(sqlite3.connect(path)) as source, postgres.connect(store) as db:
        scopes = source.execute("SELECT id, name, used FROM scopes").fetchall()
        db.cursor().executemany("INSERT INTO scopes OVERRIDING SYSTEM VALUE VALUES (%s + 1000, %s, %s)", scopes)
        records = source.execute("SELECT key, scope, value FROM records").fetchall()
        db.cursor().executemany("INSERT INTO records VALUES (%s, %s + 1000, %s)", records)
    with closing(PostgresLedger(url)) as ledger, closing(SqliteLedger(path)) as same, waiting_at_most(10 * PATIENCE):
        assert ledger.restore(same.dump()) == (0, 0)
        for case in json.loads(gzip.decompress((sample / "requests.json.gz").read_bytes())):
            sent = transform(case["body"], ledger, now=10**6, url=case["url"], profile="observe")
            assert (sha256(sent.body).hexdigest(), sent.warnings) == (case["sent_sha256"], [])


def test_a_copy_into_postgresql_shares_the_head_there_too(store, tmp_path):
    with closing(SqliteLedger(tmp_path / "ledger")) as source, closing(PostgresLedger(StoreUrl.parse(store))) as copy:
        driver = Driver(ledger=source)
        for number in range(CALLS):
            driver.send(one_shot(number, system=LONG))
        records = {key: value for _, _, key, value in source.dump()}
        assert copy.restore(source.dump()) == (len(records), 0)
        with waiting_at_most(PATIENCE):
            assert copy.read(list(records)) == records
        assert copy.stats().bytes <= source.stats().bytes < 3 * len(LONG)
