"""`pxcache purge --tenant` beside a running proxy, on each kind of store."""

import json

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main
from pxcache_addon.storage.event_log import read_events
from tests.fakes.conversation import render
from tests.fakes.tenants import post, through
from tests.fakes.work import WORDY, passes, run


def pxcache(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def request_of(name):
    return render(run(WORDY, "make", f"secret-of-{name}\n{passes('build')}"), "anthropic")


def is_rewritten(proxy, provider, name):
    with through(proxy, {"x-tenant": name}) as client:
        assert post(client, request_of(name), {"x-api-key": "made-up-key"}, to=provider.url).status_code == 200
    return provider.requests[-1].results != [request_of(name).body["messages"][-1]["content"][0]["content"]]


def rows_in(postgres, store):
    """All of the database as text, with bytes in hex."""
    tables = postgres.run("SELECT tablename FROM pg_tables WHERE schemaname = 'pxcache'", store)
    return str([postgres.run(f"SELECT t::text FROM pxcache.{table} t", store) for (table,) in tables]).encode()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_one_tenant_is_erased_whole_and_no_other(proxy, provider, request, tmp_path, kind):
    store = request.getfixturevalue("store") if kind == "postgres" else ""
    # With a store, the command runs on another machine, and the proxy has to clean its own log.
    where = ["--store", store, "--dir", tmp_path / "elsewhere"] if store else ["--dir", proxy.state_dir]
    proxy.set(pxcache_tenant_header="X-Tenant", pxcache_keep_originals="on", pxcache_store=store)
    proxy.set(pxcache_keep_alive=5)

    def traces_of(name):
        held = b"".join(path.read_bytes() for path in proxy.state_dir.iterdir())
        held += rows_in(request.getfixturevalue("postgres"), store) if store else b""
        secret = f"secret-of-{name}".encode()
        return [trace in held for trace in (name.encode(), secret.hex().encode() if store else secret)]

    assert all(is_rewritten(proxy, provider, name) for name in ("alice", "bobby"))
    block = next(layer["id"] for layer in proxy.all_events()[0]["layers"] if layer.get("id"))
    proxy.do("store_events")
    assert pxcache("recover", block, "--tenant", "alice", *where).startswith("secret-of-alice")
    assert traces_of("alice") == [True, True]
    assert proxy.do("tenants_in_memory", ["alice", "bobby"]) == ["alice", "bobby"]

    assert "is erased" in pxcache("purge", "--tenant", "alice", "--yes", *where)
    proxy.do("notice_purges")
    assert (traces_of("alice"), traces_of("bobby")) == ([False, False], [True, True])
    assert proxy.do("tenants_in_memory", ["alice", "bobby"]) == ["bobby"]
    assert [event.tenant for event in read_events(proxy.state_dir)] == ["bobby"]
    assert json.loads(pxcache("report", "--json", *where))["requests"] == 1

    proxy.set(pxcache_profile="observe")  # which repeats the forms that are known, and makes no new ones
    assert [is_rewritten(proxy, provider, name) for name in ("alice", "bobby")] == [False, True]
    proxy.do("store_events")
    assert json.loads(pxcache("report", "--json", "--tenant", "alice", *where))["requests"] == 1
    proxy.set(pxcache_store="")
