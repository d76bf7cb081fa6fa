import gc
import tracemalloc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pxcache_addon.web.recent_texts import RecentTexts
from tests.addon.web.shown import Watched
from tests.addon.web.story import task
from tests.fakes import work
from tests.fakes.conversation import FORMATS, Conversation
from tests.fakes.driver import HOUR


def changes_of(store, event):
    return {edit.title or edit.key: store.change(event.tenant, edit.key) for edit in store.edits(event)}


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
    store = RecentTexts()
    for report in reports:
        store.add(*report)
    return store


@pytest.mark.parametrize(("wire_format", "profile"), [("anthropic", "max"), ("chat", "balanced")])
def test_a_request_built_on_the_last_comes_back_like_one_stored_whole(wire_format, profile):
    agent = Watched(wire_format, profile, markers=True, image_results=True)
    talk = work.busy(task("Go", 2), 17, 8)
    agent.play(talk)
    agent.clock.advance(HOUR)
    talk = work.busy(talk, 2, 110)
    agent.play(talk)
    agent.play(work.busy(replace(talk, system=f"{talk.system}\nToday is 2026-01-02."), 2))
    assert any(event.epoch for event, _ in agent.reports)
    for report in agent.reports:
        event = report[0]
        assert agent.recent.edits(event) == refill([report]).edits(event)
    assert agent.recent.edits(event)


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_imaged_result_keeps_its_text_and_the_pages_that_were_sent(wire_format):
    agent = Watched(wire_format, "max")
    output = work.log(1, 170)
    sent = agent.play(work.run(work.START, "make", output))[-1]
    (change,) = changes_of(agent.recent, sent.event).values()
    assert change.before == output
    assert change.after.startswith("[pxcache")
    assert len(change.pages) == len(sent.pictures) > 0


def test_collapsed_turns_and_an_imaged_system_prompt_keep_every_page():
    agent = Watched(profile="max", mask=False, image_old_results=False)
    talk = work.busy(task("Go", 0), 20, 20)
    agent.play(talk)
    agent.clock.advance(HOUR)
    sent = agent.play(work.busy(talk, 1))[-1]
    changes = changes_of(agent.recent, sent.event)
    assert changes["pages of the system prompt"].pages
    assert any("old turns" in str(title) and work.log(3, 20) in change.before for title, change in changes.items())
    assert sum(len(change.pages) for change in changes.values()) == len(sent.pictures)


def test_a_huge_text_is_kept_by_its_two_ends():
    agent = Watched()
    output = work.passes(1, 5000)
    sent = agent.play(work.run(work.START, "make", output))[-1]
    (change,) = changes_of(agent.recent, sent.event).values()
    assert change.chars_before == len(output) > len(change.before)
    assert (change.before[:500], change.before[-500:]) == (output[:500], output[-500:])


def test_no_exchange_is_kept_alive():
    agent = Watched(image_results=True)
    exchanges = [weakref.ref(sent.exchange) for sent in agent.play(task("Go", 3))]
    agent.reports.clear()
    gc.collect()
    assert agent.recent.revision == 4
    assert [exchange() for exchange in exchanges] == [None] * 4


def test_a_request_that_adds_to_the_last_is_read_only_where_it_is_new():
    agent = Watched(image_results=True)
    agent.play(task("Go", 6))
    *earlier, (event, exchange) = agent.reports
    store = refill(earlier)
    old_blocks = len(earlier[-1][1].blocks)
    only_the_end = SimpleNamespace(
        changed=True,
        applied=exchange.applied,
        blocks=[None] * (old_blocks - 1) + list(exchange.blocks[old_blocks - 1 :]),
        prompt=SimpleNamespace(blocks=[None] * old_blocks + list(exchange.prompt.blocks[old_blocks:])),
    )
    store.add(event, only_the_end)
    assert store.edits(event) == refill([(event, exchange)]).edits(event)
    assert len(store.edits(event)) == 2


def test_memory_stays_within_the_capacity():
    agent = Watched()
    talk = work.START
    for number in range(12):
        talk = work.run(talk, f"make {number}", work.passes(number))

    def fill():
        store = RecentTexts(capacity=100_000)
        for event, exchange in agent.reports:
            for block in exchange.prompt.blocks:
                block.text = block.text.encode().decode()  # a copy that tracing sees
            store.add(event, exchange)
        agent.reports.clear()
        assert store.edits(first) is None
        return store

    first = agent.play(talk)[0].event
    agent.restart()
    assert 30_000 < held_by(fill) < 100_000


def test_a_purged_tenant_is_forgotten_and_one_with_the_same_text_is_not():
    agent = Watched()
    talk = work.run(work.START, "make", work.passes(1))
    events = {}
    for tenant in ("ann", "bo"):
        events[tenant] = agent.send(talk, tenant=tenant).event
    (edit,) = agent.recent.edits(events["ann"])
    agent.recent.forget(lambda tenant: tenant == "ann")
    for tenant, event in events.items():
        held = agent.recent.edits(event), agent.recent.change(tenant, edit.key)
        assert [*map(bool, held), bool(agent.recent.title(tenant, event.conversation))] == [tenant == "bo"] * 3


def test_a_conversation_is_named_by_the_first_typed_words():
    agent = Watched()
    sent = agent.send(
        Conversation().user("<system-reminder>Today is Monday.</system-reminder>").user("Fix\n  the test")
    )
    assert agent.recent.title("", sent.event.conversation) == "Fix the test"
