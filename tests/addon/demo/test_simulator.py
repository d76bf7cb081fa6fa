import base64
import http.client
import io
import json
from contextlib import closing
from dataclasses import replace

import pytest
from PIL import Image

from pxcache_addon.demo import Reply, Simulator
from tests.fakes.conversation import Conversation, User, render
from tests.fakes.judge import Judge

OPENING = Conversation(system="Follow the rules. " * 300).user("Fix the bug")
WORKING = OPENING.tool("Read", {"file_path": "a.py"}, "x = 1")
MARKER = {"cache_control": {"type": "ephemeral"}}
HOUR_MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def ask(judge, conversation, **options):
    request = render(conversation, "anthropic", **{"markers": True} | options)
    return judge.ask(request.path, request.raw)


def text(words="hi", **fields):
    return {"type": "text", "text": words, **fields}


def image(width=28, media_type="image/png"):
    png = io.BytesIO()
    Image.new("1", (width, 28)).save(png, "PNG")
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(png.getvalue()).decode()}
    return {"type": "image", "source": source}


def result(content="ok", call_id=WORKING.turns[1].calls[0].id, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


@pytest.mark.parametrize(
    ("last_message", "refusal"),
    [
        ([result([text(), image()], **HOUR_MARKER), text(**MARKER)], None),
        ([result(), *[image(2001)] * 20], None),
        ([text()], "without `tool_result`"),
        ([result(), result()], "unexpected `tool_use_id`"),
        ([result(call_id="other")], "unexpected `tool_use_id`"),
        ([text(), result()], "must come first"),
        ([], "non-empty"),
        ([result(), text(" \n")], "non-whitespace"),
        ([result([image()], is_error=True)], "`is_error`"),
        ([result([text(**MARKER)])], "within `tool_result.content`"),
        ([result(), *[text(**MARKER)] * 5], "maximum of 4"),
        ([result(**MARKER), text(**HOUR_MARKER)], "must not come after"),
        ([result([image(media_type="image/jpeg")])], "media type"),
        ([result(), *[image(2001)] * 21], "2000 pixels"),
        ([{"text": "no type"}], "malformed"),
    ],
)
def test_requests_are_validated(last_message, refusal):
    request = render(WORKING, "anthropic")
    request.body["messages"][-1]["content"] = last_message
    exchange = Judge().ask(request.path, request.body)
    assert exchange.status == (400 if refusal else 200)
    assert refusal is None or refusal in exchange.response["error"]["message"]


def test_a_longer_request_reads_the_shorter_and_writes_the_rest():
    judge = Judge()
    first, second = ask(judge, OPENING), ask(judge, WORKING)
    assert (first.usage.fresh, first.usage.read, first.usage.written) == (0, 0, first.prompt.tokens)
    assert (second.usage.read, second.usage.written) == (first.usage.total, second.prompt.tokens - first.usage.total)


@pytest.mark.parametrize("options", [{"markers": False}, {"model": "claude-haiku-4-5"}], ids=["unmarked", "too short"])
def test_nothing_is_cached(options):
    judge = Judge()
    ask(judge, OPENING, **options)
    exchange = ask(judge, OPENING, **options)
    assert exchange.usage.fresh == exchange.prompt.tokens


@pytest.mark.parametrize(("pauses", "hits"), [([299], True), ([300], False), ([200, 200], True)])
def test_an_entry_lasts_five_minutes_from_its_last_use(pauses, hits):
    judge = Judge()
    ask(judge, OPENING)
    for seconds in pauses:
        judge.clock.advance(seconds)
        usage = ask(judge, OPENING).usage
    assert bool(usage.read) == hits


@pytest.mark.parametrize(
    ("longer", "hits"),
    [
        (OPENING.then(*[User("more")] * 19), True),
        (OPENING.then(*[User("more")] * 20), False),
        (OPENING.parallel(*[("Read", {}, "x")] * 30), True),
    ],
)
def test_a_marker_looks_back_twenty_positions(longer, hits):
    judge = Judge()
    first = ask(judge, OPENING)
    assert (ask(judge, longer).usage.read == first.usage.total) == hits


@pytest.mark.parametrize(
    ("model", "binds"),
    [("claude-fable-5-2", True), ("claude-opus-6", True), ("claude-fable-5", False), ("claude-sonnet-4-5", False)],
)
def test_thinking_is_bound_to_what_precedes_it(model, binds):
    judge = Judge([Reply("Done", thinking="Let me see")])
    later = OPENING.then(ask(judge, OPENING, model=model).turn).user("Thanks")
    assert ask(judge, later, model=model, markers=False).refusal is None
    edited = ask(judge, replace(later, system="Other rules."), model=model)
    assert ("bound to a different conversation" in (edited.refusal or "")) == binds


@pytest.mark.parametrize(("dropped", "status"), [(1, 200), (3, 400), (5, 200)])
def test_thinking_may_be_dropped_only_at_the_ends(dropped, status):
    judge = Judge(lambda exchange: Reply("Done", thinking="Let me see"))
    conversation = OPENING
    for _ in range(3):
        conversation = conversation.then(ask(judge, conversation, model="claude-fable-5-2").turn).user("Go on")
    turns = list(conversation.turns)
    turns[dropped] = replace(turns[dropped], thinking=None)
    assert ask(judge, replace(conversation, turns=tuple(turns)), model="claude-fable-5-2").status == status


def test_the_server_answers_and_bills():
    request = render(OPENING, "anthropic", markers=True)
    with (
        Simulator(lambda prompt: Reply(prompt.blocks[-1].text.upper())) as simulator,
        closing(http.client.HTTPConnection(*simulator.server_address)) as connection,
    ):

        def post(body):
            connection.request("POST", request.path, body)
            return json.load(connection.getresponse())

        first, broken, second = post(request.raw), post(b"{"), post(request.raw)
    assert first["content"] == [text("FIX THE BUG")]
    assert broken["error"]["type"] == "invalid_request_error"
    assert second["usage"]["cache_read_input_tokens"] == first["usage"]["cache_creation_input_tokens"] > 0
