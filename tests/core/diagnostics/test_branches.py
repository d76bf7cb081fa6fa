"""Each request is compared with the right earlier one, so that ordinary traffic raises no alarm."""

from dataclasses import replace
from itertools import chain, pairwise

import pytest

from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.stream import ReplyReader
from tests.core.diagnostics.talks import RULES, answered, chat_usage, opened, prose, with_result, with_turns, worked
from tests.fakes.conversation import FORMATS, TOOLS, Conversation, User
from tests.fakes.driver import Driver
from tests.fakes.script import ErrorEvent, Reply, Status

TALK = worked(opened(), 4)
NEXT = worked(TALK)


@pytest.fixture(params=FORMATS)
def driver(request):
    return Driver(request.param, "observe", markers=request.param == "anthropic")


def alarms(sent):
    return [(one.event.miss, one.event.divergence) for one in sent if one.event.miss or one.event.divergence]


@pytest.mark.parametrize("profile", ["observe", "balanced"])
def test_growth_at_the_end_and_a_moved_marker_are_no_divergence(driver, profile):
    driver.configure(profile, image_results=profile == "balanced")
    driver.markers = True
    sent = driver.play(TALK.assistant("Done.").user("Why?"))

    assert alarms(sent) == []
    assert [one.event.relation for one in sent] == ["new", *["extends"] * 5]
    assert [one.event.turn for one in sent] == [1, 2, 3, 4, 5, 6]
    assert {one.event.conversation for one in sent} == {sent[0].event.id}
    assert all(later.event.compared_with == one.event.id for one, later in pairwise(sent))


def test_text_added_to_the_newest_turn_is_growth(driver):
    driver.play(TALK)
    sent = driver.send(TALK.user("Stop, and sum up."))

    assert (sent.event.relation, alarms([sent])) == ("extends", [])


@pytest.mark.parametrize(
    "other",
    [
        opened("Write the docs."),
        opened(system=f"Working directory: /other\n{RULES}"),
        opened(system=prose("critic", 5000).upper()),
        replace(opened(), tools=()),
    ],
    ids=["another task", "the same words in another folder", "for another agent", "without tools"],
)
def test_a_new_conversation_is_no_miss(driver, other):
    [first] = driver.play(opened())
    sent = driver.send(other)

    assert (sent.event.relation, alarms([sent])) == ("new", [])
    assert sent.event.conversation != first.event.conversation


def test_the_same_task_run_again_is_a_new_conversation_whose_head_held(driver):
    driver.play(TALK)
    again = [driver.send(step) for step in worked(opened(), 2, seed="again").steps()]

    assert alarms(again) == []
    assert {one.event.conversation for one in again} == {again[0].event.id}
    assert again[0].event.static_prefix_held


def test_one_agent_s_opening_sent_again_with_another_clock_is_a_miss(driver):
    driver.send(opened(system=f"It is 10:00.\n{RULES}"))
    event = driver.send(opened(system=f"It is 10:05.\n{RULES}")).event

    assert (event.miss.cause, event.divergence.offset) == (Cause.CLOCK, 10)


def test_interleaved_agents_are_each_compared_with_their_own_last_request(driver):
    agents = [
        TALK,
        worked(opened("Search the tree."), 4, seed="twin"),
        worked(opened(system=prose("explorer", 5000).upper()), 4, seed="same task"),
        worked(replace(opened("Review it."), tools=TOOLS[:1]), 4),  # whose calls and results equal the first's
    ]
    rounds = [[driver.send(step) for step in steps] for steps in zip(*(talk.steps() for talk in agents), strict=True)]

    assert alarms(chain(*rounds)) == []
    for sent in zip(*rounds, strict=True):
        assert [one.event.compared_with for one in sent[1:]] == [one.event.id for one in sent[:-1]]


def test_many_parallel_results_that_another_agent_also_got_do_not_hide_the_conversation(driver):
    uses = [("Read", {"file_path": f"{n}.py"}, prose(n, 100)) for n in range(8)]
    driver.play(opened("Another task.").parallel(*uses))
    first, second = driver.play(opened().parallel(*uses))

    assert (second.event.compared_with, alarms([second])) == (first.event.id, [])


def test_forks_grow_side_by_side(driver):
    trunk = TALK.assistant("Done.")
    driver.play(trunk.user("Now the tests."))
    forks = [driver.send(trunk.user("Now the docs.")), driver.send(worked(TALK.steps()[2], seed="rewound"))]
    grown = [driver.send(worked(trunk.user(words))) for words in ("Now the tests.", "Now the docs.")]

    assert [one.event.relation for one in forks + grown] == ["fork", "fork", "extends", "extends"]
    assert alarms(forks + grown) == []


