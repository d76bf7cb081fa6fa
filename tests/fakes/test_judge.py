from dataclasses import replace

import pytest

from tests.fakes.conversation import FORMATS, Conversation, Result, Results, render
from tests.fakes.judge import Judge
from tests.fakes.script import Call, Reply

OPENING = Conversation(system="Follow the rules. " * 1000).user("Fix the bug")
TALK = (
    OPENING.tool("Read", {"file_path": "a.py"}, "x = 1", text="Reading", thinking="Where is it?")
    .parallel(("Bash", {"command": "make"}, "failed", True), ("Grep", {"pattern": "x"}, "a.py:1"))
    .assistant("Fixed")
    .user("Thanks")
)


def ask(judge, conversation, wire_format, **options):
    request = render(conversation, wire_format, **options)
    return judge.ask(request.path, request.raw)


@pytest.mark.parametrize("wire_format", FORMATS)
def test_each_step_extends_the_last_and_reads_it_from_the_cache(wire_format):
    judge = Judge()
    earlier, *rest = [ask(judge, step, wire_format, markers=True) for step in TALK.steps()]
    for later in rest:
        assert later.blocks[: len(earlier.blocks)] == earlier.blocks
        assert later.usage.read == earlier.usage.total
        earlier = later
    assert earlier.results == ["x = 1", "failed", "a.py:1"]


@pytest.mark.parametrize("wire_format", FORMATS)
@pytest.mark.parametrize("missing", [1, 2], ids=["call", "result"])
def test_calls_and_results_must_pair(wire_format, missing):
    broken = replace(TALK, turns=TALK.turns[:missing] + TALK.turns[missing + 1 :])
    assert ask(Judge(), broken, wire_format).status == 400


def test_a_delta_reads_as_the_full_history_until_its_response_is_forgotten():
    call = Call("call_1", "Read", {"file_path": "a.py"})
    judge = Judge([Reply("Reading", (call,), "Where is it?")])
    first = ask(judge, OPENING, "responses")
    longer = OPENING.then(first.turn, Results((Result(call, "x = 1"),)))
    delta = ask(judge, longer, "responses", previous_response_id=first.response["id"])
    assert len(delta.body["input"]) == 1
    assert delta.blocks == ask(judge, longer, "responses").blocks
    judge.forget_responses()
    assert judge.ask(delta.path, delta.raw).response["error"]["code"] == "previous_response_not_found"


def test_code_assist_wraps_both_ways():
    bare, wrapped = (ask(Judge(), TALK, "gemini", code_assist=flag, stream=True) for flag in (False, True))
    assert wrapped.prompt == bare.prompt
    assert wrapped.events == [{"response": event} for event in bare.events]


def test_deepseek_caches_without_markers_on_both_routes():
    judge = Judge()
    body = render(OPENING, "anthropic", model="deepseek-flash").body
    first, second = (judge.ask("/anthropic/v1/messages", body) for _ in range(2))
    assert (first.usage.written, second.response["usage"]["cache_read_input_tokens"]) == (0, first.usage.total)
    first, second = (ask(judge, OPENING, "chat", model="deepseek-flash").response["usage"] for _ in range(2))
    assert second["prompt_cache_hit_tokens"] == first["prompt_cache_miss_tokens"] > 0
