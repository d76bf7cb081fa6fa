"""Masking and collapse, forced by an idle gap so that no test depends on the planner's numbers."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest

from pxcache_core.costs import tokens
from tests.fakes.conversation import FORMATS, compact
from tests.fakes.driver import BOUND, DAY, Driver, reply_to
from tests.fakes.follower import expanded
from tests.fakes.work import WORDY, busy, log, long_talk, numbered, png, prose, read, run, source

FILE, WINDOW = source("a.py"), 3
WAY_BACK = "The proxy answers the shell command `echo pxcache recall "
AHEAD_OF_STRINGS = "unordered and unpaired: "
every_format = pytest.mark.parametrize("wire_format", FORMATS)


def planning(wire_format="anthropic", **options):
    return Driver(wire_format, "lossless", **{"mask_window": WINDOW, "expected_turns": 1} | options)


def masking(wire_format="anthropic", **options):
    return planning(wire_format, mask=True, **options)


def collapsing(wire_format="anthropic", **options):
    return planning(wire_format, collapse=True, image_all_models=True, **options)


def after_a_pause(driver, talk):
    """The request that follows `talk` once the cache is cold."""
    driver.play(talk)
    driver.clock.advance(DAY)
    return driver.send(busy(talk, 1, 2))


def masked(sent):
    return ["old result left out" in text for text in sent.results]


@every_format
def test_an_idle_gap_triggers_a_free_epoch(wire_format):
    driver, direct = masking(wire_format), planning(wire_format)
    warm = driver.play(long_talk())
    assert all(later.extends(earlier) for earlier, later in pairwise(warm))
    sent, unmasked = after_a_pause(driver, long_talk()), after_a_pause(direct, long_talk())
    assert sent.event.epoch.trigger == "cold"
    assert masked(sent) == [True] * (10 - WINDOW) + [False] * WINDOW
    assert unmasked.seen.usage.read == 0
    assert sent.seen.usage.total < unmasked.seen.usage.total


def test_a_warm_cache_is_rewritten_only_where_that_pays_and_then_rarely():
    talk = long_talk(24, 60)
    epochs = [sent.event.epoch for sent in masking(expected_turns=100).play(talk) if sent.event.epoch]
    assert {epoch.trigger for epoch in epochs} == {"pays"}
    assert len(epochs) <= 24 / 3


def test_no_request_waits_for_its_newest_result_to_be_counted(monkeypatch):
    driver, counted = masking(), []
    driver.play(long_talk())
    monkeypatch.setattr(tokens, "estimate", lambda text: counted.append(text) or 1)
    assert driver.prepare(busy(long_talk(), 1)).changes.no_epoch == "does not pay yet"
    assert counted == []


@pytest.mark.parametrize(
    ("output", "trigger"), [("1,2,3,4\n" * 4000, "window"), (f"a{' ' * 200}\n" * 500, None)], ids=["dense", "padded"]
)
def test_the_newest_result_fills_the_window_by_its_tokens_and_not_by_its_size(output, trigger):
    driver = masking(models='[models."claude-fable-5"]\nwindow = 36000')
    driver.play(long_talk(12))
    epoch = driver.send(run(long_talk(12), "make table", output)).event.epoch
    assert (epoch and epoch.trigger) == trigger


def test_a_nearly_full_window_triggers_one_and_a_warning():
    sent = masking(models='[models."claude-fable-5"]\nwindow = 20000').play(long_talk(20, 60))
    assert "window" in {one.event.epoch.trigger for one in sent if one.event.epoch}
    assert "nearly fills the context window" in sent[-1].event.warnings[0]


@every_format
@pytest.mark.parametrize("driver", [masking, collapsing])
def test_a_fork_from_before_an_epoch_stays_valid(wire_format, driver):
    driver = driver(wire_format)
    before = driver.play(long_talk())
    began = after_a_pause(driver, long_talk())
    driver.configure("lossless")
    assert driver.send(run(long_talk(5), "make other", "ok")).extends(before[5])
    assert driver.send(busy(busy(long_talk(), 1, 2), 1)).extends(began)


def test_never_ahead_of_bound_thinking_even_when_cold():
    sent = after_a_pause(masking(model=BOUND, collapse=True), long_talk(thinks=True))
    assert not any(masked(sent))
    assert sent.event.no_epoch == "bound thinking follows"


def test_a_gateways_own_field_may_hold_bound_thinking():
    def signed(body):
        for message in body["messages"][2::2]:
            message["reasoning_details"] = [{"type": "reasoning.encrypted", "data": "c2ln"}]

    driver = masking("chat", host="openrouter.ai", model=f"anthropic/{BOUND}", edit=signed)
    assert not any(masked(after_a_pause(driver, long_talk())))


def test_a_bound_model_may_lose_what_follows_its_last_thinking():
    sent = after_a_pause(masking(model=BOUND), busy(long_talk(3, thinks=True), 8, 40))
    assert masked(sent)[:2] == [False, False]
    assert any(masked(sent))


def test_an_unknown_model_gets_no_epoch():
    assert after_a_pause(masking("chat", model="some-local-model"), long_talk()).event.no_epoch == "unknown model"


def test_a_stub_says_what_is_missing_and_names_a_recall_whatever_the_call_did():
    talk = busy(run(read(WORDY, "a.py", FILE), "make deploy", log(1)), 8, 40)
    of_read, of_command = after_a_pause(masking(), talk).results[:2]
    assert f'Read(file_path="a.py"), turn 1, {len(numbered(FILE)):,} characters. {WAY_BACK}' in of_read
    assert f'Bash(command="make deploy"), turn 2, {len(log(1)):,} characters. {WAY_BACK}' in of_command
    assert "repeat" not in of_command.lower()


def test_counts_go_into_the_event_with_totals():
    driver = masking()
    first = after_a_pause(driver, long_talk()).event
    second = after_a_pause(driver, busy(busy(long_talk(), 1, 2), 4, 40))
    total = second.event.removed_in_conversation
    assert total.results_masked == sum(masked(second)) > first.epoch.removed.results_masked == 10 - WINDOW
    assert total.tokens_saved == first.epoch.removed.tokens_saved + second.event.epoch.removed.tokens_saved


@pytest.mark.parametrize(
    ("use", "options"),
    [
        (("Bash", {"command": "ls"}, "x" * 399), {}),
        (("Bash", {"command": "make"}, log(1), True), {}),
        (("Skill", {"skill": "deploy"}, log(1)), {}),
        (("Grep", {"pattern": "x"}, log(1)), {"mask_never": ("Grep",)}),
    ],
    ids=["small", "error", "instructions", "listed"],
)
def test_what_is_never_masked(use, options):
    assert masked(after_a_pause(masking(**options), busy(WORDY.parallel(use), 8, 40)))[:2] == [False, True]


def test_a_listed_tool_is_masked_after_one_turn():
    talk = busy(WORDY, 2, 40).tool("Grep", {"pattern": "x"}, log(1, 100))
    assert masked(after_a_pause(masking(mask_early=("Grep",), mask_window=10), talk)) == [False, False, True, False]


def test_a_superseded_read_goes_first():
    talk = busy(read(read(read(WORDY, "a.py", FILE), "b.py", source("b")), "a.py", source("new")), 6, 2)
    assert masked(after_a_pause(masking(mask_window=20), talk))[:3] == [True, False, False]


def test_a_file_that_the_agent_still_works_from_stays():
    talk = busy(read(WORDY, "a.py", FILE), 8, 40).tool("Edit", {"file_path": "a.py"}, "Edited.")
    assert masked(after_a_pause(masking(), talk))[:2] == [False, True]


def test_what_a_pointer_relies_on_stays():
    sent = after_a_pause(masking(), run(busy(run(WORDY, "make", log("x")), 8, 40), "make", log("x")))
    assert masked(sent)[:2] == [False, True]
    assert expanded(sent.blocks)[-2] == log("x") != sent.results[-2]


def test_what_the_clients_unchanged_note_relies_on_stays():
    talk = busy(read(WORDY, "a.py", FILE).tool("Read", {"file_path": "a.py"}, "File unchanged since last read."), 9, 40)
    assert masked(after_a_pause(masking(), talk))[:3] == [False, False, True]


def test_a_call_repeated_after_a_mask_gets_the_whole_text():
    driver, talk = masking(budget=True), busy(run(WORDY, "make", log("x", 300)), 8, 40)
    assert masked(after_a_pause(driver, talk))[0]
    assert driver.send(run(busy(talk, 1, 2), "make", log("x", 300))).results[-1] == log("x", 300)


def test_old_images_become_placeholders_with_their_size():
    def with_images(body):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png(640, 480)}}
        body["messages"][0]["content"].append(image)
        for message in body["messages"][2:3]:
            message["content"][0]["content"] = [{"type": "text", "text": "Captured."}, image]

    sent = after_a_pause(masking(edit=with_images), long_talk().assistant("Done.").user("Now the docs."))
    assert not sent.pictures
    assert sent.text.count("640x480") == sent.event.epoch.removed.images_masked == 2
    assert "Fix the failing test." in sent.text


def test_the_stub_of_an_image_that_was_read_gives_its_path_and_size():
    def with_image(body):
        source = {"type": "base64", "media_type": "image/png", "data": png(640, 480)}
        for message in body["messages"][2:3]:
            message["content"][0]["content"] = [{"type": "image", "source": source}]

    sent = after_a_pause(masking(edit=with_image), busy(read(WORDY, "shot.png", ""), 8, 40))
    assert f'Read(file_path="shot.png"), turn 1, a 640x480 image/png. {WAY_BACK}' in sent.results[0]


def attaching(part):
    def edit(body):
        first = next(message for message in body.get("messages") or body["input"] if message["role"] == "user")
        text = [{"type": "text", "text": first["content"]}] if isinstance(first["content"], str) else first["content"]
        first["content"] = [*text, part]

    return edit


def test_an_attachment_stays_while_its_request_is_being_worked_on():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png(640, 480)}}
    sent = after_a_pause(masking(edit=attaching(image)), long_talk())
    assert any(masked(sent))
    assert len(sent.pictures) == 1


@pytest.mark.parametrize(
    ("wire_format", "part"),
    [
        ("anthropic", {"type": "image", "source": {"type": "url", "url": "https://a.test/b.png?sig=1"}}),
        ("anthropic", {"type": "image", "source": {"type": "file", "file_id": "file_01"}}),
        ("chat", {"type": "image_url", "image_url": {"url": "https://a.test/b.png"}}),
        ("responses", {"type": "input_image", "file_id": "file-01"}),
    ],
)
def test_an_image_given_by_reference_stays_since_no_recall_could_return_it(wire_format, part):
    driver = masking(wire_format, edit=attaching(part))
    body = driver.prepare(long_talk().assistant("Done.").user("Now the docs.")).body
    assert b"old result left out" in body
    assert compact(part) in body


@pytest.mark.parametrize("driver", [masking, collapsing])
@pytest.mark.parametrize(
    "opening",
    [
        "The user doesn't want to proceed with this tool use. To tell you how to proceed, the user said:\n",
        "Error: The user rejected permission to use this specific tool call with the following feedback: ",
    ],
)
def test_what_the_user_typed_in_turning_a_call_down_stays_text(driver, opening):
    answer = opening + "Never touch the vendor folder. " * 20
    talk = busy(run(long_talk(3), "rm -r vendor", answer, is_error=True), 8, 40)
    sent = after_a_pause(driver(shorten_errors=True), talk)
    assert sent.event.epoch
    assert answer in sent.results


def test_a_call_that_is_still_running_is_not_collapsed():
    def finishing_late(body):
        for message in body["messages"][4:5]:
            message["content"][0]["status"] = "running"
        for message in body["messages"][22:23]:
            message["content"].append(
                {"type": "tool_result", "tool_use_id": long_talk().turns[3].calls[0].id, "content": "Exited."}
            )

    driver = collapsing(edit=finishing_late)
    began = after_a_pause(driver, long_talk())
    assert began.event.epoch.removed.turns_collapsed == 10 - WINDOW - 1
    assert driver.send(busy(busy(long_talk(), 1, 2), 1, 2)).results[-1] == "Exited."


def test_a_history_that_opens_with_a_call_can_collapse():
    def without_opening(body):
        del body["messages"][0], body["tools"], body["system"]

    exchange = collapsing(edit=without_opening).prepare(long_talk())
    assert exchange.warnings == []
    assert exchange.forms.epochs[0].chunks


@every_format
@pytest.mark.parametrize("compacts", [False, True])
def test_old_inputs_are_compacted_only_on_request(wire_format, compacts):
    talk = busy(WORDY.tool("Write", {"file_path": "a.py", "content": FILE}, "Written.", text="I write it."), 8, 40)
    sent = after_a_pause(masking(wire_format, compact_inputs=compacts), talk)
    call = next(block.text for block in sent.blocks if block.kind == "call")
    assert '"a.py"' in call
    assert ("characters left out" in call) == compacts == sent.event.epoch.removed.inputs_masked
    assert "I write it." in sent.text


def test_an_input_that_a_pointer_relies_on_is_not_compacted():
    talk = busy(WORDY.tool("Write", {"file_path": "a.py", "content": FILE}, "Written."), 8, 40)
    sent = after_a_pause(masking(compact_inputs=True), run(talk, "cat a.py", FILE))
    assert expanded(sent.blocks)[-2] == FILE != sent.results[-2]


def test_a_marker_in_a_new_call_raises_a_warning():
    talk = WORDY.tool("Write", {"file_path": "a.py", "content": "[pxcache: 3,000 characters left out]"}, "Written.")
    warned = [sent.event.warnings for sent in Driver().play(busy(talk, 1))]
    assert warned == [[], ["the model copied a pxcache marker into a call of Write: check what it wrote"], []]


def test_context_editing_is_offered_on_bound_models_after_the_clients_own_edit():
    own = {"type": "clear_thinking_20251015", "keep": "all"}
    driver = masking(model=BOUND, context_editing=True, mask_never=("Skill",))
    driver.edit = lambda body: body.update(context_management={"edits": [own]})
    sent = driver.play(read(read(long_talk(2, thinks=True), "a.py", FILE), "a.py", FILE))[-1]
    first, added = sent.body["context_management"]["edits"]
    assert (first, added["keep"]["value"], added["exclude_tools"]) == (own, WINDOW, ["Skill"])
    # At a read price of 0.025 and one more turn, 100,000 warm tokens cost as much as 3,922 that are written again.
    assert (added["trigger"]["value"], added["clear_at_least"]["value"]) == (100_000, 100_000 - 3922)
    assert sent.exchange.beta == "context-management-2025-06-27"
    assert sent.results[-1] == numbered(FILE)  # the provider might clear a pointer's target


@pytest.mark.parametrize("options", [{"model": BOUND}, {"context_editing": True}])
def test_context_editing_needs_both_the_option_and_a_bound_model(options):
    assert "context_management" not in masking(**options).send(long_talk(2)).body


@every_format
def test_old_results_can_be_drawn_instead(wire_format):
    driver = planning(wire_format, image_old_results=True, image_all_models=True)
    sent = after_a_pause(driver, long_talk(5, 150))
    assert ["local proxy drew" in text for text in sent.results] == [True] * WINDOW + [False] * WINDOW
    assert sent.event.epoch.removed.results_imaged == WINDOW


@every_format
def test_old_rounds_collapse_inside_an_unbroken_tool_loop(wire_format):
    sent = after_a_pause(collapsing(wire_format), long_talk(thinks=True))
    removed = sent.event.epoch.removed
    assert len(sent.results) == WINDOW
    assert (removed.turns_collapsed, removed.pages_collapsed) == (10 - WINDOW, len(sent.pictures))
    assert removed.chars_collapsed > (10 - WINDOW) * len(log(1, 39))
    assert len(sent.event.epoch.chunks) == 1


@every_format
def test_the_users_requests_stay_text_between_chunks_that_share_one_caption(wire_format):
    talk = busy(long_talk(4, 60).assistant("Done.").user("Now the docs."), 7, 60)
    sent = after_a_pause(collapsing(wire_format), talk)
    typed = [block.text for block in sent.blocks if block.role == "user" and block.kind == "text"]
    assert [text for text in typed if not text.startswith("[pxcache")] == ["Fix the failing test.", "Now the docs."]
    assert (len(sent.event.epoch.chunks), sent.text.count("local proxy drew earlier turns")) == (2, 1)


@every_format
def test_earlier_chunks_stay_frozen(wire_format):
    driver = collapsing(wire_format)
    first = after_a_pause(driver, long_talk())
    second = after_a_pause(driver, busy(busy(long_talk(), 1, 2), 8, 40))
    assert second.event.epoch.chunks
    assert second.pictures[: len(first.pictures)] == first.pictures


def test_a_note_from_repair_outlives_the_round_that_it_followed():
    driver, talk = collapsing(), replace(long_talk(), system=f"{WORDY.system}\nToday is 2026-01-02.")
    driver.send(replace(WORDY, system=f"{WORDY.system}\nToday is 2026-01-01."), reply_to(WORDY, talk))
    sent = after_a_pause(driver, talk)
    assert sent.event.epoch.chunks
    assert "Today is 2026-01-02." in sent.text


def with_system_messages(text):
    """An edit that follows each user turn with a system message, as Claude Code does."""

    def edit(body):
        pairs = ([m, {"role": "system", "content": text(at)}] for at, m in enumerate(body["messages"]))
        body["messages"] = [one for pair in pairs for one in (pair if pair[0]["role"] == "user" else pair[:1])]

    return edit


def test_token_counters_between_the_turns_collapse_with_them():
    driver = collapsing(edit=with_system_messages(lambda at: f"Tokens left: {90_000 - 700 * at:,}."), markers=True)
    sent = after_a_pause(driver, long_talk())
    assert sent.event.epoch.removed.turns_collapsed == 10 - WINDOW
    assert sent.text.count("Tokens left") == WINDOW + 1
    assert driver.send(busy(busy(long_talk(), 1, 2), 1, 2)).extends(sent)


def test_an_instruction_between_the_turns_stays_text():
    edit = with_system_messages(lambda at: "Plan mode is on." if at == 6 else f"Tokens left: {at}.")
    sent = after_a_pause(collapsing(edit=edit), long_talk())
    assert sent.event.epoch.removed.turns_collapsed > 0
    assert "Plan mode is on." in sent.text


@pytest.mark.parametrize("shortens", [False, True])
def test_errors_are_cut_and_masked_only_on_request(shortens):
    talk = run(WORDY, "make", log("failure", 400), is_error=True)
    driver = masking(budget=True, shorten_errors=shortens)
    assert ("left out" in driver.play(talk)[-1].results[0]) is shortens
    sent = after_a_pause(driver, busy(talk, 8, 40))
    assert masked(sent)[0] is shortens
    assert sent.body["messages"][2]["content"][0]["is_error"]


@pytest.mark.parametrize("lines", [15, 60, 150])
def test_epochs_leave_a_conversation_at_a_loss_only_briefly(lines):
    sent = Driver(markers=True).play(long_talk(60, lines))
    assert any(one.event.epoch for one in sent)
    billed = accumulate(one.event.bill.billed_units for one in sent)
    direct = accumulate(one.event.bill.direct_units for one in sent)
    losing = [ours > 1.02 * theirs for ours, theirs in zip(billed, direct, strict=True)]
    assert sum(losing) <= 10
    assert not any(losing[-20:])


def test_a_pinned_tools_result_is_not_collapsed():
    talk = busy(long_talk(3).tool("Grep", {"pattern": "x"}, log("x")), 6, 40)
    sent = after_a_pause(collapsing(pin_tools=("Grep",)), talk)
    assert sent.pictures
    assert log("x") in sent.results


def test_the_event_says_why_nothing_collapsed():
    assert after_a_pause(masking(), long_talk()).event.epoch.no_collapse == "switched off"


def test_an_old_pointer_is_masked_so_that_its_target_can_be():
    talk = busy(run(run(run(WORDY, "make", log("x")), "ls", "a.py"), "make all", log("x")), 8, 40)
    sent = after_a_pause(masking(), talk)
    assert masked(sent)[:3] == [True, False, True]


def test_a_long_conversation_is_reviewed_less_often_but_always_when_cold():
    driver, talk = masking(), long_talk(50, 10)
    skipped = [
        sent.event.turn
        for sent in driver.play(talk)
        if sent.event.no_epoch == "the cache is warm, and shortening is weighed only every few turns"
    ]
    assert min(skipped) > 8
    driver.clock.advance(DAY)
    assert driver.send(busy(talk, 2, 2)).event.epoch.trigger == "cold"


def test_the_users_characters_per_token_decide_a_collapse_too():
    assert not after_a_pause(collapsing(chars_per_token=100), long_talk()).pictures


def strings_in(note):
    return note.partition(AHEAD_OF_STRINGS)[2].removesuffix("]")


def test_a_stub_keeps_the_failing_lines_and_the_strings_that_nothing_else_holds():
    failure = "FAILED tests/cart_test.py::test_total - got 41, want 42"
    output = f"{prose(1, 40)}\n{failure}\nsee src/cart/totals.py and src/cart/known.py at 9f8e7d6c5b4a\n{prose(2, 40)}"
    talk = busy(run(WORDY.assistant("Where?").user("In src/cart/known.py"), "make", output), WINDOW, 2)
    note, label, *quoted = after_a_pause(masking(), talk).results[0].split("\n")
    assert "old result left out" in note
    assert set(strings_in(note).split()) == {"src/cart/totals.py", "9f8e7d6c5b4a"}
    assert "some of its lines that name an error or a failure" in label
    assert quoted == [failure]


def test_a_stub_s_strings_take_a_tenth_of_the_result():
    stub = after_a_pause(masking(), long_talk()).results[0]
    assert 0.09 < len(strings_in(stub)) / len(log(1, 40)) <= 0.1


@pytest.mark.parametrize(("words", "stays"), [("Now a.py.", True), ("Now the rest.", False)])
def test_a_file_that_the_model_still_speaks_of_stays(words, stays):
    talk = run(busy(read(WORDY, "a.py", FILE), 3 * WINDOW), "make", "ok", text=words)
    assert (after_a_pause(masking(), talk).results[0] == numbered(FILE)) is stays


def test_an_unchanged_note_gets_the_file_even_after_a_restored_copy_was_masked():
    driver, talk = masking(), read(WORDY, "a.py", FILE)
    for _ in range(2):
        talk = busy(talk, 4 * WINDOW)
        after_a_pause(driver, talk)
        talk = busy(busy(talk, 1, 2), 4).tool("Read", {"file_path": "a.py"}, "File unchanged since last read.")
        assert driver.play(talk)[-1].results.count(numbered(FILE)) == 1
