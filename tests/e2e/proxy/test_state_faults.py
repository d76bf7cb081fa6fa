"""The state folder cannot be used: traffic flows, no form goes out unstored, and there is one warning."""

import os
import re
import resource
import sqlite3
from contextlib import closing, contextmanager

import pytest

from pxcache_addon.sqlite_ledger import SqliteLedger
from tests.fakes.conversation import render
from tests.fakes.rereading import extends, is_pointer, reread, text_of

FIRST = reread()
SECOND = reread(FIRST, "b.py")
THIRD = reread(SECOND, "c.py")
FOURTH = reread(THIRD, "d.py")


def send(clients, *talks):
    for talk in talks:
        assert clients.post(render(talk, "chat")).status_code == 200


def the_warning(proxy, requests):
    proxy.wait_for_console(rf"(?s)(pxcache \w+ \S+ turn .*?){{{requests}}}")
    [warning] = re.findall("pxcache warning: (.*)", proxy.console)
    assert str(proxy.state_dir) in warning
    return warning


def assert_only_stored_forms_went_out(provider):
    """For FIRST before a fault, SECOND and THIRD during it, and FOURTH after it."""
    first, second, third, fourth = provider.requests
    assert extends(second, first)
    assert extends(third, second)
    assert extends(fourth, third)
    assert [is_pointer(result) for result in fourth.results[2::3]] == [True, False, False, True]


@contextmanager
def full_disk(proxy):
    """Unlike permissions, this limit binds root too."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    usual = resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (1, usual[1]))
    try:
        yield
    finally:
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, usual)


def test_the_disk_fills_up_and_is_freed(proxy, provider, clients):
    send(clients, FIRST)
    proxy.events(1)
    with full_disk(proxy):
        send(clients, SECOND, THIRD)
        assert "disk" in the_warning(proxy, 3)
    send(clients, FOURTH)
    assert_only_stored_forms_went_out(provider)
    assert len(proxy.all_events()) == 2


def test_the_disk_is_full_from_the_start(proxy, provider, clients):
    with full_disk(proxy):
        send(clients, FIRST, SECOND)
        assert "disk" in the_warning(proxy, 2)
    assert provider.requests[1].raw == render(SECOND, "chat").raw


def test_the_ledger_is_locked_and_released(proxy, provider, clients):
    send(clients, FIRST)
    proxy.events(1)
    with closing(sqlite3.connect(proxy.state_dir / "ledger.sqlite3")) as other_process:
        other_process.execute("BEGIN IMMEDIATE")
        send(clients, SECOND, THIRD)
        assert "locked" in the_warning(proxy, 3)
    send(clients, FOURTH)
    assert_only_stored_forms_went_out(provider)


def test_the_folder_is_read_only(start_proxy, connect, provider, proxy, clients, program):
    send(clients, FIRST)
    proxy.events(1)
    folder = proxy.state_dir
    for path in (*folder.iterdir(), folder):
        path.chmod(path.stat().st_mode & 0o555)
    kept = {name: (folder / name).read_bytes() for name in ("ledger.sqlite3", "events.jsonl")}
    bound_by_permissions = [program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    restricted = start_proxy(pxcache_dir=folder, launcher=bound_by_permissions)

    send(connect(restricted), SECOND, THIRD)
    assert "read-only" in the_warning(restricted, 2)
    assert [is_pointer(result) for result in provider.requests[-1].results[2::3]] == [True, False, False]
    assert kept == {name: (folder / name).read_bytes() for name in kept}


def test_the_folder_is_a_file(proxy, provider, clients):
    proxy.state_dir.write_text("mine")
    send(clients, FIRST, FIRST)
    assert "cannot be" in the_warning(proxy, 2)
    assert (provider.requests[1].results[-1], proxy.state_dir.read_text()) == (text_of("a.py"), "mine")


def damaged(path):
    path.write_bytes(b"These are not the pages of a database. " * 300)


def torn(path):
    with closing(SqliteLedger(path)) as ledger:
        ledger.put(b"scope", {b"key": b"value"})
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff"))


def newer(path):
    with closing(SqliteLedger(path)) as ledger:
        ledger.put(b"scope", {b"key": b"value"})
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 999")


@pytest.mark.parametrize(("spoil", "cause"), [(damaged, "is damaged"), (torn, "is damaged"), (newer, "newer pxcache")])
def test_an_unusable_ledger_is_kept_as_it_is(proxy, provider, clients, spoil, cause):
    proxy.state_dir.mkdir()
    spoil(path := proxy.state_dir / "ledger.sqlite3")
    kept = path.read_bytes()
    send(clients, FIRST, SECOND)
    assert cause in the_warning(proxy, 2)
    assert [seen.raw for seen in provider.requests] == [render(talk, "chat").raw for talk in (FIRST, SECOND)]
    assert path.read_bytes() == kept
    assert [event["usage"]["input"] for event in proxy.events(2)] == [seen.usage.total for seen in provider.requests]

    for file in proxy.state_dir.glob("ledger.*"):  # as the warning advises
        file.rename(file.with_stem("old"))
    send(clients, THIRD)
    assert is_pointer(provider.requests[-1].results[-1])


def test_a_log_that_cannot_be_written_costs_no_saving(proxy, provider, clients):
    (proxy.state_dir / "events.jsonl").mkdir(parents=True)
    send(clients, FIRST, SECOND)
    assert "events are not kept" in the_warning(proxy, 2)
    assert is_pointer(provider.requests[-1].results[-1])
