import time
from dataclasses import replace
from pathlib import Path

import pytest

from pxcache_addon.providers import calling
from pxcache_core.conversation.request import Request
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.prompt.usage import Reply, Usage
from pxcache_core.steps.settings import Settings
from tests.fakes.authority import Authority
from tests.fakes.conversation import render
from tests.fakes.provider import FakeProvider
from tests.fakes.script import Die, Hold, Status
from tests.fakes.work import START, source

KEY = "made-up-key-0123456789"
TALK = replace(START, system=source(0, 400))
HOUR_LONG = {"type": "ephemeral", "ttl": "1h"}


@pytest.fixture
def provider(monkeypatch):
    for vendor in ("ANTHROPIC", "OPENAI", "GEMINI", "DEEPSEEK"):
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
    with FakeProvider() as provider:
        yield provider


@pytest.fixture
def warm(pxcache, provider):
    def warm(request, *options, status=0):
        Path("request.json").write_bytes(request.raw)
        return pxcache("warmup", "request.json", "--base-url", provider.url, *options, status=status).output

    return warm


def through_proxy(state, provider, request, profile="balanced"):
    exchange = state.engine().prepare(
        Request("localhost", request.path, request.raw, time.time()), Settings.of(profile)
    )
    return provider.ask(request.path, exchange.body)


@pytest.mark.parametrize(
    ("wire_format", "model", "markers"),
    [
        ("anthropic", "claude-fable-5", True),
        ("anthropic", "claude-fable-5", False),
        ("chat", "gpt-5.6-sol", False),
        ("chat", "deepseek-v4-pro", False),
        ("responses", "gpt-5.6-sol", False),
        ("responses", "gpt-5.5", False),
        ("gemini", "gemini-3.6-flash", False),
    ],
)
def test_the_first_real_request_reads_the_prefix(warm, state, provider, wire_format, model, markers):
    request = render(TALK, wire_format, model=model, markers=markers, stream=True)
    warm(request, "--model", model)
    (sent,) = provider.requests
    assert b"Fix the failing test" not in sent.raw
    assert sent.events is None
    assert any(KEY in value for value in sent.headers.values())
    assert through_proxy(state, provider, request).usage.read > 0.9 * sent.usage.total


@pytest.mark.parametrize("where", ["request", "message"])
def test_a_client_that_marks_only_its_newest_turn_is_warmed_for_its_own_lifetime(warm, state, provider, where):
    request = render(TALK, "anthropic")
    (request.body if where == "request" else request.body["messages"][0]["content"][0])["cache_control"] = HOUR_LONG
    warm(request)
    assert provider.requests[0].body["max_tokens"] == 0
    provider.clock.advance(1800)
    assert through_proxy(state, provider, request).usage.read > 4000


def test_the_prefix_is_warmed_in_the_form_that_the_profile_gives_it(warm, state, provider):
    state.folder.mkdir()
    (state.folder / "models.toml").write_text("[hosts.localhost]")
    request = render(TALK, "anthropic", markers=True)
    warm(request, "--profile", "max")
    (sent,) = provider.requests
    assert any(block.pictures for block in sent.blocks)
    assert through_proxy(state, provider, request, "max").usage.read > 0.9 * sent.usage.total


def test_the_cost_is_logged_as_a_loss(warm, pxcache, pxcache_json):
    out = warm(render(TALK, "anthropic"))
    report = pxcache_json("report")
    assert report["saved"]["usd"] == -report["billed"]["usd"] < 0
    assert f"${report['billed']['usd']:.2f}" in out
    assert "a loss" in pxcache("inspect").stdout


def test_a_proxy_on_the_way_does_not_bill_it_again(warm, state, provider):
    warm(render(TALK, "anthropic"))
    (sent,), engine = provider.requests, state.engine()
    exchange = engine.prepare(Request("localhost", "/v1/messages", sent.raw, time.time(), bypass=True), Settings.of())
    event = engine.settle(exchange, Outcome("on-the-way", Reply(usage=Usage(5000, 0, 0, 5000)))).event
    assert (event.kind, event.bill, event.usage.input) == ("skipped", None, None)


def test_a_prefix_too_short_to_cache_is_pointed_out(warm):
    assert "Nothing was cached" in warm(render(START, "anthropic"))


def test_headers_are_sent_and_a_running_proxy_is_told_to_keep_off(warm, provider):
    warm(render(TALK, "anthropic"), "-H", "Anthropic-Beta: one,two")
    assert provider.requests[0].headers.items() >= {"anthropic-beta": "one,two", "x-pxcache": "off"}.items()


