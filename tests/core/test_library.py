import gc
import json
import math
import re
import time
import weakref
from datetime import datetime
from pathlib import Path

import httpx2
import pytest
from google.genai import types

from pxcache_addon.demo import Call, Reply
from pxcache_core import MemoryLedger, Unreadable, render, transform
from tests.fakes import conversation
from tests.fakes.clients import Clients
from tests.fakes.conversation import render as render_talk
from tests.fakes.judge import Judge
from tests.fakes.provider import FakeProvider
from tests.fakes.work import START, busy, log, read, run, source

TWICE = read(read(START, "a.py", source(1)), "a.py", source(1))
BUILT = run(START, "make", log(1, 150))


def body(talk, wire_format="anthropic"):
    return conversation.render(talk, wire_format).body


def test_the_documented_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/reference/library.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert len(examples) == 5
    exec("\n".join(examples), {})


@pytest.mark.parametrize("wire_format", conversation.FORMATS)
@pytest.mark.parametrize("url", ["", "https://{0.host}/", "https://{0.host}{0.path}"])
def test_a_conversation_is_rewritten_and_accounted_for(wire_format, url):
    ledger, judge = MemoryLedger(), Judge()
    for now, (talk, profile) in enumerate([(TWICE, "lossless"), (busy(TWICE, 1), "observe")]):
        request = conversation.render(talk, wire_format, stream=True)
        sent = transform(request.raw, ledger, now=now, url=url.format(request), profile=profile)
        seen = judge.ask(request.path, sent.body)
        event = sent.settle(b"".join(seen.format.frames(seen.events)))
        assert seen.results[1].startswith("[pxcache: this result is identical")
        assert (event["format"], event["usage"]["input"]) == (wire_format, seen.usage.total)


def test_bytes_text_and_a_dict_are_one_request():
    ledger, text = MemoryLedger(), json.dumps(body(TWICE), indent=1)
    assert len({transform(given, ledger, now=0).body for given in (body(TWICE), text, text.encode())}) == 1


def with_anthropic(clients):
    request = {"model": "claude-fable-5", "max_tokens": 99, "messages": [{"role": "user", "content": "Read it."}]}
    with clients.anthropic.messages.stream(**request) as stream:
        reply = stream.get_final_message()
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "x = 1"}
    request["messages"] += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    return request, clients.anthropic.messages.create(**request)


