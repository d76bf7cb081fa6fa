"""What is rewritten on its way to the provider, and what is left alone."""

import re
from dataclasses import replace

import httpx2
import pytest

from tests.fakes.clients import KEY, Clients
from tests.fakes.content_encoding import ENCODINGS, compress
from tests.fakes.conversation import FORMATS, Conversation, render
from tests.fakes.provider import FakeProvider
from tests.fakes.rereading import CACHEABLE, extends, first_read, is_pointer, reread, text_of
from tests.fakes.script import Reply

REQUEST = render(reread(), "anthropic")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_sdk_request_goes_out_smaller_and_is_reported(proxy, provider, clients, wire_format, stream):
    provider.script = lambda _: Reply("Voilà, 完了 🎉")
    for talk in (first_read(CACHEABLE), reread(CACHEABLE)):
        assert clients.ask(render(talk, wire_format, stream=stream, markers=True)) == "Voilà, 完了 🎉"

    (before, seen) = provider.requests
    (first, event) = proxy.events(2)
    assert extends(seen, before)
    assert seen.results[0] == text_of("a.py")
    assert is_pointer(seen.results[-1])
    assert any(KEY in value for value in seen.headers.values())
    assert event["sent"]["bytes"] == len(seen.raw) < event["client"]["bytes"] - 4000
    assert (event["format"], event["outcome"], event["steps"]) == (wire_format, "ok", ["repeats"])
    usage = event["usage"]
    assert (usage["input"], usage["read"], usage["output"]) == (seen.usage.total, seen.usage.read, seen.reply.tokens)
    assert usage["read"] > 0
    assert (event["conversation"], event["divergence"], event["miss"]) == (first["id"], None, None)
    assert event["client"]["static_sha256"] == first["client"]["static_sha256"]
    assert len({first["client"]["full_sha256"], event["client"]["full_sha256"], event["sent"]["full_sha256"]}) == 3
    static, full = (event["client"][name][:8] for name in ("static_sha256", "full_sha256"))
    proxy.wait_for_console(rf"pxcache {event['id']} .* hit \d+%.* saved .* unchanged \(hash {static}.*{full}")


@pytest.mark.parametrize("wire_format", FORMATS)
def test_the_first_divergence_is_placed_to_the_character(proxy, clients, wire_format):
    for system in ("You are a careful coding agent.", "You are a daring coding agent."):
        clients.ask(render(replace(reread(), system=system), wire_format, markers=True))
    event = proxy.events(2)[1]
    assert (event["divergence"]["section"], event["divergence"]["offset"]) == ("system", len("You are a "))
    assert event["static_prefix_held"] is False
    proxy.wait_for_console(r"diverges at system\[0\] \(system, char 10\) \| MISS")


def test_each_mode_rewrites_and_reports(each_mode, proxy, provider, clients):
    assert clients.ask(render(reread(), "chat", stream=True)) == provider.requests[0].reply.text
    assert is_pointer(provider.requests[0].results[-1])
    assert [(event["host"], event["outcome"]) for event in proxy.events(1)] == [("localhost", "ok")]


def test_another_host_is_tunnelled_without_being_decrypted(proxy, provider, cleanup):
    proxy.set(pxcache_hosts=["llm.example.com", f"localhost:{provider.port + 1}"])
    trusting_only_the_provider = cleanup.enter_context(Clients(provider, proxy, ca_file=provider.tls.ca_file))
    assert trusting_only_the_provider.post(REQUEST).status_code == 200
    assert provider.requests[0].raw == REQUEST.raw
    assert proxy.all_events() == []


def test_a_client_on_another_machine_is_refused_until_allowed(proxy, provider, clients):
    proxy.do("plant", "pxcache_addon.proxy.access:is_loopback", "deny")
    with pytest.raises(httpx2.TransportError):
        clients.post(REQUEST)
    assert provider.requests == []
    proxy.set(pxcache_allow_remote=True)
    assert clients.post(REQUEST).status_code == 200


@pytest.mark.parametrize("is_listed", [True, False])
def test_plain_http_is_rewritten_only_for_an_llm_host(proxy, is_listed):
    with FakeProvider() as provider, Clients(provider, proxy) as clients:
        proxy.set(pxcache_hosts=[provider.url if is_listed else "llm.example.com"])
        assert clients.post(REQUEST).status_code == 200
    assert (provider.requests[0].raw != REQUEST.raw) == is_listed
    assert len(proxy.all_events()) == is_listed


def test_other_calls_to_an_llm_host_pass_without_an_event(proxy, provider, clients):
    assert clients.post(replace(REQUEST, path="/api/event_logging")).status_code == 404
    assert provider.requests[0].raw == REQUEST.raw
    assert proxy.all_events() == []


def test_with_nothing_to_change_the_clients_own_bytes_go_out(provider, clients):
    request = render(first_read(), "chat")
    padded = compress(request.raw.replace(b'{"', b'{ "') + b"\n  ", "gzip")
    clients.post(request, content=padded, headers={"content-encoding": "gzip"})
    assert provider.requests[0].raw == padded


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_compressed_request_is_rewritten_in_its_own_encoding(provider, clients, encoding):
    clients.post(REQUEST, content=compress(REQUEST.raw, encoding), headers={"content-encoding": encoding})
    assert provider.requests[0].headers["content-encoding"] == encoding
    assert is_pointer(provider.requests[0].results[-1])