@pytest.mark.parametrize("status", [400, 401])
def test_a_refusal_shows_no_key_and_prompt_text_only_on_request(warm, state, provider, status):
    provider.script = lambda _: Status(status, f"marked-text {KEY}")
    quiet, full = (warm(render(TALK, "chat"), *options, status=2) for options in ([], ["--show-text"]))
    assert f"localhost answered {status}" in quiet
    assert "marked-text" not in quiet
    assert ("marked-text" in full) is (status == 400)
    assert KEY not in quiet + full
    assert not any(KEY.encode() in path.read_bytes() for path in state.folder.iterdir())


def test_a_busy_provider_is_asked_again(warm, provider):
    provider.queue(Status(429, headers={"retry-after": "0"}))
    warm(render(TALK, "chat"))
    assert [sent.status for sent in provider.requests] == [429, 200]


def test_a_provider_that_stays_busy_is_asked_three_times(warm, provider, monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    provider.queue(
        Status(529, headers={"retry-after": "soon"}), Status(503, headers={"retry-after": "999"}), Status(500)
    )
    assert "answered 500" in warm(render(TALK, "chat"), status=2)
    assert (len(provider.requests), pauses) == (3, [2, 60])


def test_each_attempt_that_may_have_been_billed_is_reported(warm, pxcache_json, provider):
    provider.queue(Status(502, headers={"retry-after": "0"}), Status(529, headers={"retry-after": "0"}))
    out = warm(render(TALK, "chat", model="gpt-5.5"))
    one_usd = provider.requests[-1].usage.total * 5 / 1e6
    assert 2 * one_usd <= pxcache_json("report")["billed"]["usd"] < 3 * one_usd
    assert "Attempts that failed may have cost" in out


@pytest.mark.parametrize("fault", [Hold, Die])
def test_an_attempt_without_a_whole_reply_is_reported_at_its_worst(warm, pxcache_json, provider, monkeypatch, fault):
    monkeypatch.setattr(calling, "TIMEOUT_S", 1 if fault is Hold else 300)
    provider.queue(fault())
    warm(render(TALK, "chat", model="gpt-5.5"), status=2)
    (sent,) = provider.requests
    assert pxcache_json("report")["billed"]["usd"] >= sent.usage.total * 5 / 1e6


def test_an_attempt_that_reached_nobody_costs_nothing(warm, pxcache_json, provider):
    provider.__exit__(None, None, None)
    warm(render(TALK, "chat", model="gpt-5.5"), status=2)
    assert not pxcache_json("report")["billed"]["usd"]


def test_a_redirect_is_not_followed(warm, provider):
    provider.queue(Status(302, headers={"location": f"{provider.url}/elsewhere"}))
    assert "answered 302" in warm(render(TALK, "chat"), status=2)
    assert len(provider.requests) == 1


def test_a_reply_that_breaks_off_is_an_error(warm, provider):
    provider.queue(Die())
    assert "no whole reply from localhost" in warm(render(TALK, "chat"), status=2)
    assert len(provider.requests) == 1


def test_a_page_that_is_no_reply_is_not_taken_for_success(warm, provider):
    provider.queue(Status(200, b"<html>Sign in</html>"))
    assert "not a reply in the chat format" in warm(render(TALK, "chat"), status=2)


def test_certificates_are_checked_against_ssl_cert_file(pxcache, tmp_path, monkeypatch):
    Path("request.json").write_bytes(render(TALK, "chat").raw)
    authority = Authority(tmp_path)
    with FakeProvider(tls=authority) as provider:
        arguments = "warmup", "request.json", "--base-url", provider.url
        assert "CERTIFICATE_VERIFY_FAILED" in pxcache(*arguments, status=2).output
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca_file))
        pxcache(*arguments)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (
            render(replace(START, system="", tools=()), "chat"),
            "request.json: the request has no tools or system prompt",
        ),
        (render(TALK, "gemini"), "request.json: the request names no model; give --model"),
    ],
)
def test_nothing_is_sent_for_a_request_that_cannot_be_warmed(warm, provider, request_, message):
    assert message in warm(request_, status=2)
    assert provider.requests == []


def test_its_cost_reaches_a_store_that_no_proxy_feeds_from_this_folder(warm, state, store, postgres):
    warm(render(TALK, "anthropic"), "--store", store)
    assert postgres.run("SELECT event::json ->> 'kind' FROM history_events", store) == [("warmup",)]
    assert not state.ledger.path.exists()
