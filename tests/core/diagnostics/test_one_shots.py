"""Requests that continue nothing, and repeat much of one another."""

from dataclasses import replace

import pytest

from pxcache_core.conversation.exchange import Role
from pxcache_core.diagnostics.causes import Cause
from tests.core.diagnostics.talks import answered
from tests.fakes import habits
from tests.fakes.conversation import TOOLS, Conversation
from tests.fakes.driver import HOUR, Driver
from tests.fakes.habits import READ, ask_for_json, bill, document, questions
from tests.fakes.work import WORDY, busy

NAMED = [Conversation(f"User: {name}\n{document()}", ()).user(f"I am {name}.") for name in ("Ann", "Bo", "Cy", "Di")]


def send(talks, wire_format="anthropic", profile="lossless", **how):
    driver = Driver(wire_format, profile, **how)
    return [driver.send(talk) for talk in talks]


def causes(sent):
    return [one.event.miss and one.event.miss.cause for one in sent]


def test_a_shared_document_without_a_marker_is_a_miss_each_time():
    sent = send(questions(document(), 4), profile="observe")
    assert causes(sent) == [None, *[Cause.SHARED_UNMARKED] * 3]
    assert len({one.event.conversation for one in sent}) == 4


def test_with_pxcaches_marker_only_the_second_question_misses():
    assert causes(send(questions(document(), 4))) == [None, Cause.SHARED_UNMARKED, None, None]


@pytest.mark.parametrize("wire_format", ["anthropic", "responses"])
def test_a_question_in_the_documents_block_is_placed_and_priced(wire_format):
    *_, before, last = sent = send(questions(document(), 3, one_block=True), wire_format)
    miss, usage = last.event.miss, last.seen.usage
    assert causes(sent) == [None, *[Cause.SHARED_IN_BLOCK] * 2]
    assert (miss.place.section, miss.place.index) == ("messages", 0)
    assert miss.place.offset == len(f"{document()}\n\nWhat does line ")
    assert (last.event.compared_with, last.diagnosis.detail.miss_excerpt.b) == (before.event.id, "2 say?")
    spared = bill([last]) - READ * usage.total
    assert miss.lost_usd == pytest.approx(spared * last.exchange.model.price / 1e6, rel=0.02)
    assert all(one.untouched or one.blocks[-1].text.startswith(document()) for one in sent)


def test_so_it_is_for_a_classifier_that_asks_for_json():
    sent = send(questions(document(), 3, system="Classify.", one_block=True), edit=ask_for_json)
    assert causes(sent) == [None, *[Cause.SHARED_IN_BLOCK] * 2]


@pytest.mark.parametrize("talk", [busy(WORDY, 2), habits.chatting(12)], ids=["tool loop", "chat"])
def test_a_check_in_json_of_an_agents_history_is_still_a_side_request(talk):
    driver = Driver()
    driver.play(talk)
    check = replace(talk, system="Who speaks next?", tools=()).assistant("Done.").user("Decide.")
    assert driver.send(check, edit=ask_for_json).exchange.role is Role.SIDE


@pytest.mark.parametrize("target", [{}, {"markers": True}, {"wire_format": "chat", "model": "gpt-5.5"}], ids=str)
def test_a_name_above_a_shared_system_prompt_is_placed(target):
    sent = send(NAMED, **target)
    miss = sent[-1].event.miss
    assert causes(sent) == [None, *[Cause.SHARED_BEHIND_CHANGE] * 3]
    assert (miss.place.section, miss.place.index, miss.place.offset) == ("system", 0, len("User: "))
    assert miss.lost_tokens == pytest.approx(sent[-1].seen.usage.total, rel=0.03)


def test_a_clock_above_it_is_named_as_one():
    talks = [Conversation(f"Current time: 12:0{at}\n{document()}", ()).user(f"Case {at}") for at in range(2)]
    assert causes(send(talks)) == [None, Cause.CLOCK]


def test_a_question_ahead_of_the_document_is_a_change_too():
    talks = [replace(talk, turns=talk.turns[::-1]) for talk in questions(document(), 3)]
    assert causes(send(talks)) == [None, *[Cause.SHARED_BEHIND_CHANGE] * 2]


def test_a_restart_loses_no_such_miss():
    driver = Driver()
    for talks in (NAMED, questions(document("other"), 2, one_block=True)):
        driver.send(talks[0])
        driver.restart()
        assert driver.send(talks[1]).event.miss.lost_tokens > 4000


def test_an_application_with_tools_shows_its_pattern_by_the_fourth_request():
    assert causes(send(replace(talk, tools=TOOLS) for talk in NAMED))[-1] is Cause.SHARED_BEHIND_CHANGE


def test_agents_that_open_alike_and_go_on_have_none():
    driver = Driver(markers=True)
    for name in "abcd":
        talk = replace(WORDY, system=f"Folder: {name}\n{WORDY.system}", turns=()).user(f"Task {name}")
        assert causes(driver.play(busy(talk, 1))) == [None, None]


def test_requests_with_little_in_common_have_none():
    assert causes(send(questions(document(at), 1)[0] for at in range(3))) == [None] * 3


@pytest.mark.parametrize("field", ["tenant", "credential"])
def test_anothers_request_is_not_compared_with(field):
    driver = Driver()
    assert causes([driver.send(talk, **{field: f"{at}"}) for at, talk in enumerate(NAMED)]) == [None] * 4


def test_nor_is_one_too_old_to_have_been_cached():
    driver = Driver()
    driver.send(NAMED[0])
    driver.clock.advance(HOUR)
    assert driver.send(NAMED[1]).event.miss is None


def mark_question(body):
    body["messages"][-1]["content"][-1] |= habits.EPHEMERAL


@pytest.mark.parametrize("target", [{}, {"edit": mark_question}, {"wire_format": "responses"}])
def test_the_reported_saving_is_the_providers(target):
    talks = questions(document(), 6)
    direct, sent = (send(talks, profile=profile, **target) for profile in ("observe", "lossless"))
    assert sum(one.event.bill.direct_units for one in sent) == pytest.approx(bill(direct), rel=0.02)


def test_the_hits_are_predicted_where_the_reply_has_no_usage():
    driver = Driver(profile="lossless")
    events = [answered(driver, talk, None) for talk in questions(document(), 4)]
    assert [bool(event.miss) for event in events] == [False, True, False, False]
    assert events[-1].bill.billed_units < 0.15 * events[-1].bill.direct_units
