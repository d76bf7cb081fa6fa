"""Metrics, read as a scraper reads them, and checked against the provider's own bills."""

import json
from dataclasses import replace

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.fakes.conversation import render
from tests.fakes.renewing import billed_usd, cheap_to_renew, converse
from tests.fakes.rereading import CACHEABLE, first_read, reread
from tests.fakes.script import PATIENCE, Status

# Each kind's field in a reply, and its price on claude-fable-5.
KINDS = {
    "fresh": ("input_tokens", 10e-6),
    "read": ("cache_read_input_tokens", 1e-6),
    "written": ("cache_creation_input_tokens", 12.5e-6),
    "output": ("output_tokens", 50e-6),
}


def samples(proxy):
    proxy.do("catch_up")
    text = httpx2.get(f"{proxy.url}/pxcache/metrics", trust_env=False, timeout=PATIENCE).raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@pytest.fixture
def grown(proxy):
    """`grown("requests_total", kind="turn")` is by how much the series with those labels grew during the test."""
    before = samples(proxy)

    def total(found, name, labels):
        return sum(one.value for one in found if one.name == f"pxcache_{name}" and labels.items() <= one.labels.items())

    return lambda name, **labels: total(samples(proxy), name, labels) - total(before, name, labels)


def test_tokens_and_cost_are_the_providers(proxy, provider, clients, grown):
    for talk in (first_read(CACHEABLE), reread(CACHEABLE)):
        clients.post(render(talk, "anthropic", markers=True))
    proxy.events(2)
    assert grown("requests_total", kind="turn", outcome="ok") == grown("added_delay_seconds_count") == 2
    assert grown("added_delay_seconds_sum") > 0
    for kind, (field, price) in KINDS.items():
        tokens = sum(seen.response["usage"][field] for seen in provider.requests)
        assert grown("tokens_total", kind=kind) == tokens
        assert grown("cost_usd_total", kind=kind) == pytest.approx(tokens * price, abs=1e-5)
    billed_input = grown("cost_usd_total") - grown("cost_usd_total", kind="output")
    assert grown("net_saving_usd") == pytest.approx(grown("direct_cost_usd_total") - billed_input, abs=1e-5)
    assert grown("net_saving_usd") > 0  # the second read went as a pointer
    assert grown("misses_total") == grown("fallbacks_total") == 0


def test_a_miss_is_counted_under_its_cause(proxy, clients, grown):
    later = first_read(CACHEABLE)
    for talk in (CACHEABLE, replace(later, tools=later.tools[:-1])):
        clients.post(render(talk, "anthropic", markers=True))
    proxy.events(2)
    assert grown("misses_total") == grown("misses_total", cause="tools removed") == 1
    assert grown("miss_cost_usd_total", cause="tools removed") > 0


def test_fallbacks_are_counted_under_their_reason(proxy, provider, clients, grown):
    provider.queue(Status(400))
    clients.post(render(reread(), "chat"))
    clients.post(render(reread(), "chat"), content=b"not JSON")
    proxy.do("plant", "pxcache_core.conversation.decide:form_of", "raise")
    clients.post(render(reread(path="b.py"), "chat"))
    proxy.events(4)
    reasons = ("refused by the provider", "unread", "step failed")
    assert [grown("fallbacks_total", reason=reason) for reason in reasons] == [1, 1, 1]
    assert grown("fallbacks_total") == 3


def test_a_renewal_is_counted_with_its_cost(proxy, provider, clients, grown, tmp_path):
    proxy.set(pxcache_dir=cheap_to_renew(tmp_path / "short"), pxcache_keep_alive=1)
    converse(clients, "idle")
    proxy.events(3)
    assert (grown("renewals_total"), grown("added_delay_seconds_count")) == (1, 2)
    assert grown("renewal_cost_usd_total") == pytest.approx(billed_usd(provider.requests[2], 10))


def test_a_websocket_request_is_counted(proxy, clients, grown):
    with clients.socket() as socket:
        socket.send(json.dumps(render(CACHEABLE, "responses").body | {"type": "response.create"}))
        proxy.events(1)
    assert grown("requests_total") == grown("added_delay_seconds_count") == 1


def test_clients_cannot_add_labels_without_end(proxy, clients, grown):
    names = [f'model-{number}"\\\n' for number in range(40)]
    for name in ["x" * 500, *names]:
        clients.post(render(first_read(), "chat", model=name))
    proxy.events(41)
    labels = {one.labels["model"] for one in samples(proxy) if "model" in one.labels}
    assert grown("requests_total") == 41
    assert len(labels) <= 31
    assert "x" * 500 not in labels
