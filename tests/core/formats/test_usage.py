"""Each token is counted once, wherever and however often a provider or a gateway reports it."""

import json

import pytest

from pxcache_core.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.prompt.usage import Pass, Usage
from scripts.fuzz import as_events

HIT = Usage(1000, 100, 900, None, {}, 7)
BOTH = Usage(1000, 10, 900, 90, {}, 7)
STOP = {"candidates": [{"finishReason": "STOP"}]}


def reply_of(wire, *events):
    """The usage of a stream. One event must read the same as a whole reply."""
    usages = []
    for data in [as_events(events), *[json.dumps(events[0]).encode()] * (len(events) == 1)]:
        reader = ReplyReader(wire)
        reader.feed(data)
        usages.append(reader.close().usage)
    assert usages[0] == usages[-1]
    return usages[0]


def claude(fresh, read, written, output, **more):
    counts = {"input_tokens": fresh, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return counts | {"output_tokens": output} | more


def chat(total, read, output, **details):
    details = {"cached_tokens": read} | details
    return {"prompt_tokens": total, "prompt_tokens_details": details, "completion_tokens": output}


def responses(total, read, output, **details):
    return {"input_tokens": total, "input_tokens_details": {"cached_tokens": read} | details, "output_tokens": output}


def gemini(total, read, output, **more):
    counts = {"promptTokenCount": total, "cachedContentTokenCount": read, "candidatesTokenCount": output}
    return {"usageMetadata": {name: value for name, value in counts.items() if value is not None} | more}


@pytest.mark.parametrize(
    ("start", "delta", "usage"),
    [
        (claude(10, 900, 90, 1), claude(0, 0, 0, 7), BOTH),
        (claude(10, 900, 90, 7), claude(0, 0, 0, 0), BOTH),
        (claude(10, 900, 90, 1), claude(10, 0, 0, 7), BOTH),
        (claude(10, 900, 90, 1), claude(0, 900, 90, 7), BOTH),
        (claude(0, 0, 0, 0), claude(10, 900, 90, 7), BOTH),
        (claude(1000, 0, 0, 0), claude(10, 900, 90, 7), BOTH),
        (claude(1000, 0, 0, 0), claude(0, 1000, 0, 7), Usage(1000, 0, 1000, 0, {}, 7)),
        (claude(0, 0, 0, 0), claude(0, 0, 0, 7), Usage(output=7)),
    ],
)
def test_zeros_in_either_of_anthropics_events_erase_nothing(start, delta, usage):
    assert reply_of(ANTHROPIC, {"message": {"usage": start}}, {"type": "message_delta", "usage": delta}) == usage


@pytest.mark.parametrize(
    ("wire", "real", "zeros"),
    [
        (CHAT, {"usage": chat(1000, 900, 7)}, {"usage": chat(0, 0, 0)}),
        (RESPONSES, {"response": {"usage": responses(1000, 900, 7)}}, {"response": {"usage": responses(0, 0, 0)}}),
        (GEMINI, gemini(1000, 900, 7), gemini(0, None, 0)),
    ],
)
def test_zeros_before_or_after_the_usage_erase_nothing_and_alone_say_nothing(wire, real, zeros):
    assert (reply_of(wire, real, zeros), reply_of(wire, zeros, real), reply_of(wire, zeros)) == (HIT, HIT, Usage())


@pytest.mark.parametrize(
    ("event", "usage"),
    [
        ({"x_groq": {"usage": chat(1000, 900, 7)}}, HIT),
        ({"x_groq": {"usage": chat(1000, 900, 7)}, "usage": chat(1000, 900, 7)}, HIT),
        ({"choices": [{"usage": chat(1000, 900, 7)}], "usage": chat(0, 0, 0)}, HIT),
        ({"timings": {"prompt_n": 100, "cache_n": 900, "predicted_n": 7}}, HIT),
        ({"usage": chat(1000, 0, 7) | {"num_cached_tokens": 900}}, HIT),
        ({"usage": chat(1000, None, 7) | {"cache_read_input_tokens": 900}}, HIT),
        ({"usage": chat(1000, 900, 7, cache_creation_input_tokens=90)}, BOTH),
        ({"usage": chat(10, 900, 7) | {"cache_creation_input_tokens": 90}}, BOTH),
        (
            {
                "usage": chat(1000, 900, 2)
                | {"completion_tokens_details": {"reasoning_tokens": 5}, "total_tokens": 1007}
            },
            HIT,
        ),
        (
            {
                "usage": chat(1000, 900, 7)
                | {"completion_tokens_details": {"reasoning_tokens": 5}, "total_tokens": 1007}
            },
            HIT,
        ),
    ],
)
def test_usage_is_found_in_a_vendors_own_fields(event, usage):
    assert reply_of(CHAT, event) == usage


@pytest.mark.parametrize(("wire", "report"), [(CHAT, chat), (RESPONSES, responses)])
@pytest.mark.parametrize(
    ("cached", "written", "usage"), [(900, 90, BOTH), (990, 90, BOTH), (990, 990, Usage(1000, 10, 0, 990, {}, 7))]
)
def test_tokens_listed_as_read_and_as_written_count_once(wire, report, cached, written, usage):
    assert reply_of(wire, {"usage": report(1000, cached, 7, cache_write_tokens=written)}) == usage


def test_gemini_reads_nothing_if_it_names_no_read_by_the_end_of_its_reply():
    unfinished = gemini(1000, None, 7) | {"candidates": [{"content": {"parts": [{"text": "So"}]}}]}
    assert reply_of(GEMINI, unfinished).read is None
    assert reply_of(GEMINI, unfinished, STOP) == reply_of(GEMINI, gemini(1000, None, 7) | STOP)
    assert reply_of(GEMINI, unfinished, STOP) == Usage(1000, 1000, 0, None, {}, 7)


def test_the_input_of_geminis_own_tools_is_a_pass_beside_the_request():
    usage = reply_of(GEMINI, gemini(1000, 900, 7, toolUsePromptTokenCount=5000) | STOP)
    assert (usage.input, usage.read, usage.output) == (1000, 900, 7)
    assert [(one.kind, one.fresh) for one in usage.passes] == [("message", 100), ("tool_use", 5000)]


def test_of_several_passes_the_first_message_is_the_request():
    passes = [claude(55_000, 0, 0, 800, type="compaction"), claude(10, 900, 90, 7, type="message")]
    passes += [claude(3000, 0, 0, 50, type="advisor_message", model="big"), claude(60, 990, 0, 3, type="message")]
    hour = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 90}
    start = {"message": {"usage": claude(10, 900, 90, 1, cache_creation=hour)}}
    usage = reply_of(ANTHROPIC, start, {"usage": claude(70, 1890, 90, 10, iterations=passes)})
    assert (usage.input, usage.hit_rate, usage.written_by_lifetime, usage.output) == (1000, 0.9, {"1h": 90}, 860)
    assert usage.passes[2] == Pass(3000, 3000, 0, 0, {}, 50, "advisor_message", "big")


