"""SIGTERM: no new connections, and the replies under way reach their clients."""

import json
import socket
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import httpx2
import pytest

from tests.fakes.conversation import render
from tests.fakes.rereading import reread
from tests.fakes.script import PATIENCE, Hold

STREAMED = render(reread(), "anthropic", stream=True)
LARGE = b"x" * 16_000_000  # more than the kernel buffers
STOPPING = "stops once the replies under way have ended"


def health(connection):
    connection.request("GET", "/pxcache/health")
    response = connection.getresponse()
    return response.status, json.load(response)["proxy"]


def test_replies_under_way_finish(start_proxy, connect, provider, cleanup, tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    proxy = start_proxy(mode=f"reverse:{provider.url}", map_local=f"|/large|{tmp_path / 'large'}")
    clients = connect(proxy)
    watcher = cleanup.enter_context(closing(HTTPConnection("127.0.0.1", proxy.port)))
    assert health(watcher) == (200, "ready")
    provider.queue(over_http := Hold(), over_socket := Hold())
    stream = clients.stream(STREAMED)
    with clients.socket() as websocket:
        websocket.send(json.dumps(render(reread(), "responses").body | {"type": "response.create"}))
        over_socket.wait_until_held()
        unread = clients.stream(replace(STREAMED, path="/large"))  # mitmproxy has written it whole

        proxy.process.terminate()
        proxy.wait_for_console(STOPPING)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", proxy.port))
        assert health(watcher) == (503, "stopping")

        over_http.release()
        assert b"message_stop" in stream.read()
        over_socket.release()
        while json.loads(websocket.recv(PATIENCE))["type"] != "response.completed":
            pass
        proxy.events(2)
        assert len(unread.read()) == len(LARGE)
        assert proxy.process.wait(PATIENCE) == 0  # although connections are still open
    assert [event["outcome"] for event in proxy.events()] == ["ok"] * 2
    proxy.stop()
    assert "Traceback" not in proxy.console


@pytest.mark.parametrize(("seconds", "signals"), [(1, 1), (3600, 2)])
def test_the_wait_ends_at_its_limit_or_a_second_signal(start_proxy, connect, provider, seconds, signals):
    proxy = start_proxy(pxcache_drain_seconds=seconds)
    provider.queue(Hold())
    stream = connect(proxy).stream(STREAMED)
    for _ in range(signals):
        proxy.process.terminate()
        proxy.wait_for_console(STOPPING)
    assert proxy.process.wait(PATIENCE / 2) == 0
    if signals == 1:
        assert [event["outcome"] for event in proxy.events()] == ["aborted"]
    with pytest.raises(httpx2.TransportError):
        stream.read()
