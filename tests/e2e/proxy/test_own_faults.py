"""A step raises, or the tokenizer panics: new blocks go as they came, and old ones as they went before."""

from dataclasses import replace

import pytest

from tests.fakes.conversation import render
from tests.fakes.rereading import extends, is_pointer, reread, text_of
from tests.fakes.work import START, passes, run

MONDAY = replace(reread(), system="You are a careful coding agent.\nToday's date: 2026-03-02")
LATER = run(reread(MONDAY, "b.py"), "make", passes("long"))


def send(clients, *talks):
    for talk in talks:
        assert clients.post(render(talk, "anthropic")).status_code == 200


@pytest.mark.parametrize("fault", ["raise", "panic"])
@pytest.mark.parametrize(
    "step",
    [
        "steps.pointers:LineIndex.shorten",
        "conversation.decide:form_of",
        "steps.history:HistoryIndex.add_result",
        "conversation.epochs:obstacle",
        "steps.breakpoints:place",
    ],
)
def test_a_step_fails(proxy, provider, clients, step, fault):
    send(clients, MONDAY)
    proxy.do("plant", f"pxcache_core.{step}", fault)
    send(clients, LATER)
    proxy.do("heal")
    send(clients, LATER.assistant("Done.").user("Thanks."))

    before, during, after = provider.requests
    assert is_pointer(before.results[-1])
    assert extends(during, before)
    assert during.results[-2:] == [text_of("b.py"), passes("long")]
    assert extends(after, during)
    assert [event["kind"] for event in proxy.events(3)] == ["turn"] * 3
    proxy.wait_for_console("warning: .*(RuntimeError|PanicException).*so new blocks went as they came")


@pytest.mark.parametrize("fault", ["raise", "panic"])
def test_when_repair_fails_the_clients_system_prompt_goes_with_the_old_forms(proxy, provider, clients, fault):
    send(clients, MONDAY)
    proxy.do("plant", "pxcache_core.steps.repair:note_on", fault)
    send(clients, replace(LATER, system=MONDAY.system.replace("03-02", "03-03")))
    before, during = provider.requests
    assert "2026-03-03" in during.body["system"][0]["text"]
    assert during.results[: len(before.results)] == before.results


def test_the_tokenizer_panics_and_nothing_is_lost(proxy, provider, clients):
    proxy.do("plant", "tiktoken:Encoding.encode_ordinary", "panic")
    send(clients, reread())
    [event] = proxy.events(1)
    assert is_pointer(provider.requests[0].results[-1])
    assert event["bill"]["saved_tokens"] > 0


def test_text_that_really_panics_the_tokenizer_is_no_trouble(proxy, clients):
    send(clients, START.user("<|endoftext|>" + " " * 1_000_000 + "."))
    [event] = proxy.events(1)
    assert (event["kind"], event["warnings"]) == ("turn", [])


def test_if_the_whole_engine_fails_the_original_goes_out(proxy, provider, clients):
    proxy.do("plant", "pxcache_core.engine:Engine.prepare", "panic")
    send(clients, MONDAY)
    assert provider.requests[0].raw == render(MONDAY, "anthropic").raw
    assert "pxcache failed with PanicException" in proxy.events(1)[0]["skipped"]


def test_if_diagnosis_fails_the_usage_is_still_logged(proxy, provider, clients):
    proxy.do("plant", "pxcache_core.engine:Engine.settle", "raise")
    send(clients, MONDAY)
    [event] = proxy.all_events()
    assert (event["kind"], event["usage"]["input"]) == ("turn", provider.requests[0].usage.total)
    assert "not diagnosed" in event["warnings"][0]
