"""Where markers go for clients that do not only append. The fake provider's counts are the judge."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest

from pxcache_core.costs.cache import free_slots
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats import CHAT
from pxcache_core.prompt.usage import Reply, Usage
from pxcache_core.store.interface import MemoryLedger
from tests.fakes import habits
from tests.fakes.conversation import Conversation
from tests.fakes.driver import BOUND, HOUR, Driver
from tests.fakes.habits import bill, chatting, document, markers, questions, ratio, windows
from tests.fakes.script import Status
from tests.fakes.work import WORDY, busy, prose

LOOP = busy(WORDY, 12)
HEAD = len(WORDY.tools)  # the index of the system prompt
OPENAI = ["chat", "responses"]
BEGUN, FAILED = (Reply(usage=Usage.of_total(5000, 0, 0, {}, 1), error=error) for error in ("", "overloaded_error"))


def playing(talk):
    return lambda driver: driver.play(talk)


def sending(talks, **how):
    talks = list(talks)
    return lambda driver: [driver.send(talk, **how) for talk in talks]


def unread(sent):
    """For each request, the tokens of the one before that it did not read."""
    return [before.seen.usage.total - after.seen.usage.read for before, after in pairwise(sent)]


def written(sent):
    return [one.seen.usage.written for one in sent]


def test_a_client_that_marks_only_its_opening_gets_the_tool_loop_marked():
    sent, cost = ratio(playing(LOOP), edit=habits.mark_early)
    assert unread(sent) == [0] * 12
    assert markers(sent[-1]) == [HEAD, HEAD + 1, len(sent[-1].blocks) - 1]
    assert cost < 0.5


@pytest.mark.parametrize("profile", ["lossless", "max"])
@pytest.mark.parametrize(
    "remind",
    [
        habits.remind_in_block,
        habits.remind_in_blocks,
        habits.remind_in_marked_block,
        habits.remind_under_request_marker,
        habits.remind_in_user_message,
        habits.remind_in_system_message,
    ],
)
def test_the_marker_goes_before_a_moving_reminder(remind, profile):
    sent = Driver(profile=profile, edit=remind).play(LOOP)
    assert max(unread(sent[1:])) < 50  # the reminder itself


def test_a_reminder_inside_the_users_last_words_costs_only_those():
    sent, cost = ratio(playing(chatting(12)), edit=habits.remind_in_last_text)
    assert max(unread(sent[2:])) < 1.1 * sent[-1].blocks[-1].tokens
    assert cost < 0.4


def test_a_client_that_moves_its_files_behind_the_finished_turns_is_still_marked():
    start = replace(WORDY, turns=()).user(prose("map")).assistant("Seen.")
    first = start.user(prose("old")).assistant("Ok.").user("Why?")
    edited = start.user("Why?").assistant("Because.").user("Fix it.").assistant("Fixed.").user(prose("new"))
    moved = edited.assistant("Ok.").user("Test it.")
    talks = [first, first.assistant("Because.").user("Fix it."), moved, moved.assistant("Tested.").user("Thanks.")]
    assert unread(sending(talks)(Driver(profile="lossless", edit=habits.remind_in_last_text)))[-1] < 50


def test_a_reminder_that_comes_now_and_then_loses_no_more_than_the_last_turns():
    sent = Driver(profile="lossless", edit=habits.remind_now_and_then).play(LOOP)
    turn = sent[-1].seen.usage.total - sent[-2].seen.usage.total
    assert max(unread(sent[3:])) < 1.2 * turn


def test_a_client_that_shortens_old_results_is_marked_ahead_of_the_next_to_go():
    def shorten(body):
        for message in body["messages"][2:-6:2]:
            message["content"][0]["content"] = "Left out."

    sent = Driver(profile="lossless", edit=shorten).play(LOOP)[-5:]
    reads = [one.seen.usage.read for one in sent]
    assert reads == sorted(set(reads))
    assert max(written(sent)) < 100


@pytest.mark.parametrize("pinned", [True, False])
def test_of_a_sliding_window_only_the_stable_head_is_marked(pinned):
    sent = sending(windows(LOOP, pinned=pinned))(Driver(profile="lossless"))[6:]
    assert {max(markers(one)) for one in sent} == {HEAD + pinned}
    assert not any(written(sent))
    assert all(one.seen.usage.read for one in sent)


def test_windows_that_slide_side_by_side_do_not_disturb_a_conversation_that_appends():
    driver, others = Driver(profile="lossless"), [busy(replace(WORDY, turns=()).user(n), 12, 20) for n in "ab"]
    rounds = zip(LOOP.steps(), *(windows(replace(talk, system=WORDY.system)) for talk in others), strict=True)
    appending, *sliding = zip(*([driver.send(talk) for talk in talks] for talks in rounds), strict=True)
    assert unread(appending[1:]) == [0] * 11
    assert not any(written([*sliding[0][6:], *sliding[1][6:]]))


def changing(talks):
    return [replace(talk, system=f"{prose(f'mood {at}', 2)}\n{talk.system}") for at, talk in enumerate(talks)]


@pytest.mark.parametrize(
    "talks",
    [
        busy(replace(WORDY, tools=()), 29, 5).steps(),
        chatting(29, replace(WORDY, tools=())).steps(),
        [busy(replace(WORDY, tools=()), 2)] * 30,
        [replace(WORDY, tools=())] * 30,
    ],
    ids=["tool loop", "chat", "same history", "one-shots"],
)
def test_a_system_prompt_that_always_changes_costs_hardly_more(talks):
    assert ratio(sending(changing(talks)))[1] <= 1.03


def test_the_tools_ahead_of_such_a_prompt_are_cached():
    sent, cost = ratio(sending(changing(LOOP.steps())))
    assert markers(sent[-1]) == [HEAD - 1]
    assert cost < 0.95


def test_markers_return_when_the_prompt_settles():
    steps = LOOP.steps()
    sent = sending([*changing(steps[:8]), *steps[8:]])(Driver(profile="lossless"))
    assert unread(sent[9:]) == [0] * 3


def test_one_edit_after_another_with_a_turn_between_is_no_habit():
    steps = [replace(talk, system=f"Plan {at // 2}. {talk.system}") for at, talk in enumerate(LOOP.steps()[1:])]
    assert unread(sending(steps)(Driver(profile="lossless")))[::2] == [0] * 6


@pytest.mark.parametrize("wire_format", ["anthropic", "converse", *OPENAI])
def test_a_document_with_many_questions_is_cached(wire_format):
    sent, cost = ratio(sending(questions(document())), wire_format)
    assert cost < 0.4
    assert all(one.seen.usage.read > 0.99 * one.seen.usage.total for one in sent[2:])


@pytest.mark.parametrize(
    "edit",
    [
        lambda body: body["messages"][-1]["content"][-1].update(habits.EPHEMERAL),
        lambda body: body.update(habits.EPHEMERAL),
        habits.ask_for_json,
        lambda body: body["messages"].append({"role": "assistant", "content": "{"}),
        lambda body: body["messages"][0].update(
            content=[{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": document()}}]
        ),
    ],
    ids=["marked question", "request marker", "schema", "prefill", "document block"],
)
def test_so_it_is_whatever_else_the_application_does(edit):
    assert ratio(sending(questions(document())), edit=edit)[1] < 0.4


def test_documents_that_take_turns_are_each_cached():
    asked = zip(*(questions(document(name)) for name in "abc"), strict=True)
    assert ratio(sending(talk for talks in asked for talk in talks))[1] < 0.4


@pytest.mark.parametrize("edit", [None, habits.ask_for_json])
def test_examples_ahead_of_a_question_are_cached(edit):
    examples = chatting(12, Conversation("Classify.", ()).user("Begin.")).assistant("Ready.")
    assert ratio(sending(examples.user(f"Case {at}") for at in range(8)), edit=edit)[1] < 0.4


def test_so_is_a_chat_whose_replies_are_json():
    assert ratio(playing(chatting(16, Conversation("Reply.", ()).user("Begin."))), edit=habits.ask_for_json)[1] < 0.5


def test_a_request_that_is_sampled_many_times_is_cached():
    assert ratio(sending([WORDY] * 8))[1] < 0.5


def test_requests_with_nothing_in_common_go_as_they_came():
    sent = sending(questions(document(at), 1)[0] for at in range(8))(Driver(profile="lossless"))
    assert all(one.untouched for one in sent)


@pytest.mark.parametrize("field", ["tenant", "credential"])
def test_nothing_is_learnt_from_anothers_requests(field):
    driver = Driver(profile="lossless")
    assert all(driver.send(talk, **{field: f"{at}"}).untouched for at, talk in enumerate(questions(document())))


def test_a_conversation_goes_on_as_before_under_a_new_credential():
    driver = Driver(profile="lossless")
    assert unread([driver.send(step, credential=f"{at}") for at, step in enumerate(LOOP.steps())][1:]) == [0] * 11


def test_documents_that_are_only_asked_about_twice_stop_being_written_until_one_is_asked_more():
    driver = Driver(profile="lossless")
    pairs = sending(talk for at in range(10) for talk in questions(document(at), 2))(driver)
    assert sum(map(bool, written(pairs))) == 5
    popular = sending(questions(document(), 4))(driver)
    assert [bool(one.seen.usage.read) for one in popular] == [False, False, False, True]


def test_a_chat_too_slow_for_the_cache_stops_being_written_until_it_speeds_up():
    driver, sent = Driver(profile="lossless"), []
    for at, step in enumerate(chatting(13).steps()):
        driver.clock.advance(HOUR * (at < 10))
        sent.append(driver.send(step))
    assert [at for at, one in enumerate(sent[:10]) if not one.untouched] == [1, 2, 3, 4, 5]
    assert unread(sent[10:]) == [0] * 3


def test_a_provider_that_never_reads_gets_markers_only_now_and_then():
    driver, sent = Driver(profile="lossless"), []
    for step in busy(WORDY, 34, 2).steps():
        driver.judge.forget_cache()
        sent.append(driver.send(step))
    assert [at for at, tokens in enumerate(written(sent)) if tokens] == [1, 2, 3, 4, 29, 30]


def test_a_host_that_refuses_markers_is_not_asked_again_with_every_question():
    driver, (first, *rest) = Driver(profile="lossless"), questions(document())
    driver.send(first)
    for talk in rest[:2]:
        refused = driver.send(talk, Status(400, "Unknown field"))
        driver.deliver(driver.engine.retract(refused.exchange, 400))
        assert not refused.untouched
    assert all(driver.send(talk).untouched for talk in rest[2:])


def test_questions_are_cached_after_one_refused_marker():
    driver, (first, second, *rest) = Driver(profile="lossless"), questions(document())
    driver.send(first)
    driver.deliver(driver.engine.retract(driver.send(second, Status(400)).exchange, 400))
    last = [driver.send(talk) for talk in rest][-1]
    assert last.seen.usage.read > 0.99 * last.seen.usage.total


@pytest.mark.parametrize("model", ["claude-fable-5", BOUND])
@pytest.mark.parametrize("kept", [True, False])
def test_the_turn_before_a_message_that_is_cleared_is_marked(kept, model):
    def add(body):
        note = {"role": "system", "clear_at": "next_user_message", "content": prose("note", 30)}
        for at in range(len(body["messages"]), 0 if kept else len(body["messages"]) - 1, -2):
            body["messages"].insert(at, note)

    sent = Driver(profile="lossless", model=model, edit=add).play(busy(WORDY, 8))[1:]
    assert all("cache_control" in one.body["messages"][-2]["content"][-1] for one in sent)
    assert [one.seen.usage.read for one in sent[1:]] == [
        one.seen.usage.total - one.seen.usage.fresh for one in sent[:-1]
    ]


@pytest.mark.parametrize("wire_format", OPENAI)
class TestOpenAI:
    def test_a_client_that_appends_needs_nothing(self, wire_format):
        assert all(one.untouched for one in Driver(wire_format, "lossless").play(LOOP))

    def test_a_breakpoint_goes_before_a_reminder_and_stays_for_one_more_request(self, wire_format):
        sent, cost = ratio(playing(LOOP), wire_format, edit=habits.remind_in_user_message)
        assert max(unread(sent[1:])) < 50
        assert all(markers(before)[-2] in markers(after) for before, after in pairwise(sent[1:]))
        assert cost < 0.35

    def test_a_sliding_window_is_not_written(self, wire_format):
        sent, cost = ratio(sending(windows(LOOP)), wire_format)
        assert not any(written(sent[6:]))
        assert all(one.seen.usage.read for one in sent[6:])
        assert cost < 0.95

    @pytest.mark.parametrize("mode", ["implicit", "explicit"])
    def test_a_mode_that_the_client_chose_stays(self, wire_format, mode):
        driver = Driver(wire_format, "lossless", edit=lambda body: body.update(prompt_cache_options={"mode": mode}))
        assert sending(windows(LOOP))(driver)[-1].body["prompt_cache_options"] == {"mode": mode}

    @pytest.mark.parametrize("target", [{"model": "gpt-5.5"}, {"host": "chatgpt.com"}, {"model": "deepseek-v4-pro"}])
    def test_nothing_is_added_where_it_would_be_refused(self, wire_format, target):
        talks = [*questions(document(), 3), *windows(busy(WORDY, 7))]
        assert all(one.untouched for one in sending(talks)(Driver(wire_format, "lossless", **target)))


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": [{"type": "image", "source": {"type": "url", "url": "https://a.test/a.png"}}]},
        {"role": "user", "clear_at": "next_user_message", "content": "Hello."},
        {"role": "system", "clear_at": "next_user_message", "content": "Hello."},
    ],
    ids=str,
)
def test_a_request_that_asks_nothing_goes_as_it_came(message):
    exchange = Driver().prepare(Conversation("", ()).user("."), edit=lambda body: body.update(messages=[message]))
    assert (exchange.changed, exchange.warnings) == (False, [])


MIXED = [*questions(document(), 4), *windows(busy(WORDY, 7)), *changing(chatting(4).steps())]


@pytest.mark.parametrize("edit", [None, habits.remind_in_block])
def test_proxies_that_share_only_a_ledger_send_the_same_bytes(edit):
    one, several = (Driver(profile="lossless", edit=edit) for _ in range(2))
    for talk in MIXED:
        several.restart()
        assert several.send(talk).seen.raw == one.send(talk).seen.raw


@pytest.mark.parametrize("edit", [None, habits.remind_in_block])
def test_a_retry_gets_the_same_bytes(edit):
    driver = Driver(profile="lossless", edit=edit)
    assert all(driver.send(talk).seen.raw == driver.send(talk).seen.raw for talk in MIXED)


@pytest.mark.parametrize("answered", range(3))
@pytest.mark.parametrize("failure", [Outcome("", Reply(), 529), Outcome("", BEGUN, aborted=True), Outcome("", FAILED)])
def test_so_does_each_retry_of_a_one_shot_request_that_keeps_failing(answered, failure):
    driver, bodies = Driver(profile="lossless"), set()
    sending([WORDY] * answered)(driver)
    for at in range(4):
        bodies.add((exchange := driver.prepare(WORDY)).body)
        driver.engine.settle(exchange, replace(failure, id=f"try-{at}"))
    assert len(bodies) == 1


def cited(kind, marker, count):
    """A block with `count` markers on the texts inside it."""
    texts = [{"type": "text", "text": f"Part {at}.", "cache_control": marker} for at in range(count)]
    if kind == "document":
        return {"type": kind, "source": {"type": "content", "content": texts}}
    return {"type": kind, "source": "wiki", "title": "Parts", "content": texts}


def lifetimes(sent):
    """Of every marker in the prompt's order, however deep it lies."""
    text = json.dumps([sent.body["tools"], sent.body["system"], sent.body["messages"]])
    return [json.loads(marker).get("ttl", "5m") for marker in re.findall(r'"cache_control": (\{.*?\})', text)]


