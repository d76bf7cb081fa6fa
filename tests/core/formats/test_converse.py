"""What is peculiar to Converse. The tests of the promises cover it beside the other formats."""

import json
from itertools import pairwise

import pytest

from pxcache_core import Unreadable, formats
from pxcache_core.formats import CONVERSE, sampling
from pxcache_core.formats.aws_counts import counted_request
from pxcache_core.formats.inertness import possible_action
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.prompt.blocks import Call, Kind, Marker
from pxcache_core.prompt.usage import Usage
from tests.core.formats.samples import REQUESTS, STREAMS
from tests.core.formats.test_formats import read, written
from tests.fakes.conversation import render
from tests.fakes.driver import BOUND, DAY, Driver
from tests.fakes.formats.converse import frame
from tests.fakes.renewing import renewal
from tests.fakes.work import WORDY, busy, long_talk

PATH, BODY = REQUESTS["converse"]
POINT = {"cachePoint": {"type": "default"}}
FRAMES = [frame(*next(iter(event.items()))) for event in STREAMS["converse"]]


def reply_of(data, size=2**30):
    reader = ReplyReader(CONVERSE)
    for at in range(0, len(data), size):
        reader.feed(data[at : at + size])
    return reader.close()


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("/model/us.anthropic.claude-x-v1%3A0/converse", "us.anthropic.claude-x-v1:0"),
        ("/model/arn%3Aaws%3Abedrock%3A%3A1%3Aprofile%2Fabc/converse-stream", "arn:aws:bedrock::1:profile/abc"),
        ("/bedrock/model/amazon.nova-pro/converse", "amazon.nova-pro"),
    ],
)
def test_the_path_names_the_model(path, model):
    assert formats.route(path) == formats.Route(CONVERSE, model=model)


def test_a_cache_point_is_the_marker_of_the_block_before_it():
    marked = [(b.kind, b.marker.lifetime, b.hidden) for b in read(PATH, BODY).blocks if b.marker]
    assert marked == [(Kind.TOOL, "1h", False), (Kind.SYSTEM, "", False), (Kind.OPAQUE, "", True)]


def test_any_marker_is_written_as_a_cache_point_and_a_removed_one_goes():
    hour = Marker("cache_control", {"type": "ephemeral", "ttl": "1h"})
    sent = written(PATH, BODY, lambda block: block.marked(hour if block.ident == "b" and block.error else None))
    assert sent["messages"][2]["content"] == [*BODY["messages"][2]["content"], BODY["toolConfig"]["tools"][1]]
    assert json.dumps(sent).count("cachePoint") == 1


def test_an_edited_block_keeps_its_cache_point_and_a_json_result_becomes_text():
    sent = written(PATH, BODY, lambda block: block.text in ("Be careful.", '{"n":1}') and block.rewritten("New"))
    assert sent["system"] == [{"text": "New"}, POINT]
    result = sent["messages"][2]["content"][0]["toolResult"]
    assert result["content"] == [{"text": "New"}, BODY["messages"][2]["content"][0]["toolResult"]["content"][1]]


def test_a_client_without_cache_points_gets_them_and_is_billed_as_the_events_say():
    sent = Driver("converse", "lossless").play(busy(WORDY, 4))
    assert sent[-1].body["messages"][-1]["content"][-1] == POINT
    assert sent[-1].seen.usage.read == sent[-2].seen.usage.total
    assert [(s.event.usage.input, s.event.usage.read) for s in sent] == [
        (s.seen.usage.total, s.seen.usage.read) for s in sent
    ]


def test_roles_still_alternate_with_pages_ahead_of_the_conversation_and_in_place_of_old_turns():
    sent = Driver("converse", "max", mask_window=2, expected_turns=50).play(busy(WORDY, 14, 40))
    assert sent[0].pictures
    for each in sent:
        assert all(one["role"] != other["role"] for one, other in pairwise(each.body["messages"]))


def test_nothing_is_drawn_past_a_guardrail():
    guarded = Driver("converse", "max", edit=lambda body: body.update(guardrailConfig={"guardrailIdentifier": "g"}))
    assert not any(sent.pictures for sent in guarded.play(busy(WORDY, 2)))


