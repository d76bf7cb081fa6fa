import json
from contextlib import suppress
from dataclasses import replace

import pytest

from pxcache_core import Unreadable, diff
from pxcache_core.diagnostics.diff import Break, Excerpt, Match, ToolChanges, first_difference
from tests.core.diagnostics.talks import with_result, with_turns
from tests.fakes.conversation import ALL_FORMATS, TOOLS, Conversation, Tool, User, render

TALK = Conversation("Be brief.").user("Fix it.").tool("Read", {"file_path": "a.py"}, "x = 1\ny = 2")
LONGER = TALK.assistant("Done.").user("Why?")
SETTINGS = {
    "anthropic": {"tool_choice": {"type": "any"}, "thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
    "chat": {"reasoning_effort": "low", "prompt_cache_key": "k", "service_tier": "flex"},
    "responses": {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}},
    "gemini": {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}},
    "converse": {"additionalModelRequestFields": {"thinking": {"type": "adaptive"}}, "outputConfig": {"effort": "low"}},
}


def traced(talk):
    """As the attributes of an OpenTelemetry span."""
    messages = []
    for turn in talk.turns:
        parts = [{"type": "text", "content": turn.text}] if getattr(turn, "text", "") else []
        for call in getattr(turn, "calls", ()):
            parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments})
        for result in getattr(turn, "results", ()):
            parts.append({"type": "tool_call_response", "id": result.call.id, "response": result.text})
        role = {"User": "user", "Assistant": "assistant", "Results": "tool"}[type(turn).__name__]
        messages.append({"role": role, "parts": parts})
    return {
        "gen_ai.tool.definitions": [{"name": tool.name, "description": tool.description} for tool in talk.tools],
        "gen_ai.system_instructions": [{"type": "text", "content": talk.system}],
        "gen_ai.input.messages": json.dumps(messages),
    }


@pytest.fixture(params=[*ALL_FORMATS, "otel"])
def compare(request):
    def body(talk):
        return traced(talk) if request.param == "otel" else render(talk, request.param).raw

    return lambda a, b: diff(body(a), body(b))


def messages(found):
    return [(pair.match, pair.a, pair.b) for pair in found.signature if pair.section == "messages"]


def test_growth_at_the_end_is_intact(compare):
    found = compare(TALK, LONGER)

    assert (found.intact, found.first_break, found.drifting, found.excerpt) == (True, None, [], None)
    assert found.counts == {Match.IDENTICAL: 8, Match.ONLY_IN_B: 2}
    assert messages(found)[2:] == [
        (Match.IDENTICAL, "tool-Read:11", "tool-Read:11"),
        (Match.ONLY_IN_B, None, "assistant:5"),
        (Match.ONLY_IN_B, None, "user:4"),
    ]


def test_a_shorter_request_is_intact(compare):
    found = compare(LONGER, TALK)

    assert found.intact
    assert messages(found)[3:] == [(Match.ONLY_IN_A, "assistant:5", None), (Match.ONLY_IN_A, "user:4", None)]


@pytest.mark.parametrize(
    ("text", "match", "label"),
    [("x = 1\ny = 3", Match.CONTENT_DRIFT, "tool-Read:11"), ("x = 1\ny = 42", Match.LENGTH_CHANGE, "tool-Read:12")],
)
def test_an_edit_is_classed_and_placed_to_the_character(compare, text, match, label):
    found = compare(TALK, with_result(LONGER, 2, lambda _: text))

    assert (found.intact, found.drifting) == (False, ["messages"])
    assert messages(found)[2] == (match, "tool-Read:11", label)
    assert (found.first_break.layer, found.first_break.name, found.first_break.offset) == (7, "Read", 10)
    assert found.excerpt == Excerpt("x = 1\ny = ", "2", text[10:])


def test_an_offset_counts_characters_and_not_bytes(compare):
    found = compare(replace(TALK, system="héllo 😀 one"), replace(TALK, system="héllo 😀 two"))

    assert found.first_break == Break(4, "system", 0, "system", "", 8)


def test_components_drift_in_the_order_system_tools_messages_but_break_in_cache_order(compare):
    other = replace(with_turns(TALK, 0, 1, User("Mend it.")), system="Be bold.", tools=TOOLS[:3])
    found = compare(TALK, other)

    assert found.drifting == ["system", "tools", "messages"]
    assert found.first_break == Break(3, "tools", 3, "tool", "Grep", 0)


