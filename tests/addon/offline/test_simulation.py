"""The shortcuts of the what-if change no result, and keep its work to what is new in each request."""

import base64
import io
import json
import random
from itertools import pairwise

import PIL.Image
import pytest

from pxcache_addon.offline.logs.logged import Logged, Sent, Turn
from pxcache_addon.offline.recordings import rebuilt
from pxcache_addon.offline.recordings.rebuilt import Rebuilder
from pxcache_core.catalog.models import ModelTable
from pxcache_core.conversation import reading
from pxcache_core.costs.tokens import estimate
from pxcache_core.formats import ANTHROPIC, RESPONSES, Route
from pxcache_core.prompt.blocks import Image
from pxcache_core.prompt.usage import Usage
from tests.addon.offline.test_extra_steps import tasks
from tests.fakes.agent_logs import save, transcript
from tests.fakes.driver import BOUND, Driver
from tests.fakes.work import START, busy

MODELS = ModelTable()


def _text(words):
    return [{"type": "text", "text": words}]


@pytest.mark.parametrize("seed", range(20))
def test_a_request_that_is_made_from_an_earlier_one_holds_its_own_branch(seed):
    pick = random.Random(seed)
    rebuilder = Rebuilder(MODELS, "log")
    tips = [(None, [])]  # each turn that may be continued, with the roles and texts up to it
    for number in range(40):
        turn, said = pick.choice(tips[-3:] if pick.random() < 0.8 else tips)
        for extra in range(pick.randint(0 if turn else 1, 2)):
            turn = Turn(turn, "user", _text(f"user {number} {extra}"))
            said = [*said, ("user", f"user {number} {extra}")]
        reply = Turn(turn, "assistant", _text(f"reply {number}"), _text(f"result {number}") * pick.randint(0, 1))
        sent = Sent(number, "claude-sonnet-4-6", Usage(input=1, read=1))
        logged = Logged(id=str(number), sent=sent, earlier=sent, reply=reply, conversation="", project="", line=number)
        messages = json.loads(rebuilder.request(logged).body)["messages"]
        blocks = [(message["role"], block) for message in messages for block in message["content"]]
        assert [(role, block["text"]) for role, block in blocks] == said
        assert ["cache_control" in block for _, block in blocks] == [False] * (len(blocks) - 1) + [True]
        assert all(one["role"] != other["role"] for one, other in pairwise(messages))
        results = [("user", block["text"]) for block in reply.results]
        tips.append((reply, [*said, ("assistant", f"reply {number}"), *results]))


@pytest.mark.parametrize("wire", [ANTHROPIC, RESPONSES], ids=lambda wire: wire.name)
def test_a_large_image_keeps_its_size_and_identity_in_few_bytes(wire):
    def part(last_pixel):
        pixels = random.Random(0).randbytes(600 * 400 - 1) + last_pixel
        file = io.BytesIO()
        PIL.Image.frombytes("L", (600, 400), pixels).save(file, "PNG")
        return wire.image_part(Image(base64.b64encode(file.getvalue()).decode()))

    parts = [part(b"a"), part(b"b"), wire.text_part(json.dumps(part(b"a")))]
    blocks = parts if wire is ANTHROPIC else [{"type": "message", "role": "user", "content": parts}]
    sent = Sent(0, "claude-sonnet-4-6", Usage(input=1))
    reply = Turn(Turn(None, "user", blocks), "assistant", [])
    logged = Logged(id="", sent=sent, earlier=None, reply=reply, conversation="", project="", line=1, wire=wire)
    *_, one, other, text = Route(wire).read(json.loads(Rebuilder(MODELS, "log").request(logged).body)).blocks
    assert one.images[0].measure() == other.images[0].measure() == (600, 400)
    assert one.images != other.images
    assert len(one.images[0].data) < 5000
    assert text.text == parts[2]["text"]


@pytest.mark.parametrize("model", ["claude-fable-5", BOUND])
def test_a_simulation_bills_as_engines_do_that_share_nothing_and_paint_their_pages(replay, monkeypatch, model):
    save("a", transcript(Driver("anthropic", "observe", model=model, markers=True).play(tasks())))
    arguments = "a", "--set", "epoch_min_tokens=0", "--set", "drop_thinking_min_tokens=0", "--set", "expected_turns=200"
    simulated = replay(*arguments)["profiles"]
    monkeypatch.setattr("pxcache_addon.offline.runner.Simulation", lambda: None)
    monkeypatch.setattr("pxcache_core.conversation.context.count", estimate)  # which may tip a close choice of pages
    whole = replay(*arguments)["profiles"]
    assert whole["max"]["bill_ratio"] < whole["balanced"]["bill_ratio"] < whole["lossless"]["bill_ratio"]
    assert simulated == whole


def test_each_turn_is_encoded_and_parsed_a_fixed_number_of_times_for_all_profiles(audit, monkeypatch):
    sizes = []
    parse, as_bytes = reading.parse, rebuilt.as_bytes
    log = save("a", transcript(Driver("anthropic", "observe", markers=True).play(busy(START, 60))))
    monkeypatch.setattr(reading, "parse", lambda data: sizes.append(len(data)) or parse(data))
    monkeypatch.setattr(rebuilt, "as_bytes", lambda value: sizes.append(len(as_bytes(value))) or as_bytes(value))
    assert audit(log, "--subscription", sample=99)["simulated"]["requests"] == 61
    assert log.stat().st_size < sum(sizes) < 5 * log.stat().st_size
