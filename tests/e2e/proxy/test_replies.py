"""Replies reach the client as they come, while a copy is read."""

import json

import pytest
from mitmproxy.io import read_flows_from_paths

from tests.fakes.content_encoding import ENCODINGS, compress, compress_stream
from tests.fakes.conversation import FORMATS, render
from tests.fakes.rereading import reread
from tests.fakes.script import Hold, Status

STREAMED = render(reread(), "anthropic", stream=True)


def frames(seen):
    return list(seen.format.frames(seen.events))


def assert_arrives_event_by_event(provider, clients, request, **how):
    provider.queue(hold := Hold(after=1))
    chunks = clients.stream(request, **how).iter_bytes()
    first, *rest = frames(provider.requests[-1])
    received = b""
    while len(received) < len(first):
        received += next(chunks)
    assert received == first
    hold.release()
    assert b"".join(chunks) == b"".join(rest)


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_event_arrives_before_the_next_is_sent(provider, clients, wire_format):
    assert_arrives_event_by_event(provider, clients, render(reread(), wire_format, stream=True))


@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_so_does_a_compressed_one_without_a_content_type(provider, clients, encoding):
    provider.encoding = encoding
    provider.content_type = False
    assert_arrives_event_by_event(provider, clients, STREAMED)


def test_so_does_the_reply_to_a_request_that_was_passed_on_unread(proxy, provider, clients):
    assert_arrives_event_by_event(provider, clients, STREAMED, content=b'{"stream":true,' + STREAMED.raw[1:])
    assert proxy.events(1)[0]["kind"] == "skipped"


@pytest.mark.parametrize("content_type", [True, False], ids=["typed", "untyped"])
@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_a_reply_is_untouched_read_and_kept_on_the_flow(proxy, provider, clients, tmp_path, encoding, content_type):
    provider.encoding = encoding
    provider.content_type = content_type
    proxy.set(save_stream_file=tmp_path / "flows")
    received = [b"".join(clients.stream(r).iter_raw()) for r in (STREAMED, render(reread(), "anthropic"))]

    streamed, whole = provider.requests
    plain = [b"".join(frames(streamed)), json.dumps(whole.response).encode()]
    assert received == [b"".join(compress_stream(frames(streamed), encoding)), compress(plain[1], encoding)]
    counts = [(event["usage"]["input"], event["usage"]["output"]) for event in proxy.events(2)]
    assert counts == [(seen.usage.total, seen.reply.tokens) for seen in provider.requests]
    proxy.set(save_stream_file=None)
    flows = read_flows_from_paths([tmp_path / "flows"])
    assert [flow.response.content for flow in flows] == plain
    assert [flow.request.content for flow in flows] == [streamed.raw, whole.raw]
    flows[0].revert()
    assert flows[0].request.content == STREAMED.raw != streamed.raw


@pytest.mark.parametrize(
    ("body", "encoding", "warnings"),
    [
        (b"<html>Sign in to the network</html>", "identity", []),
        (b'{"usage": {"input_tokens": "many"}, "content": 7}', "identity", []),
        (b"not gzip", "gzip", ["not valid in its content encoding"]),
        (b"{}", "lzma", ["content encoding other than"]),
    ],
)
def test_a_reply_that_cannot_be_read_passes_with_unknown_usage(proxy, provider, clients, body, encoding, warnings):
    provider.queue(Status(200, body, {"content-encoding": encoding}))
    assert b"".join(clients.stream(STREAMED).iter_raw()) == body
    [event] = proxy.events(1)
    assert event["usage"].get("input") is None
    assert len(event["warnings"]) == len(warnings)
    assert all(part in text for part, text in zip(warnings, event["warnings"], strict=True))
    proxy.wait_for_console("usage unknown")


def test_a_stream_without_usage_is_unknown_and_not_zero(proxy, clients):
    request = render(reread(), "chat", stream=True)
    del request.body["stream_options"]
    clients.ask(request)
    [event] = proxy.events(1)
    assert (event["usage"].get("input"), event["hit_rate"], event["bill"]["billed_basis"]) == (None, None, "estimated")


def test_a_reply_that_another_addon_makes_is_kept(proxy, clients, tmp_path):
    (canned := tmp_path / "reply.json").write_text('{"usage": {"input_tokens": 5, "output_tokens": 7}}')
    proxy.set(map_local=[f"|/v1/messages|{canned}"])
    assert clients.post(STREAMED).content == canned.read_bytes()
    assert proxy.events(1)[0]["usage"]["output"] == 7


def test_a_fault_in_the_reader_costs_the_client_no_event(proxy, provider, clients):
    proxy.do("plant", "pxcache_core.formats.stream:ReplyReader.feed", "raise")
    assert clients.post(STREAMED).content == b"".join(frames(provider.requests[0]))
    assert "passed on unread" in proxy.events(1)[0]["warnings"][0]


def test_a_delta_may_follow_the_last_event_while_the_stream_is_still_open(proxy, provider, clients, connect):
    provider.queue(hold := Hold(after=99))
    lines = clients.stream(render(reread(), "responses", stream=True)).iter_lines()
    next(line for line in lines if line.startswith('data: {"type": "response.completed"'))
    talk = reread().then(provider.requests[0].turn).user("And now?")
    delta = render(talk, "responses", previous_response_id=provider.requests[0].response["id"])
    connect(proxy).post(delta)
    hold.release()
    list(lines)
    first, second = proxy.all_events()
    assert second["compared_with"] == first["id"]