@pytest.mark.parametrize(
    ("tools", "changes", "at"),
    [
        ((TOOLS[3], *TOOLS[:3]), ToolChanges(moved=("Grep",)), (0, "Grep")),
        ((*TOOLS[1:], TOOLS[0]), ToolChanges(moved=("Read",)), (0, "Read")),
        ((*TOOLS, Tool("Fetch", "Get a page.")), ToolChanges(added=("Fetch",)), (4, "Fetch")),
        ((TOOLS[0], *TOOLS[2:]), ToolChanges(removed=("Edit",)), (1, "Edit")),
        (
            (*TOOLS[:2], replace(TOOLS[2], description="Run a shell command!"), TOOLS[3]),
            ToolChanges(changed=("Bash",)),
            (2, "Bash"),
        ),
    ],
)
def test_any_change_in_the_tools_names_the_tool(compare, tools, changes, at):
    found = compare(TALK, replace(TALK, tools=tools))

    assert (found.intact, found.tools, found.drifting) == (False, changes, ["tools"])
    assert (found.first_break.index, found.first_break.name) == at
    (changed,) = (pair for pair in found.signature if pair.match is not Match.IDENTICAL)
    assert [pair for pair in found.signature if pair.holds(found.first_break)] == [changed]
    assert changed.tool == at[1]


def test_a_tool_that_came_or_went_is_not_compared_with_its_neighbour(compare):
    fewer = replace(TALK, tools=(TOOLS[0], *TOOLS[2:]))
    removed, added = compare(TALK, fewer), compare(fewer, TALK)

    assert (removed.excerpt.b, added.excerpt.a) == ("", "")
    assert removed.excerpt.a == added.excerpt.b != ""
    assert [pair.match for pair in removed.signature[:3]] == [Match.IDENTICAL, Match.ONLY_IN_A, Match.IDENTICAL]


def test_the_order_of_a_tool_s_keys_counts():
    a, b = (render(TALK, "anthropic").body for _ in "ab")
    b["tools"][1] = dict(reversed(b["tools"][1].items()))

    assert diff(a, b).tools == ToolChanges(changed=("Edit",))


def test_two_tools_of_one_name_are_told_apart():
    twins = replace(TALK, tools=(TOOLS[0], TOOLS[0]))
    changed = replace(TALK, tools=(replace(TOOLS[0], description="Other."), TOOLS[0]))

    assert diff(render(twins, "chat").raw, render(changed, "chat").raw).tools == ToolChanges(changed=("Read",))


@pytest.mark.parametrize("field", ["id", "name"])
def test_a_call_with_the_same_arguments_and_another_id_or_name_is_a_break(field):
    a, b = (render(TALK, "anthropic").body for _ in "ab")
    b["messages"][1]["content"][0][field] = "other"
    found = diff(a, b).first_break

    assert (found.section, found.index, found.offset) == ("messages", 1, 0)


def test_a_block_added_to_the_last_message_is_no_drift():
    a, b = (render(TALK, "anthropic").body for _ in "ab")
    b["messages"][-1]["content"].append({"type": "text", "text": "Sum up."})
    found = diff(a, b)

    assert (found.intact, found.drifting, messages(found)[-1][0]) == (True, [], Match.LENGTH_CHANGE)


@pytest.mark.parametrize("wire_format", ALL_FORMATS)
def test_a_moved_marker_and_settings_outside_the_cache_are_no_break(wire_format):
    later = render(LONGER, wire_format, markers=True, stream=True).body | {"temperature": 0.5}

    assert diff(render(TALK, wire_format, markers=True).body, later).intact


def test_the_billing_line_a_bare_string_and_a_deferred_tool_are_no_break():
    a, b = (render(TALK, "anthropic").body for _ in "ab")
    for nonce, body in enumerate((a, b)):
        body["system"].insert(0, {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce}"})
    b["messages"][0]["content"] = "Fix it."
    b["tools"].insert(1, {"name": "Later", "input_schema": {}, "defer_loading": True})

    assert diff(a, b).intact


@pytest.mark.parametrize(
    ("wire_format", "name"), [(wire_format, name) for wire_format, settings in SETTINGS.items() for name in settings]
)
def test_a_setting_that_voids_the_cache_is_named(wire_format, name):
    body = render(TALK, wire_format).body
    found = diff(body, body | {name: SETTINGS[wire_format][name]})

    assert (found.intact, found.first_break) == (False, None)
    assert [setting.partition(".")[0] for setting in found.settings] == [name]


def test_another_model_voids_the_cache():
    found = diff(render(TALK, "chat").raw, render(TALK, "chat", model="gpt-5.5").raw)

    assert (found.intact, found.settings) == (False, ["model"])


@pytest.mark.parametrize("earlier_id", [None, "resp_1"])
def test_a_continuation_is_no_deleted_history_but_its_tools_still_count(earlier_id):
    talk, longer = replace(TALK, system=""), replace(LONGER, system="")
    a = render(talk, "responses", previous_response_id=earlier_id).raw
    same, more = (
        render(replace(longer, tools=tools), "responses", previous_response_id="resp_2").raw
        for tools in (TOOLS, (*TOOLS, Tool("Fetch", "Get a page.")))
    )

    assert (diff(a, same).intact, diff(a, same).drifting) == (True, [])
    assert diff(a, more).first_break == Break(4, "tools", 4, "tool", "Fetch", 0)


def test_a_thread_that_leaves_its_head_to_the_provider_has_removed_nothing():
    whole = render(TALK, "anthropic").body | {"thread": {"type": "create"}}
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    delta = whole | {"messages": [{"role": "user", "content": "Go on."}], "thread": thread}
    del delta["system"], delta["tools"]

    for compared in diff(whole, delta), diff(delta, whole):
        assert (compared.intact, compared.drifting) == (True, [])


def test_a_bare_list_of_opentelemetry_messages_is_read():
    a, b = ([{"role": "user", "parts": [{"type": "text", "content": text}]}] for text in ("one", "once"))

    assert diff(a, b).first_break == Break(0, "messages", 0, "user", "", 2)


def test_bytes_text_and_parsed_values_read_alike_even_with_half_an_emoji():
    request = render(with_result(TALK, 2, lambda _: "cut \ud83d"), "anthropic")

    assert diff(request.raw, request.body).intact
    assert diff(request.raw, json.dumps(request.body, ensure_ascii=False)).intact


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"messages": [', "not JSON"),
        (b"\xff", "not UTF-8"),
        (b"7", "expected a JSON object"),
        ({"prompt": "x"}, "no `messages`"),
        ({"messages": [7]}, "not shaped like"),
        ([{"content": "x"}], "OpenTelemetry"),
        ({"messages": {1, 2}}, "JSON cannot"),
    ],
)
def test_unreadable_input_names_its_cause(body, cause):
    with pytest.raises(Unreadable, match=cause):
        diff(render(TALK, "chat").raw, body)


