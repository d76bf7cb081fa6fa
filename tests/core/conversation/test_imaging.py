"""What is drawn as pages, where they go, and what never is."""

import re
from dataclasses import replace
from itertools import groupby

import pytest

from pxcache_core.conversation import rewrite
from pxcache_core.store import records
from tests.fakes.conversation import ALL_FORMATS, Tool
from tests.fakes.driver import BOUND, HOUR, Driver
from tests.fakes.script import Reply
from tests.fakes.work import START, WORDY, busy, log, numbered, png, prose, read, run, source

OUTPUT = log(1, 180)
BUILT = run(START, "make", OUTPUT)
every_format = pytest.mark.parametrize("wire_format", ALL_FORMATS)


def drawing(wire_format="anthropic", **options):
    return Driver(wire_format, "lossless", **{"image_all_models": True, "image_results": True} | options)


def builds(count, talk=START):
    for _ in range(count):
        talk = run(talk, f"make {len(talk.turns)}", log(len(talk.turns), 180))
    return talk


def verdicts(sent):
    return [layer.gate and layer.gate.verdict for layer in sent.event.layers if layer.kind == "result"]


def limits(model="claude-fable-5", **values):
    return f'[models."{model}".vision]\n' + "".join(f"{name} = {value}\n" for name, value in values.items())


def attaching(count, side=40, message=0):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png(side, 40)}}
    return lambda body: body["messages"][message]["content"].extend([dict(image) for _ in range(count)])


@pytest.mark.parametrize("wire_format", ["anthropic", "responses", "gemini"])
def test_pages_go_in_the_result_under_a_truthful_caption(wire_format):
    sent = drawing(wire_format).send(BUILT)
    assert sent.blocks[-1].kind == "result"
    assert sent.blocks[-1].pictures
    assert "the user's local proxy drew this result" in sent.results[0]
    gate = sent.event.layers[-1].gate
    assert gate.image_tokens < gate.text_tokens
    assert sent.event.pages.count == len(sent.pictures)


@pytest.mark.parametrize("target", [{"wire_format": "chat"}, {"wire_format": "gemini", "model": "gemini-2.5-flash"}])
def test_where_a_result_takes_no_image_the_pages_follow_all_results_in_a_user_message(target):
    talk = START.parallel(("Bash", {"command": "make"}, OUTPUT), ("Bash", {"command": "ls"}, "a.py"))
    drawn, later = drawing(**target).play(talk.user("And?"))[1:]
    pages = len(drawn.pictures)
    assert pages
    assert [block.kind for block in drawn.blocks[-pages - 2 :]] == ["result", "result", *["image"] * pages]
    assert later.extends(drawn)


@pytest.mark.parametrize("target", [{"wire_format": "chat"}, {"wire_format": "gemini", "model": "gemini-2.5-flash"}])
def test_pages_that_follow_several_results_say_which_result_they_show(target):
    talk = START.parallel(("Bash", {"command": "make"}, OUTPUT), ("Bash", {"command": "make more"}, log(2, 180)))
    drawn, later = drawing(**target).play(talk.user("And?"))[1:]
    first, second = (re.match(r"\[pxcache (\w{12}):", caption)[1] for caption in drawn.results)
    shown = [name for name, _ in groupby(block.text or block.kind for block in drawn.blocks)]
    assert shown[-4:] == [
        *(f"[pxcache {first}: the images of the result with this id]", "image"),
        *(f"[pxcache {second}: the images of the result with this id]", "image"),
    ]
    assert later.extends(drawn)


@every_format
def test_an_error_is_never_drawn(wire_format):
    assert not drawing(wire_format).send(run(START, "make", f"Exit code 1\n{OUTPUT}")).pictures
    if wire_format in ("anthropic", "gemini"):
        assert drawing(wire_format).send(run(START, "make", OUTPUT, is_error=True)).results == [OUTPUT]


