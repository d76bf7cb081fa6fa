import copy
import json

import pytest

from pxcache_core import formats
from pxcache_core.formats import Purpose
from pxcache_core.formats.linking import link
from pxcache_core.formats.parts import forget_tools
from pxcache_core.prompt.blocks import Block, Image, Kind, Marker
from pxcache_core.prompt.jsonio import Unreadable
from tests.core.formats.samples import CHAT, CLAUDE_CODE, CODEX, CODEX_OUTPUT, GEMINI, MARK, PIXEL, REQUESTS
from tests.fakes.conversation import FORMATS, Conversation, render
from tests.fakes.judge import Judge

MARKER = Marker("cache_control", {"type": "ephemeral"})
PAGE = Image(PIXEL, size=(1, 1))
TALK = Conversation().user("Fix it").tool("Read", {"file_path": "a.py"}, "x = 1", thinking="Hm")


def read(path, body):
    prompt = formats.route(path).read(body)
    link(prompt.blocks)
    return prompt


def written(path, body, change):
    """The body after `change` has had each block. The client's own must come out of it unharmed."""
    before, prompt = copy.deepcopy(body), read(path, body)
    result = formats.route(path).wire.write(prompt, [change(block) or block for block in prompt.blocks])
    assert body == before
    return result


@pytest.mark.parametrize(
    ("path", "name", "purpose", "model"),
    [
        ("/v1/messages?beta=true", "anthropic", "generate", ""),
        ("/anthropic/v1/messages", "anthropic", "generate", ""),
        ("/v1/messages/count_tokens", "anthropic", "count", ""),
        ("/v1/p/publishers/anthropic/models/claude-x%401:streamRawPredict", "anthropic", "generate", "claude-x@1"),
        ("/v1/p/publishers/anthropic/models/count-tokens:rawPredict", "anthropic", "count", ""),
        ("/model/us.anthropic.claude-x-v1%3A0/invoke", "anthropic", "generate", "us.anthropic.claude-x-v1:0"),
        ("/chat/completions", "chat", "generate", ""),
        ("/openai/deployments/d/chat/completions/?api-version=1", "chat", "generate", ""),
        ("/backend-api/codex/responses", "responses", "generate", ""),
        ("/v1/responses/compact", "responses", "compact", ""),
        ("/v1/responses/input_tokens", "responses", "count", ""),
        ("/v1beta/models/gemini-4-neon:streamGenerateContent?alt=sse", "gemini", "generate", "gemini-4-neon"),
        ("/v1beta/models/gemini-4-neon:countTokens", "gemini", "count", "gemini-4-neon"),
        ("/v1internal:streamGenerateContent", "gemini", "generate", ""),
        ("/v1/projects/p/endpoints/7:generateContent", "gemini", "generate", ""),
    ],
)
def test_the_path_gives_the_format(path, name, purpose, model):
    route = formats.route(path)
    assert (route.wire.name, route.purpose, route.model) == (name, Purpose(purpose), model)


@pytest.mark.parametrize(
    "path", ["/", "/v1/threads/t/messages", "/v1/messages/batches", "/v1/responses/r1", "/model/meta.llama/invoke"]
)
def test_other_paths_are_no_llm_calls(path):
    assert formats.route(path) is None


@pytest.mark.parametrize(
    ("path", "body"), [*REQUESTS.values(), ("/v1internal:generateContent", GEMINI | {"model": "a:b"})]
)
def test_the_format_can_be_told_from_the_body_alone(path, body):
    if body.keys() & {"messages", "input", "contents", "request"}:
        assert formats.guess_route(body).wire is formats.route(path).wire
    else:
        with pytest.raises(Unreadable, match="no `messages`, `input` or `contents`"):
            formats.guess_route(body)


@pytest.mark.parametrize("name", REQUESTS)
def test_reading_then_writing_changes_nothing(name):
    path, body = REQUESTS[name]
    assert json.dumps(written(path, body, lambda block: None)) == json.dumps(body)


@pytest.mark.parametrize(
    ("name", "model", "head", "history"),
    [
        (
            "claude code",
            "claude-fable-5",
            "tool tool tool system system",
            "text system thinking opaque call call result result opaque",
        ),
        ("vertex", "claude-opus-4-5@20251101", "system", "opaque"),
        ("chat", "anthropic/claude-sonnet-4.6", "tool system", "image opaque call result text"),
        ("codex", "gpt-6.3-astra", "tool tool tool system", "text thinking call result opaque tool"),
        ("string input", "", "system", "text"),
        ("code assist", "gemini-4-neon", "tool tool tool system", "text image thinking call call opaque result result"),
        ("gemini shorthand", "gemini-3.6-flash", "system", "text"),
    ],
)
def test_blocks_come_in_the_order_of_the_cache(name, model, head, history):
    prompt = read(*REQUESTS[name])
    expected = [(kind, True) for kind in head.split()] + [(kind, False) for kind in history.split()]
    assert (prompt.model, [(block.kind, block.static) for block in prompt.blocks]) == (model, expected)


