from contextlib import nullcontext

import pytest
from mitmproxy.proxy.mode_specs import ProxyMode
from mitmproxy.test import tflow

from pxcache_addon.proxy.service import Service
from pxcache_addon.web.access_guard import AccessGuard, Refused

REVERSE = "reverse:http://localhost:9000"


def flow_to(url, *, mode="regular", peer="127.0.0.1", **headers):
    """Never sent anywhere."""
    flow = tflow.tflow()
    flow.client_conn.proxy_mode = ProxyMode.parse(mode)
    flow.client_conn.peername = (peer, 50000)
    flow.client_conn.sockname = ("127.0.0.1", 8080)
    flow.request.url = url
    flow.request.headers.update({"host": url.split("/")[2], **headers})
    return flow


@pytest.mark.parametrize(
    ("url", "how", "is_ours"),
    [
        ("http://127.0.0.1:8080/pxcache?request=1", {}, True),
        ("http://localhost:8080/favicon.ico", {}, True),
        ("http://rebound.example:8080/pxcache", {}, True),
        ("http://site.example:8080/", {}, False),
        ("http://site.example/pxcache", {}, False),
        ("http://localhost:9000/pxcache", {}, False),
        ("http://127.0.0.2:8080/v1/messages", {}, False),
        ("http://localhost:9000/pxcache/status", {"mode": REVERSE}, True),
        ("http://localhost:9000/pxcached", {"mode": REVERSE}, False),
        ("http://localhost:9000/", {"mode": REVERSE}, False),
        ("http://localhost:9000/favicon.ico", {"mode": REVERSE}, False),
        ("http://localhost:9000/favicon.ico", {"mode": REVERSE, "referer": "http://127.0.0.1:8080/pxcache"}, True),
    ],
)
def test_which_requests_are_for_the_page(url, how, is_ours):
    assert AccessGuard(Service()).is_for_page(flow_to(url, **how)) is is_ours


@pytest.mark.parametrize(
    ("peer", "host", "is_answered"),
    [
        ("127.0.0.1", "127.0.0.1:8080", True),
        ("::ffff:127.0.0.1", "LOCALHOST:8080", True),
        ("::1", "[::1]:8080", True),
        ("192.0.2.7", "127.0.0.1:8080", False),
        ("127.0.0.1", "127.0.0.1:8081", False),
        ("127.0.0.1", "127.0.0.1", False),
        ("127.0.0.1", "127.0.0.1.example:8080", False),
        ("127.0.0.1", "", False),
    ],
)
@pytest.mark.parametrize("mode", ["regular", REVERSE])
def test_only_a_loopback_peer_that_names_this_machine_and_port_is_answered(mode, peer, host, is_answered):
    guard = AccessGuard(Service())
    flow = flow_to("http://127.0.0.1:8080/pxcache", mode=mode, peer=peer, host=host)
    guard.note_host(flow.client_conn, f"GET /pxcache HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    with nullcontext() if is_answered else pytest.raises(Refused):
        assert guard.viewer(flow).is_local


@pytest.mark.parametrize(
    "first_bytes",
    [b"", b"GET /pxcache HTTP/1.1\r\nHost: localhost:8080", b"POST / HTTP/1.1\r\nA: b\r\n\r\nHost: localhost:8080\r\n"],
    ids=["nothing", "cut short", "in the body"],
)
def test_in_reverse_mode_a_host_that_was_not_seen_whole_is_refused(first_bytes):
    guard = AccessGuard(Service())
    flow = flow_to("http://localhost:8080/pxcache", mode=REVERSE)
    guard.note_host(flow.client_conn, first_bytes)
    with pytest.raises(Refused):
        guard.viewer(flow)
