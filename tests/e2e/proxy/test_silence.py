"""A reply may be silent for longer than mitmproxy's ten minutes, and an idle connection is still closed."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from pxcache_addon.proxy.compat import IS_11
from tests.fakes.conversation import render
from tests.fakes.rereading import reread
from tests.fakes.script import PATIENCE, Hold, Status

HOUR = 3600


def stay_silent(proxy, hold, seconds):
    hold.wait_until_held()
    proxy.do("pass_time", seconds)
    hold.release()


def post(proxy, provider, hold, seconds, *, stream=False, http2=False):
    proxy.do("use_fast_clock")
    proxy.set(connection_strategy="lazy")  # or the client gets the provider's protocol
    request = render(reread(), "anthropic", stream=stream)
    options = {"proxy": proxy.url, "verify": proxy.ssl_context, "trust_env": False, "timeout": PATIENCE}
    with httpx2.Client(http2=http2, **options) as client, ThreadPoolExecutor() as pool:
        reply = pool.submit(client.post, provider.url + request.path, content=request.raw)
        stay_silent(proxy, hold, seconds)
        return reply.result()


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize("stream", [False, True], ids=["before headers", "in mid-stream"])
@pytest.mark.parametrize("is_resent", [False, True])
def test_an_hour_of_silence(proxy, provider, http2, stream, is_resent):
    provider.queue(*[Status(400)] * is_resent, hold := Hold())
    response = post(proxy, provider, hold, HOUR, stream=stream, http2=http2)
    assert (response.status_code, response.http_version == "HTTP/2") == (200, http2)
    assert "end_turn" in response.text
    assert proxy.events(1 + is_resent)[-1]["outcome"] == "ok"


def test_an_hour_of_silence_on_a_websocket(proxy, provider, clients):
    proxy.do("use_fast_clock")
    provider.queue(hold := Hold())
    with clients.socket() as connection:
        connection.send(json.dumps(render(reread(), "responses").body | {"type": "response.create"}))
        connection.recv(PATIENCE)
        stay_silent(proxy, hold, HOUR)
        while json.loads(connection.recv(PATIENCE))["type"] != "response.completed":
            pass
    assert proxy.events(1)[0]["outcome"] == "ok"


def test_an_idle_connection_is_closed_after_two_hours(proxy):
    proxy.do("use_fast_clock")
    with socket.create_connection(("127.0.0.1", proxy.port), PATIENCE) as connection:
        connection.sendall(f"HEAD /pxcache HTTP/1.1\r\nhost: 127.0.0.1:{proxy.port}\r\n\r\n".encode())
        assert connection.recv(65_536).startswith(b"HTTP/1.1 200")
        proxy.do("pass_time", 2 * HOUR + 1)
        assert connection.recv(1) == b""


@pytest.mark.skipif(IS_11, reason="it has no such option")
def test_the_users_timeout_holds_even_if_it_is_mitmproxys_default(start_proxy, provider):
    provider.queue(hold := Hold())
    with pytest.raises(httpx2.TransportError):
        post(start_proxy(control=True, tcp_timeout=600), provider, hold, 601)
