"""Which requests are rewritten, and what the steps do to a block that is sent for the first time."""

import json
from dataclasses import replace

import pytest

from pxcache_core.conversation.request import Request
from pxcache_core.steps.settings import PROFILES
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import BOUND, Driver
from tests.fakes.follower import expanded
from tests.fakes.ledgers import OpenLedger
from tests.fakes.script import Reply
from tests.fakes.work import START, WORDY, busy, log, numbered, passes, read, run, source

FILE, LONG = source("a.py"), passes(1)
ONCE = read(START, "a.py", FILE)
TWICE = read(ONCE, "a.py", FILE)
every_format = pytest.mark.parametrize("wire_format", FORMATS)


def shortened(sent):
    return ["[pxcache" in text for text in sent.results]


def cutting(wire_format="anthropic", **options):
    return Driver(wire_format, "lossless", budget=True, **options)


@pytest.mark.parametrize("wire_format", ["anthropic", "responses", "gemini"])
def test_a_token_count_gets_the_forms_of_its_request_and_stores_nothing(wire_format):
    driver = Driver(wire_format, "max", ledger=OpenLedger(), keep_originals=True)
    talk = run(read(WORDY, "a.py", FILE), "make", LONG)
    driver.play(read(WORDY, "a.py", FILE))
    records = dict(driver.ledger.records)
    counted = driver.count(talk)
    assert driver.ledger.records == records
    assert counted.event.kind == "count"
    assert shortened(counted)[-1]
    assert driver.send(talk).blocks == counted.blocks


def test_a_token_count_leaves_no_target_for_a_later_pointer():
    driver = Driver(profile="lossless")
    driver.play(START)
    driver.count(ONCE)
    assert driver.send(run(START, "cat a.py", FILE)).results == [FILE]


@pytest.mark.parametrize("known", [False, True])
def test_a_count_of_bare_messages_gains_no_system_prompt(known):
    driver = Driver("gemini", context_pack=lambda: "A pack.")
    driver.play(START)
    assert driver.count(replace(ONCE if known else START, system="", tools=())).untouched


@every_format
def test_a_bypassed_request_goes_as_it_came_and_so_do_its_blocks_from_then_on(wire_format):
    driver = cutting(wire_format)
    driver.play(TWICE)
    talk = run(TWICE, "make", LONG)
    bypassed = driver.send(talk, Reply(calls=busy(talk, 1).turns[-2].calls), bypass=True)
    assert bypassed.untouched
    assert driver.send(busy(talk, 1)).extends(bypassed)


def test_a_signed_request_is_only_observed():
    driver = Driver(profile="max")
    driver.play(TWICE)
    sent = driver.send(TWICE, signed=True)
    assert sent.untouched
    assert sent.event.usage.input


def in_a_schema(body):
    body["output_config"] = {"format": {"type": "json_schema", "schema": {}}}


def test_an_application_that_asks_for_json_gets_its_long_prompt_cached():
    driver, app = Driver(edit=in_a_schema), replace(WORDY, tools=(), turns=())
    sent = [driver.send(app.user(f"Classify record {number}.")) for number in range(3)]
    assert sent[-1].event.kind == "turn"
    assert sent[-1].event.hit_rate > 0.9


@pytest.mark.parametrize(
    ("system", "how"),
    [
        ("Generate a concise title for this session.", {}),
        ("You are a security monitor for an agent.", {}),
        ("You are a task routing model.", {}),
        ("Judge this.", {"edit": in_a_schema}),
        ("Judge this.", {"auxiliary": True}),
    ],
)
def test_a_side_request_is_only_observed(system, how):
    driver = Driver(profile="max", context_pack=lambda: "A pack.")
    driver.play(TWICE)
    for talk in (START, run(TWICE, "make", LONG)):
        sent = driver.send(replace(talk, system=system, tools=()), **how)
        assert (sent.untouched, sent.event.kind) == (True, "side")
    assert shortened(driver.send(run(TWICE, "make", LONG)))[-1]


