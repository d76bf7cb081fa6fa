from dataclasses import replace

import pytest

from pxcache_addon.reporting.escaping import escape_control, escape_control_lines
from pxcache_addon.reporting.inspection import inspection
from pxcache_addon.reporting.numbers import counted, dollars, percent, roughly, size, tokens
from pxcache_addon.reporting.summary import one_line
from pxcache_core.diagnostics.event import Event, Removed
from tests.fakes.conversation import Tool
from tests.fakes.driver import HOUR, Driver
from tests.fakes.script import Status
from tests.fakes.work import START, busy, passes, run, source

TALK = busy(replace(START, system=source(0, 100)), 2)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (tokens(None), "?"),
        (tokens(-12_500), "-12.5k"),
        (tokens(999_999), "1.00M"),
        (dollars(None), "unknown"),
        (dollars(0.3 - 0.1 - 0.2), "$0.00"),
        (dollars(0.0099), "under $0.01"),
        (dollars(-0.00001), "a loss under $0.01"),
        (dollars(0.01), "$0.01"),
        (dollars(0.4567), "$0.46"),
        (roughly(dollars(-0.25)), "~-$0.25"),
        (roughly(dollars(0.001)), "under $0.01"),
        (dollars(-1234.5), "-$1,234.50"),
        (percent(-0.001), "0%"),
        (size(999_999), "1.0 MB"),
        (counted(2, "miss"), "2 misses"),
        (escape_control("a\x1b[0m\n\u202e\ud83d é"), r"a\x1b[0m\n\u202e\ud83d é"),
        (escape_control_lines("a\tb\r\nc"), "a\tb\\r\nc"),
    ],
)
def test_figures_and_text_are_spelled_plainly(shown, expected):
    assert shown == expected


def test_a_line_gives_usage_saving_and_prefix():
    event = Driver(markers=True).play(run(TALK, "make all", passes("all")))[-1].event
    line = one_line(event)
    assert line.startswith(f"{event.id} claude-fable-5 turn 4 | in ")
    saved = f"saved ~{tokens(event.bill.saved_tokens)} tokens, ${event.bill.saved_usd:.2f}"
    assert f"{saved} [routine log lines left out]" in line
    static = f"tools and system prompt unchanged (hash {event.client.static_sha256[:8]})"
    assert line.endswith(f"{static}, whole request (hash {event.client.full_sha256[:8]}) | extends")


@pytest.mark.parametrize("show", [one_line, inspection])
def test_a_miss_names_its_cause_and_a_tools_name_is_inert(show):
    driver = Driver("chat")
    driver.play(TALK)
    text = show(driver.send(busy(replace(TALK, tools=(Tool("a\x1b[2J", "New."), *TALK.tools)), 1)).event)
    assert "tools added" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("show", [one_line, inspection])
def test_a_request_without_a_bill_says_why_and_claims_no_figure(show):
    rejected = show(Driver().send(TALK, Status(429)).event)
    skipped = show(Event(id="a", time=1e9, kind="skipped", host="h", skipped="too large"))
    assert "rejected 429" in rejected
    assert "too large" in skipped
    assert "$" not in rejected + skipped


def test_an_epoch_is_explained():
    driver = Driver(markers=True)
    driver.play(busy(TALK, 14))
    driver.clock.advance(HOUR)
    event = driver.send(busy(TALK, 15)).event
    assert "because the cache was cold" in inspection(event)
    assert f"{event.epoch.removed.turns_folded} turns summed up" in inspection(event)
    event.removed_in_conversation = Removed(turns_collapsed=2, pages_collapsed=1)
    assert "2 turns sent as images, 1 page of old turns" in inspection(event)
