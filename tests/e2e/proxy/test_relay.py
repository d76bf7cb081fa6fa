"""Where tenants and remote clients can connect. Every destination here is a loopback server of the test's own."""

import socket
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from tests.fakes.conversation import render
from tests.fakes.provider import FakeProvider
from tests.fakes.proxy import Proxy
from tests.fakes.script import PATIENCE
from tests.fakes.tenants import basic, direct, post, through
from tests.fakes.work import START

REQUEST = render(START, "chat")
LOGIN = {"proxy-authorization": basic("alice")}
NAMES_OF_LOOPBACK = ["127.0.0.1", "localhost", "LOCALHOST", "127.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"]


@pytest.fixture
def with_tenants(proxy):
    proxy.set(proxyauth="alice:alice-password")
    yield
    proxy.set(proxyauth=None)


@pytest.fixture
def remote(proxy):
    """The relay takes every client for one on another machine."""
    proxy.do("plant", "pxcache_addon.proxy.relay:is_loopback", "deny")


@pytest.fixture
def site():
    with FakeProvider() as site:
        yield site


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory, mitmproxy_ca):
    """Another pxcache on this machine, whose page needs no login."""
    with Proxy(tmp_path_factory.mktemp("neighbour"), ca_folder=mitmproxy_ca) as neighbour:
        yield neighbour


def tunnel(proxy, host, port):
    """Returns the status and the text with which the proxy answers CONNECT."""
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=PATIENCE)) as connection:
        connection.request("CONNECT", f"{host}:{port}", headers=LOGIN)
        reply = connection.getresponse()
        return reply.status, "" if reply.status == 200 else reply.read().decode()


@pytest.mark.parametrize("client", ["with_tenants", "remote"])
def test_no_name_leads_to_the_proxys_own_port(proxy, request, client):
    request.getfixturevalue(client)
    proxy.set(pxcache_relay_hosts=["*", "127.0.0.1", "localhost"])
    for name in NAMES_OF_LOOPBACK:
        status, text = tunnel(proxy, name, proxy.port)
        assert (status, "own ports" in text) == (403, True), name


def test_nor_does_an_upstream_proxy(proxy, bare_proxy, provider, with_tenants, cleanup):
    proxy.switch_mode(f"upstream:{bare_proxy.url}")
    cleanup.callback(proxy.switch_mode, "regular")
    proxy.set(pxcache_relay_hosts=["*"])
    assert tunnel(proxy, "127.1", proxy.port)[0] == 403
    with through(proxy, LOGIN) as client:
        assert post(client, REQUEST, to=provider.url).status_code == 200


def test_a_tenant_reaches_only_llm_hosts_and_those_that_the_operator_names(proxy, site, with_tenants):
    url = f"http://127.0.0.1:{site.port}"
    with through(proxy, LOGIN) as client:
        for allowed, reason in [([], "no LLM host"), (["127.0.0.1:1"], "no LLM host"), (["*"], "loopback")]:
            proxy.set(pxcache_relay_hosts=allowed)
            refused = post(client, REQUEST, {"host": "api.openai.com"}, to=url)
            assert (refused.status_code, reason in refused.text) == (403, True)
            assert tunnel(proxy, "127.0.0.1", site.port)[0] == 403
        assert site.requests == []
        proxy.set(pxcache_relay_hosts=[f"127.0.0.1:{site.port}"])
        assert post(client, REQUEST, to=url).status_code == 200
        assert tunnel(proxy, "127.0.0.1", site.port)[0] == 200


def test_an_llm_hosts_address_does_not_lead_to_its_other_sites(proxy, provider, with_tenants):
    with through(proxy, LOGIN) as client:
        assert post(client, REQUEST, {"host": "site.test"}, to=provider.url).status_code == 403
    assert provider.requests == []


def test_a_remote_client_reaches_only_the_named_part_of_loopback(proxy, site, remote):
    assert tunnel(proxy, "127.0.0.1", site.port)[0] == 403
    assert tunnel(proxy, "localhost", site.port)[0] == 200  # an LLM host of this proxy


