"""A body that repeats an earlier one is read only from where it differs, and to just the same result."""

import json
from dataclasses import replace
from random import Random

import pytest

from pxcache_core import formats
from scripts.fuzz import Parser, check_sequence, mutated
from tests.core.formats.samples import REQUESTS
from tests.fakes.conversation import ALL_FORMATS, TOOLS, compact, render
from tests.fakes.work import START, busy, run

TALK = busy(START, 3, 2, thinks=True).assistant("Done.").user("And the «café» test? 🙂")
TALK = busy(TALK.parallel(("Bash", {"command": "ls"}, "a.py"), ("Bash", {"command": "pwd"}, "/", True)), 4, 2)
SHAPES = {name: {"wire_format": name} for name in ALL_FORMATS} | {
    "wrapped": {"wire_format": "gemini", "code_assist": True}
}


def body_of(talk):
    return render(talk, "anthropic").body


@pytest.mark.parametrize("spaces", [None, {}, {"indent": 2}], ids=["compact", "spaced", "indented"])
@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_last_turns_are_read_again(shape, markers, spaces):
    parser, checked, earlier = Parser(), Parser(), []
    for step in TALK.steps():
        request = render(step, markers=markers, **SHAPES[shape])
        raw = request.raw if spaces is None else json.dumps(request.body, **spaces).encode()
        blocks = parser.read(request.path, raw).prompt.blocks
        check_sequence(checked, request.path, raw)
        newly_read = {new.turn for new in blocks if not new.static and not any(new is old for old in earlier)}
        newest = blocks[-1].turn
        assert newly_read <= {newest, newest - 1, newest - 2} if markers else newly_read == {newest}
        earlier = blocks


@pytest.mark.parametrize("shape", SHAPES)
def test_turns_retries_forks_and_changed_heads(shape):
    steps = TALK.steps()
    talks = [*steps, TALK, steps[4], run(steps[4], "ls", "b.py"), TALK, replace(TALK, system="Other rules.")]
    talks += [replace(TALK, tools=TOOLS[:2]), replace(TALK, turns=TALK.turns[2:]), TALK]
    requests = [render(talk, markers=True, **SHAPES[shape]) for talk in talks]
    check_sequence(Parser(), requests[0].path, *(request.raw for request in requests))


def test_a_head_that_follows_the_messages_may_change():
    talks = [TALK, replace(TALK, system="Other rules."), replace(TALK, tools=TOOLS[:2]), replace(TALK, system="")]
    check_sequence(Parser(), "/v1/messages", *(compact({"messages": []} | body_of(talk)) for talk in talks))


def test_old_values_that_python_takes_for_equal_are_told_apart():
    inputs = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": True, "b": 2}, {"a": 1.0, "b": 2}]
    bodies = (compact(body_of(busy(START.tool("Grep", given, "none"), 4, 1))) for given in inputs)
    check_sequence(Parser(), "/v1/messages", *bodies)


def test_another_list_that_reads_like_the_messages_misleads_nobody():
    steps = [body_of(step) for step in TALK.steps()]
    copied = [{"copy": body["messages"]} | body for body in steps]
    check_sequence(Parser(), "/v1/messages", *map(compact, copied))
    request = render(TALK, "gemini")
    last = request.body["contents"][-2]
    hijacked = request.body | {"contents": [*request.body["contents"][:-4], last], "request": {"contents": last}}
    check_sequence(Parser(), request.path, request.raw, compact(hijacked))


def test_a_list_under_the_same_name_in_another_member_is_not_taken_for_the_messages():
    items = render(TALK, "responses").body["input"]
    check_sequence(Parser(), "/v1/responses", *(compact({"metadata": {"input": items[:end]}}) for end in (-3, None)))
    request = render(TALK, "gemini")
    check_sequence(Parser(), request.path, compact(request.body | {"request": {"contents": []}}))


def test_half_an_emoji_in_an_old_turn_does_not_make_it_be_read_again():
    bodies = [render(step, "anthropic", markers=False).raw.replace(b"Done.", b"Cut \\ud83d") for step in TALK.steps()]
    check_sequence(Parser(), "/v1/messages", *bodies, bodies[-1].replace(b'"}]}]', '\U0010f83d"}]}]'.encode()))
    parser = Parser()
    earlier, last = (parser.read("/v1/messages", body).prompt.blocks for body in bodies[-2:])
    assert b"\\ud83d" in bodies[-2]
    assert last[len(earlier) - 1] is earlier[-1]


def test_a_compact_copy_of_spaced_messages_is_not_taken_for_them():
    messages = body_of(TALK)["messages"]
    start = b'{"copy":' + compact(messages) + b',"messages":'
    for dropped in range(len(messages)):
        bodies = (start + json.dumps(kept).encode() + b"}" for kept in (messages, messages[dropped:]))
        check_sequence(Parser(), "/v1/messages", *bodies)


def test_a_fork_may_go_on_with_the_last_turn_that_was_read_before():
    calls = [{"id": "0", "function": {"name": name, "arguments": "{}"}} for name in ("first", "second", "third")]
    ask, result = {"role": "user", "content": "Go on."}, {"role": "tool", "tool_call_id": "0", "content": "ok"}
    start = [ask, {"role": "assistant", "tool_calls": calls}, result]
    parser, route = Parser(), "/v1/chat/completions"
    parser.read(route, compact({"messages": start + [{"role": "assistant", "content": "Done."}, ask] * 2}))
    assert parser.read(route, compact({"messages": [*start, result]})).prompt.blocks[-1].call.name == "second"


def test_the_same_bytes_in_another_format_are_read_anew():
    parser, data = Parser(), compact({"messages": body_of(TALK)["messages"]})
    for path in ("/v1/messages", "/v1/chat/completions", "/v1/messages"):
        check_sequence(parser, path, data)


def test_a_late_result_finds_its_call_in_the_part_that_is_not_read_again():
    body = body_of(TALK)
    late = body | {"messages": [*body["messages"], body["messages"][2]]}
    parser = Parser()
    check_sequence(parser, "/v1/messages", compact(body), compact(late))
    assert parser.read("/v1/messages", compact(late)).prompt.blocks[-1].call.name == "Bash"


def test_whatever_follows_the_part_that_was_read_before():
    data = compact(body_of(TALK))
    starts = [at for at in range(len(data)) if data.startswith(b'{"role":', at)]
    endings = [
        b"]}",
        b'{"role":"user","content":"Stop."}]}',
        b'{"role":"assistant","content":"\\ud83d"}]}',
        b'{"role": "assistant", "content": "Spaced."}]}',
        b'{"role":"assistant","content":"Twice."}],"messages":[]}',
        b'{"role":"assistant","content":"A delta."}],"thread":{"previous_message_id":"msg_1"}}',
        b'{"role":"assistant","content":"Cut',
    ]
    parser = Parser()
    for start in starts:
        for ending in endings:
            check_sequence(parser, "/v1/messages", data, data[:start] + ending)


@pytest.mark.parametrize("sample", [name for name in REQUESTS if name != "no input"])
def test_real_clients_bodies_with_damage_at_random(sample):
    (path, body), random = REQUESTS[sample], Random(sample)
    for _ in range(40):
        parser, grown = Parser(), json.loads(json.dumps(body))
        messages = formats.route(path).wire.messages(grown)
        pool = list(messages)
        for _ in range(5):
            messages += random.choice([pool, mutated(pool, random), random.choices(pool, k=2)])
            check_sequence(parser, path, compact(grown))