def test_the_billing_line_and_deferred_tools_are_not_part_of_the_prefix():
    prompt = read(*REQUESTS["claude code"])
    assert [block.name for block in prompt.tools] == ["Agent", "web_search"]
    assert [(block.text, block.marker.lifetime) for block in prompt.system] == [("Be careful.", "1h")]


def test_a_file_in_geminis_system_instruction_stays_there():
    body = GEMINI | {"systemInstruction": {"parts": [{"fileData": {"fileUri": "u"}}, {"text": "Old"}]}}
    sent = written(REQUESTS["gemini"][0], body, lambda block: block.text == "Old" and block.rewritten("New"))
    assert sent == GEMINI | {"systemInstruction": {"parts": [{"fileData": {"fileUri": "u"}}, {"text": "New"}]}}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("claude code", [("ToolSearch", {}, True, False), ("Agent", {"prompt": "Look"}, False, False)]),
        ("gemini", [("read_file", {"n": 1}, False, False), ("read_file", {"n": 2}, False, True)]),
    ],
)
def test_results_meet_their_calls_by_id_or_else_by_name_and_order(name, expected):
    results = [block for block in read(*REQUESTS[name]).blocks if block.kind is Kind.RESULT]
    assert [(b.call.name, b.call.arguments, b.fixed, b.error) for b in results] == expected


@pytest.mark.parametrize(
    ("path", "fields", "flag", "value"),
    [
        ("/responses", {"previous_response_id": "resp_1"}, "continues", "resp_1"),
        ("/responses", {"conversation": {"id": "conv_1"}}, "continues", "conv_1"),
        ("/responses", {"truncation": "auto"}, "trimmed", True),
        ("/responses", {"text": {"format": {"type": "json_schema"}}}, "structured", True),
        ("/messages", {"thread": {"previous_message_id": "msg_1"}}, "continues", "msg_1"),
        ("/messages", {"resumption": {"token": "t"}}, "pinned", True),
        ("/messages", {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, "trimmed", False),
        ("/messages", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "trimmed", True),
        ("/messages", MARK, "marker", MARKER),
        ("/messages", {"thinking": {"type": "adaptive"}, "top_p": 1}, "settings", {"thinking.type": '"adaptive"'}),
        ("/v1internal:generateContent", {"continuationToken": "t"}, "pinned", True),
    ],
)
def test_fields_that_limit_rewriting_are_noticed(path, fields, flag, value):
    assert getattr(read(path, {"messages": [], "contents": []} | fields), flag) == value


@pytest.mark.parametrize("body", [None, [], {}, {"messages": "hi"}, {"messages": [{"content": "secret"}]}])
def test_a_body_of_the_wrong_shape_is_named_without_quoting_it(body):
    with pytest.raises(Unreadable, match=r"^not shaped like a request in the anthropic format$"):
        formats.route("/v1/messages").read(body)


@pytest.mark.parametrize("name", FORMATS)
def test_the_provider_accepts_an_edited_result_and_added_text(name):
    request = render(TALK, name, **{"model": "claude-sonnet-4-6"} if name == "anthropic" else {})
    prompt, format_ = read(request.path, request.body), formats.route(request.path).wire
    *others, result = prompt.blocks
    pages = (PAGE,) if format_.images_in_results else ()
    note = Block(Kind.TEXT, "user", "A note", None, result.message if format_.has_room_after(result) else None)
    note.edited = True
    seen = Judge().ask(request.path, format_.write(prompt, [*others, result.rewritten("short", pages), note]))
    assert seen.refusal is None
    assert ("short" in seen.results[0], len(seen.blocks[-2].pictures)) == (True, len(pages))
    assert seen.blocks[-1].text == "A note"


def test_an_edited_result_keeps_unknown_fields_and_the_clients_image():
    sent = written(*REQUESTS["claude code"], lambda block: block.text == "one\ntwo" and block.rewritten("short"))
    expected = copy.deepcopy(CLAUDE_CODE)
    content = expected["messages"][3]["content"][1]["content"]
    content[0]["text"] = "short"
    del content[2]
    assert sent == expected


def test_codex_output_is_one_text_and_stays_a_list():
    text = f"Wall time 0.1\n{CODEX_OUTPUT}"
    sent = written(*REQUESTS["codex"], lambda block: block.text == text and block.rewritten("short"))
    assert sent["input"][5] == CODEX["input"][5] | {"output": [{"type": "input_text", "text": "short"}]}


@pytest.mark.parametrize("member", [{}, {"contents": [{"role": "model", "parts": [{"text": "other"}]}]}])
def test_a_member_named_like_the_wrapper_is_not_unwrapped(member):
    body = {"request": {"contents": [{"role": "user", "parts": [{"text": "one"}]}], "request": member}}
    sent = written(REQUESTS["code assist"][0], body, lambda block: block.rewritten("1"))
    assert json.dumps(sent) == json.dumps(body).replace('"one"', '"1"')


def test_the_code_assist_wrapper_survives_an_edit():
    sent = written(*REQUESTS["code assist"], lambda block: block.text == "one" and block.rewritten("1"))
    assert json.dumps(sent) == json.dumps(REQUESTS["code assist"][1]).replace('"one"', '"1"')


def test_a_marker_changes_nothing_else_in_a_result():
    def mark(block):
        return block.kind is Kind.RESULT and block.marked(MARKER)

    results = CLAUDE_CODE["messages"][3]["content"]
    assert written(*REQUESTS["claude code"], mark)["messages"][3]["content"] == [result | MARK for result in results]
    one, two = CHAT["messages"][3]["content"]
    assert written(*REQUESTS["chat"], mark)["messages"][3]["content"] == [one, two | MARK]


def test_a_marker_makes_no_empty_text_part():
    body = {"messages": [{"role": "tool", "tool_call_id": "a", "content": ""}]}
    assert written("/chat/completions", body, lambda block: block.marked(MARKER)) == body


def test_a_marker_on_a_chat_message_is_counted_and_stays_on_it():
    assert [block.text for block in read(*REQUESTS["chat"]).blocks if block.marker] == ["Be careful."]
    sent = written(*REQUESTS["chat"], lambda block: block.marker and block.rewritten("New"))
    assert sent["messages"][0] == {"role": "system", "content": "New", **MARK}


@pytest.mark.parametrize("marker", [None, MARKER])
def test_text_added_to_a_chat_string_is_one_text_with_or_without_a_marker(marker):
    prompt = read(*REQUESTS["chat"])
    note = Block(Kind.TEXT, "user", "A note", None, 4, marker=marker, edited=True)
    content = [{"type": "text", "text": "Go on\n\nA note", **MARK}] if marker else "Go on\n\nA note"
    assert formats.CHAT.write(prompt, [*prompt.blocks, note])["messages"][4] == CHAT["messages"][4] | {
        "content": content
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("codex", CODEX),
        (
            "gemini",
            GEMINI
            | {"tools": [{"functionDeclarations": [{"name": "glob"}, {"name": "read_file"}]}, {"googleSearch": {}}]},
        ),
    ],
)
def test_reordered_tools_never_leave_their_kind_of_place(name, expected):
    texts = [block.text for block in read(*REQUESTS[name]).tools]
    sent = written(*REQUESTS[name], lambda block: block.section == "tools" and block.rewritten(texts.pop()))
    assert sent == expected


