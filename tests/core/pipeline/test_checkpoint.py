"""A request costs work only for what is new."""

import sys

import pytest

from pxcache_core.costs import tokens
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.pipeline import checkpoint
from pxcache_core.prompt.usage import Reply
from tests.fakes.conversation import FORMATS, compact
from tests.fakes.driver import Driver, reply_to
from tests.fakes.work import START, WORDY, busy, read, source

FILE = source("a.py")


def calls_made(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("wire_format", FORMATS)
def test_a_small_turn_takes_as_many_calls_late_as_early(wire_format):
    def calls_at(turns):
        driver = Driver(wire_format, "lossless", markers=True)
        talk = busy(read(read(WORDY, "a.py", FILE), "a.py", FILE), turns, 1)
        for more in range(3):
            driver.send(busy(talk, more, 1), reply_to(busy(talk, more, 1), busy(talk, 3, 1)))
        request = driver.own_request(busy(talk, 3, 1))
        return calls_made(lambda: driver.engine.prepare(request, driver.settings))

    assert calls_at(200) < 1.1 * calls_at(20)


def test_a_request_that_would_take_too_much_memory_is_not_kept(monkeypatch):
    monkeypatch.setattr(checkpoint, "_MOST_WEIGHT", 150_000)
    for rows, is_kept in ((10, True), (1000, False)):
        driver, talk = Driver(), busy(START.tool("Grep", {"rows": [{}] * rows}, "none"), 4, 1)
        first, again = (driver.prepare(talk).prompt.blocks for _ in range(2))
        assert (first[6] is again[6]) == is_kept


PDF = "JVBERi0x" * 250_000
DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}}
ATTACHING = {
    "anthropic": lambda body: body["messages"][0]["content"].append(DOCUMENT),
    "anthropic result": lambda body: body["messages"][2]["content"][0].update(content=[DOCUMENT]),
    "chat": lambda body: body["messages"][1].update(
        content=[{"type": "text", "text": "Read."}, {"type": "file", "file": {"file_data": f"data:a/b;base64,{PDF}"}}]
    ),
    "responses": lambda body: body["input"][0]["content"].append({"type": "input_file", "file_data": PDF}),
    "gemini": lambda body: body["contents"][0]["parts"].append({"inlineData": {"mimeType": "audio/wav", "data": PDF}}),
}


@pytest.mark.parametrize("name", ATTACHING)
def test_an_attachment_is_estimated_as_a_document_and_never_read_as_text(monkeypatch, name):
    driver, counted = Driver(name.split()[0], edit=ATTACHING[name]), []
    monkeypatch.setattr(tokens, "count", lambda text: counted.append(len(text)) or 1)
    exchange = driver.prepare(busy(START, 2))
    event = driver.engine.settle(exchange, Outcome("id", Reply())).event
    assert compact(PDF)[1:-1] in exchange.body
    assert max(counted) < 10_000
    assert exchange.checkpoint.index.chars < 10_000
    assert 10_000 < event.bill.billed_tokens < 100_000