def test_the_gate_says_why_not():
    assert verdicts(drawing(image_results_min_chars=len(OUTPUT) + 1).send(BUILT)) == ["below threshold"]
    assert verdicts(drawing(chars_per_token=100).send(BUILT)) == ["not profitable"]


def test_file_reads_have_their_own_switch():
    talk = read(START, "a.py", source(1, 200))
    assert drawing().send(talk).results == [numbered(source(1, 200))]
    assert drawing(image_reads=True).send(talk).pictures


@every_format
def test_a_result_beyond_the_page_cap_is_cut_with_a_visible_note(wire_format):
    sent = drawing(wire_format, max_pages=2).send(run(START, "make", log(1, 1500)))
    assert 1 <= len(sent.pictures) <= 2
    assert "longer than the page limit" in sent.results[0]


def test_a_marker_moves_with_its_content_and_keeps_its_lifetime():
    def for_an_hour(body):
        for block in (body["system"][-1], body["messages"][-1]["content"][-1]):
            block["cache_control"] = {"type": "ephemeral", "ttl": "1h"}

    sent = Driver(profile="max", edit=for_an_hour).send(run(WORDY, "make", OUTPUT))
    task = [block.text for block in sent.blocks].index("Fix the failing test.")
    assert sent.blocks[task - 1].kind == "image"
    assert sent.seen.prompt.markers == {task - 1: HOUR, len(sent.blocks) - 1: HOUR}


def test_a_marker_follows_the_pages_into_their_own_message():
    last = drawing("chat", markers=True).send(BUILT).body["messages"][-1]
    assert (last["role"], last["content"][-1]["prompt_cache_breakpoint"]) == ("user", {"mode": "explicit"})


def test_a_shared_marker_loses_its_scope_when_it_moves():
    def shared(body):
        body["system"][-1]["cache_control"] = {"type": "ephemeral", "scope": "global"}

    sent = Driver(profile="max", edit=shared).send(WORDY)
    assert sent.body["messages"][0]["content"][-1]["cache_control"] == {"type": "ephemeral"}


def test_near_the_limit_new_blocks_stay_text_and_the_clients_images_count():
    alone, beside = (drawing(models=limits(max_images=6), edit=attaching(own)).play(builds(6))[-1] for own in (0, 3))
    assert 0 < verdicts(beside).count("imaged") < verdicts(alone).count("imaged") < 6
    assert len(beside.pictures) <= 6
    assert (verdicts(beside)[-1], beside.event.warnings) == ("limit", [])


def test_bytes_are_limited_too():
    sent = drawing(models=limits(max_bytes=100_000)).play(builds(6))[-1]
    assert 0 < sum(len(picture.data) for picture in sent.pictures) * 4 / 3 <= 100_000
    assert verdicts(sent)[-1] == "limit"


def test_beside_a_large_image_there_are_never_more_than_twenty():
    sent = drawing(edit=attaching(17, side=2100)).send(builds(5))
    assert 17 < len(sent.pictures) <= 20


def test_pages_give_way_to_text_while_the_clients_images_need_the_room():
    driver = drawing()
    drawn = driver.play(builds(2))[-1]
    crowded = driver.send(builds(3), edit=attaching(20, side=2100, message=-1))
    assert len(crowded.pictures) == 20
    assert "image" not in crowded.event.steps
    assert driver.send(builds(3)).extends(drawn)


def test_a_cautious_limit_is_passed_sooner_than_bound_thinking_is_voided():
    driver, talk = drawing(model=BOUND, models=limits(BOUND, max_images=4)), busy(builds(2), 1, thinks=True)
    before = driver.play(builds(2))[-1]
    sent = driver.send(talk, edit=attaching(3, message=-1))
    assert sent.seen.usage.read == before.seen.usage.total
    assert sent.event.warnings == []