@pytest.mark.parametrize("kind", ["document", "search_result"])
@pytest.mark.parametrize("count", [3, 4])
def test_markers_inside_a_block_take_slots_too(kind, count):
    block = cited(kind, {"type": "ephemeral"}, count)
    driver = Driver(profile="lossless", edit=lambda body: body["messages"][0]["content"].insert(0, block))
    assert [len(lifetimes(one)) for one in driver.play(busy(WORDY, 3))[1:]] == [4] * 3


def test_a_marker_ahead_of_a_longer_lived_one_inside_a_block_lives_as_long():
    block = cited("document", {"type": "ephemeral", "ttl": "1h"}, 1)
    driver = Driver(profile="lossless", edit=lambda body: body["messages"][0]["content"].append(block))
    assert lifetimes(sending(replace(WORDY, turns=()).user(name) for name in "ab")(driver)[-1]) == ["1h", "1h"]


def test_each_marked_part_of_a_result_takes_a_slot():
    parts = cited("search_result", {"type": "ephemeral"}, 3)["content"]
    body = {"messages": [{"role": "tool", "tool_call_id": "a", "content": parts}]}
    assert free_slots(CHAT.read(body).blocks, None) == 1


def test_learning_changes_no_content():
    marked, plain = (sending(MIXED)(Driver(profile="lossless", breakpoints=on)) for on in (True, False))
    assert [one.blocks for one in marked] == [one.blocks for one in plain]
    assert bill(marked) < bill(plain)


class CountingLedger(MemoryLedger):
    trips = 0

    def read(self, keys):
        self.trips += 1
        return super().read(keys)


@pytest.mark.parametrize("edit", [None, habits.remind_in_block])
def test_learning_adds_no_trip_to_the_ledger_before_a_request_leaves(edit):
    def trips(**options):
        driver = Driver(profile="lossless", ledger=CountingLedger(), edit=edit, **options)
        for talk in MIXED:
            driver.ledger.trips = 0
            exchange = driver.prepare(talk)
            yield driver.ledger.trips
            driver.deliver(exchange)

    assert list(trips()) == list(trips(breakpoints=False))