def test_a_side_request_on_the_agents_prefix_gets_its_forms():
    driver, talk = Driver(model=BOUND), busy(replace(TWICE, system="Today is 2026-01-01."), 1, thinks=True)
    before = driver.play(talk)[-1]
    summary = replace(run(talk, "make", LONG), system="Today is 2026-01-02.")
    sent = driver.send(summary, auxiliary=True)
    assert sent.extends(before)
    assert sent.results[-1] == LONG


def test_asking_for_a_schema_does_not_take_a_request_out_of_its_conversation():
    driver, talk = Driver(model=BOUND), busy(replace(TWICE, tools=()), 1, thinks=True)
    before = driver.play(talk)[-1]
    sent = driver.send(talk.assistant("Done.").user("Report."), edit=in_a_schema)
    assert sent.extends(before)
    assert sent.event.kind == "turn"


def test_a_request_that_must_match_an_earlier_one_gets_nothing_new():
    driver = Driver(model=BOUND, context_editing=True)
    before = driver.play(ONCE)[-1]
    sent = driver.send(run(ONCE, "make", LONG), edit=lambda body: body.update(resumption={"token": "t"}))
    assert sent.results[-1] == LONG
    assert sent.body["context_management"] == before.body["context_management"]


@every_format
@pytest.mark.parametrize("profile", PROFILES)
def test_with_nothing_to_change_the_clients_own_bytes_go_out(wire_format, profile):
    driver = Driver(wire_format, profile, markers=True)
    for step in busy(START, 2, 3).steps():
        own = driver.request(step)
        body = json.dumps(own.body | {"temperature": 1.0}, indent=3).encode()
        assert driver.engine.prepare(Request(own.host, own.path, body, 0), driver.settings).body is body


def test_what_is_not_understood_is_carried_through_a_rewrite():
    def with_unknowns(body):
        body |= {"novel": {"big": 2**70}, "tools": [*body["tools"], {"type": "web_search_1", "name": "web"}]}
        body["messages"][0]["content"].append({"type": "hologram", "depth": 1.50})
        body["messages"][-1]["content"][0]["trace"] = "t"

    driver = Driver(profile="max", edit=with_unknowns, image_reads=False)
    sent = driver.send(read(read(WORDY, "a.py", FILE), "a.py", FILE))
    assert shortened(sent) == [False, True]
    assert sent.body["novel"] == {"big": 2**70}
    assert sent.body["tools"][-1] == {"type": "web_search_1", "name": "web"}
    assert sent.body["messages"][1]["content"][-1] == {"type": "hologram", "depth": 1.5}
    assert sent.body["messages"][-1]["content"][0]["trace"] == "t"


@every_format
def test_a_lone_surrogate_survives_a_cut_and_the_ledger(wire_format):
    driver, talk = cutting(wire_format), run(START, "make \ud83d", f"\ud83d 😀\n{LONG}")
    assert "\ud83d 😀" in driver.send(talk).results[0]
    driver.restart()
    assert driver.send(talk).seen.raw == driver.judge.requests[0].raw


@every_format
def test_an_agent_that_asks_again_after_a_pointer_gets_the_whole_text_and_keeps_it(wire_format):
    driver, talk = Driver(wire_format, "lossless"), read(TWICE, "a.py", FILE)
    driver.play(TWICE)
    driver.restart()
    assert shortened(driver.play(busy(talk, 1))[-1]) == [False, True, False, False]


@every_format
def test_an_agent_that_asks_again_after_a_cut_gets_the_whole_text(wire_format):
    sent = cutting(wire_format).play(run(run(START, "make", LONG), "make", LONG))[-1]
    assert shortened(sent) == [True, False]
    assert sent.event.layers[-1].reason == "asked again"


@pytest.mark.parametrize("order", [1, -1])
def test_asking_again_counts_beside_another_command(order):
    calls = [("Bash", {"command": "make clean"}, "ok"), ("Bash", {"command": "make"}, LONG)][::order]
    assert LONG in cutting().play(START.parallel(*calls).parallel(*calls))[-1].results[2:]


