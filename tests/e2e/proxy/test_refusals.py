"""The provider refuses a request that pxcache has changed."""

import httpx2
import pytest

from tests.fakes.clients import KEY
from tests.fakes.content_encoding import compress
from tests.fakes.conversation import FORMATS, render
from tests.fakes.rereading import extends, is_pointer, reread, text_of
from tests.fakes.script import DEFAULT_REPLY, Die, Hold, Status

REQUEST = render(reread(), "anthropic", stream=True, markers=True)


@pytest.fixture
def provider(provider):
    """It refuses a pointer in the newest result."""
    provider.script = lambda seen: Status(400, "No pointers here") if is_pointer(seen.results[-1]) else None
    return provider


def outcomes(proxy, count):
    proxy.events(count)
    return [(event["outcome"], event["status"]) for event in proxy.all_events()]


def statuses_heard(clients):
    heard = []
    clients.http.event_hooks["response"].append(lambda response: heard.append(response.status_code))
    return heard


@pytest.mark.parametrize("wire_format", FORMATS)
def test_a_streaming_sdk_is_redirected_and_gets_its_reply(each_mode, proxy, provider, clients, wire_format):
    heard = statuses_heard(clients)
    assert clients.ask(render(reread(), wire_format, stream=True)) == DEFAULT_REPLY.text
    refused, again = provider.requests
    assert heard == [307, 200]
    assert again.results[-1] == text_of("a.py")
    assert (again.path, any(KEY in value for value in again.headers.values())) == (refused.path, True)
    assert outcomes(proxy, 2) == [("rejected", 400), ("ok", 200)]


def test_for_any_other_client_the_proxy_sends_again(each_mode, proxy, provider, clients):
    heard = statuses_heard(clients)
    response = clients.post(REQUEST, headers={"x-api-key": KEY})
    _, again = provider.requests
    assert heard == [200]
    assert response.content == b"".join(again.format.frames(again.events))
    assert (again.raw, again.headers["x-api-key"]) == (REQUEST.raw, KEY)
    assert outcomes(proxy, 2) == [("rejected", 400), ("ok", 200)]
    refused, answered = proxy.events()
    assert (answered["turn"], answered["usage"]["input"]) == (refused["turn"], again.usage.total)
    assert proxy.whole_console().count("the provider refused a request after new repeats") == 1


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_sdk_that_does_not_stream_need_not_follow_redirects(clients, wire_format):
    clients.http.follow_redirects = False
    assert clients.ask(render(reread(), wire_format)) == DEFAULT_REPLY.text


def test_a_streaming_sdk_that_follows_no_redirects_retries(clients):
    clients.http.follow_redirects = False
    events = clients.anthropic.with_options(max_retries=1).messages.create(**REQUEST.body)
    assert [event.type for event in events][-1] == "message_stop"


def test_a_client_that_speaks_http2_gets_its_reply(proxy, provider):
    proxy.set(connection_strategy="lazy")  # or the client gets the provider's protocol
    with httpx2.Client(proxy=proxy.url, verify=proxy.ssl_context, http2=True, trust_env=False) as client:
        response = client.post(provider.url + REQUEST.path, content=REQUEST.raw)
    assert (response.http_version, response.status_code) == ("HTTP/2", 200)
    assert "message_stop" in response.text


def test_compression_survives_both_ways(proxy, provider, clients):
    provider.encoding = "br"
    response = clients.post(REQUEST, content=compress(REQUEST.raw, "zstd"), headers={"content-encoding": "zstd"})
    assert "message_stop" in response.text
    assert proxy.events(2)[1]["usage"]["input"] == provider.requests[1].usage.total


def test_old_blocks_go_as_before_and_the_step_is_never_repeated(provider, clients):
    provider.queue(DEFAULT_REPLY)
    refused_talk = reread(reread(), "b.py")
    for talk in (reread(), refused_talk, refused_talk, reread(refused_talk, "c.py")):
        assert clients.post(render(talk, "anthropic")).status_code == 200
    accepted, refused, again, retried, later = provider.requests
    assert refused.status == 400
    assert is_pointer(accepted.results[-1])
    assert extends(again, accepted)
    assert retried.raw == again.raw
    assert extends(later, again)


def test_a_beta_header_goes_with_the_field_that_needed_it(proxy, provider, clients):
    proxy.set(pxcache_context_editing="on", pxcache_repeats="off")
    provider.script = lambda seen: Status(400) if "context" in seen.headers["anthropic-beta"] else None
    response = clients.post(render(reread(), "anthropic", model="claude-fable-5-1"), headers={"anthropic-beta": "mine"})
    assert response.status_code == 200
    assert ["context_management" in seen.body for seen in provider.requests] == [True, False]
    assert provider.requests[1].headers["anthropic-beta"] == "mine"


@pytest.mark.parametrize(
    ("status", "headers", "sent"),
    [(400, {}, 2), (413, {}, 2), (401, {}, 1), (429, {}, 1), (429, {"retry-after": "3"}, 1), (500, {}, 1)],
)
def test_a_refusal_that_is_not_ours_reaches_the_client_unchanged(provider, clients, status, headers, sent):
    body = b'{"type": "error",  "error": {"message": "prompt is too long"}}'
    provider.script = lambda _: Status(status, body, headers | {"x-trace": "7"})
    for requests_so_far in (sent, sent + 1):  # the client's own retry goes out once
        response = clients.post(REQUEST)
        assert (response.status_code, response.content, response.headers["x-trace"]) == (status, body, "7")
        assert len(provider.requests) == requests_so_far


def test_an_sdk_is_redirected_only_once(provider, clients):
    provider.script = lambda _: Status(400, "prompt is too long")
    heard = statuses_heard(clients)
    with pytest.raises(Exception, match="prompt is too long"):
        clients.ask(REQUEST)
    assert heard == [307, 400]


def test_forms_that_were_accepted_before_are_not_blamed(provider, clients):
    provider.queue(DEFAULT_REPLY)
    assert [clients.post(REQUEST).status_code for _ in range(2)] == [200, 400]
    assert len(provider.requests) == 2


def test_if_the_second_try_dies_the_client_gets_a_status_that_it_retries(proxy, provider, clients):
    provider.queue(Status(400), Die())
    assert clients.post(REQUEST).status_code == 502
    assert outcomes(proxy, 2) == [("rejected", 400), ("aborted", None)]


def test_a_client_that_hangs_up_ends_the_second_try(proxy, provider, clients):
    provider.queue(Status(400), hold := Hold())
    with clients.hanging_up(REQUEST):
        hold.wait_until_held()
    assert outcomes(proxy, 2) == [("rejected", 400), ("aborted", None)]
