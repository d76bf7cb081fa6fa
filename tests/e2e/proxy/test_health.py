"""Health follows the store, and both it and the metrics need no login from those who may read them."""

import httpx2
import pytest

from tests.fakes.postgres import PASSWORD
from tests.fakes.script import PATIENCE

ROUTES = ("health", "metrics")


def get(proxy, route, **headers):
    return httpx2.get(f"{proxy.url}/pxcache/{route}", headers=headers, trust_env=False, timeout=PATIENCE)


def statuses(proxy, **headers):
    return {get(proxy, route, **headers).status_code for route in ROUTES}


def test_a_new_proxy_is_ready_and_has_counted_nothing(start_proxy):
    proxy = start_proxy(proxyauth="ada:secret")
    assert get(proxy, "health").json() == {"ready": True, "proxy": "ready", "store": "ready"}
    assert 'pxcache_requests_total{kind="turn",model="other",outcome="ok"} 0.0' in get(proxy, "metrics").text
    assert get(proxy, "status").status_code == 401


def test_a_remote_scraper_is_not_taken_for_one_who_relays_to_the_proxys_port(proxy):
    proxy.do("plant", "pxcache_addon.proxy.relay:is_loopback", "deny")
    proxy.set(pxcache_scrapers=["127.0.0.1"])
    assert statuses(proxy) == {200}
    assert get(proxy, "status").status_code == 403


def test_a_damaged_ledger_is_not_ready(proxy, tmp_path):
    folder = tmp_path / "damaged"
    folder.mkdir()
    (folder / "ledger.sqlite3").write_bytes(b"no database" * 100)
    proxy.set(pxcache_dir=folder)
    health = get(proxy, "health")
    assert (health.status_code, health.json()["ready"]) == (503, False)
    assert "ledger.sqlite3" in health.json()["store"]


def test_health_follows_the_database(proxy, postgres, store):
    proxy.set(pxcache_store=store)
    assert get(proxy, "health").status_code == 200
    with postgres.stopped():
        health = get(proxy, "health")
        assert (health.status_code, health.json()["proxy"]) == (503, "ready")
        assert PASSWORD.partition("/")[0] not in health.text
        assert get(proxy, "metrics").status_code == 200
    proxy._wait(lambda: get(proxy, "health").status_code == 200, "health to return")


def test_only_this_machine_and_named_scrapers_are_answered(proxy):
    by_name = {"host": f"proxy.example:{proxy.port}"}
    assert statuses(proxy) == {200}
    assert statuses(proxy, **by_name) == statuses(proxy, **{"x-forwarded-for": "192.0.2.1"}) == {403}
    proxy.set(pxcache_scrapers=["192.0.2.0/24"])
    assert statuses(proxy, **by_name) == {403}
    proxy.set(pxcache_scrapers=["127.0.0.1"])
    assert statuses(proxy, **by_name) == {200}
    assert get(proxy, "status", **by_name).status_code == 403  # the page is not opened with them
    with pytest.raises(ValueError, match=r"pxcache_scrapers must be addresses or networks.*prometheus"):
        proxy.set(pxcache_scrapers=["prometheus"])
