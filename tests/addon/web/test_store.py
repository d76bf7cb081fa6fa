import gc
import tracemalloc
import weakref
from dataclasses import replace

import pytest

from pxcache_addon.web.store import Store
from pxcache_core.diagnose.diff import signature
from pxcache_core.diagnose.event import Event
from tests.addon.web.shown import Watched
from tests.addon.web.story import task
from tests.fakes import work
from tests.fakes.conversation import FORMATS, Conversation
from tests.fakes.driver import HOUR


def changes_of(store, event):
    return {edit.title or edit.origin: store.change(edit.key) for edit in store.request(event.id).edits}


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
    agent, talk = Watched(wire_format, profile, markers=True), work.busy(task("Go", 2), 17, 8)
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
    agent, output = Watched(), work.log(1, 5000)
    sent = agent.play(work.run(work.START, "make", output))[-1]
    (change,) = changes_of(agent.store, sent.event).values()
    assert change.chars_before == len(output) > len(change.before)
    assert (change.before[:500], change.before[-500:]) == (output[:500], output[-500:])


def test_no_exchange_is_kept_alive():
    agent = Watched()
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


def test_memory_stays_within_the_capacity_and_the_totals_stay_whole():
    agent = Watched()

    def fill():
        store = Store(capacity=100_000)
        for event, exchange, findings in agent.reports:
            for block in exchange.job.prompt.blocks:
                block.text = block.text.encode().decode()  # a copy that tracing sees
            store.add(event, exchange, findings)
        agent.reports.clear()
        assert store.overview().totals.requests == 21
        assert first.id not in store
        return store

    first = agent.play(work.busy(work.START, 20, 110))[0].event
    agent.restart()
    assert 30_000 < held_by(fill) < 100_000


def test_the_longest_idle_conversations_are_forgotten():
    store = Store()
    for number in range(60):
        for name in ("busy", f"talk {number}"):
            store.add(Event(id=f"{name} {number}", time=number, kind="turn", host="h", conversation=name))
    kept = [talk.id for talk in store.overview().conversations]
    assert (len(kept), kept[:3], kept[-1]) == (50, ["talk 59", "busy", "talk 58"], "talk 11")


def test_a_conversation_is_named_by_the_first_typed_words():
    agent = Watched()
    agent.send(Conversation().user("<system-reminder>Today is Monday.</system-reminder>").user("Fix\n  the test"))
    assert agent.store.overview().conversations[0].title == "Fix the test"
