"""Exchanges that end badly are logged once, count as no extra turn, and leave nothing in memory."""

import json
from dataclasses import replace

import anthropic
import httpx2
import pytest

from tests.fakes.conversation import FORMATS, render
from tests.fakes.rereading import CACHEABLE, first_read, reread
from tests.fakes.script import Die, ErrorEvent, Hold, Status

STREAMED = render(reread(), "anthropic", stream=True, markers=True)


@pytest.fixture
def check_retry(proxy, provider, clients):
    """After the failed tries, the request is sent once more and must be the same turn with the same bytes."""

    def check(request, *failures):
        proxy.events(len(failures))
        assert clients.post(request).status_code == 200
        events = proxy.all_events()
        assert [(event["outcome"], event["status"]) for event in events] == [*failures, ("ok", 200)]
        assert len({event["turn"] for event in events}) == len({seen.raw for seen in provider.requests}) == 1
        assert (events[-1]["divergence"], events[-1]["miss"]) == (None, None)
        return events

    return check


def test_the_client_hangs_up_in_mid_stream(provider, clients, check_retry):
    provider.queue(Hold())
    response = clients.stream(STREAMED)
    next(response.iter_bytes())
    response.close()
    aborted, _ = check_retry(STREAMED, ("aborted", 200))
    assert aborted["usage"]["input"] == provider.requests[0].usage.total  # it was billed


def test_the_client_hangs_up_before_any_reply(provider, clients, check_retry):
    request = render(reread(), "chat")
    provider.queue(hold := Hold())
    with clients.hanging_up(request):
        hold.wait_until_held()
    check_retry(request, ("aborted", None))


def test_hanging_up_after_the_last_event_is_no_failure(proxy, provider, clients):
    provider.queue(Hold(after=99))
    response = clients.stream(STREAMED)
    next(line for line in response.iter_lines() if "message_stop" in line)
    response.close()
    assert proxy.events(1)[0]["outcome"] == "ok"


@pytest.mark.parametrize(("stream", "encoding"), [(True, None), (True, "gzip"), (False, None), (False, "zstd")])
def test_the_upstream_dies_and_the_client_can_tell(provider, clients, check_retry, stream, encoding):
    request = render(reread(), "anthropic", stream=stream, markers=True)
    provider.encoding = encoding
    provider.queue(Die())
    with pytest.raises(httpx2.TransportError):
        clients.post(request)
    check_retry(request, ("aborted", 200))


def test_an_sdk_retries_after_429_and_529(provider, clients, check_retry):
    soon = {"retry-after-ms": "1"}
    provider.queue(Status(429, headers=soon), Status(429, headers=soon | {"retry-after": "1"}), Status(529))
    with pytest.raises(anthropic.APIStatusError, match="Scripted failure") as raised:
        clients.anthropic.with_options(max_retries=2).messages.create(**STREAMED.body)
    as_the_sdk_wrote_it = replace(STREAMED, body=json.loads(raised.value.request.content))
    events = check_retry(as_the_sdk_wrote_it, ("rejected", 429), ("rejected", 429), ("rejected", 529))
    assert [event["bill"] for event in events[:3]] == [None] * 3


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_error_event_follows_a_200(provider, clients, check_retry, wire_format):
    request = render(reread(CACHEABLE), wire_format, stream=True, markers=True)
    provider.queue(ErrorEvent(message="Overloaded"))
    assert "Overloaded" in clients.post(request).text
    failed, _ = check_retry(request, ("error", 200))
    assert failed["error"]


def test_no_ending_keeps_its_request_in_memory(proxy, provider, clients):
    def end_in_every_way():
        provider.queue(Die(), ErrorEvent(), Status(529), Status(400), Status(400), Hold(), Hold(after=0))
        logged = len(proxy.all_events())
        request = render(reread(first_read(), f"{logged}.py"), "anthropic", stream=True)
        other = render(reread(path=f"{logged}.py"), "chat", stream=True)
        with pytest.raises(httpx2.TransportError):
            clients.post(request)
        assert [clients.post(each).status_code for each in (request, request, other)] == [200, 529, 400]
        clients.stream(request).close()
        clients.stream(request).close()
        proxy.events(logged + 7)
        return proxy.do("count_requests_in_memory")

    assert end_in_every_way() >= end_in_every_way()
