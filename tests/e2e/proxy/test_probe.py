"""The probe, which has the provider count the client's request."""

import threading
from dataclasses import replace

import pytest

from tests.fakes.clients import KEY
from tests.fakes.content_encoding import compress
from tests.fakes.conversation import Conversation, render
from tests.fakes.driver import BOUND
from tests.fakes.judge import Judge
from tests.fakes.rereading import first_read, reread
from tests.fakes.script import PATIENCE, Reply


def counts(provider):
    return [seen for seen in provider.requests if seen.format.counts]


def true_count(request):
    return Judge().ask(request.path, request.raw).usage.total


def partly_cacheable():
    request = render(reread(), "anthropic", markers=True, stream=True)
    request.body["messages"] += render(Conversation().assistant("Done.").user("Why? " * 300), "anthropic").body[
        "messages"
    ]
    return request


@pytest.mark.parametrize("wire_format", ["anthropic", "responses", "gemini"])
def test_the_probe_replaces_the_estimate(proxy, provider, clients, wire_format):
    proxy.set(pxcache_probe=True)
    request = render(reread(), wire_format, stream=True, markers=True)
    keyed = replace(request, path=f"{request.path}{'&' if '?' in request.path else '?'}key={KEY}")
    headers = {"x-api-key": KEY, "content-encoding": "gzip", "idempotency-key": "once"}
    clients.post(keyed, content=compress(request.raw, "gzip"), headers=headers)
    [event], [count] = proxy.events(1), counts(provider)
    assert (event["bill"]["direct_basis"], event["bill"]["direct_tokens"]) == ("counted", true_count(request))
    assert (count.path.partition("?")[2], count.headers["x-api-key"]) == (f"key={KEY}", KEY)
    assert "idempotency-key" not in count.headers


def test_the_probe_counts_the_cacheable_part_too(each_mode, proxy, provider, clients):
    proxy.set(pxcache_probe=True)
    clients.post(request := partly_cacheable())
    [event] = proxy.events(1)
    cacheable, whole = true_count(render(reread(), "anthropic")), true_count(request)
    assert sorted(seen.response["input_tokens"] for seen in counts(provider)) == [cacheable, whole]
    assert event["bill"]["direct_units"] == pytest.approx(1.25 * cacheable + whole - cacheable, abs=1)


def test_a_half_failed_probe_counts_as_none(proxy, provider, clients, monkeypatch):
    def ask(path, body, headers, usual=provider.ask):
        return usual(path, b"{}" if "count" in path and b"Why?" not in body else body, headers)

    monkeypatch.setattr(provider, "ask", ask)
    proxy.set(pxcache_probe=True)
    assert clients.post(partly_cacheable()).status_code == 200
    [event] = proxy.events(1)
    assert (event["bill"]["direct_basis"], "status 400" in event["warnings"][0]) == ("estimated", True)


def test_the_probe_counts_a_conversation_whose_thinking_is_bound(proxy, provider, clients):
    def ask(talk):
        clients.post(render(talk, "anthropic", model=BOUND, markers=True))
        return [seen for seen in provider.requests if not seen.format.counts][-1]

    proxy.set(pxcache_probe=True)
    provider.queue(Reply("Done.", thinking="Let me see. " * 200))
    first = ask(reread())
    left_out = true_count(render(reread(), "anthropic")) - first.usage.total
    proxy.events(1)
    second = ask(reread().then(first.turn).user("Go on."))
    bill = proxy.events(2)[1]["bill"]
    assert (bill["direct_basis"], bill["direct_tokens"]) == ("counted", second.usage.total + left_out)
    assert left_out > 0
    assert {seen.status for seen in provider.requests} == {200}


def test_a_probe_that_cannot_be_made_says_why(proxy, provider, clients):
    proxy.set(pxcache_probe=True)
    clients.post(render(reread(), "chat"))
    assert proxy.events(1)[0]["warnings"] == ["pxcache_probe left the estimate in place: this API has no token count"]
    assert len(provider.requests) == 1


def test_neither_a_request_nor_its_conversation_s_events_wait_for_a_slow_probe(proxy, provider, clients, monkeypatch):
    next_request_came = threading.Event()

    def ask(path, body, headers, usual=provider.ask):
        if "count" in path:
            next_request_came.wait(PATIENCE)
        return usual(path, body, headers)

    monkeypatch.setattr(provider, "ask", ask)
    proxy.set(pxcache_probe=True)
    proxy.do("assign", "pxcache_addon.proxy.probe:_GRACE_S", 10 * PATIENCE)
    clients.post(render(reread(), "anthropic"))
    clients.post(render(reread().assistant("Done.").user("Go on."), "anthropic"))
    assert proxy.events(1)[0]["bill"]["direct_basis"] == "estimated"
    next_request_came.set()


def test_nothing_is_probed_unless_asked_and_changed(proxy, provider, clients):
    clients.post(render(reread(), "anthropic"))
    proxy.set(pxcache_probe=True)
    clients.post(render(first_read(path="b.py"), "anthropic", markers=True))
    assert [event["bill"]["direct_basis"] for event in proxy.events(2)] == ["estimated", "unchanged"]
    assert counts(provider) == []


def test_a_clients_own_count_is_not_probed(proxy, provider, clients):
    proxy.set(pxcache_probe=True)
    clients.openai.responses.input_tokens.count(**render(reread(), "responses").body)
    proxy.events(1)
    assert len(provider.requests) == 1
