"""Renewals at a gateway, which has to show that it keeps to a limit on output."""

import json
from dataclasses import replace

import pytest

from pxcache_core.costs.budget import Caps
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.sampling import output_limit
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.own_requests.pauses import plan_pause
from pxcache_core.own_requests.renewing import Renewing
from pxcache_core.own_requests.request import OwnRequest
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import DAY, Driver
from tests.fakes.renewing import renewal
from tests.fakes.script import Reply
from tests.fakes.work import WORDY, busy, prose

CAPS = Caps(20, 2, 500, 20)
TALK = busy(WORDY, 6)
CUT_OFF = Reply("Sure", stop="length")
SHORT = Reply("Sure, I will run the tests now.")
LONG = Reply(prose("numbers", 10))
MODELS = {"anthropic": "claude-fable-5", "chat": "gpt-5.5", "responses": "gpt-5.6-sol"}
LIMITS = {"anthropic": "max_tokens", "chat": "max_completion_tokens", "responses": "max_output_tokens"}


class Idle:
    """A conversation in a pause, whose client allows itself `limit` tokens of output."""

    def __init__(self, wire_format="anthropic", limit=128_000, host="gateway.example", caps=CAPS):
        self.driver = Driver(
            wire_format,
            "lossless",
            model=MODELS[wire_format],
            host=host,
            markers=wire_format == "anthropic",
            edit=lambda body: body.update({LIMITS[wire_format]: limit}),
        )
        self.driver.flags = {"renewable": True}
        self.last = self.driver.play(TALK)[-1]
        self.pause = plan_pause(self.session(), self.last.exchange, self.last.diagnosis, caps)
        self.renewing = Renewing(self.pause)

    def session(self):
        return self.driver.engine.session(self.last.exchange.request)

    def send(self, reply=None, status=200):
        """Return what the provider got as the next request, or None. `reply` stands in for the provider's own."""
        request = self.renewing.begin(self.session(), self.driver.clock())
        if not isinstance(request, OwnRequest):
            return None
        seen = self.driver.judge.ask(*request.payload)
        assert seen.refusal is None
        if status != 200:
            seen.response = seen.format.error(status, "Scripted failure")
        elif reply:
            seen.response = seen.format.write(0, seen.prompt, reply, seen.usage)
        reader = ReplyReader(request.wire)
        reader.feed(json.dumps(seen.response).encode())
        self.renewing.settle(self.session(), Outcome("renewal", reader.close(), status))
        return seen

    def next_is(self, reply=None, status=200):
        seen = self.send(reply, status)
        if seen is None:
            return None
        return "renewal" if seen.blocks == self.last.blocks else "test"


@pytest.mark.parametrize("wire_format", MODELS)
def test_where_a_whole_reply_does_not_fit_a_test_comes_first_and_its_proof_outlasts_a_restart(wire_format):
    idle = Idle(wire_format)
    assert idle.next_is(CUT_OFF) == "test"
    idle.driver.restart()
    assert [idle.next_is(CUT_OFF), idle.next_is(CUT_OFF)] == ["renewal", "renewal"]


@pytest.mark.parametrize("wire_format", ["anthropic", "responses"])
def test_no_output_to_a_request_for_none_is_proof(wire_format):
    idle = Idle(wire_format)
    assert [idle.next_is(), idle.next_is()] == ["test", "renewal"]


@pytest.mark.parametrize("wire_format", MODELS)
def test_a_gateway_that_answers_the_test_in_full_gets_no_renewal(wire_format):
    idle = Idle(wire_format)
    assert [idle.next_is(LONG), idle.next_is()] == ["test", None]


@pytest.mark.parametrize(("wire_format", "tests"), [("anthropic", 1), ("chat", 1), ("responses", 2)])
def test_a_reply_that_ends_by_itself_is_no_proof_however_short(wire_format, tests):
    idle = Idle(wire_format)
    assert [idle.next_is(SHORT) for _ in range(tests + 1)] == ["test"] * tests + [None]


def test_a_model_that_declines_the_test_is_no_proof():
    idle = Idle()
    assert [idle.next_is(Reply(stop="refusal")) for _ in range(3)] == ["test", "test", None]


def test_a_refused_test_is_followed_by_one_for_the_least_output():
    idle = Idle()
    sent = [idle.send(status=400), idle.send(CUT_OFF), idle.send(CUT_OFF)]
    assert [(seen.body["max_tokens"], len(seen.blocks) > 1) for seen in sent] == [(0, False), (1, False), (1, True)]


def test_proof_for_no_output_is_none_for_the_least():
    idle = Idle()
    assert [idle.next_is(), idle.next_is(status=400), idle.next_is(CUT_OFF)] == ["test", "renewal", "test"]


def test_proof_ends_with_a_reply_that_ends_by_itself():
    idle = Idle("chat")
    assert [idle.next_is(CUT_OFF), idle.next_is(SHORT), idle.next_is(CUT_OFF)] == ["test", "renewal", "test"]


def test_proof_is_for_one_key_and_one_day():
    idle = Idle()
    idle.send()
    idle.renewing = Renewing(replace(idle.pause, key=b"another"))
    assert idle.next_is() == "test"
    idle.driver.clock.advance(DAY)
    assert idle.next_is() == "test"


def test_a_renewal_whose_whole_reply_fits_needs_no_test_and_is_proof_for_those_that_do_not():
    idle = Idle(limit=32_000)
    assert idle.next_is() == "renewal"
    idle.renewing = Renewing(replace(idle.pause, whole_reply=128_000))
    assert idle.next_is() == "renewal"


@pytest.mark.parametrize(("limit", "caps"), [(32_000, Caps(20, 2, 500, 1)), (1024, Caps(20, 0.5, 500, 20))])
def test_a_test_also_comes_first_under_a_low_cap_for_the_day_or_a_low_limit_of_the_client(limit, caps):
    idle = Idle(limit=limit, caps=caps)
    assert [idle.next_is(), idle.next_is()] == ["test", "renewal"]


@pytest.mark.parametrize(("host", "first"), [("api.anthropic.com", "renewal"), ("openrouter.ai", "test")])
def test_only_a_first_party_host_needs_no_proof(host, first):
    assert Idle(host=host).next_is() == first


@pytest.mark.parametrize("wire_format", FORMATS)
def test_the_test_is_valid_and_holds_the_renewals_limit_and_none_of_its_prompt(wire_format):
    driver = Driver(wire_format, model=MODELS.get(wire_format), markers=wire_format in ("anthropic", "converse"))
    offer = renewal(driver.prepare(TALK))
    for limit in offer.limits:
        test = offer.limit_test(limit)
        seen = driver.judge.ask(test.path, test.body)
        assert (seen.status, len(seen.blocks)) == (200, 1)
        assert len(test.body) < 400
        assert output_limit(seen.body) == output_limit(json.loads(offer.with_limit(limit).body))