def test_a_single_pass_is_not_listed():
    only = claude(10, 900, 90, 7)
    assert reply_of(ANTHROPIC, {"usage": only | {"iterations": [only | {"type": "message"}]}}) == BOTH


@pytest.mark.parametrize(
    ("wire", "event", "tiers"),
    [
        (ANTHROPIC, {"usage": claude(1, 0, 0, 1, speed="fast", inference_geo="us")}, ("fast", "regional")),
        (ANTHROPIC, {"usage": claude(1, 0, 0, 1, speed="standard", inference_geo="global", service_tier={})}, ()),
        (CHAT, {"usage": chat(1, 0, 1), "service_tier": "flex"}, ("flex",)),
        (CHAT, {"usage": chat(1, 0, 1), "service_tier": "default"}, ()),
        (RESPONSES, {"usage": responses(1, 0, 1), "service_tier": "fast"}, ("priority",)),
        (GEMINI, gemini(1, 0, 1, trafficType="ON_DEMAND_PRIORITY", serviceTier="priority"), ("priority",)),
        (GEMINI, gemini(1, 0, 1, serviceTier="flex"), ("flex",)),
    ],
)
def test_the_reply_names_its_tiers(wire, event, tiers):
    assert reply_of(wire, event).tiers == tiers


def test_the_tier_is_the_last_that_a_stream_names():
    asked, served = {"service_tier": "priority"}, {"service_tier": "default", "usage": responses(1, 0, 1)}
    assert reply_of(RESPONSES, {"response": asked}, {"response": served}).tiers == ()
    assert reply_of(CHAT, asked, {"usage": chat(1, 0, 1)}).tiers == ("priority",)