def through_a_tunnel(proxy, port, data):
    """Returns what comes back for bytes sent into a tunnel to `localhost`, until it is closed."""
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=PATIENCE)) as connection:
        connection.set_tunnel("localhost", port, LOGIN)
        connection.connect()
        connection.sock.sendall(data)
        with connection.sock.makefile("rb") as replies, suppress(ConnectionError):
            return replies.read()
    return b""


@pytest.mark.parametrize("client", ["with_tenants", "remote"])
def test_a_host_without_a_port_gets_llm_calls_and_gives_no_other_proxys_page(
    proxy, neighbour, provider, request, client, cleanup
):
    request.getfixturevalue(client)
    port = neighbour.port
    asked = b"GET /pxcache/status HTTP/1.1\r\nhost: localhost:%d\r\nconnection: close\r\n\r\n" % port
    unlike_http = asked.replace(b" ", b"\t")  # mitmproxy passes this on unread, and yet answers it
    with through(proxy, LOGIN) as user:
        assert post(user, REQUEST, to=provider.url).status_code == 200
        assert user.get(f"http://localhost:{port}/pxcache/status").status_code in (401, 403)
    assert b"state_folder" not in through_a_tunnel(proxy, port, asked)
    assert through_a_tunnel(proxy, port, unlike_http) == b""

    cleanup.callback(proxy.set, ignore_hosts=[])
    proxy.set(ignore_hosts=["site.test"])
    assert tunnel(proxy, "localhost", port)[0] == 403
    proxy.set(pxcache_relay_hosts=["127.0.0.1"], ignore_hosts=[])
    assert tunnel(proxy, "127.0.0.1", port)[0] == 403
    proxy.set(pxcache_relay_hosts=[f"localhost:{port}"])
    assert b"state_folder" in through_a_tunnel(proxy, port, unlike_http)


@pytest.mark.parametrize("header", ["forwarded", "x-forwarded-for", "x-real-ip"])
def test_a_front_ends_clients_are_not_local(proxy, header):
    with direct(proxy) as front_end:
        assert front_end.get("/pxcache", headers={header: "192.0.2.1"}).status_code == 403


def test_a_local_client_without_tenants_goes_anywhere(proxy, site):
    assert tunnel(proxy, "127.0.0.1", site.port)[0] == 200
    with direct(proxy) as client:
        assert client.get("/pxcache").status_code == 200


def test_a_name_that_leads_to_loopback_only_when_it_is_connected_to_gets_no_bytes(proxy, site, remote):
    proxy.do("resolve_nothing")
    with through(proxy) as client:
        assert post(client, REQUEST, to=f"http://127.0.0.1:{site.port}").status_code == 502
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=PATIENCE)) as connection:
        connection.set_tunnel("127.0.0.1", site.port)
        with suppress(ConnectionError):
            connection.request("POST", REQUEST.path, REQUEST.raw)
            assert connection.getresponse().status == 502
    assert site.requests == []
    assert "loopback" in proxy.whole_console()


def test_socks_clients_meet_the_same_rules(proxy, site, with_tenants, cleanup):
    def is_connected(host, port):
        with socket.create_connection(("127.0.0.1", proxy.port), PATIENCE) as socks:
            target = b"\5\1\0\3%c%b%b" % (len(host), host, port.to_bytes(2))
            for message in (b"\5\1\2", b"\1\5alice\16alice-password", target):
                socks.sendall(message)
                reply = socks.recv(100)
            return reply[1] == 0

    proxy.switch_mode("socks5")
    cleanup.callback(proxy.switch_mode, "regular")
    assert is_connected(b"localhost", site.port)
    assert not is_connected(b"127.0.0.1", site.port)
    assert not is_connected(b"127.0.0.1\0.openai.azure.com", site.port)
    proxy.set(pxcache_relay_hosts=[f"127.1:{proxy.port}"])
    assert not is_connected(b"127.1", proxy.port)
