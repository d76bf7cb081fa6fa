"""The ledger's rules, each seen from outside."""

import gc
from dataclasses import replace
from itertools import pairwise

import pytest

from pxcache_core.store.records import FORMS
from pxcache_core.store.table import Table
from tests.fakes.conversation import FORMATS, Assistant, Results
from tests.fakes.driver import BOUND, DAY, Driver, reply_to
from tests.fakes.follower import expanded
from tests.fakes.ledgers import OpenLedger
from tests.fakes.script import Call, Reply, Status
from tests.fakes.work import START, WORDY, busy, log, long_talk, numbered, prose, read, run, source

FILE = source("a.py")
TWICE = read(read(START, "a.py", FILE), "a.py", FILE)
HINT = {"type": "text", "text": "Remember the rules."}
every_format = pytest.mark.parametrize("wire_format", FORMATS)


def is_pointer(text):
    return text.startswith("[pxcache: this result is identical")


def stored(talk, wire_format="anthropic", **options):
    """A driver that has sent `talk` and can make no new forms, so that any form must come from the ledger."""
    driver = Driver(wire_format, "lossless", **options)
    driver.play(talk)
    driver.configure("observe")
    driver.restart()
    return driver


def on_branch(talk, branch):
    return replace(talk, system=f"{WORDY.system}\n<env>\nWorking directory: /app\nBranch: {branch}\n</env>")


def branches_in(sent):
    return [line.split()[-1] for line in sent.text.split("\n") if line.startswith("Branch")]


def after_an_epoch(driver, talk=None):
    talk = talk or long_talk()
    before = driver.play(talk)
    driver.clock.advance(DAY)
    [began] = driver.play(longer := busy(talk, 1))
    assert began.event.epoch
    return before, began, longer


def masking(wire_format="anthropic", **options):
    return Driver(wire_format, "lossless", **{"mask": True, "mask_window": 3, "expected_turns": 1} | options)


def test_no_two_tables_share_a_prefix():
    prefixes = [table.prefix for table in gc.get_objects() if type(table) is Table]
    assert len(prefixes) == len(set(prefixes)) > 15
    assert {len(prefix) for prefix in prefixes} == {1}


# Keys come from content


@every_format
def test_other_call_ids_are_another_run(wire_format):
    def renamed(turn):
        match turn:
            case Assistant():
                return replace(turn, calls=tuple(replace(call, id=f"x{call.id}") for call in turn.calls))
            case Results():
                return Results(tuple(replace(r, call=replace(r.call, id=f"x{r.call.id}")) for r in turn.results))
        return turn

    sent = stored(TWICE, wire_format).send(replace(TWICE, turns=tuple(map(renamed, TWICE.turns))))
    assert sent.untouched


@every_format
def test_system_tools_markers_and_reasoning_are_no_part_of_a_key(wire_format):
    other = replace(START, system="You review code.", tools=START.tools[:1])
    other = read(read(other, "a.py", FILE, thinking="Look."), "a.py", FILE, thinking="Again.")
    sent = stored(TWICE, wire_format).send(other, markers=True)
    assert is_pointer(sent.results[1])
    assert "You review code." in sent.text


@pytest.mark.parametrize(("name", "arguments"), [("read", {"file_path": "a.py"}), ("Read", {"file_path": "b.py"})])
def test_a_result_is_keyed_with_its_call(name, arguments):
    sent = stored(TWICE).send(read(START, "a.py", FILE).tool(name, arguments, numbered(FILE)))
    assert sent.untouched


def test_output_in_a_user_message_is_keyed_with_the_text_that_asked_for_it():
    def asking(*commands):
        talk = replace(START, tools=())
        for command in commands:
            talk = talk.assistant(f"```bash\n{command}\n```").user(f"<returncode>0</returncode>\n{FILE}")
        return talk

    driver = stored(asking("cat a.py", "cat a.py"), "chat")
    assert is_pointer(driver.send(asking("cat a.py", "cat a.py")).blocks[-1].text)
    assert driver.send(asking("cat a.py", "cat b.py")).untouched