def test_a_completed_prefill_is_no_edit():
    driver = Driver("chat", "observe", model="deepseek-v4-pro")
    first = driver.send(opened().assistant("{"))
    second = driver.send(opened().assistant('{"ok": true}').user("Again.").assistant("{"))

    assert (second.event.compared_with, alarms([second])) == (first.event.id, [])


def test_side_requests_are_billed_but_stay_out_of_the_conversation(driver):
    last = driver.play(TALK)[-1]
    title = driver.send(Conversation("Generate a short title for this.", ()).user("Fix the parser."))
    check = driver.send(TALK.user("Is this command safe?"), auxiliary=True)
    after = driver.send(NEXT)

    assert [(one.event.kind, one.event.relation) for one in (title, check)] == [("side", None)] * 2
    assert (title.event.conversation, check.event.conversation) == ("", last.event.conversation)
    assert title.event.bill.billed_tokens == title.seen.usage.total
    assert (after.event.compared_with, alarms([title, check, after])) == (last.event.id, [])


def test_a_token_count_is_no_turn():
    driver = Driver("anthropic", "observe", markers=True)
    last = driver.play(TALK)[-1]
    count = driver.send(NEXT, path="/v1/messages/count_tokens", edit=lambda body: body.pop("max_tokens")).event

    assert (count.kind, count.bill, count.relation) == ("count", None, None)
    assert driver.send(NEXT).event.compared_with == last.event.id


def test_a_summary_is_a_compaction_only_once(driver):
    driver.play(TALK)
    summary = "This session is being continued from a previous conversation.\n" + prose("summary", 500)
    compacted, *later = driver.play(worked(opened(summary), 3))
    rewound = driver.send(worked(opened(summary), seed="rewound"))

    assert compacted.event.miss.cause is Cause.HISTORY_COMPACTED
    assert alarms([*later, rewound]) == []


def test_a_retry_of_an_answered_request_is_the_same_turn(driver):
    first = driver.play(TALK)[-1]
    again = driver.send(TALK)

    assert (again.event.relation, again.event.turn, alarms([again])) == ("retry", first.event.turn, [])


@pytest.mark.parametrize("status", [429, 529])
def test_a_rejected_request_is_no_turn_and_has_no_bill(driver, status):
    refused_opening = driver.send(opened(), Status(status)).event
    last = [driver.send(step) for step in TALK.steps()][-1]
    refused = driver.send(NEXT, Status(status)).event
    sent = driver.send(NEXT)

    assert refused_opening.conversation == ""
    assert (refused.outcome, refused.status, refused.bill, refused.miss) == ("rejected", status, None, None)
    assert (sent.event.relation, sent.event.compared_with, sent.event.turn) == ("extends", last.event.id, refused.turn)
    assert alarms([sent]) == []


@pytest.mark.parametrize(("action", "outcome"), [(ErrorEvent(), "error"), (Reply("Cut off."), "aborted")])
def test_a_broken_stream_is_no_extra_turn_and_its_retry_claims_no_false_saving(driver, action, outcome):
    driver.configure("lossless", budget=True)
    talk = worked(TALK, tokens=6000)
    last = driver.play(TALK)[-1]
    exchange = driver.prepare(talk, stream=True)
    driver.judge.queue(action)
    seen = driver.judge.ask(exchange.request.path, exchange.body)
    reader = ReplyReader(exchange.wire)
    for frame in list(seen.format.frames(seen.events))[: 2 if outcome == "error" else 1]:
        reader.feed(frame)
    broken = driver.engine.settle(exchange, Outcome("broken", reader.close(), aborted=outcome == "aborted")).event
    retried, following = driver.send(talk), driver.send(worked(talk))

    assert (broken.outcome, broken.miss) == (outcome, None)
    assert [broken.turn, retried.event.turn, following.event.turn] == [last.event.turn + n for n in (1, 1, 2)]
    assert {broken.conversation, retried.event.conversation} == {last.event.conversation}
    assert alarms([retried, following]) == []
    bill = retried.event.bill  # the client's own retry would have been read whole too
    assert bill.direct_units == pytest.approx(0.1 * bill.direct_tokens, rel=0.01)


def test_usage_that_is_missing_is_no_miss(driver):
    events = [answered(driver, step, None) for step in TALK.steps()]

    assert [(event.miss, event.hit_rate, event.bill.billed_basis) for event in events] == [
        (None, None, "estimated")
    ] * 5


