from dataclasses import replace

import pytest

from tests.fakes.driver import BOUND, DAY, HOUR, Driver
from tests.fakes.work import WORDY, busy, long_talk, png, run

SYSTEM_END = len(WORDY.tools)
OPENROUTER = {"host": "openrouter.ai", "model": "anthropic/claude-fable-5"}


def markers(sent):
    """Block index to lifetime in seconds."""
    return dict(sorted(sent.seen.prompt.markers.items()))


def mark(block, ttl="5m"):
    block["cache_control"] = {"type": "ephemeral", "ttl": ttl}


def wide(talk, blocks=25):
    return talk.assistant("Tell me more.").user("First.").then(*[talk.turns[0]] * blocks)


def test_a_one_off_request_gets_none_even_when_it_is_retried():
    driver = Driver()
    assert [driver.send(WORDY).untouched for _ in range(2)] == [True, True]


def test_a_system_prompt_that_is_reused_soon_gets_one():
    driver = Driver()
    first, second, third = (driver.send(replace(WORDY, turns=()).user(f"Question {n}")) for n in range(3))
    assert (markers(first), markers(second)) == ({}, {SYSTEM_END: 300})
    assert third.seen.usage.read > 0
    driver.clock.advance(HOUR)
    assert driver.send(replace(WORDY, turns=()).user("Much later")).untouched


def test_a_conversation_that_goes_on_reads_all_of_its_last_request():
    sent = Driver().play(busy(WORDY, 2).assistant("Done.").user("Thanks."))
    assert markers(sent[-1]) == {SYSTEM_END: 300, len(sent[-1].blocks) - 1: 300}
    assert [one.seen.usage.read for one in sent[2:]] == [one.seen.usage.total for one in sent[1:-1]]


def test_a_clients_own_stay_as_they_are():
    assert all(sent.untouched for sent in Driver(markers=True).play(busy(WORDY, 3)))


def test_a_request_wide_marker_is_enough():
    assert Driver(edit=mark).play(busy(WORDY, 2))[-1].untouched


@pytest.mark.parametrize("own", [False, True])
def test_a_long_turn_still_finds_the_last_entry(own):
    driver = Driver(markers=own)
    before = driver.play(busy(WORDY, 1))[-1]
    assert driver.send(wide(busy(WORDY, 1))).seen.usage.read == before.seen.usage.total


@pytest.mark.parametrize("on_tools", [1, 2])
def test_there_are_never_more_than_four(on_tools):
    driver = Driver(markers=True, edit=lambda body: [mark(tool) for tool in body["tools"][:on_tools]])
    sent = driver.send(wide(busy(WORDY, 1)))
    assert len(markers(sent)) == 4
    assert sent.untouched == (on_tools == 2)
    assert sent.event.warnings == []


@pytest.mark.parametrize(
    ("system", "last", "lifetimes"),
    [("1h", "1h", [HOUR] * 3), ("1h", "5m", [HOUR, 300, 300]), ("5m", None, [300] * 3), ("1h", None, [HOUR, 300, 300])],
)
def test_lifetimes_never_rise_along_the_prompt(system, last, lifetimes):
    def edit(body):
        mark(body["system"][0], system)
        if last:
            mark(body["messages"][-1]["content"][-1], last)

    assert list(markers(Driver(edit=edit).send(wide(busy(WORDY, 1)))).values()) == lifetimes


def test_the_edge_of_an_epoch_is_held():
    driver = Driver(profile="lossless", markers=True, mask=True, mask_window=3, expected_turns=1)
    driver.play(long_talk())
    driver.clock.advance(DAY)
    for sent in driver.play(busy(long_talk(), 2)):
        assert max(at for at, block in enumerate(sent.blocks) if "left out" in block.text) in markers(sent)


def test_a_marker_that_comes_and_goes_leaves_a_results_parts_alone():
    def in_parts(body):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png()}}
        for message in body["messages"][2::2]:
            message["content"][0]["content"] = [image, {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]

    sent = Driver(model=BOUND, edit=in_parts).play(busy(WORDY, 3, thinks=True))
    assert sent[-1].seen.usage.read == sent[-2].seen.usage.total


@pytest.mark.parametrize(
    "target",
    [
        {"host": "api.githubcopilot.com"},
        {"host": "api.deepseek.com"},
        {"wire_format": "chat", "model": "claude-fable-5"},
        {"wire_format": "chat", "host": "openrouter.ai", "model": "openai/gpt-5.6-sol"},
        {"wire_format": "responses", "host": "chatgpt.com"},
        {"wire_format": "gemini"},
        {"model": "some-local-model"},
    ],
    ids=str,
)
def test_no_field_is_added_where_it_is_refused_or_useless(target):
    assert Driver(**target).play(busy(WORDY, 2))[-1].untouched


def test_claude_over_openrouter_gets_them_on_text_parts():
    sent = Driver("chat", **OPENROUTER).play(busy(WORDY, 2))[-1]
    marked = [message for message in sent.body["messages"] if isinstance(message["content"], list)]
    assert [message["role"] for message in marked] == ["system", "tool"]
    assert all(message["content"][-1]["cache_control"] == {"type": "ephemeral"} for message in marked)


def test_over_openrouter_neither_a_tool_nor_an_empty_result_takes_one():
    sent = Driver("chat", **OPENROUTER).send(run(replace(WORDY, system=""), "true", ""))
    assert sent.seen.raw.count(b"cache_control") == 1
    assert "cache_control" in sent.body["messages"][0]["content"][0]