@every_format
def test_forks_and_sub_agents_interleave(wire_format):
    driver, helper = Driver(wire_format), replace(START, turns=()).user("Find the callers.")
    trunk = driver.play(TWICE)[-1]
    branches = [busy(TWICE, 1), TWICE.assistant("Done.").user("Why?"), read(helper, "a.py", FILE)]
    firsts = [driver.play(branch)[-1] for branch in branches]
    assert [first.extends(trunk) for first in firsts] == [True, True, False]
    assert firsts[2].results == [numbered(FILE)]
    assert all(driver.send(busy(branch, 1)).extends(first) for branch, first in zip(branches, firsts, strict=True))


@every_format
def test_a_retry_is_the_same_bytes_under_other_settings(wire_format):
    driver, talk = Driver(wire_format, "max"), run(TWICE, "make", log(1, 300))
    first = driver.send(talk, Status(529))
    driver.configure("lossless")
    driver.restart()
    assert not first.untouched
    assert driver.send(talk).seen.raw == first.seen.raw


def test_an_edited_history_gets_fresh_decisions_from_the_edit_on():
    driver = stored(read(run(TWICE, "make", "old"), "a.py", FILE, text="Once more."))
    edited = driver.send(read(run(TWICE, "make", "new"), "a.py", FILE, text="Once more."))
    assert [is_pointer(text) for text in edited.results] == [False, True, False, False]


@pytest.mark.parametrize(
    "talk",
    [replace(START, system=FILE), START.assistant(FILE).user("Go."), run(START, "ls", "a.py", thinking=FILE)],
    ids=["system", "reply", "reasoning"],
)
def test_pointers_target_only_what_the_chain_covers(talk):
    assert Driver(profile="lossless").send(run(talk, "cat a.py", FILE)).results[-1] == FILE


def test_a_chunk_stands_only_for_the_very_blocks_that_it_holds():
    driver = Driver(profile="lossless", collapse=True, mask_window=3, expected_turns=1)
    _, began, talk = after_an_epoch(driver)
    assert began.pictures
    turns = list(talk.turns)
    turns[3] = replace(turns[3], text="Words that the pages do not hold.")
    sent = driver.send(replace(talk, turns=tuple(turns)))
    assert "Words that the pages do not hold." in sent.text
    assert not sent.pictures


# What is new


@every_format
def test_history_first_met_in_mid_conversation_is_new_and_cold(wire_format):
    sent = masking(wire_format).send(read(read(long_talk(), "a.py", FILE), "a.py", FILE).assistant("So.").user("Go."))
    assert is_pointer(sent.results[-1])
    assert sent.event.epoch.trigger == "cold"


def test_an_unrecorded_block_ahead_of_bound_thinking_goes_as_it_came():
    talk = read(read(read(WORDY, "a.py", FILE), "a.py", FILE), "b.py", FILE, thinking="A copy?")
    sent = Driver(profile="max", model=BOUND, image_reads=False, move_environment=True).send(on_branch(talk, "a"))
    assert [is_pointer(text) for text in sent.results] == [False, False, True]
    assert not sent.pictures


@every_format
def test_going_as_it_came_is_recorded_under_observe(wire_format):
    driver = Driver(wire_format, "observe")
    observed = driver.play(TWICE)[-1]
    driver.configure("lossless")
    driver.restart()
    [sent] = driver.play(read(TWICE, "a.py", FILE))
    assert sent.extends(observed)
    assert [is_pointer(text) for text in sent.results] == [False, False, True]


# System and tool forms


@every_format
def test_a_first_request_is_never_repaired(wire_format):
    driver = Driver(wire_format)
    assert [branches_in(driver.send(on_branch(START, branch))) for branch in ("a", "b")] == [["a"], ["b"]]


def test_a_request_inherits_from_the_longest_one_that_it_extends():
    driver = Driver(profile="lossless")
    driver.send(on_branch(START, "a"), reply_to(START, busy(START, 1)))
    longer = driver.send(on_branch(busy(START, 1), "b"))
    sent = driver.send(on_branch(busy(START, 3), "b"))
    assert sent.extends(longer)
    assert branches_in(sent) == ["a", "b"]