def test_bound_thinking_stays_valid():
    sent = Driver("converse", "max", model=BOUND, mask_window=2).play(long_talk(thinks=True))
    assert all(later.extends(earlier) for earlier, later in pairwise(sent))
    assert not sent[-1].untouched


def test_an_epoch_at_a_typed_turn_drops_the_bound_thinking():
    talk = long_talk(12, thinks=True).assistant("Done.", thinking="That was all.").user("Now the docs.")
    driver = Driver("converse", model=BOUND, markers=True)
    driver.play(talk.steps()[-2])
    driver.clock.advance(DAY)
    assert driver.send(talk).event.epoch.removed.thinking_dropped == 13


def test_a_renewal_reads_the_cache_and_none_is_sent_with_a_thinking_budget():
    driver = Driver("converse", markers=True)
    sent = driver.play(busy(WORDY, 1))[-1]
    offer = renewal(sent.exchange)
    assert (
        driver.judge.ask(offer.request.path, offer.request.body).usage.read,
        sampling.output_limit(json.loads(offer.request.body)),
    ) == (
        sent.seen.usage.total,
        1,
    )
    budget = {"additionalModelRequestFields": BODY["additionalModelRequestFields"]}
    assert renewal(driver.prepare(busy(WORDY, 2), edit=lambda body: body.update(budget))) is None


def test_pxcache_s_own_requests_leave_room_for_a_thinking_budget():
    assert CONVERSE.shortest_reply(render(WORDY.user("Hi"), "converse").body)["inferenceConfig"] == {"maxTokens": 1}
    assert CONVERSE.shortest_reply(BODY)["inferenceConfig"] == {"temperature": 1, "maxTokens": 1025}
    assert sampling.single_reply(CONVERSE, BODY, 100)[0]["inferenceConfig"]["maxTokens"] == 1124
    assert formats.unstreamed(PATH).endswith("/converse")


def test_a_shadow_check_reads_the_calls_and_spares_the_provider_s_own_tools():
    assert sampling.calls_in(CONVERSE, {"output": {"message": BODY["messages"][1]}})[1] == Call("Bash", "{}")
    assert possible_action(CONVERSE, read(PATH, BODY), generates=True)
    assert not possible_action(CONVERSE, read(PATH, render(WORDY.user("Hi"), "converse").body), generates=True)


@pytest.mark.parametrize("size", [1, 7, 2**30])
def test_the_event_stream_gives_the_usage_however_it_is_split(size):
    reply = reply_of(b"".join(FRAMES), size)
    assert (reply.text, reply.idents, reply.stop) == (["héllo 🙂"], ["c2ln", "a"], "tool_use")
    assert reply.usage == Usage(1000, 10, 900, 90, {"5m": 30, "1h": 60}, 7)


def test_an_exception_in_the_stream_is_named_without_its_message():
    assert (
        reply_of(FRAMES[0] + frame("throttlingException", {"message": "x"}, "exception")).error == "throttlingException"
    )
    assert reply_of(b'{"message": "Your prompt says ..."}').error == "error"


def test_nothing_is_believed_after_a_damaged_frame():
    reply = reply_of(b"".join(FRAMES).replace(b'"outputTokens": 7', b'"outputTokens": 8'))
    assert (reply.stop, reply.usage) == ("tool_use", Usage())


def test_the_reply_names_its_service_tier():
    assert reply_of(frame("metadata", {"usage": {"inputTokens": 1}, "serviceTier": {"type": "flex"}})).usage.tiers == (
        "flex",
    )


@pytest.mark.parametrize(
    "held", [{}, {"converse": []}, {"invokeModel": {"body": "é"}}, {"invokeModel": {"body": "eyJwcm9tcHQiOiJIaSJ9"}}]
)
def test_a_count_of_something_unknown_is_unreadable(held):
    with pytest.raises(Unreadable, match="CountTokens request"):
        counted_request(formats.route("/model/m/count-tokens"), json.dumps({"input": held}).encode())
