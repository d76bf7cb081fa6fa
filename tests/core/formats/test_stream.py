import json

import pytest

from pxcache_core import formats
from pxcache_core.formats import stream
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.prompt.blocks import Call
from pxcache_core.prompt.usage import Usage
from scripts.fuzz import WIRES, as_events
from tests.core.formats.samples import STREAMS
from tests.fakes import conversation, script
from tests.fakes.conversation import ALL_FORMATS, FORMATS, Conversation, render
from tests.fakes.formats.converse import chunk
from tests.fakes.judge import Judge

USAGES = {
    "anthropic": Usage(1000, 10, 900, 90, {"5m": 30, "1h": 60}, 7),
    "chat": Usage(1000, 10, 900, 90, {}, 7),
    "responses": Usage(1000, 10, 900, 90, {}, 7),
    "gemini": Usage(1000, 100, 900, None, {}, 7),
}


def as_aws_frames(events):
    return b"".join(map(chunk, events))


FRAMINGS = {
    "events": as_events,
    "crlf": lambda events: as_events(events, "\r\n"),
    "cr": lambda events: as_events(events, "\r"),
    "bom, comments and noise": lambda e: b"\xef\xbb\xbf: hi\n\ndata: {\n\n" + as_events(e) + b"data: [DONE]\n\n",
    "no last blank line": lambda events: as_events(events).rstrip(),
    "data on several lines": lambda events: as_events(events).replace(b', "', b',\ndata:"'),
    "json array": lambda events: json.dumps(events, indent=1).encode(),
    "aws frames": as_aws_frames,
}


def reader_of(format_, data, size=2**30):
    reader = ReplyReader(format_)
    for at in range(0, len(data), size):
        reader.feed(data[at : at + size])
    return reader


def reply_of(format_, *events):
    return reader_of(format_, as_events(events)).close()


@pytest.mark.parametrize("format_", [wire for wire in WIRES if wire.name in FORMATS], ids=lambda format_: format_.name)
@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_reply_reads_the_same_in_every_framing_whole_or_byte_by_byte(format_, framing):
    for size in (1, 7, 2**30):
        reply = reader_of(format_, FRAMINGS[framing](STREAMS[format_.name]), size).close()
        assert (reply.id, reply.model, reply.text, reply.idents) == ("r1", "m", ["héllo 🙂"], ["a"])
        assert reply.usage == USAGES[format_.name]


@pytest.mark.parametrize("name", ALL_FORMATS)
@pytest.mark.parametrize("streams", [False, True])
def test_the_usage_is_what_the_provider_billed(name, streams):
    judge, talk = Judge(), Conversation("A rule. " * 4000).user("Hi")
    for step in talk.assistant("Yes?").user("More").steps():
        request = render(step, name, stream=streams, markers=True)
        seen = judge.ask(request.path, request.raw)
    data = b"".join(seen.format.frames(seen.events)) if streams else json.dumps(seen.response).encode()
    usage = reader_of(formats.route(request.path).wire, data).close().usage
    assert (usage.input, usage.read) == (seen.prompt.tokens, seen.usage.read)
    assert usage.hit_rate > 0.4


@pytest.mark.parametrize(
    ("format_", "event", "usage"),
    [
        (formats.ANTHROPIC, {"usage": {"input_tokens": 100, "cache_read_input_tokens": 900}}, Usage(1000, 100, 900)),
        (formats.ANTHROPIC, {"usage": {"input_tokens": 5, "cache_read_input_tokens": 0}}, Usage(5, 5, 0)),
        (formats.ANTHROPIC, {"usage": {"input_tokens": 5}}, Usage(5)),
        (formats.ANTHROPIC, {"usage": {"output_tokens": 5}}, Usage(output=5)),
        (
            formats.CHAT,
            {"usage": {"prompt_cache_hit_tokens": 900, "prompt_cache_miss_tokens": 100}},
            Usage(1000, 100, 900),
        ),
        (formats.CHAT, {"usage": {"prompt_tokens": 1000}, "timings": {"cache_n": 900}}, Usage(1000, 100, 900)),
        (formats.CHAT, {"usage": {"prompt_tokens": 1000, "prompt_tokens_details": None}}, Usage(1000)),
        (formats.CHAT, {"usage": {"prompt_tokens": -1, "completion_tokens": True}}, Usage()),
        (formats.CHAT, {"usage": {"prompt_tokens": "9", "completion_tokens": 10**30}}, Usage()),
        (formats.CHAT, {"choices": []}, Usage()),
        (formats.CHAT, {"choices": [{"usage": {"prompt_tokens": 1000, "cached_tokens": 900}}]}, Usage(1000, 100, 900)),
        *(
            (
                formats.CHAT,
                {"usage": {"prompt_tokens": total, "cached_tokens": 900, "cache_creation_input_tokens": 90}},
                Usage(1000, 10, 900, 90),
            )
            for total in (1000, 910)
        ),
        (
            formats.RESPONSES,
            {
                "usage": {
                    "input_tokens": 1000,
                    "input_tokens_details": {
                        "cached_tokens": 0,
                        "cache_write_tokens": 990,
                        "cache_write_tokens_details": {"ttl_30m_tokens": 0, "ttl_12h_tokens": 990},
                    },
                }
            },
            Usage(1000, 10, 0, 990, {"12h": 990}),
        ),
        (formats.GEMINI, {"response": {"usageMetadata": {"promptTokenCount": 1000}}}, Usage(1000, 1000, 0)),
        (formats.GEMINI, {"usageMetadata": {"trafficType": "ON_DEMAND"}}, Usage()),
    ],
)
def test_usage_is_normalised_and_what_is_missing_is_unknown(format_, event, usage):
    assert reply_of(format_, event).usage == usage
    assert reader_of(format_, json.dumps(event).encode()).close().usage == usage


