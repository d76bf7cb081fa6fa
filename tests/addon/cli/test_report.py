import json
from dataclasses import replace
from datetime import date

import msgspec
import pytest

from pxcache_core.diagnose.event import Event
from tests.fakes.work import START, busy, log, run, source

TALK = busy(run(replace(START, system=source(0, 100)), "make all", log("all", 400)), 3)


@pytest.fixture
def events(agent):
    driver = agent(markers=True, mask=False)
    sent = driver.play(TALK)
    driver.clock.advance(3000)
    sent += driver.play(busy(TALK, 1))
    sent.append(driver.send(busy(replace(TALK, tools=TALK.tools[:3]), 6)))
    return [each.event for each in sent]


def test_the_figures_are_those_of_the_events(pxcache_json, events):
    report, bills = pxcache_json("report"), [event.bill for event in events]
    assert report["requests"] == len(events)
    assert report["saved"]["usd"] == pytest.approx(sum(bill.saved_usd for bill in bills))
    assert report["bill_ratio"] == pytest.approx(
        sum(b.billed_units for b in bills) / sum(b.direct_units for b in bills)
    )
    assert 0 < report["bill_ratio"] < 1
    assert report["by_model"]["claude-fable-5"]["billed"] == report["billed"]
    assert list(report["by_conversation"]) == [events[0].conversation]
    assert date.fromtimestamp(events[0].time).isoformat() in report["by_day"]
    assert list(report["by_cause"]) == ["tools removed", "entry expired"]
    assert [miss["id"] for miss in report["dearest_misses"]] == [events[-1].id, events[-2].id]


def test_the_tables_give_the_saving_each_miss_and_advice(pxcache, events):
    out = pxcache("report").stdout
    assert f"${sum(event.bill.saved_usd for event in events):.4f}" in out
    assert out.index(events[-1].id) < out.index(events[-2].id)
    assert "tools removed (Grep)" in out
    assert events[-1].miss.advice in out


def test_options_narrow_the_report(pxcache, pxcache_json, events):
    assert pxcache_json("report", "--since", "90m")["requests"] == 2
    assert pxcache_json("report", "--since", "2001-02-03")["requests"] == len(events)
    assert "in that time" in pxcache("report", "--since", "1m").stdout
    assert "7d" in pxcache("report", "--since", "01/02/2026", status=2).output
    out = pxcache("report", "--by", "cause", "--top", "1").stdout
    assert "Dearest misses (1 of 2)" in out
    assert "By model" not in out


def test_a_model_without_a_price_is_unknown_and_not_free(pxcache, pxcache_json, agent):
    agent("chat", model="local-llama").play(TALK)
    assert pxcache_json("report")["saved"]["usd"] is None
    assert "$" not in pxcache("report").stdout
    agent(markers=True).play(busy(START.user("Another task."), 1))
    assert " + unknown" in pxcache("report").stdout


def test_a_request_passed_on_unread_is_counted_once(pxcache, state):
    state.log.append(msgspec.json.encode(Event(id="a", time=1e9, kind="skipped", host="h", skipped="too large")))
    assert "(1 passed on unread)" in pxcache("report").stdout


def test_an_empty_log_is_no_error(pxcache, pxcache_json):
    assert "No request has been logged" in pxcache("report").stdout
    assert pxcache_json("report")["bill_ratio"] is None


def test_a_log_saved_by_an_editor_or_torn_reads_the_same(pxcache_json, state, events):
    clean, text = pxcache_json("report"), state.log.path.read_text()
    state.log.path.write_bytes((text.replace("\n", "\r\n\r\n") + text[:50]).encode("utf-16"))
    assert pxcache_json("report") == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": "noon"}, "not a pxcache event"),
        ({"time": 1e18}, "its time is not a date"),
        ({"version": 99}, "from a newer pxcache"),
    ],
)
@pytest.mark.parametrize("command", ["report", "inspect"])
def test_a_foreign_event_is_named(pxcache, state, command, change, message):
    state.log.append(json.dumps({"id": "abc", "time": 0, "kind": "turn", "host": "h"} | change).encode())
    said = pxcache(command, status=2).output
    assert "event abc" in said
    assert message in said