@every_format
def test_after_a_refusal_nothing_more_is_drawn_in_that_conversation(wire_format):
    driver = drawing(wire_format)
    drawn = driver.send(BUILT, Reply("No.", stop="refusal"))
    driver.restart()
    assert driver.play(builds(2, BUILT))[-1].pictures == drawn.pictures
    assert driver.send(builds(1, replace(START, turns=()).user("Another task."))).pictures


@pytest.mark.parametrize(
    "target",
    [
        {"wire_format": "chat", "host": "api.deepseek.com", "model": "deepseek-v4-pro"},
        {"host": "api.deepseek.com", "model": "claude-opus-5"},
        {"host": "api.githubcopilot.com"},
        {"wire_format": "chat", "host": "localhost", "model": "some-local-model"},
    ],
    ids=str,
)
def test_hosts_and_models_without_vision_never_get_an_image(target):
    assert not Driver(profile="max", **target).play(builds(2, WORDY))[-1].pictures


@pytest.mark.parametrize(("model", "drawn"), [("claude-fable-5", True), ("claude-opus-5", False)])
def test_outside_max_only_models_whose_reading_is_published_get_pages(model, drawn):
    assert bool(Driver(model=model, image_results=True).send(BUILT).pictures) == drawn


def test_a_gateway_gets_pages_once_a_reply_has_named_the_model():
    driver = drawing(host="gateway.example")
    assert [len(sent.pictures) > 0 for sent in (driver.send(BUILT), driver.send(builds(1, BUILT)))] == [False, True]


def test_a_gateway_that_serves_another_model_gets_none():
    driver = drawing(host="gateway.example")
    exchange = driver.prepare(START)
    exchange.body = exchange.body.replace(b"claude-fable-5", b"glm-5.2")
    driver.deliver(exchange)
    assert not driver.send(BUILT).pictures


@pytest.mark.parametrize(
    "pin", [{"pin_tools": ("Bash",)}, {"pin_patterns": (r"job=\w+",)}, {"pin": lambda tool, text: tool == "Bash"}]
)
def test_a_pinned_block_stays_text(pin):
    sent = drawing(**pin).send(BUILT)
    assert (sent.results, verdicts(sent)) == ([OUTPUT], ["kept sharp"])


def test_a_callback_that_raises_pins_nothing():
    sent = drawing(pin=lambda tool, text: 1 / 0).send(BUILT)
    assert (verdicts(sent), sent.event.warnings) == (["imaged"], [])


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("step", ["image_results", "budget"])
def test_originals_are_kept_by_id_only_on_request(step, keep):
    output = f"é \r\n{log(1, 300)}"
    driver = Driver(profile="lossless", keep_originals=keep, **{step: True})
    sent = driver.send(run(START, "make", output))
    name = sent.event.layers[-1].id
    assert name in sent.results[0]
    assert driver.engine.session(sent.exchange.request).get(records.ORIGINALS, name.encode()) == (
        output if keep else None
    )


def test_the_fact_sheet_is_bounded_and_holds_what_is_not_text_elsewhere():
    talk = START.assistant("Which?").user("See src/known/file.py")
    output = f"src/known/file.py src/fresh/file.py 9f8e7d6c5b4a\n{prose(1, 150)}"
    caption = drawing().send(run(talk, "make", output)).results[0]
    assert "src/fresh/file.py" in caption
    assert "9f8e7d6c5b4a" in caption
    assert "src/known/file.py" not in caption
    bounded = drawing(fact_sheet_chars=100).send(BUILT).results[0]
    assert len(bounded.partition("unpaired: ")[2].removesuffix("]")) in range(1, 101)


def test_a_string_that_is_only_on_the_system_pages_is_not_text_elsewhere():
    talk = replace(WORDY, system=f"{WORDY.system}\nKeep out of src/inner/file.py now.\n{log(1, 60)}")
    driver = Driver(profile="max", fact_sheet_chars=20, image_tools=False)
    assert "src/inner/file.py" in driver.send(run(talk, "make", f"src/inner/file.py\n{prose(1, 150)}")).results[0]


