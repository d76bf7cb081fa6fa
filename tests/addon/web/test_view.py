import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from pxcache_addon.reporting.numbers import dollars
from pxcache_addon.storage.event_log import read_events
from pxcache_addon.storage.opening import history_of, open_history
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.web.recent_texts import RecentTexts
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.event import Event, LayerBase
from tests.addon.web.story import TRIMMED, dated, task, trimmed
from tests.fakes import work
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import HOUR
from tests.fakes.script import Status
from tests.fakes.traffic import traffic


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_epoch_is_shown_with_the_blocks_that_it_changed(wire_format, watch):
    agent = watch(wire_format, fold_window=2)
    talk = work.busy(work.START, 12, 60)
    sent = agent.play(talk)
    agent.clock.advance(48 * HOUR)
    sent += agent.play(work.busy(talk, 1))
    event = next(one.event for one in sent if one.event.epoch)
    words = agent.words(request=event.id)
    assert f"takes about {event.epoch.removed.tokens_saved:,} tokens out" in words
    assert "old turns finished tasks summed up new" in words


def test_a_cause_is_shown_by_its_plain_name(watch):
    agent = watch(profile="observe", markers=False)
    event = agent.play(work.busy(work.START, 3, 60))[-1].event
    assert event.miss.cause is Cause.NO_BREAKPOINT
    for words in (agent.words(request=event.id), agent.words(view="misses")):
        assert "no cache marker" in words
        assert "no breakpoint" not in words


def test_a_loss_is_shown_as_one(watch):
    agent = watch(mask_window=2, expected_turns=500, markers=True)
    event = next(sent.event for sent in agent.play(work.busy(work.START, 12, 60)) if sent.event.epoch)
    assert event.bill.saved_usd < 0
    assert f"Saved{dollars(event.bill.saved_usd)}" in agent.words(request=event.id)


def test_an_unpriced_model_has_no_saving_in_money(watch):
    agent = watch("chat", model="home-made", host="llm.example")
    agent.play(work.busy(work.START, 1))
    words = agent.words()
    assert re.search(r"Net saving(, estimated)? unknown", words)
    assert "2 requests with no known price" in words


def test_a_failed_request_says_how(watch):
    agent = watch()
    agent.send(work.START, Status(529))
    assert "The request failed: rejected 529" in agent.words()


def test_a_request_outside_any_conversation_does_not_take_the_page_from_one(watch):
    agent = watch()
    agent.send(work.START)
    agent.history.add(
        [Event(id="odd", time=agent.clock() + 9, kind="skipped", host="h", skipped="the body is not JSON")]
    )
    assert "Passed on unread" not in agent.words()
    assert "Passed on unread: the body is not JSON" in agent.words(conversation="")


def test_an_epoch_is_not_listed_among_the_misses(watch):
    agent = watch(mask_window=2, expected_turns=500, markers=True)
    misses = [sent.event.miss for sent in agent.play(work.long_talk(12, 60)) if sent.event.miss]
    assert {miss.cause for miss in misses} == {Cause.EPOCH}
    words = agent.words(view="misses")
    assert "Lost to misses $0.00 0 misses" in words
    assert "There are none. Not counted:" in words
    assert f"gave up {dollars(sum(miss.lost_usd for miss in misses))} of cache" in words


def test_a_long_conversation_is_shown_a_stretch_at_a_time(watch):
    agent = watch()

    def shown(**query):
        page = agent.page(**query)
        numbers = [int(number) for number in re.findall(r'id="request-e(\d+)"', page)]
        return min(numbers), max(numbers), re.findall(r'id="(earlier|later)" href="[^"]*=(e\d+)', page)

    events = [Event(id=f"e{at}", time=at, kind="turn", host="h", conversation="c", turn=at) for at in range(1, 602)]
    agent.history.add(events[:600])
    assert shown() == (521, 600, [("earlier", "e520")])
    assert shown(request="e1") == (1, 80, [("later", "e81")])
    middle = shown(request="e160")
    assert middle == (81, 160, [("earlier", "e80"), ("later", "e161")])
    agent.history.add(events[600:])
    assert shown(request="e160") == middle
    assert "That request is not in the history" in agent.words(request="e0")