@pytest.mark.parametrize(
    ("format_", "event", "error"),
    [
        (
            formats.ANTHROPIC,
            {"type": "error", "error": {"type": "overloaded_error", "message": "x"}},
            "overloaded_error",
        ),
        (formats.ANTHROPIC, {"error": "the prompt said: x"}, "error"),
        (formats.CHAT, {"error": {"code": 429, "type": "the prompt said: x"}}, "error"),
        (formats.CHAT, {"error": {"code": "rate_limit", "type": "requests"}}, "rate_limit"),
        (formats.RESPONSES, {"type": "error", "code": "server_error"}, "server_error"),
        (formats.RESPONSES, {"response": {"status": "failed", "error": {"code": "server_error"}}}, "server_error"),
        (formats.RESPONSES, {"response": {"status": "completed", "error": None}}, ""),
        (formats.GEMINI, {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_an_error_is_known_by_its_name_never_its_message(format_, event, error):
    assert reply_of(format_, event).error == error


@pytest.mark.parametrize(
    ("format_", "event"),
    [
        (formats.ANTHROPIC, {"delta": {"stop_reason": "refusal"}}),
        (formats.CHAT, {"choices": [{"message": {"refusal": "No"}}]}),
        (
            formats.RESPONSES,
            {"status": "completed", "output": [{"role": "assistant", "content": [{"type": "refusal"}]}]},
        ),
        (formats.GEMINI, {"promptFeedback": {"blockReason": "SAFETY"}}),
    ],
)
def test_a_refusal_with_status_200_is_noticed(format_, event):
    assert reply_of(format_, event).refused
    assert not reply_of(format_, *STREAMS[format_.name]).refused


def test_the_providers_own_reason_for_a_miss_is_kept():
    anthropic = {"message": {"diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}}}
    assert reply_of(formats.ANTHROPIC, anthropic).diagnosis == "tools_changed"
    assert (
        reply_of(formats.RESPONSES, {"prompt_cache_diagnostics": {"reason": "input_changed"}}).diagnosis
        == "input_changed"
    )


def test_a_streamed_call_is_spelled_as_a_later_request_will_spell_it():
    assert reply_of(formats.ANTHROPIC, *STREAMS["anthropic"]).calls == {"a": Call("read", '{"n":1}')}
    assert reply_of(formats.ANTHROPIC, *STREAMS["anthropic"][:4]).calls == {"a": Call("read", "{}")}
    assert reply_of(formats.RESPONSES, *STREAMS["responses"]).calls == {"a": Call("read", '{"n": 1}')}


def test_a_gateways_long_response_id_can_be_continued():
    ident = "resp_" + "bGl0+/" * 80 + "=="
    assert (
        reply_of(formats.RESPONSES, {"id": ident}).id
        == formats.RESPONSES.read({"previous_response_id": ident}).continues
        != ""
    )


def test_an_odd_event_does_not_cost_the_usage():
    deep = json.loads("[" * 600 + "]" * 600)
    odd = [{"content_block": {"type": "tool_use", "id": "b", "input": deep}}, {"message": 3}, 7]
    assert reply_of(formats.ANTHROPIC, *odd, *STREAMS["anthropic"]).usage == USAGES["anthropic"]


@pytest.mark.parametrize("framing", ["events", "data on several lines", "json array", "aws frames"])
@pytest.mark.parametrize("size", [1, 2**30])
def test_past_the_limit_on_an_event_the_rest_is_unread_however_it_is_split(monkeypatch, framing, size):
    monkeypatch.setattr(stream, "MAX_EVENT_BYTES", 1000)
    reader = reader_of(formats.CHAT, FRAMINGS[framing]([{"padding": ["x"] * 300}, *STREAMS["chat"]]), size)
    assert (reader.close().usage, reader.overflowed) == (Usage(), True)


def test_the_limit_is_on_one_event_not_the_whole_stream(monkeypatch):
    monkeypatch.setattr(stream, "MAX_EVENT_BYTES", 1000)
    assert reply_of(formats.CHAT, *STREAMS["chat"] * 50).usage == USAGES["chat"]


def test_an_event_that_is_not_admitted_is_passed_over_alone():
    reader = ReplyReader(formats.ANTHROPIC, admits=lambda data: b"text_delta" not in data)
    reader.feed(as_events(STREAMS["anthropic"]))
    assert (reader.close().text, reader.reply.usage) == ([], USAGES["anthropic"])


@pytest.mark.parametrize("name", ["anthropic", "responses"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_replys_blocks_are_those_that_a_resend_holds(name, streams):
    judge = Judge([script.Reply("Reading it", (conversation.Call("call_9", "Read", {"path": "é.py"}),), "Where?")])
    talk = Conversation().user("Hi")
    request = render(talk, name, stream=streams)
    seen = judge.ask(request.path, request.raw)
    route = formats.route(request.path)
    data = b"".join(seen.format.frames(seen.events)) if streams else json.dumps(seen.response).encode()
    blocks = reader_of(route.wire, data).close().blocks
    messages = seen.response.get("output") or [{"role": "assistant", "content": seen.response["content"]}]
    resent = [block.seal() for block in route.read({route.wire.messages_key: messages}).blocks]
    assert [block.kind for block in blocks] == ["thinking", "reply", "call"]
    assert blocks == resent


def test_a_call_of_the_providers_own_is_pending_until_its_result():
    calls = [{"type": "server_tool_use", "id": ident, "name": "web_search"} for ident in "ab"]
    result = {"type": "web_search_tool_result", "tool_use_id": "a"}
    assert reply_of(formats.ANTHROPIC, {"content": [*calls, result]}).pending == {"b"}