@every_format
@pytest.mark.parametrize("now", ["a", "b", "c"])
def test_among_rivals_it_inherits_from_the_one_whose_reply_it_holds(wire_format, now):
    driver = Driver(wire_format, "lossless")
    driver.send(on_branch(START, "a"), Reply(prose("a", 8)))
    second = driver.send(on_branch(START, "b"), Reply(prose("b", 8)))
    driver.restart()
    sent = driver.send(on_branch(START.assistant(prose("b", 8)).user("Go on."), now))
    assert sent.extends(second)
    assert branches_in(sent)[-1] == now


def test_a_reply_is_also_known_by_its_call():
    driver, talk = Driver(profile="lossless"), busy(START, 1)
    driver.send(on_branch(START, "a"), Reply(calls=(Call("other", "Bash", {}),)))
    driver.send(on_branch(START, "b"), Reply(calls=talk.turns[1].calls))
    assert branches_in(driver.send(on_branch(talk, "c"))) == ["b", "c"]


def test_among_rivals_with_the_same_reply_it_inherits_from_its_like_or_from_none():
    driver, talk = Driver(profile="max"), busy(WORDY, 1)
    firsts = [driver.send(on_branch(WORDY, branch), reply_to(WORDY, talk)) for branch in ("a", "b")]
    driver.configure("lossless")
    assert driver.send(on_branch(talk, "b")).extends(firsts[1])
    stranger = driver.send(on_branch(talk, "c"))
    assert branches_in(stranger) == ["c"]
    assert firsts[1].pictures
    assert not stranger.pictures


# Epochs


@every_format
def test_an_epoch_applies_only_to_chains_through_its_key(wire_format):
    driver = masking(wire_format)
    before, began, talk = after_an_epoch(driver)
    driver.configure("observe")
    driver.restart()
    assert not began.extends(before[-1])
    assert driver.send(busy(talk, 1)).extends(began)
    assert driver.send(run(long_talk(), "make other", "ok")).extends(before[-1])
    assert driver.send(long_talk()).blocks == before[-1].blocks


def test_retries_and_token_counts_begin_no_epoch():
    driver, talk = masking(), long_talk()
    last = driver.play(talk)[-1]
    driver.clock.advance(DAY)
    assert driver.send(talk).blocks == last.blocks
    assert driver.send(replace(talk, system=f"{talk.system} Be brief.")).results == last.results
    driver.clock.advance(DAY)
    assert driver.count(busy(talk, 1)).extends(last)
    assert driver.send(busy(talk, 1)).event.epoch


def test_a_client_that_never_repeats_its_last_block_gets_no_epochs():
    driver, sent = masking(), []
    for step in long_talk(12).steps():
        sent.append(driver.send(step, edit=lambda body: body["messages"][-1]["content"].append(HINT)))
    assert not any(one.event.epoch for one in sent)
    assert sent[-1].results[:-1] == sent[-2].results


# A model switch


def test_a_model_switch_keeps_the_forms():
    driver = Driver(profile="lossless")
    before = driver.play(TWICE)[-1]
    driver.configure("observe")
    assert driver.send(busy(TWICE, 1), model="claude-haiku-4-5").extends(before)


@pytest.mark.parametrize("first_model", [BOUND, "claude-fable-5"], ids=["from the start", "on a second try"])
def test_bound_thinking_stays_bound_under_any_model(first_model):
    driver, talk = masking(model=BOUND), long_talk(9, 40)
    driver.model = first_model
    driver.play(talk)
    driver.model = BOUND
    driver.send(talk, Reply("I see.", thinking="Hm."))
    talk = talk.assistant("I see.", thinking="Hm.").user("Go on.")
    driver.clock.advance(DAY)
    away = driver.send(talk, model="claude-fable-5")
    assert away.event.no_epoch == "bound thinking follows"
    assert driver.send(busy(talk, 1)).extends(away)


def test_the_same_work_on_a_bound_model_is_spared_the_epochs_of_an_unbound_one():
    free = masking()
    after_an_epoch(free, long_talk(thinks=True))
    sent = masking(model=BOUND, ledger=free.ledger).play(busy(long_talk(thinks=True), 3))
    assert all(later.extends(earlier) for earlier, later in pairwise(sent))


