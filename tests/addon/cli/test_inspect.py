import re
from dataclasses import replace

import pytest

from pxcache_core.diagnostics.event import Event
from tests.fakes.work import START, busy, log, run, source

TALK = busy(replace(START, system=f"{source(0, 100)}\nWorking directory: /srv/secret-project\nMode: build"), 4)
HOSTILE = "\x1b[2J[bold]\x9b\u202eplan"


@pytest.fixture
def events(agent):
    driver = agent(markers=True, image_results=True)
    sent = driver.play(run(TALK, "make all", log("all", 400)))
    edited = replace(TALK, system=TALK.system.replace("build", HOSTILE))
    sent.append(driver.send(busy(run(edited, "make all", log("all", 400)), 1)))
    return [each.event for each in sent]


def test_the_latest_request_is_shown_with_its_miss_and_layers(pxcache, events):
    event = events[-1]
    out = pxcache("inspect").stdout
    imaged = next(layer for layer in event.layers if layer.pages)
    assert out.startswith(f"Request {event.id}\n")
    assert "Miss: system prompt changed" in out
    assert f"system[0] (system, char {TALK.system.index('build')}" in out
    assert f"{event.miss.lost_tokens:,} tokens" in out
    assert event.miss.advice in out
    assert event.client.static_sha256[:8] in out
    assert ">  system[0]" in out
    assert f"id {imaged.id}" in out


def test_the_tenant_and_the_tags_are_shown_as_text(pxcache, state):
    event = {"id": "a", "time": 1e9, "kind": "turn", "host": "h", "tenant": "ann", "tags": {"a": "1", "b": "\x1b[2J"}}
    state.log.write(Event(**event))
    assert re.search(r"tenant +ann\n +tags +a=1, b=\\x1b\[2J\n", pxcache("inspect").stdout)


def test_untouched_layers_are_folded_unless_all_are_asked_for(pxcache, events):
    assert "tools[0-3]" in pxcache("inspect").stdout
    assert all(layer.sha256[:8] in pxcache("inspect", "--all").stdout for layer in events[-1].layers[:6])


def test_a_request_is_found_by_the_start_of_its_id(pxcache_json, events):
    assert pxcache_json("inspect", events[1].id.upper())["turn"] == 2
    assert pxcache_json("inspect", events[-1].id[:5])["id"] == events[-1].id


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_prompt_text_is_printed_only_on_request_and_is_inert(pxcache, events, options):
    assert "Mode: " not in pxcache("inspect", *options).output
    assert "secret-project" not in pxcache("inspect", events[0].id, *options).output
    assert "secret-project" in pxcache("inspect", events[0].id, "--show-text", *options).output
    shown = pxcache("inspect", "--show-text", *options).output
    assert "Mode: " in shown
    assert "[2J[bold]" in shown
    assert shown.replace("\n", "").isprintable()


def test_after_a_purge_the_event_is_shown_without_its_text(pxcache, events):
    pxcache("purge", "--yes")
    shown = pxcache("inspect", "--show-text").output
    assert "Miss: system prompt changed" in shown
    assert "The ledger holds no text" in shown


def test_nothing_to_show_is_an_error_and_creates_nothing(pxcache, state):
    assert "no request has been logged" in pxcache("inspect", status=2).output
    assert "no request with the id 'abc'" in pxcache("inspect", "abc", status=2).output
    assert not state.folder.exists()