@pytest.mark.parametrize(
    ("format_", "body", "changes"),
    [
        (formats.ANTHROPIC, {"stream": True}, {"stream": False, "max_tokens": 0}),
        (formats.ANTHROPIC, {"tool_choice": {"type": "any"}}, {"stream": False, "max_tokens": 1}),
        (formats.ANTHROPIC, {"thinking": {"budget_tokens": 1024}}, {"stream": False, "max_tokens": 1025}),
        (formats.CHAT, {}, {"stream": False, "max_completion_tokens": 16}),
        (formats.CHAT, {"max_tokens": 99}, {"stream": False, "max_tokens": 16}),
        (formats.RESPONSES, {}, {"stream": False, "store": False, "max_output_tokens": 16}),
        (formats.GEMINI, {"request": {}}, {"request": {"generationConfig": {"maxOutputTokens": 1}}}),
    ],
)
def test_a_warm_up_asks_for_the_least_output_allowed(format_, body, changes):
    assert format_.shortest_reply(body) == body | changes


@pytest.mark.parametrize(
    ("format_", "body", "gone"),
    [
        (formats.ANTHROPIC, {"anthropic_version": "bedrock-2023-05-31"}, {"stream"}),
        (formats.ANTHROPIC, {"anthropic_version": "vertex-2023-10-16", "stream": True}, {"stream"}),
        (formats.CHAT, {"stream": True, "stream_options": {"include_usage": True}, "n": 4}, {"stream_options", "n"}),
        (formats.RESPONSES, {"stream_options": {}, "background": True}, {"stream_options", "background"}),
    ],
)
def test_a_warm_up_leaves_out_the_fields_that_would_be_refused(format_, body, gone):
    assert gone.isdisjoint(format_.shortest_reply(body))


def test_a_streaming_path_has_an_unstreamed_twin():
    assert formats.unstreamed("/m:streamGenerateContent?alt=sse&key=k") == "/m:generateContent?key=k"


def test_a_tool_list_that_was_read_before_gives_blocks_of_the_new_request():
    first, second = ({"tools": [{"name": "a", "input_schema": {"default": 1}}], "messages": []} for _ in range(2))
    [earlier] = read("/v1/messages", first).blocks
    earlier.marker = MARKER
    [later] = read("/v1/messages", second).blocks
    assert later.node is second["tools"][0]
    assert (later.digest, later.marker) == (earlier.digest, None)
    second["tools"][0]["input_schema"]["default"] = True  # which Python takes for equal
    assert read("/v1/messages", second).blocks[0].digest != earlier.digest


def test_tools_stay_in_memory_only_without_credentials_and_until_they_are_forgotten():
    def text(**more):
        return read("/v1/responses", {"tools": [{"type": "mcp", "server_label": "a"} | more]}).blocks[0].text

    remembered = text()
    assert text() is remembered
    assert text(authorization="secret") is not text(authorization="secret")
    forget_tools()
    assert text() is not remembered