def test_a_chunked_request_is_rewritten(provider, clients):
    clients.post(REQUEST, content=iter([REQUEST.raw[:999], REQUEST.raw[999:]]))
    assert "content-length" not in provider.requests[0].headers
    assert is_pointer(provider.requests[0].results[-1])


@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("", {"authorization": "AWS4-HMAC-SHA256 Credential=made-up, SignedHeaders=host, Signature=00"}),
        ("?X-Amz-Signature=00", {}),
        ("", {"content-digest": "sha-256=:AAAA:"}),
    ],
)
def test_a_signed_body_is_only_observed(proxy, provider, clients, query, headers):
    clients.post(replace(REQUEST, path=REQUEST.path + query), headers=headers)
    assert provider.requests[0].raw == REQUEST.raw
    [event] = proxy.events(1)
    assert event["usage"]["input"] == provider.requests[0].usage.total
    assert event["layers"][-1]["reason"] == "signed"


def test_a_side_request_is_only_observed(proxy, provider, clients):
    title = render(Conversation("Generate a short title.", ()).user(text_of("a.py") * 2), "anthropic")
    clients.post(title)
    clients.post(REQUEST, headers={"x-claude-code-request-class": "auxiliary"})
    assert [seen.raw for seen in provider.requests] == [title.raw, REQUEST.raw]
    assert [(event["kind"], event["miss"]) for event in proxy.events(2)] == [("side", None)] * 2


def test_a_token_count_gets_the_forms_of_its_request_and_stores_none(proxy, provider, clients):
    def count():
        body = {name: value for name, value in REQUEST.body.items() if name != "max_tokens"}
        return clients.anthropic.messages.count_tokens(**body).input_tokens

    shortened = count()
    clients.post(REQUEST, headers={"x-pxcache": "off"})
    assert is_pointer(provider.requests[0].results[-1])
    assert shortened < count() == provider.requests[1].usage.total
    assert [event["kind"] for event in proxy.events(3)] == ["count", "turn", "count"]


def test_the_off_header_is_removed_and_the_clients_own_bytes_go_out(provider, clients):
    clients.post(REQUEST)
    clients.post(REQUEST, headers={"X-Pxcache": "Off"})
    clients.post(REQUEST)
    before, seen, after = provider.requests
    assert "x-pxcache" not in seen.headers
    assert is_pointer(before.results[-1])
    assert seen.raw == REQUEST.raw
    assert after.raw == before.raw


def test_the_off_header_stays_where_a_signature_covers_it(provider, clients):
    signature = "AWS4-HMAC-SHA256 Credential=made-up, SignedHeaders=host;x-pxcache, Signature=00"
    clients.post(REQUEST, headers={"x-pxcache": "off", "authorization": signature})
    assert provider.requests[0].headers["x-pxcache"] == "off"


BAD_INPUT = {
    "empty": (b"", "", "not JSON"),
    "prose": (b"Hello there", "", "not JSON"),
    "cut short": (REQUEST.raw[:-40], "", "not JSON"),
    "UTF-16": (REQUEST.raw.decode().encode("utf-16"), "", "not UTF-8"),
    "a list": (b"[1, 2]", "", "not shaped like a request in the anthropic format"),
    "odd messages": (b'{"model": "m", "messages": [7]}', "", "not shaped like a request"),
    "unknown encoding": (REQUEST.raw, "lzma", "content encoding other than gzip, deflate, br, zstd"),
    "two encodings": (compress(compress(REQUEST.raw, "gzip"), "br"), "gzip, br", "content encoding other than"),
    **{f"not {name}": (REQUEST.raw, name, "not valid in its content encoding") for name in ENCODINGS},
    **{f"cut {name}": (compress(REQUEST.raw, name)[:-40], name, "cut short") for name in ENCODINGS},
}


def test_bad_input_goes_upstream_byte_for_byte_with_the_reason(proxy, provider, clients):
    for number, (case, (body, encoding, reason)) in enumerate(BAD_INPUT.items(), 1):
        response = clients.post(REQUEST, content=body, headers={"content-encoding": encoding} if encoding else {})
        seen = provider.requests[-1]
        event = proxy.events(number)[-1]
        assert (seen.raw, response.status_code, response.json()) == (body, seen.status, seen.response), case
        assert event["kind"] == "skipped", case
        assert reason in event["skipped"], case
        proxy.wait_for_console(f"{event['id']} .*passed on unread: {re.escape(event['skipped'])}")
    assert len(proxy.all_events()) == len(BAD_INPUT)


def test_a_body_that_mitmproxy_streams_claims_no_saving(proxy, provider, clients):
    proxy.set(stream_large_bodies="1k")
    clients.post(REQUEST)
    assert provider.requests[0].raw == REQUEST.raw
    [event] = proxy.events(1)
    assert "stream_large_bodies" in event["skipped"]
