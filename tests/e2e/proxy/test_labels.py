"""`x-pxcache-tags` reaches the event and never the provider, whatever becomes of the request."""

import json
import time
from dataclasses import replace
from functools import partial
from hashlib import sha256

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main
from tests.fakes.clients import KEY
from tests.fakes.conversation import render
from tests.fakes.renewing import cheap_to_renew, converse
from tests.fakes.rereading import reread
from tests.fakes.script import PATIENCE, Status

HEADER = "x-pxcache-tags"
TAGGED = {"X-Pxcache-Tags": "feature=search, customer=42"}
TAGS = {"feature": "search", "customer": "42"}
REQUEST = render(reread(), "anthropic", markers=True)


def assert_tagged(proxy, provider, kinds):
    assert [(event["kind"], event["tags"]) for event in proxy.events(len(kinds))] == [(kind, TAGS) for kind in kinds]
    assert provider.requests
    assert not any(name.lower().startswith("x-pxcache") for seen in provider.requests for name in seen.headers)


def test_in_every_mode(each_mode, proxy, provider, clients):
    clients.post(REQUEST, headers=TAGGED)
    assert_tagged(proxy, provider, ["turn"])


@pytest.mark.parametrize(
    ("options", "headers", "content", "kind"),
    [
        ({"pxcache_profile": "observe"}, {}, None, "turn"),
        ({}, {"x-pxcache": "off"}, None, "turn"),
        ({}, {}, b"not JSON", "skipped"),
        ({"stream_large_bodies": "1k"}, {}, None, "skipped"),
    ],
)
def test_on_a_request_that_is_left_alone(proxy, provider, clients, options, headers, content, kind):
    proxy.set(**options)
    clients.post(REQUEST, content=content, headers=TAGGED | headers)
    assert_tagged(proxy, provider, [kind])


def test_on_a_path_that_is_no_llm_call(proxy, provider, clients):
    clients.post(replace(REQUEST, path="/v1/files"), headers=TAGGED)
    assert_tagged(proxy, provider, [])


@pytest.mark.parametrize(("method", "kind"), [("prepare", "skipped"), ("settle", "turn")])
def test_after_a_fault(proxy, provider, clients, method, kind):
    proxy.do("plant", f"pxcache_core.engine:Engine.{method}", "raise")
    assert clients.post(REQUEST, headers=TAGGED).status_code == 200
    assert_tagged(proxy, provider, [kind])


def test_on_the_second_try_after_a_refusal(proxy, provider, clients):
    provider.queue(Status(400))
    assert clients.post(REQUEST, headers=TAGGED).status_code == 200
    assert_tagged(proxy, provider, ["turn", "turn"])


def test_on_each_request_of_a_websocket(proxy, provider, clients):
    with clients.socket(headers=TAGGED) as socket:
        for words in ("One.", "Two."):
            socket.send(json.dumps({"type": "response.create", "model": "gpt-5.5", "input": words}))
            while json.loads(socket.recv(PATIENCE))["type"] != "response.completed":
                pass
    assert_tagged(proxy, provider, ["turn", "turn"])


def test_a_renewal_has_the_tags_and_the_session_of_its_conversation(proxy, provider, clients, tmp_path):
    proxy.set(pxcache_dir=cheap_to_renew(tmp_path), pxcache_keep_alive=1)
    converse(clients, "idle", TAGGED | {"x-api-key": KEY, "X-Claude-Code-Session-Id": "b7"})
    assert_tagged(proxy, provider, ["turn", "turn", "keep_alive"])
    assert [event["session"] for event in proxy.events()] == [sha256(b"b7").hexdigest()[:16]] * 3


def test_the_status_line_follows_its_session_through_a_running_proxy(proxy, provider, clients):
    for session in ("other", "mine"):
        clients.post(REQUEST, headers={"X-Claude-Code-Session-Id": session})
    ask = partial(
        CliRunner().invoke, main, ["statusline", "--json", f"--dir={proxy.state_dir}"], '{"session_id": "mine"}'
    )
    deadline = time.monotonic() + PATIENCE
    while not (shown := json.loads(ask().stdout)).get("requests"):
        assert time.monotonic() < deadline, shown
        time.sleep(0.05)
    usage = provider.requests[1].usage
    assert (shown["requests"], shown["hit_rate"]) == (1, usage.read / usage.total)
    assert shown["cache_expires"] == pytest.approx(proxy.events(2)[1]["time"] + 300)


@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("", {"authorization": f"AWS4-HMAC-SHA256 Credential=made-up, SignedHeaders=host;{HEADER}, Signature=00"}),
        (f"?X-Amz-SignedHeaders=host%3B{HEADER}&X-Amz-Signature=00", {}),
    ],
)
def test_the_header_stays_only_where_a_signature_covers_it(proxy, provider, clients, query, headers):
    clients.post(replace(REQUEST, path=REQUEST.path + query), headers=TAGGED | headers | {"x-pxcache": "off"})
    [seen] = provider.requests
    assert (HEADER in seen.headers, "x-pxcache" in seen.headers) == (True, False)
    assert proxy.events(1)[0]["tags"] == TAGS


@pytest.mark.parametrize(("encoding", "city"), [("utf-8", "Zürich"), ("latin-1", r"Z\xfcrich")])
def test_any_text_arrives_and_an_excess_is_warned_of(proxy, clients, encoding, city):
    text = "city=Zürich," + ",".join(f"t{number}=" for number in range(20))
    assert clients.post(REQUEST, headers={HEADER: text.encode(encoding)}).status_code == 200
    [event] = proxy.events(1)
    assert (event["tags"]["city"], len(event["tags"])) == (city, 8)
    proxy.wait_for_console("warning: tags after the first 8")