def test_a_hit_that_falls_one_step_short_is_no_miss():
    driver = Driver("chat", "observe", model="gpt-5.5")
    answered(driver, TALK, chat_usage(12_200, 0))

    assert answered(driver, NEXT, chat_usage(13_700, 10_240)).miss is None


def test_a_stored_response_is_continued_not_deleted():
    driver = Driver("responses", "observe")
    sent = [driver.send(opened())]
    for words in ("Go on.", "And on."):
        talk = opened().assistant("All done here.").user(words + prose(words, 2000))
        sent.append(driver.send(talk, previous_response_id=sent[-1].seen.response["id"]))
    sent.append(driver.send(talk.assistant("").user("Back."), previous_response_id=sent[0].seen.response["id"]))

    assert [one.event.relation for one in sent] == ["new", *["continues"] * 3]
    assert ({one.event.conversation for one in sent}, alarms(sent)) == ({sent[0].event.id}, [])

    changed = replace(talk, tools=TOOLS[:3])
    miss = driver.send(changed, previous_response_id=sent[2].seen.response["id"]).event.miss
    assert (miss.cause, miss.detail) == (Cause.TOOLS_REMOVED, "Grep")


def test_a_request_with_no_messages_gets_an_event():
    event = answered(Driver("chat"), Conversation("", ()), chat_usage(3, 0))

    assert (event.turn, event.layers, event.bill.billed_tokens) == (0, [], 3)


@pytest.fixture
def restart(driver, tmp_path):
    def start_anew():
        if isinstance(driver.ledger, SqliteLedger):
            driver.ledger.close()
        driver.ledger = SqliteLedger(tmp_path / "ledger.sqlite")
        driver.restart()

    start_anew()
    yield start_anew
    driver.ledger.close()


def test_a_change_far_into_a_huge_result_is_given_no_offset_after_a_restart():
    driver = Driver("chat", "observe")
    driver.play(TALK)
    talk = TALK.tool("Bash", {"command": "cat table"}, "0123456789 row\n" * 40_000)
    answered(driver, talk, chat_usage(200_000, 0))
    driver.restart()
    edited = with_result(worked(talk), 10, lambda text: f"{text[:590_000]}!")
    place = answered(driver, edited, chat_usage(200_000, 0)).divergence

    assert (place.role, place.name, place.offset) == ("user", "Bash", None)


def test_an_edited_last_message_is_a_miss_although_the_user_said_the_same_before():
    def goes_on(talk, words):
        return talk.assistant("Shall I go on?").user(words)

    words = prose("go on", 2000)
    talk = worked(goes_on(opened(), words), 3)
    driver = Driver(profile="observe", markers=True)
    driver.play(goes_on(talk, words))
    sent = driver.send(worked(goes_on(talk, f"No. {words}")))

    assert sent.event.miss.cause is Cause.HISTORY_EDITED
    assert sent.event.miss.lost_tokens == pytest.approx(2000, rel=0.15)


def test_diagnosis_survives_a_restart(driver, restart):
    last = driver.play(TALK)[-1]
    restart()
    grown = driver.send(NEXT)
    assert (grown.event.compared_with, alarms([grown])) == (last.event.id, [])

    restart()
    edited = with_result(worked(NEXT), 2, lambda text: f"{text[:1000]}!{text[1001:]}")
    miss = driver.send(edited).event.miss
    assert (miss.cause, miss.place.offset, miss.place.exact) == (Cause.HISTORY_EDITED, 960, False)

    restart()
    miss = driver.send(replace(worked(edited), system=f"{RULES[:100]}!{RULES[101:]}")).event.miss
    assert (miss.cause, miss.place.offset, miss.place.exact) == (Cause.SYSTEM, 100, True)


def test_a_changed_date_in_a_message_is_known_after_a_restart(driver, restart):
    driver.play(with_turns(TALK, 0, 1, User("Today is 2027-01-11. Fix it.")))
    restart()
    miss = driver.send(with_turns(NEXT, 0, 1, User("Today is 2027-01-12. Fix it."))).event.miss

    assert miss.cause is Cause.CLOCK


def test_a_helper_that_is_shown_the_history_under_other_rules_does_not_displace_the_agent(driver):
    last = driver.play(TALK)[-1]
    driver.send(replace(TALK, system="Judge the work below.").user("Is it done?"))
    sent = driver.send(NEXT)

    assert (sent.event.compared_with, sent.event.static_prefix_held, alarms([sent])) == (last.event.id, True, [])
