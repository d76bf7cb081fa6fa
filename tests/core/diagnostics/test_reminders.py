"""A client that ends each request with text which the next one lacks."""

from dataclasses import replace

import pytest

from pxcache_core.diagnostics.causes import Cause
from tests.fakes import habits
from tests.fakes.driver import Driver
from tests.fakes.habits import READ, WRITE, chatting, windows
from tests.fakes.work import WORDY, busy, prose

LOOP = busy(WORDY, 4)


def conversations(sent):
    return {one.event.conversation for one in sent}


def causes(sent):
    return [one.event.miss and one.event.miss.cause for one in sent]


@pytest.mark.parametrize("profile", ["observe", "lossless"])
@pytest.mark.parametrize(
    "remind",
    [
        habits.remind_in_block,
        habits.remind_in_blocks,
        habits.remind_in_user_message,
        habits.remind_in_system_message,
        habits.remind_in_last_text,
        habits.remind_now_and_then,
    ],
)
def test_its_requests_are_one_conversation(remind, profile):
    sent = Driver(profile=profile, edit=remind).play(chatting(4))
    assert len(conversations(sent)) == 1
    assert [one.event.compared_with for one in sent[1:]] == [one.event.id for one in sent[:-1]]
    assert not {Cause.OWN_FAULT, Cause.UNEXPLAINED, Cause.HISTORY_EDITED} & set(causes(sent))


def test_two_such_conversations_stay_apart():
    driver, other = Driver(edit=habits.remind_in_block), busy(replace(WORDY, turns=()).user("Write docs."), 4, 20)
    pairs = [(driver.send(one), driver.send(two)) for one, two in zip(LOOP.steps(), other.steps(), strict=True)]
    first, second = map(conversations, zip(*pairs, strict=True))
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


def test_so_is_a_sliding_window_with_a_reminder():
    driver = Driver(edit=habits.remind_in_block)
    assert len(conversations([driver.send(talk) for talk in windows(busy(WORDY, 7))])) == 1


def test_and_one_that_moves_its_files_behind_the_finished_turns():
    driver, start = Driver(edit=habits.remind_in_last_text), replace(WORDY, turns=()).user("Example?").assistant("So.")
    asked = start.user(prose("old")).assistant("Ok.").user("Why?").assistant("Because.").user("Fix it.")
    done = start.user("Why?").assistant("Because.").user("Fix it.").assistant("Fixed.")
    sent = [driver.send(talk) for talk in (asked, done.user(prose("new")).assistant("Ok.").user("Test it."))]
    assert (len(conversations(sent)), causes(sent)) == (1, [None, Cause.HISTORY_EDITED])


def test_once_the_marker_is_before_it_there_is_no_miss():
    sent = Driver(profile="lossless", edit=habits.remind_in_block).play(LOOP)
    assert causes(sent) == [None, Cause.NO_BREAKPOINT, None, None, None]


@pytest.mark.parametrize(
    ("wire_format", "remind", "whose"),
    [
        ("anthropic", habits.remind_in_marked_block, "the client's own marker"),
        ("anthropic", habits.remind_under_request_marker, "the automatic marker"),
        ("responses", habits.remind_in_user_message, "the automatic marker"),
    ],
)
def test_a_marker_on_it_is_named_placed_and_priced(wire_format, remind, whose):
    sent = Driver(wire_format, "observe", edit=remind).play(LOOP)
    assert causes(sent) == [None, *[Cause.MOVING_MARKER] * 4]
    before, miss = sent[-2], sent[-1].event.miss
    assert (miss.detail, miss.place.section, miss.place.layer) == (whose, "messages", len(before.blocks) - 1)
    assert miss.lost_tokens == pytest.approx(before.seen.usage.total, rel=0.05)
    assert miss.lost_usd == pytest.approx(miss.lost_tokens * (WRITE - READ) * sent[-1].exchange.model.price / 1e6)


def test_such_a_marker_is_named_once_where_pxcache_adds_a_better_one():
    sent = Driver(profile="lossless", edit=habits.remind_in_marked_block).play(LOOP)
    assert causes(sent) == [None, Cause.MOVING_MARKER, None, None, None]


def test_one_inside_a_long_message_costs_that_message():
    text = prose("pasted", 100)
    talk = chatting(1, chatting(3).assistant("Go on.").user(text))
    sent = Driver(profile="lossless", edit=habits.remind_in_last_text).play(talk)
    miss = sent[-1].event.miss
    assert (miss.cause, miss.place.offset) == (Cause.REMINDER_IN_BLOCK, len(text))
    assert miss.lost_tokens == pytest.approx(sent[-2].seen.usage.fresh, rel=0.2)


def test_an_entry_ahead_of_it_that_the_provider_lost_is_not_blamed_on_it():
    driver = Driver(profile="lossless", edit=habits.remind_in_marked_block)
    driver.play(LOOP)
    driver.judge.forget_cache()
    assert causes(driver.play(busy(LOOP, 1))) == [Cause.UNEXPLAINED]


def test_a_message_that_the_provider_clears_is_no_miss():
    def add(body):
        body["messages"].append({"role": "system", "clear_at": "next_user_message", "content": prose("note", 20)})

    sent = Driver(profile="lossless", edit=add).play(LOOP)
    assert (len(conversations(sent)), causes(sent)[2:]) == (1, [None] * 3)
