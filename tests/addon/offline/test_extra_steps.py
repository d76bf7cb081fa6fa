"""The cost of an agent's extra steps, against figures worked out from what the provider saw."""

import random
import string

import pytest

from tests.fakes.agent_logs import save, transcript
from tests.fakes.driver import BOUND, Driver
from tests.fakes.work import START, busy, read, run

_LINE_CHARS = 72
_TOKENS_IN_A_LINE = _LINE_CHARS / 3.6 * 1.5  # by Fable's tokenizer


def lines(seed, count):
    pick = random.Random(seed)
    words = [["".join(pick.choices(string.ascii_lowercase, k=8)) for _ in range(8)] for _ in range(count)]
    return [" ".join(line) + "." for line in words]


def tasks():
    """Return a conversation with several tasks, each of which reads a lot."""
    talk = START
    for task in range(5):
        for number in range(8):
            talk = read(talk, f"{task}-{number}.txt", "\n".join(lines(f"{task} {number}", 100)), thinking="Read on.")
        talk = talk.assistant("Done.").user("Now the next part.")
    return talk


def estimate(replay, talk, profile, *settings, model="claude-fable-5"):
    """Return a profile's extra steps and its whole bill, in dollars."""
    sent = Driver("anthropic", "observe", model=model, markers=True).play(talk)
    entries = [{"type": "api-request-route", "credential": "oauth", "sessionId": "one"}, *transcript(sent)]
    options = [word for setting in settings for word in ("--set", setting)]
    result = replay(save("a", entries), "--profile", profile, *options)["profiles"][profile]
    output_usd = sum(one.seen.reply.tokens for one in sent) * 50 / 1e6
    return result["rereads_usd"], result["billed"]["usd"] + output_usd


def test_a_repeat_that_points_at_its_first_copy_hides_nothing(replay):
    text = "\n".join(lines("a", 200))
    talk = busy(read(read(START, "a.txt", text), "a.txt", text), 3)
    assert estimate(replay, talk, "lossless")[0] == 0


def test_lines_that_were_never_shown_cost_about_a_step_for_1000_tokens(replay):
    output = lines("make", 300)
    talk = busy(run(START, "make", "\n".join(output)), 70, lines=1)
    sent = Driver("anthropic", "balanced", model="claude-fable-5", markers=True, budget=True, fold=False).play(talk)
    hidden = sum(line not in sent[-1].exchange.body.decode() for line in output)
    steps = hidden * _TOKENS_IN_A_LINE * 1.03 / 1000
    extra_usd, bill_usd = estimate(replay, talk, "balanced", "budget=true", "fold=false")
    assert 1 < steps < 0.3 * len(sent)
    assert extra_usd == pytest.approx(steps * bill_usd / len(sent), rel=0.05)


def test_extra_steps_are_at_most_31_in_100_of_the_requests_that_follow(replay):
    talk = busy(run(busy(START, 5, lines=1), "make", "\n".join(lines("make", 3000))), 3, lines=1)
    requests = len(list(talk.steps()))
    extra_usd, bill_usd = estimate(replay, talk, "balanced", "budget=true")
    assert extra_usd == pytest.approx(0.31 * (requests - 6) * bill_usd / requests, rel=0.02)


@pytest.mark.parametrize("model", ["claude-fable-5", BOUND])
def test_old_turns_that_are_shortened_cost_steps_too(replay, model):
    talk = tasks()
    settings = "epoch_min_tokens=0", "drop_thinking_min_tokens=0", "expected_turns=200"
    assert estimate(replay, talk, "balanced", *settings, "fold=false", "mask=false", model=model)[0] == 0
    extra_usd, bill_usd = estimate(replay, talk, "balanced", *settings, model=model)
    assert 0.05 * bill_usd < extra_usd < 0.31 * bill_usd
