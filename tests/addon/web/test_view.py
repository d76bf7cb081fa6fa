import pytest

from pxcache_addon.summary import dollars
from pxcache_addon.web.store import Store
from pxcache_core.diagnose.event import Event
from tests.addon.web.shown import Watched, words_on_page
from tests.addon.web.story import task
from tests.fakes import work
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import HOUR
from tests.fakes.script import Status


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_epoch_is_shown_with_the_blocks_that_it_changed(wire_format):
    agent, talk = Watched(wire_format, mask_window=2), work.busy(work.START, 12, 60)
    sent = agent.play(talk)
    agent.clock.advance(48 * HOUR)
    sent += agent.play(work.busy(talk, 1))
    event = next(one.event for one in sent if one.event.epoch)
    words = words_on_page(agent.store, request=event.id)
    assert f"takes about {event.epoch.removed.tokens_saved:,} tokens out" in words
    assert "Bash mask new" in words


def test_a_loss_is_shown_as_one():
    agent = Watched(mask_window=2, expected_turns=500, markers=True)
    event = next(sent.event for sent in agent.play(work.busy(work.START, 12, 60)) if sent.event.epoch)
    assert event.bill.saved_usd < 0
    assert f"Saved{dollars(event.bill.saved_usd)}" in words_on_page(agent.store, request=event.id)


def test_an_unpriced_model_has_no_saving_in_money():
    agent = Watched("chat", model="home-made", host="llm.example")
    agent.play(work.busy(work.START, 1))
    words = words_on_page(agent.store)
    assert "Net saving unknown" in words
    assert "2 requests with no known price" in words


def test_a_failed_request_says_how():
    agent = Watched()
    agent.send(work.START, Status(529))
    assert "The request failed: rejected 529" in words_on_page(agent.store)


def test_a_request_outside_any_conversation_does_not_take_the_page_from_one():
    agent = Watched()
    agent.send(work.START)
    agent.store.add(Event(id="odd", time=9, kind="skipped", host="h", skipped="the body is not JSON"))
    assert "Passed on unread" not in words_on_page(agent.store)
    assert "Passed on unread: the body is not JSON" in words_on_page(agent.store, conversation="")


def test_a_long_conversation_is_shown_a_stretch_at_a_time():
    store = Store()
    for number in range(1, 601):
        store.add(Event(id=f"e{number}", time=number, kind="turn", host="h", conversation="c", turn=number))
    newest, oldest = words_on_page(store), words_on_page(store, request="e101")
    assert ("521 turn 521" in newest, "520 turn 520" in newest, "Later requests" in newest) == (True, False, False)
    assert ("Request 101 turn 101" in oldest, "Earlier requests" in oldest) == (True, False)
    assert "That request is not in memory" in words_on_page(store, request="e100")


@pytest.mark.parametrize("capacity", [0, 20_000, 60_000])
def test_what_has_left_memory_is_said_to_have(capacity):
    agent = Watched(store=Store(capacity))
    sent = agent.play(task("Go", 14))
    pages = [words_on_page(agent.store, request=one.event.id) for one in sent]
    assert f"no longer in memory. Run pxcache inspect {sent[0].event.id}" in pages[0]
    assert "Request 15 turn 15" in pages[-1]


def test_the_signatures_survive_a_restart():
    agent, talk = Watched(), work.busy(work.START, 3)
    earlier = agent.play(talk)[-1].event
    agent.store = Store()
    agent.restart()
    agent.play(work.busy(talk, 1))
    words = words_on_page(agent.store)
    assert f"Place {earlier.id} Request 1 Match" in words
    assert "messages[0\N{EN DASH}6] 7 messagesthe same 7 identical" in words
