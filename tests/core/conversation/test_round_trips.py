"""A request calls the ledger at most three times before it leaves, whichever proxy served the turns before it."""

from itertools import cycle

import pytest

from pxcache_core.engine import Engine
from pxcache_core.store.interface import MemoryLedger
from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.work import WORDY, long_talk, prose

TURNS = 12


class Counting:
    def __init__(self):
        self._ledger, self.calls = MemoryLedger(), 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self._ledger, name)


def chat():
    talk = WORDY
    for turn in range(TURNS):
        talk = talk.assistant(prose(turn, 2)).user(f"And {turn}?")
    return talk


def tell_the_time(body):
    body["system"] = f"Today is 2026-01-01 10:{len(body['messages']):02}:00\n{WORDY.system}"


def calls_before_sending(driver, step, talk, **how):
    driver.ledger.calls = 0
    exchange, calls = driver.prepare(step, **how), driver.ledger.calls
    sent = driver.deliver(exchange, reply_to(step, talk))
    driver.remember(step, sent.seen)
    return calls, sent


@pytest.mark.parametrize("proxies", [1, 3, TURNS + 1])
@pytest.mark.parametrize(
    ("options", "talk"),
    [
        ({"profile": "max", "model": BOUND}, long_talk(TURNS, 10, thinks=True)),
        ({"mask_window": 2, "expected_turns": 200}, long_talk(TURNS)),
        ({"context_pack": lambda: "The workspace."}, chat()),
        ({"edit": tell_the_time}, long_talk(TURNS, 10)),
    ],
    ids=["pages", "epochs", "short replies", "notes"],
)
def test_whole_requests(options, talk, proxies):
    driver = Driver(ledger=Counting(), **options)
    for step, engine in zip(talk.steps(), cycle([Engine(driver.ledger) for _ in range(proxies)])):
        driver.engine = engine
        assert calls_before_sending(driver, step, talk)[0] <= 3


def test_deltas():
    driver, talk, how = Driver("responses", ledger=Counting()), long_talk(TURNS, 10), {}
    for step in talk.steps():
        calls, sent = calls_before_sending(driver, step, talk, **how)
        assert calls <= 3
        assert (sent.exchange.match.resumed is not None) == bool(how)
        how = {"previous_response_id": sent.seen.response["id"]}
