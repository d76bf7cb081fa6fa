from dataclasses import replace

import pytest
from mitmproxy.proxy.mode_specs import ProxyMode
from mitmproxy.test import tflow

from pxcache_addon.proxy.access import Access
from pxcache_addon.proxy.config import Config
from pxcache_addon.proxy.service import Service


@pytest.fixture
def service(tmp_path):
    service = Service()
    service.configure(Config(dir=str(tmp_path), hosts=("*.corp.example", "https://LLM.example:8443/v1", "[::1]:80")))
    return service


def client_at(address, mode="regular"):
    client = tflow.tclient_conn()
    client.peername = (address, 50000)
    client.proxy_mode = ProxyMode.parse(mode)
    return client


def is_served(service, client):
    Access(service).client_connected(client)
    return client.error is None


@pytest.mark.parametrize("address", ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"])
def test_this_machine_is_served(service, address):
    assert is_served(service, client_at(address))


@pytest.mark.parametrize("mode", ["regular", "upstream:http://localhost:1", "reverse:https://localhost:1"])
@pytest.mark.parametrize("address", ["192.0.2.7", "::ffff:192.0.2.7", "fe80::1%eth0"])
def test_another_is_refused_with_one_warning_until_it_is_allowed(service, caplog, address, mode):
    assert [is_served(service, client_at(address, mode)) for _ in range(2)] == [False, False]
    assert caplog.text.count("pxcache_allow_remote=true") == 1
    service.configure(replace(service.config, allow_remote=True))
    assert is_served(service, client_at(address, mode))


@pytest.mark.parametrize(
    ("host", "port", "counts"),
    [
        ("api.anthropic.com", 443, True),
        ("API.OpenAI.com", 443, True),
        ("europe-west4-aiplatform.googleapis.com", 443, True),
        ("api.anthropic.com.example", 443, False),
        ("accounts.google.com", 443, False),
        ("ai.corp.example", 9000, True),
        ("corp.example", 443, False),
        ("llm.example", 8443, True),
        ("llm.example", 443, False),
        ("::1", 80, True),
    ],
)
def test_llm_hosts_are_the_tables_and_the_users(service, host, port, counts):
    assert service.is_llm_host(client_at("127.0.0.1"), host, port) == counts