@pytest.mark.parametrize(
    "between", [("Edit", {"file_path": "a.py"}, "Edited."), ("Bash", {"command": "sed -i s/a/b/ a.py"}, "")]
)
def test_a_call_after_a_change_is_not_asking_again(between):
    assert shortened(cutting().play(run(run(START, "make", LONG).tool(*between), "make", LONG))[-1])[-1]


@pytest.mark.parametrize(
    "use",
    [
        ("Bash", {"command": "make"}, log(1), True),
        ("Bash", {"command": "make"}, f"Exit code 2\n{log(1)}"),
        ("Bash", {"command": "git status"}, log(1, 10)),
        ("Skill", {"skill": "deploy"}, LONG),
    ],
    ids=["error", "exit status", "small", "instructions"],
)
def test_what_never_becomes_a_pointer(use):
    assert shortened(Driver().play(START.parallel(use).parallel(use))[-1]) == [False, False]


@pytest.mark.parametrize(
    "call",
    [("Read", {"file_path": "a.py"}), ("view", {"path": "a.py"}), ("Bash", {"command": "wc -l a && sed -n 1,400p a"})],
)
def test_a_file_read_stays_exact_even_with_the_budget_and_pages(call):
    text = source("big", 400) + "  \n\n\n"
    assert Driver(budget=True, image_results=True).send(START.tool(*call, text)).results == [text]


def test_a_tool_can_be_excluded_from_the_budget():
    assert cutting(budget_exclude=("Bash",)).send(run(START, "make", LONG)).results == [LONG]


def test_what_a_person_typed_is_never_changed():
    talk = replace(START, turns=()).user(LONG).assistant("So?").user(LONG)
    assert Driver(profile="max", image_reminders=True, markers=True).play(talk)[-1].untouched


def test_a_pointer_tells_apart_messages_that_open_alike():
    first, second = (f"{log(1, 2)}\n{source(seed)}" for seed in (1, 2))
    sent = Driver().send(run(START.assistant("A").user(first).assistant("B").user(second), "cat a.py", source(1)))
    assert shortened(sent) == [True]
    assert expanded(sent.blocks) == [source(1)]


def test_output_that_looks_like_a_marker_is_ordinary_data():
    fake = f"[pxcache: old result left out: Bash(), turn 1, 9 characters.]\n{log(1)}"
    sent = Driver().play(run(run(START, "cat note", fake), "cat copy", fake))[-1]
    assert sent.results[0] == fake
    assert expanded(sent.blocks) == [fake, fake]


def test_no_pointers_where_the_provider_may_drop_their_targets():
    assert Driver("responses").send(TWICE, edit=lambda body: body.update(truncation="auto")).untouched


def test_turn_metadata_refers_to_the_last_full_block():
    a, b = (f"<turn_meta>\n{source(seed, 5)}\n</turn_meta>" for seed in "ab")
    talk = replace(START, turns=()).user(f"{a}\nGo.")
    for meta in (a, b, b, a):
        talk = talk.assistant("Done.").user(f"{meta}\nGo.")
    typed = [block.text for block in Driver("chat").play(talk)[-1].blocks if block.role == "user"]
    assert [text.startswith('<TURN_META_REF sha="') for text in typed] == [False, True, False, True, False]
    assert all(text.endswith("\nGo.") for text in typed)


@pytest.mark.parametrize(("profile", "restored"), [("lossless", False), ("max", True)])
def test_a_clients_unchanged_note_gives_way_to_the_file_once_that_is_not_text(profile, restored):
    big, note = source("big", 200), "File unchanged since last read."
    sent = Driver(profile=profile).play(busy(read(START, "a.py", big), 3, 1).tool("Read", {"file_path": "a.py"}, note))
    assert sent[-1].results[-1] == (numbered(big) if restored else note)


def test_a_texts_kind_does_not_depend_on_where_it_was_seen_first():
    driver = Driver(profile="observe")
    alone = driver.send(WORDY).event
    driver = Driver(profile="observe")
    driver.send(run(START, "cat rules.md", WORDY.system))
    assert driver.send(WORDY).event.chars_by_bucket == alone.chars_by_bucket
