"""The commands that call a provider themselves follow the proxy and certificate variables."""

import os

import pytest

from pxcache_addon.providers.calling import CallFailed, call
from pxcache_addon.providers.endpoints import Endpoint
from pxcache_core import formats
from tests.fakes.conversation import render
from tests.fakes.work import START

REQUEST = render(START, "chat")


def test_proxy_variables(start_proxy, provider, authority, monkeypatch):
    proxy = start_proxy(proxyauth="me:p@ss")
    endpoint = Endpoint(wire=formats.CHAT, origin=provider.url, path=REQUEST.path, key="")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.ca_file))  # so that a direct call would fail
    for scheme in ("http://", ""):
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}me:p%40ss@127.0.0.1:{proxy.port}")
        assert call(endpoint, REQUEST.raw).status == 200

    monkeypatch.setenv("HTTPS_PROXY", f"http://me:mistyped@127.0.0.1:{proxy.port}")
    with pytest.raises(CallFailed, match="407") as raised:
        call(endpoint, REQUEST.raw)
    assert "mistyped" not in str(raised.value)

    monkeypatch.setenv("HTTPS_PROXY", "http://me:mistyped@127.0.0.1:port")
    with pytest.raises(CallFailed, match="not valid") as raised:
        call(endpoint, REQUEST.raw)
    assert "mistyped" not in str(raised.value)

    monkeypatch.setenv("NO_PROXY", "localhost")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca_file))
    assert call(endpoint, REQUEST.raw).status == 200