@pytest.mark.parametrize("capacity", [1, 20_000, 60_000])
def test_a_request_that_has_left_memory_keeps_its_figures_and_signatures(capacity, watch):
    agent = watch(recent=RecentTexts(capacity), image_results=True)
    sent = agent.play(task("Go", 14))
    pages = [agent.words(request=one.event.id) for one in sent]
    assert "Their text is kept only in the memory" in pages[0]
    for number, (one, words) in enumerate(zip(sent, pages, strict=True), 1):
        assert f"Request {number} of 15" in words
        assert f"Input billed{dollars(one.event.bill.billed_usd)}" in words
        assert f"Request {number} Match" in words


def test_another_proxy_shows_the_break_from_the_ledger_and_names_the_conversation_by_its_folder(watch):
    agent = watch(markers=True)
    talk = task("Go", 3)
    talk = replace(talk, system=f"<env>\nWorking directory: /srv/shop\n</env>\n{talk.system}")
    agent.play(dated(talk, 11))
    agent.send(dated(trimmed(work.busy(talk, 1), 4), 12))
    agent.recent = RecentTexts()
    agent.restart()
    words = agent.words()
    assert re.search(rf"Miss: history edited at messages\[4\].*{re.escape(TRIMMED)}.*Not the cause.*01-12", words)
    assert "Conversations /srv/shop" in words
    assert "cause of the miss" in words.partition("Compared with the earlier")[2].partition("Changed blocks")[0]


def test_the_signatures_survive_a_restart(watch):
    agent = watch()
    talk = work.busy(work.START, 3)
    agent.play(talk)
    agent.recent = RecentTexts()
    agent.restart()
    last = agent.play(work.busy(talk, 1))[-1].event
    for request, shared in ((last.id, 7), (last.compared_with, 5)):
        assert f"messages[0\N{EN DASH}{shared - 1}] {shared} messagesthe same {shared} identical" in agent.words(
            request=request
        )


def test_a_proxy_draws_from_postgresql_what_another_stored_and_as_from_sqlite(watch, store, tmp_path):
    agent = watch()
    events = list(traffic(150, days=5, turns=5))
    missed = next(event for event in events if event.miss)
    queries = [{}, {"request": missed.id}, {"conversation": ""}, {"tag": "feature=chat", "tenant": "ann"}]
    queries += [{"view": "misses"}, {"view": "savings"}]
    queries += [{"view": "spending", "by": by} for by in ("day", "conversation", "tag:customer", "tenant")]
    agent.history.add(events)
    from_sqlite = [agent.page(**query) for query in queries]
    writer, reader = (history_of(State(tmp_path, StoreUrl.parse(store))) for _ in range(2))
    with closing(writer), closing(reader) as agent.history:
        writer.add(events)
        assert [agent.page(**query) for query in queries] == from_sqlite
    assert missed.id in from_sqlite[1]


def test_a_log_of_the_first_release_opens_in_every_tab_and_request(watch, tmp_path):
    agent = watch()
    shutil.copy(Path(__file__).parents[2] / "samples" / "events-v1.jsonl", tmp_path / "events.jsonl")
    with open_history(State(tmp_path), warn=pytest.fail):
        pass
    events = list(read_events(tmp_path))
    for view in ("misses", "spending", "savings"):
        assert f"{len(events)} requests since" in agent.words(view=view)
    for event in events:
        words = agent.words(request=event.id)
        assert f"Request {event.id} time" in words
        assert ("Layers place role" in words) == bool(event.client)


def test_an_event_whose_base_is_gone_keeps_its_figures(watch):
    agent = watch()
    first = agent.send(work.START).event
    agent.history.add([structs.replace(first, id="later", time=first.time + 1, base=LayerBase("gone", messages=3))])
    words = agent.words(request="later")
    assert f"Input billed{dollars(first.bill.billed_usd)}" in words
    assert "The history does not have the pieces" in words


def test_a_request_is_compared_with_one_of_another_conversation(watch):
    agent = watch()
    first = agent.send(work.START).event
    later = structs.replace(first, id="later", time=first.time + 1, conversation="later", compared_with=first.id)
    agent.history.add([later])
    assert f"Place Request {first.id} Request 1 Match tools" in agent.words(request="later")


def test_a_request_that_continues_a_stored_response_lists_what_it_adds_and_nothing_as_removed(watch):
    agent = watch("responses", "observe")
    talk = work.START.assistant("Done.").user("Go on.")
    first = agent.send(work.START)
    second = agent.send(talk, previous_response_id=first.seen.response["id"])
    assert second.event.relation == "continues"
    signatures = (
        agent.words(request=second.event.id).partition("Compared with the earlier")[2].partition("Changed blocks")[0]
    )
    assert "The provider holds the earlier messages" in signatures
    assert "user:6 new" in signatures
    assert "removed" not in signatures
