"""A running proxy follows its htpasswd file."""

import json
import socket
from pathlib import Path

import httpx2
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from pxcache_addon.storage.waiting import wait_until
from tests.fakes.conversation import render
from tests.fakes.rereading import reread
from tests.fakes.script import PATIENCE
from tests.fakes.tenants import basic, direct, htpasswd, post, signed_in

REQUEST = render(reread(), "chat")


@pytest.fixture
def file(proxy, tmp_path):
    """The file of a proxy that lets in alice and bob."""
    proxy.do("assign", "pxcache_addon.proxy:htpasswd.READ_EVERY_S", 0.05)
    proxy.set(proxyauth=(option := htpasswd(tmp_path, ["alice", "bob"])))
    yield Path(option[1:])
    proxy.set(proxyauth=None)


def page_status(proxy, name, secret=None):
    with direct(proxy) as browser:
        return browser.get("/pxcache", headers={"authorization": basic(name, secret)}).status_code


def until_only(proxy, *names):
    def holds():
        return [name for name in ("alice", "bob", "zoë") if page_status(proxy, name) == 200] == list(names)

    assert wait_until(holds, PATIENCE)


def test_a_removed_user_loses_an_open_tunnel_and_a_new_one_gets_in(proxy, provider, file):
    with signed_in(proxy, "alice") as alice, signed_in(proxy, "bob") as bob, signed_in(proxy, "zoë") as zoe:
        assert [post(client, REQUEST, to=provider.url).status_code for client in (alice, bob)] == [200, 200]
        with pytest.raises(httpx2.ProxyError, match="407"):
            post(zoe, REQUEST, to=provider.url)
        htpasswd(file.parent, ["bob", "zoë"])
        proxy.wait_for_console("now lets in 2 users")
        assert [post(client, REQUEST, to=provider.url).status_code for client in (bob, zoe)] == [200, 200]
        with pytest.raises(httpx2.ProxyError, match="407"):
            post(alice, REQUEST, to=provider.url)
    assert len(provider.requests) == 4


def test_a_tunnel_that_is_not_read_is_closed_and_another_users_stays(proxy, file):
    def tunnel(name):
        client = socket.create_connection(("127.0.0.1", proxy.port), PATIENCE)
        client.sendall(f"CONNECT {target} HTTP/1.1\r\nProxy-Authorization: {basic(name)}\r\n\r\n".encode())
        assert b" 200 " in client.recv(1000)
        far_end = server.accept()[0]
        far_end.sendall(b"\0hello")
        assert client.recv(1000) == b"\0hello"
        return client, far_end

    with socket.create_server(("127.0.0.1", 0)) as server:
        target = f"127.0.0.1:{server.getsockname()[1]}"
        proxy.set(pxcache_relay_hosts=[target])
        (alice, to_alice) = tunnel("alice")
        (bob, to_bob) = tunnel("bob")
        with alice, to_alice, bob, to_bob:
            htpasswd(file.parent, ["bob"])
            assert alice.recv(1000) == b""
            to_bob.sendall(b"still here")
            assert bob.recv(1000) == b"still here"


def test_in_reverse_mode_a_connection_is_refused_and_a_websocket_is_closed(proxy, provider, file, cleanup):
    proxy.switch_mode(f"reverse:{provider.url}")
    cleanup.callback(proxy.switch_mode, "regular")
    login = {"authorization": "Bearer made-up-key", "proxy-authorization": basic("alice")}
    url = f"ws://127.0.0.1:{proxy.port}/v1/responses"
    with direct(proxy) as client, connect(url, additional_headers=login, proxy=None) as websocket:
        assert post(client, REQUEST, login).status_code == 200
        websocket.send(json.dumps(render(reread(), "responses").body | {"type": "response.create"}))
        while json.loads(websocket.recv(PATIENCE))["type"] != "response.completed":
            pass
        htpasswd(file.parent, ["bob"])
        with pytest.raises(ConnectionClosed):
            websocket.recv(PATIENCE)
        assert post(client, REQUEST, login).status_code == 401


def test_a_changed_password_ends_the_old_one(proxy, provider, file):
    with signed_in(proxy, "alice") as alice:
        assert post(alice, REQUEST, to=provider.url).status_code == 200
        file.write_text(file.read_text().splitlines()[1].replace("bob", "alice"))
        until_only(proxy)
        with pytest.raises(httpx2.ProxyError, match="407"):
            post(alice, REQUEST, to=provider.url)
    assert page_status(proxy, "alice", "bob-password") == 200


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: b"# caf\xe9\n\n" + text.replace("\n", " \n  ").strip().encode(),
    ],
    ids=["Notepad", "PowerShell", "by hand"],
)
def test_a_file_that_replaces_it_is_read_however_it_was_saved(proxy, file, tmp_path_factory, saved):
    draft = Path(htpasswd(tmp_path_factory.mktemp("draft"), ["bob", "zoë"])[1:])
    draft.write_bytes(saved(draft.read_text()))
    draft.replace(file)
    until_only(proxy, "bob", "zoë")
    assert "warning" not in proxy.console


@pytest.mark.parametrize("rest", ["alice", "alice:", "alice:{SHA}", "alice:$2y$05$"])
def test_a_line_that_is_cut_off_lets_nobody_in_and_the_others_hold(proxy, file, rest):
    htpasswd(file.parent, ["bob", "zoë"])
    file.write_text(file.read_text() + rest)
    proxy.wait_for_console(r"warning: \S+htpasswd, line 3: ")
    until_only(proxy, "bob", "zoë")
    assert page_status(proxy, "alice", rest.partition(":")[2] or " ") == 401


def test_a_missing_file_lets_nobody_in_until_it_is_back(proxy, file):
    file.unlink()
    proxy.wait_for_console("warning: .*htpasswd: no such file; nobody can sign in")
    until_only(proxy)
    htpasswd(file.parent, ["zoë"])
    until_only(proxy, "zoë")