def test_text_for_a_model_without_vision_does_not_replace_the_pages():
    driver, talk = Driver(profile="max"), run(WORDY, "make", log(1, 150))
    drawn = driver.play(talk)[-1]
    blind = driver.send(busy(talk, 1, 3), model="claude-3-5-haiku")
    assert drawn.pictures
    assert not blind.pictures
    assert blind.results[0] == log(1, 150)
    assert WORDY.system in blind.text
    assert driver.send(busy(talk, 2, 3)).extends(drawn)


# Deltas


def as_deltas(driver, talk, **how):
    sent = []
    for step in talk.steps():
        turn = next(iter(talk.turns[len(step.turns) :]), Assistant("Done."))
        previous = sent[-1].seen.response["id"] if sent else None
        sent.append(driver.send(step, Reply(turn.text, turn.calls), previous_response_id=previous, **how))
    return sent


@pytest.mark.parametrize("profile", ["lossless", "max"])
def test_deltas_and_a_full_resend_meet_on_the_same_keys(profile):
    driver = Driver("responses", profile, image_reads=False, context_pack=lambda: "A pack.")
    talk = run(read(read(WORDY, "a.py", FILE), "a.py", FILE), "make", log(1, 150))
    deltas = as_deltas(driver, talk)
    assert len(deltas[-1].body["input"]) == 1
    assert is_pointer(deltas[-1].results[1])
    driver.configure("observe")
    driver.restart()
    assert driver.send(busy(talk, 1)).extends(deltas[-1])


def test_a_delta_is_repaired_like_a_full_request():
    driver, talk = Driver("responses", "lossless"), busy(START, 1)
    first = driver.send(on_branch(START, "a"), Reply(calls=talk.turns[1].calls))
    driver.restart()
    delta = driver.send(on_branch(talk, "b"), previous_response_id=first.seen.response["id"])
    assert branches_in(delta) == ["a", "b"]
    assert driver.send(on_branch(talk, "b")).blocks == delta.blocks


@pytest.mark.parametrize("instructions", ["", "Be careful."])
@pytest.mark.parametrize("developer", [False, True])
def test_deltas_hold_the_context_pack_once(instructions, developer):
    def with_developer_message(body):
        if developer and "previous_response_id" not in body:
            body["input"].insert(0, {"role": "developer", "content": "Use tabs."})

    driver = Driver("responses", context_pack=lambda: "A pack.", edit=with_developer_message)
    talk = busy(replace(START, system=instructions), 2)
    deltas = as_deltas(driver, talk)
    assert [sent.text.count("A pack.") for sent in deltas] == [1, 1, 1]
    assert driver.send(talk).blocks == deltas[-1].blocks


def test_a_delta_begins_no_epoch():
    driver = masking("responses", mask_early=("Bash",))
    assert {sent.event.no_epoch for sent in as_deltas(driver, long_talk())[1:]} == {"the provider holds the history"}


def test_deltas_after_an_unknown_id_get_no_pointers():
    driver, talk = Driver("responses", "lossless"), read(TWICE, "a.py", FILE)
    unseen = driver.judge.ask("/v1/responses", driver.request(START).raw).response["id"]
    for step, turn in zip(talk.assistant("x").steps()[:-1], talk.turns[1::2], strict=True):
        step = step if len(step.turns) > 1 else step.assistant("Well.").user("Go.")
        unseen = driver.send(step, Reply(calls=turn.calls), previous_response_id=unseen).seen.response["id"]
    assert driver.send(talk, previous_response_id=unseen).results == [numbered(FILE)] * 3


# Lost records


def test_no_pointer_relies_on_a_form_that_was_pruned():
    """Its line numbers count the target as it was cut."""
    driver, output = Driver(profile="lossless", ledger=OpenLedger(), budget=True), log(1, 300)
    kept = Driver(profile="lossless", budget=True).send(run(START, "make", output)).results[0].split("\n")
    tail = "\n".join(line for line in kept if not line.startswith("[pxcache"))
    talk = run(run(START, "make", output), "make tail", tail)
    sent = driver.play(talk)
    assert "are the same as" in sent[-1].results[1]
    del driver.ledger.records[FORMS.prefix + sent[1].exchange.match.chain.tip]
    driver.configure("lossless")
    for turns in (1, 2):
        driver.restart()
        assert expanded(driver.send(busy(talk, turns)).blocks)[:2] == [output, tail]