def with_chat(clients):
    request = {"model": "gpt-5.5", "messages": [{"role": "user", "content": "Read it."}]}
    message = clients.openai.chat.completions.create(**request).choices[0].message
    request["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "x = 1"}]
    return request, clients.openai.chat.completions.create(**request)


def with_responses(clients):
    request = {"model": "gpt-5.5", "input": [{"role": "user", "content": "Read it."}]}
    with clients.openai.responses.stream(**request) as stream:
        output = stream.get_final_response().output
    request["input"] += [*output, {"type": "function_call_output", "call_id": output[-1].call_id, "output": "x = 1"}]
    return request, clients.openai.responses.create(**request)


def with_gemini(clients):
    contents = [types.UserContent("Read it.")]
    reply = clients.gemini.models.generate_content(model="gemini-3.7-flash", contents=contents)
    response = {"file_text": "x = 1", "error": None}
    result = types.Part(function_response={"id": reply.function_calls[0].id, "name": "Read", "response": response})
    contents += [reply.candidates[0].content, types.UserContent(result)]
    return {"contents": contents}, clients.gemini.models.generate_content(model="gemini-3.7-flash", contents=contents)


@pytest.mark.parametrize("converse", [with_anthropic, with_chat, with_responses, with_gemini])
def test_an_sdks_own_objects_go_as_the_sdk_sends_them(converse):
    def model(exchange):
        call = Call(f"call_{len(exchange.blocks)}", "Read", {"file_path": "a.py"})
        return Reply("Reading.", calls=(call,), thinking="It is in a.py.")

    with FakeProvider(model) as provider, Clients(provider) as clients:
        request, reply = converse(clients)
    seen = provider.requests[-1]
    sent = transform(request, MemoryLedger(), now=0, profile="observe")
    assert json.loads(sent.body) == {name: seen.body[name] for name in request}
    assert sent.settle(reply)["usage"]["input"] == seen.usage.total


def test_a_refused_request_is_retracted_once():
    sent = transform(body(TWICE), MemoryLedger(), now=0)
    assert sent.retract(529) is None
    again = sent.retract(400)
    assert (sent.changed, again.changed) == (True, False)
    assert again.retract(400) is None


def test_the_pages_are_those_of_render_and_follow_the_model_table():
    models = '[models."claude-fable-5".vision]\nheight = 280'
    sent = transform(
        body(BUILT), MemoryLedger(), now=0, url="https://api.anthropic.com", models=models, image_results=True
    )
    pages = [picture.data for picture in Judge().ask("/v1/messages", sent.body).blocks[-1].pictures]
    assert pages == render(log(1, 150), "claude-fable-5", models=models).pages
    assert pages != render(log(1, 150), "claude-fable-5").pages


@pytest.mark.parametrize("given", [b"", b"{", "[]", {"prompt": "Hi"}, {"messages": 3}, {"messages": [{1, 2}]}, None])
def test_what_is_no_request_is_unreadable(given):
    with pytest.raises(Unreadable):
        transform(given, MemoryLedger(), now=0)


def test_a_bad_option_is_a_value_error():
    with pytest.raises(ValueError, match="there is no option windows"):
        transform(body(START), MemoryLedger(), now=0, windows=3)


@pytest.mark.parametrize("ledger", [None, "ledger.sqlite3", {}, MemoryLedger])
def test_what_is_no_ledger_is_refused_since_it_would_forget_what_was_sent(ledger):
    with pytest.raises(ValueError, match="ledger must be"):
        transform(body(TWICE), ledger, now=0)


@pytest.mark.parametrize("now", [None, time.time, datetime(2026, 1, 1), math.nan])
def test_what_is_no_time_is_refused(now):
    with pytest.raises(ValueError, match="now must be"):
        transform(body(TWICE), MemoryLedger(), now=now)


@pytest.mark.parametrize(
    ("url", "host", "wire_format"),
    [
        ("api.anthropic.com", "api.anthropic.com", "anthropic"),
        ("api.anthropic.com/v1/messages", "api.anthropic.com", "anthropic"),
        ("https://api.deepseek.com/anthropic", "api.deepseek.com", "anthropic"),
        (httpx2.URL("https://api.openai.com/v1/"), "api.openai.com", "responses"),
        ("https://openrouter.ai/api/v1", "openrouter.ai", "chat"),
        ("/v1/messages", "", "anthropic"),
    ],
)
def test_a_url_may_be_a_base_url_or_lack_its_scheme(url, host, wire_format):
    event = transform(body(TWICE, wire_format), MemoryLedger(), now=0, url=url).settle({})
    assert (event["host"], event["format"]) == (host, wire_format)


def test_the_url_of_another_call_is_unreadable():
    with pytest.raises(Unreadable, match="not that of an LLM call"):
        transform(body(TWICE), MemoryLedger(), now=0, url="https://api.openai.com/v1/embeddings")


def test_transform_keeps_its_engine_for_as_long_as_the_ledger_lives():
    class Counting(MemoryLedger):
        keys = 0

        def read(self, keys):
            self.keys += len(keys)
            return super().read(keys)

    def keys_read_at(last_turn, ledger):
        for turns in (last_turn - 1, last_turn):
            ledger.keys = 0
            transform(render_talk(busy(START, turns, 1), "anthropic").raw, ledger, now=turns)
        return ledger.keys

    ledger = Counting()
    assert keys_read_at(60, ledger) <= keys_read_at(20, Counting()) <= 30
    alive = weakref.ref(ledger)
    del ledger
    gc.collect()
    assert alive() is None
