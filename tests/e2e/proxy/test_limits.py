"""Past a limit a body passes unread, while the proxy has little memory and processor time to spare."""

import os
import re
import resource
from pathlib import Path

import pytest

from pxcache_addon.proxy.codings import MAX_BODY_BYTES
from pxcache_core.jsonio import MAX_DEPTH
from pxcache_core.wire.stream import MAX_EVENT_BYTES
from tests.fakes.content_encoding import ENCODINGS, bomb
from tests.fakes.conversation import render
from tests.fakes.rereading import is_pointer, reread
from tests.fakes.script import Status

REQUEST = render(reread(), "anthropic", stream=True)
SPARE_BYTES, SPARE_SECONDS = 320 * 2**20, 15


@pytest.fixture(autouse=True)
def caps(proxy, clients):
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    clients.post(render(reread(path="warm.py"), "chat"))
    proxy.events(1)
    pid = proxy.process.pid
    held = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    spent = sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) // os.sysconf("SC_CLK_TCK")
    limits = {resource.RLIMIT_DATA: held + SPARE_BYTES, resource.RLIMIT_CPU: spent + SPARE_SECONDS}
    usual = {kind: resource.prlimit(pid, kind) for kind in limits}
    for kind, limit in limits.items():
        resource.prlimit(pid, kind, (limit, usual[kind][1]))
    yield
    for kind in limits:
        resource.prlimit(pid, kind, usual[kind])


def last_event(proxy):
    return proxy.events(2)[1]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_request_that_swells_past_the_limit(proxy, provider, clients, encoding):
    provider.reads_bodies = False
    body = bomb(encoding, 2 * MAX_BODY_BYTES)
    clients.post(REQUEST, content=body, headers={"content-encoding": encoding})
    assert provider.requests[-1].raw == body
    assert last_event(proxy)["skipped"] == "larger than 512 MiB"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_reply_that_swells(proxy, provider, clients, encoding):
    body = bomb(encoding, 2 * MAX_BODY_BYTES)
    provider.queue(Status(200, body, {"content-encoding": encoding}))
    assert b"".join(clients.stream(REQUEST).iter_raw()) == body
    assert last_event(proxy)["warnings"] == ["the reply was passed on unread: it is compressed more than 200 times"]


def test_a_request_that_is_announced_as_too_large_is_not_held(proxy, clients):
    with clients.hanging_up(REQUEST, {"content-length": MAX_BODY_BYTES + 1}):
        assert last_event(proxy)["skipped"] == "larger than 512 MiB"
    assert len(proxy.all_events()) == 2


def nested(depth):
    return REQUEST.raw[:-1] + b',"metadata":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 1_000_000])
def test_nesting_past_the_limit(proxy, provider, clients, depth):
    provider.reads_bodies = False
    clients.post(REQUEST, content=nested(depth))
    assert provider.requests[-1].raw == nested(depth)
    assert last_event(proxy)["skipped"] == "nested more than 512 levels deep"


def test_nesting_at_the_limit_is_rewritten(provider, clients):
    clients.post(REQUEST, content=nested(MAX_DEPTH))
    assert is_pointer(provider.requests[-1].results[-1])
    assert b"[" * (MAX_DEPTH - 1) in provider.requests[-1].raw


def test_a_deeply_nested_event_costs_only_itself(proxy, provider, clients):
    usage = b'data: {"type": "message_delta", "usage": {"input_tokens": 3, "output_tokens": 7}}\n\n'
    provider.queue(Status(200, body := b"data: " + b"[" * 1_000_000 + b"\n\n" + usage))
    assert clients.post(REQUEST).content == body
    assert last_event(proxy)["usage"]["output"] == 7


def test_an_event_past_the_limit(proxy, provider, clients):
    provider.queue(Status(200, body := b"data: " + b"x" * MAX_EVENT_BYTES + b"\n\n"))
    assert sum(map(len, clients.stream(REQUEST).iter_raw())) == len(body)
    assert "an event larger than 64 MiB" in last_event(proxy)["warnings"][0]