@pytest.mark.parametrize("at", [0, 1, 499, 999, 1000])
def test_the_first_difference_is_found_anywhere(at):
    assert first_difference("a" * 1000, "a" * at + "b" * 1000) == at


HELLO = {"role": "user", "content": "Hello"}


@pytest.mark.parametrize(
    "shape",
    [
        lambda text: {"messages": [HELLO], "documents": [{"data": text}]},
        lambda text: {"messages": [HELLO], "functions": [{"name": text}]},
        lambda text: {"messages": [HELLO], "instructions": text},
        lambda text: {"messages": [HELLO], "toolConfig": {"tools": [{"toolSpec": {"name": text}}]}},
        lambda text: {"messages": [HELLO | {"attachments": [text]}]},
        lambda text: {"messages": [{"role": "user", "parts": [text]}]},
        lambda text: {"input": "Hello", "prompt": {"id": text}},
        lambda text: {"input": {"prompt": text}},
        lambda text: {"contents": [{"parts": [{"text": "Hello"}]}], "system": text},
        lambda text: {"request": {"contents": [{"parts": [{"text": "Hello"}]}], "context": text}},
        lambda text: {"inputText": text},
        lambda text: {"messages": [], "additionalModelRequestFields": {"documents": [text]}},
        lambda text: {"messages": [{"role": "user", "content": [{"text": "Hello"}]}], "toolConfig": {"apis": [text]}},
        lambda text: {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello", "file": text}]}]},
        lambda text: {"messages": [HELLO | {"parts": [text]}]},
        lambda text: {"contents": [{"parts": [{"text": "Hello"}], "context": text}]},
        lambda text: {"request": {"contents": [{"parts": [{"text": "Hello"}]}]}, "tools": [text]},
    ],
)
def test_a_change_in_a_part_that_no_format_has_is_never_intact(shape):
    with suppress(Unreadable):
        assert not diff(shape("one"), shape("two")).intact


def test_an_unknown_field_is_named_and_counts_only_if_it_changes():
    a = {"messages": [HELLO | {"name": "ann"}], "documents": ["one"], "temperature": 0}
    assert diff(a, a | {"documents": ["two"]}).settings == ["documents (an unknown field)"]
    assert diff(a, a | {"messages": [*a["messages"], HELLO | {"name": "bob"}], "temperature": 1}).intact


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from objects_in(member)


@pytest.mark.parametrize("wire_format", ALL_FORMATS)
def test_a_new_key_anywhere_in_the_messages_is_never_intact(wire_format):
    talk = TALK.tool("Read", {"file_path": "b.py"}, "z = 3", text="Next.", thinking="Hm.").user("Why?")
    a, b = (json.loads(render(talk, wire_format).raw) for _ in range(2))
    for holder in list(objects_in(b.get("messages") or b.get("input") or b["contents"])):
        holder["novel"] = 0
        assert not diff(a, b).intact, holder
        assert diff(b, b).intact
        del holder["novel"]


@pytest.mark.parametrize(
    ("wire_format", "holder", "name"),
    [
        ("converse", "outputConfig", "textFormat"),
        ("anthropic", "output_config", "format"),
        ("responses", "reasoning", "context"),
    ],
)
def test_a_field_beside_a_known_setting_counts_too(wire_format, holder, name):
    a, b = (render(TALK, wire_format).body | {holder: {name: {"type": kind}}} for kind in ("one", "two"))
    assert diff(a, b).settings == [f"{holder}.{name} (an unknown field)"]