def test_no_block_is_drawn_twice(monkeypatch):
    layouts, draw = [], rewrite.draw
    monkeypatch.setattr(rewrite, "draw", lambda layout: layouts.append(layout) or draw(layout))
    driver, talk = Driver(profile="max"), run(WORDY, "make", OUTPUT)
    driver.count(talk)
    driver.play(talk)
    driver.send(replace(WORDY, turns=()).user("Another task."))
    driver.restart()
    driver.play(busy(talk, 2, 2))
    assert len(layouts) == 3  # the tools, the system prompt and the result


@every_format
def test_the_tool_sheet_leaves_schemas_and_rules(wire_format):
    tool = Tool("Save", f"Saves a file. You MUST read it first.\n{prose(1, 150)}", ("description", "path"))
    sent = drawing(wire_format, image_tools=True).send(replace(WORDY, tools=(*WORDY.tools, tool)))
    declared = "".join(block.text for block in sent.blocks if block.kind == "tool")
    assert "Saves a file. You MUST read it first. More in the tool reference images." in declared
    assert '{"description": {"type": "string"}, "path": {"type": "string"}}' in declared
    assert "Take care" not in declared
    assert sent.pictures
    assert WORDY.system in sent.text


def test_descriptions_leave_a_schema_but_its_structure_stays():
    def nested(body):
        item = {"type": "string", "enum": ["a"], "description": "A kind. It must exist."}
        member = {"type": "array", "items": item, "description": "The kinds."}
        body["tools"][0]["input_schema"] = {"type": "object", "properties": {"description": member}, "required": ["x"]}

    schema = drawing(image_tools=True, edit=nested).send(WORDY).body["tools"][0]["input_schema"]
    member = {"type": "array", "items": {"type": "string", "enum": ["a"], "description": "It must exist."}}
    assert schema == {"type": "object", "properties": {"description": member}, "required": ["x"]}


@every_format
def test_the_system_prompt_keeps_its_identity_and_per_turn_parts_as_text(wire_format):
    moment = "Today is 2026-01-01.\n<env>\nWorking directory: /app\n</env>"
    talk = replace(START, system=f"{START.system}\n{source(1, 200)}\n{moment}")
    sent = drawing(wire_format, image_system=True, chars_per_token=2).send(talk)
    [system] = [block.text for block in sent.blocks if block.role == "system"]
    assert re.fullmatch(rf"You are a careful coding agent\.\n\[pxcache: [^\n]+\n{moment}", system)
    assert sent.pictures
    assert sent.blocks[-1].text == "Fix the failing test."


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({"chars_per_token": 100}, "not profitable"), ({"image_tools_min_chars": 10**6}, "below threshold")],
)
def test_a_head_that_stays_text_keeps_the_reason(options, verdict):
    sent = drawing(image_tools=True, **options).send(WORDY)
    assert (sent.event.layers[0].gate.verdict, sent.event.steps) == (verdict, [])


def test_the_system_prompt_and_tools_have_their_own_switches():
    assert drawing().send(WORDY).untouched


@every_format
def test_reminders_are_drawn_only_on_request(wire_format):
    talk = replace(START, turns=()).user(f"<system-reminder>\n{OUTPUT}\n</system-reminder>").user("Fix it.")
    assert Driver(wire_format, "max").send(talk).untouched
    sent = drawing(wire_format, image_reminders=True).play(busy(talk, 1, 2))
    assert sent[0].pictures
    assert sent[-1].extends(sent[0])
    assert "Fix it." in sent[-1].text


def test_a_reminder_at_the_end_of_a_result_stays_text():
    reminder = "\n<system-reminder>Stop now.</system-reminder>"
    sent = drawing().send(run(START, "make", OUTPUT + reminder))
    assert sent.pictures
    assert sent.results[0].endswith(reminder)
