import gc
import tracemalloc
import weakref
from dataclasses import replace

import pytest

from pxcache_addon.reporting.recent import Store
from pxcache_core.diagnostics.diff import signature
from tests.addon.web.shown import Watched
from tests.addon.web.story import task
from tests.fakes import work
from tests.fakes.conversation import FORMATS, Conversation
from tests.fakes.driver import HOUR


def changes_of(store, event):
    return {edit.title or edit.origin: store.change(event.tenant, edit.key) for edit in store.request(event.id).edits}


def held_by(fill):
    """The bytes that go when the store that `fill` returns does."""
    tracemalloc.start()
    try:
        store = fill()
        gc.collect()
        full = tracemalloc.get_traced_memory()[0]
        del store
        gc.collect()
        return full - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def refill(reports):
    store = Store()
    for report in reports:
        store.add(*report)
    return store


@pytest.mark.parametrize(("wire_format", "profile"), [("anthropic", "max"), ("chat", "balanced")])
def test_a_request_built_on_the_last_comes_back_like_one_stored_whole(wire_format, profile):
    agent, talk = Watched(wire_format, profile, markers=True, image_results=True), work.busy(task("Go", 2), 17, 8)
    agent.play(talk)
    agent.clock.advance(HOUR)
    agent.play(talk := work.busy(talk, 2, 110))
    agent.play(work.busy(replace(talk, system=f"{talk.system}\nToday is 2026-01-02."), 2))
    assert any(event.epoch for event, _, _ in agent.reports)
    for report in agent.reports:
        built, whole = (store.request(report[0].id) for store in (agent.store, refill([report])))
        assert built.event == whole.event == report[0]
        assert built.edits == whole.edits
        assert signature(built.earlier, built.layers) == signature(report[2].earlier, report[2].layers)


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_imaged_result_keeps_its_text_and_the_pages_that_were_sent(wire_format):
    agent, output = Watched(wire_format, "max"), work.log(1, 170)
    sent = agent.play(work.run(work.START, "make", output))[-1]
    (change,) = changes_of(agent.store, sent.event).values()
    assert change.before == output
    assert change.after.startswith("[pxcache")
    assert len(change.pages) == len(sent.pictures) > 0


def test_collapsed_turns_and_an_imaged_system_prompt_keep_every_page():
    agent, talk = Watched(profile="max", mask=False, image_old_results=False), task("Go", 0)
    talk = work.busy(talk, 20, 20)
    agent.play(talk)
    agent.clock.advance(HOUR)
    sent = agent.play(work.busy(talk, 1))[-1]
    changes = changes_of(agent.store, sent.event)
    assert changes["pages of the system prompt"].pages
    assert any("old turns" in str(title) and work.log(3, 20) in change.before for title, change in changes.items())
    assert sum(len(change.pages) for change in changes.values()) == len(sent.pictures)


def test_a_huge_text_is_kept_by_its_two_ends():
    agent, output = Watched(), work.passes(1, 5000)
    sent = agent.play(work.run(work.START, "make", output))[-1]
    (change,) = changes_of(agent.store, sent.event).values()
    assert change.chars_before == len(output) > len(change.before)
    assert (change.before[:500], change.before[-500:]) == (output[:500], output[-500:])


def test_no_exchange_is_kept_alive():
    agent = Watched(image_results=True)
    exchanges = [weakref.ref(sent.exchange) for sent in agent.play(task("Go", 3))]
    agent.reports.clear()
    gc.collect()
    assert agent.store.revision == 4
    assert [exchange() for exchange in exchanges] == [None] * 4


def test_what_requests_repeat_is_stored_once():
    agent = Watched(profile="observe")
    for step in work.busy(work.START, 120, 1).steps()[-5:]:
        agent.send(step)
    assert held_by(lambda: refill(agent.reports)) < 2.5 * held_by(lambda: refill(agent.reports[:1]))  # not 5 times


def test_memory_stays_within_the_capacity():
    agent = Watched(image_results=True)

    def fill():
        store = Store(capacity=100_000)
        for event, exchange, diagnosis in agent.reports:
            for block in exchange.prompt.blocks:
                block.text = block.text.encode().decode()  # a copy that tracing sees
            store.add(event, exchange, diagnosis)
        agent.reports.clear()
        assert first.id not in store
        return store

    first = agent.play(work.busy(work.START, 20, 110))[0].event
    agent.restart()
    assert 30_000 < held_by(fill) < 100_000


def test_a_purged_tenant_is_forgotten_and_one_with_the_same_text_is_not():
    agent, talk, events = Watched(), work.run(work.START, "make", work.passes(1)), {}
    for tenant in ("ann", "bo"):
        events[tenant] = agent.send(talk, tenant=tenant).event
    (edit,) = agent.store.request(events["ann"].id).edits
    agent.store.forget(lambda tenant: tenant == "ann")
    for tenant, event in events.items():
        held = agent.store.request(event.id), agent.store.change(tenant, edit.key)
        assert [*map(bool, held), bool(agent.store.title(tenant, event.conversation))] == [tenant == "bo"] * 3


def test_a_conversation_is_named_by_the_first_typed_words():
    agent = Watched()
    sent = agent.send(
        Conversation().user("<system-reminder>Today is Monday.</system-reminder>").user("Fix\n  the test")
    )
    assert agent.store.title("", sent.event.conversation) == "Fix the test"
