"""Past a limit a body passes unread, while the proxy has little memory and processor time to spare."""

import json
import os
import re
import resource
from pathlib import Path

import pytest

from pxcache_addon.proxy.codings import MAX_BODY_BYTES, MAX_SEPARATORS, MAX_VALUES, TOO_DENSE, TOO_WIDE
from pxcache_core.formats.stream import MAX_EVENT_BYTES
from pxcache_core.prompt.jsonio import MAX_DEPTH
from tests.fakes.content_encoding import ENCODINGS, bomb, compress
from tests.fakes.conversation import render
from tests.fakes.rereading import is_pointer, reread
from tests.fakes.script import PATIENCE, Status

REQUEST = render(reread(), "anthropic", stream=True)
SPARE_BYTES = 320 * 2**20
SPARE_SECONDS = 15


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
    body = bomb(encoding, 2**30)
    clients.post(REQUEST, content=body, headers={"content-encoding": encoding})
    assert provider.requests[-1].raw == body
    assert last_event(proxy)["skipped"] == "larger than 32 MiB"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_reply_that_swells(proxy, provider, clients, encoding):
    body = bomb(encoding, 2**30)
    provider.queue(Status(200, body, {"content-encoding": encoding}))
    assert b"".join(clients.stream(REQUEST).iter_raw()) == body
    assert last_event(proxy)["warnings"] == ["the reply was passed on unread: it is compressed more than 200 times"]


def test_a_request_that_is_announced_as_too_large_is_not_held(proxy, clients):
    with clients.hanging_up(REQUEST, {"content-length": MAX_BODY_BYTES + 1}):
        assert last_event(proxy)["skipped"] == "larger than 32 MiB"
    assert len(proxy.all_events()) == 2


def padded(value):
    return REQUEST.raw[:-1] + b',"metadata":' + value + b"}"


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_request_of_100_mib_passes_with_a_warning(proxy, provider, clients, is_chunked):
    provider.reads_bodies = False
    body = padded(b'"' + b"x" * 100 * 2**20 + b'"')
    clients.post(REQUEST, content=iter([body]) if is_chunked else body)
    assert hash(provider.requests[-1].raw) == hash(body)
    assert last_event(proxy)["skipped"] == "larger than 32 MiB"
    proxy.wait_for_console("warning: .*rewritten before.*cache and any bound thinking are lost")
    assert len(proxy.all_events()) == 2


@pytest.mark.parametrize(
    "value",
    [b"[" + b"{}," * MAX_VALUES + b"{}]", b'"' + b"\\n" * MAX_SEPARATORS + b'"', b'"' + b"{}," * MAX_SEPARATORS + b'"'],
    ids=["values", "lines", "values in a string"],
)
def test_a_request_of_many_tiny_parts(proxy, provider, clients, value):
    provider.reads_bodies = False
    clients.post(REQUEST, content=(body := compress(padded(value), "gzip")), headers={"content-encoding": "gzip"})
    assert provider.requests[-1].raw == body
    assert last_event(proxy)["skipped"] == TOO_DENSE


@pytest.mark.parametrize("is_escaped", [False, True])
def test_one_emoji_makes_a_long_string_too_costly(proxy, provider, clients, is_escaped):
    provider.reads_bodies = False
    clients.post(REQUEST, content=padded(json.dumps("😀" + "x" * 30 * 2**20, ensure_ascii=is_escaped).encode()))
    assert last_event(proxy)["skipped"] == TOO_WIDE


def test_commas_in_text_are_not_values(provider, clients):
    clients.post(REQUEST, content=padded(json.dumps(["\\", '",' * 2 * MAX_VALUES]).encode()))
    assert is_pointer(provider.requests[-1].results[-1])


@pytest.mark.parametrize("frame", [b"%s", b"data: %s\n\n"], ids=["whole", "streamed"])
def test_a_reply_of_many_tiny_values(proxy, provider, clients, frame):
    provider.queue(Status(200, body := frame % (b"[" + b"{}," * 8_000_000 + b"{}]")))
    assert len(clients.post(REQUEST).content) == len(body)
    assert TOO_DENSE in last_event(proxy)["warnings"][0]


@pytest.mark.parametrize(
    ("unit", "count", "reason"), [("1234", 9 * 2**20, "larger than 32 MiB"), ("{}", 10**7, TOO_DENSE)]
)
def test_a_websocket_frame_past_a_limit(proxy, provider, clients, unit, count, reason):
    provider._read = lambda exchange: vars(exchange).update(status=413, response={})
    frame = '{"type":"response.create","input":[' + f"{unit}," * count + "0]}"
    with clients.socket() as socket:
        socket.send(frame)
        socket.recv(PATIENCE)
    assert hash(provider.requests[-1].raw) == hash(frame.encode())
    assert last_event(proxy)["skipped"] == reason


def nested(depth):
    return padded(b"[" * (depth - 1) + b"]" * (depth - 1))


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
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


@pytest.mark.parametrize("size", [24 * 2**20, MAX_EVENT_BYTES], ids=["not parsed", "not kept"])
def test_an_event_past_the_limit(proxy, provider, clients, size):
    provider.queue(Status(200, body := b"data: " + b"x" * size + b"\n\n"))
    assert sum(map(len, clients.stream(REQUEST).iter_raw())) == len(body)
    assert "an event larger than 24 MiB" in last_event(proxy)["warnings"][0]
