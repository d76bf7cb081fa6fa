"""The CI guard on requests whose replies have made-up usage. The fake provider's own cache is the yardstick."""

import re
from dataclasses import replace

import pytest
from click.testing import CliRunner
from msgspec import structs

from pxcache_addon.cli.run import command
from pxcache_addon.launch.guard import Guard
from pxcache_addon.launch.plan import Limits, parse_causes
from pxcache_addon.launch.prediction import Prediction
from pxcache_addon.proxy.reports import Report
from pxcache_addon.reporting.words import cause_phrase
from pxcache_core.diagnostics.causes import ADVICE, Cause
from pxcache_core.prompt.usage import Usage
from tests.fakes.conversation import Conversation
from tests.fakes.driver import Driver
from tests.fakes.script import Status
from tests.fakes.work import source

QUIET = {"certificate_refused_hosts": [], "tunnelled_hosts": []}
RULES = source("rules", 200)
HEAD = Conversation(system=RULES)
CHAT = HEAD.user("One?").assistant("Yes.").user("Two?").assistant("No.").user("Three?").steps()
QUESTIONS = [HEAD.user(f"Question {number}?") for number in range(4)]
DOCUMENTS = [HEAD.user(source(number // 2, 400)).user(f"Question {number}?") for number in range(4)]
STAMPED = [replace(talk, system=f"Current time: 12:0{at}\n{RULES}") for at, talk in enumerate(CHAT)]
TOKEN = Usage(10, 10, 0, 0, output=5)  # as mocks report it


class Guarded(Driver):
    def __init__(self, wire_format="anthropic", model=None, *, usage=TOKEN, markers=True, **limits):
        super().__init__(wire_format, "observe", model=model, markers=markers and not model)
        self.guard, settle, prediction = Guard(Limits(**limits)), self.engine.settle, Prediction()

        def settle_predicted(exchange, outcome):
            mocked = replace(outcome, reply=structs.replace(outcome.reply, usage=usage))
            diagnosis = settle(exchange, prediction.amend(exchange, mocked))
            self.guard.add(Report(diagnosis.event, None, exchange, diagnosis))
            return diagnosis

        self.engine.settle = settle_predicted

    def verdict(self, talks=()):
        for talk in talks:
            self.send(talk)
        outcome = self.guard.outcome(QUIET, {})
        return outcome.passed, "\n".join([outcome.headline, *outcome.remarks])


def rate_in(said):
    return float(re.search(r"predicted cache hit ([\d.]+)%", said)[1]) / 100


@pytest.mark.parametrize(
    "talks", [CHAT, QUESTIONS, DOCUMENTS, STAMPED], ids=["chat", "questions", "documents", "stamped"]
)
@pytest.mark.parametrize(("wire_format", "model"), [("anthropic", None), ("chat", "gpt-5.5"), ("responses", None)])
def test_the_predicted_rate_is_the_providers(wire_format, model, talks):
    driver = Guarded(wire_format, model, least_hit_rate=0.6)
    passed, said = driver.verdict(talks)
    real = [seen.usage for seen in driver.judge.requests]
    rate = sum(one.read for one in real) / sum(one.total for one in real)
    assert (rate_in(said), passed) == (pytest.approx(rate, abs=0.03), rate >= 0.6)


def test_an_automatic_cache_reads_into_a_block_up_to_its_change():
    talks = [Conversation(system="Answer.").user(f"{RULES}\nQuestion {number}?") for number in range(4)]
    assert rate_in(Guarded("chat", "gpt-5.5", least_hit_rate=0.7).verdict(talks)[1]) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("usage", [TOKEN, Usage(), Usage(9000, 0, 9000, 0)])
def test_a_forbidden_miss_is_placed_whatever_the_mock_reports(usage):
    passed, said = Guarded(usage=usage, forbidden_causes=parse_causes("tools,clock")).verdict(STAMPED)
    assert not passed
    assert said.startswith("FAILED: 2 misses of a forbidden cause | 3 requests |")
    assert "clock, date or id changed at system[0] (system, char 18): 2 misses" in said
    assert ADVICE[Cause.CLOCK] in said
    assert "Current time" not in said


def test_each_place_is_listed_and_other_causes_pass():
    talks = [*STAMPED[:2], replace(STAMPED[1], tools=HEAD.tools[:3]).assistant("No.").user("Three?")]
    assert Guarded(forbidden_causes=parse_causes("history")).verdict(talks)[0]
    _, said = Guarded(forbidden_causes=parse_causes("any"), show_text=True).verdict(talks)
    assert "tools removed (Grep) at tools[3]" in said
    assert re.search(r"was +Current time: 12:00.*\n +now +Current time: 12:01", said)


@pytest.mark.parametrize(
    ("talks", "markers", "reason"),
    [
        (QUESTIONS[:1], False, "no cache marker"),
        ([Conversation().user("Hello.")], True, "prefix too short, with claude-fable-5: 1 request"),
        (QUESTIONS[:1], True, "not in the cache yet, with claude-fable-5: 1 request"),
    ],
)
def test_a_low_rate_has_its_reason_even_without_a_miss(talks, markers, reason):
    passed, said = Guarded(markers=markers, least_hit_rate=0.5).verdict(talks)
    assert (passed, reason in said, "advice" in said) == (False, True, True)


def test_one_shot_requests_that_repeat_each_other_are_one_place():
    talks = [Conversation(f"User: {name}\n{RULES}", ()).user(f"I am {name}.") for name in ("Al", "Bo", "Cynthia")]
    passed, said = Guarded(forbidden_causes=parse_causes("shared")).verdict(talks)
    assert (passed, re.findall(r"at (system.*): (.) misses", said)) == (False, [("system[0] (system, char 6)", "2")])


def test_requests_that_continue_a_stored_response_read_it():
    driver, previous = Guarded("responses", least_hit_rate=0.6), {}
    for words in ("One?", "Two?", "Three?"):
        sent = driver.send(HEAD.user(words), edit=lambda body, known=previous: body.update(known, store=True))
        previous = {"previous_response_id": sent.seen.response["id"]}
    assert rate_in(driver.verdict()[1]) == pytest.approx(2 / 3, abs=0.01)


def test_with_nothing_to_check_it_fails():
    driver = Guarded(least_hit_rate=0)
    assert not driver.verdict()[0]
    driver.send(CHAT[0], Status(401))
    passed, said = driver.verdict()
    assert (passed, said.splitlines()[1:]) == (False, ["1 request not checked: rejected (401)"])


@pytest.mark.parametrize("cause", Cause)
def test_a_cause_may_be_given_in_the_words_of_the_report(cause):
    assert parse_causes(cause.value.upper()) == parse_causes(cause_phrase(cause)) == [cause]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *((["--min-hit-rate", text], "as in 0.8 or 80%") for text in ("80", "nan", "-1%", "most")),
        (["--fail-on", "clock,tols"], "'tols' is not one of clock, system, "),
        (["--show-text"], "need --min-hit-rate or --fail-on"),
    ],
)
def test_a_bad_limit_is_named_before_the_command_starts(options, words):
    result = CliRunner().invoke(command, [*options, "--", "no-such-program"])
    assert (result.exit_code, words in result.output) == (2, True)
