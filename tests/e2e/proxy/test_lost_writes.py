"""What a proxy cannot store at once is stored later, or else it says so."""

import shutil
import sqlite3
from contextlib import closing, contextmanager

from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_addon.storage.waiting import wait_until
from pxcache_core.store.records import ANSWERED, TURNS
from tests.fakes.conversation import Conversation, render
from tests.fakes.rereading import extends, reread
from tests.fakes.script import PATIENCE
from tests.fakes.work import log

FIRST = reread()


def send(clients, *talks):
    for talk in talks:
        assert clients.post(render(talk, "chat")).status_code == 200


def questions(count):
    return [Conversation().user(f"Question {number}?") for number in range(count)]


@contextmanager
def locked(proxy):
    with closing(sqlite3.connect(proxy.state_dir / "ledger.sqlite3")) as other_process:
        other_process.execute("BEGIN IMMEDIATE")
        yield


def stored(proxy, table):
    with closing(SqliteLedger(proxy.state_dir / "ledger.sqlite3")) as ledger:
        return sum(key.startswith(table.prefix) for _, _, key, _ in ledger.dump())


def test_all_that_was_sent_and_answered_in_a_long_outage_is_stored_unasked(proxy, clients, postgres, store):
    def count(table):
        return postgres.run(f"SELECT count(*) FROM records WHERE substr(key, 1, 1) = '{table.prefix.decode()}'", store)

    proxy.set(pxcache_store=store)
    send(clients, FIRST)
    proxy.events(1)
    with postgres.stopped():
        send(clients, *questions(300))
        proxy.do("catch_up")
    assert wait_until(lambda: count(ANSWERED) == [(2 * 301,)], PATIENCE)
    assert count(TURNS) == [(301,)]
    assert "did not reach" not in proxy.whole_console()


def test_writes_for_which_there_is_no_memory_are_warned_of_and_the_oldest_are_stored(proxy, clients):
    proxy.do("assign", "pxcache_core.store:backlog.MOST_BYTES", 50_000)
    send(clients, FIRST)
    proxy.events(1)
    with locked(proxy):
        send(clients, *questions(20))
        proxy.wait_for_console("warning: the ledger is away, and since .* there is no memory for more of its writes")
    proxy.wait_for_console(r"warning: \d+ writes before .* did not reach the ledger")
    assert 1 < stored(proxy, TURNS) < 21


def test_a_proxy_that_stops_in_an_outage_says_what_is_lost(start_proxy, connect):
    proxy = start_proxy()
    send(connect(proxy), FIRST)
    proxy.events(1)
    with locked(proxy):
        send(connect(proxy), *questions(1))
        proxy.stop()
    assert "did not reach the ledger" in proxy.console
    proxy.start()


def test_a_deleted_state_folder_is_warned_of_and_begun_again(proxy, provider, clients):
    send(clients, FIRST)
    proxy.events(1)
    proxy.do("store_events")
    shutil.rmtree(proxy.state_dir)
    send(clients, reread(FIRST, "b.py"))
    for name in ("ledger", "event log", "history"):
        proxy.wait_for_console(rf"warning: The {name} {proxy.state_dir}\S+ was deleted or replaced while in use")
    assert extends(*reversed(provider.requests))
    assert (len(proxy.all_events()), stored(proxy, TURNS)) == (1, 1)
    proxy.do("store_events")
    assert proxy.console.count("warning") == 3


def test_a_running_proxy_keeps_its_ledger_within_the_limit(proxy, clients):
    def size():
        with closing(sqlite3.connect(proxy.state_dir / "ledger.sqlite3")) as db:
            return db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]

    proxy.set(pxcache_ledger_mb=1)
    send(clients, *(Conversation(system=log(number, 1600)).user("Is all well?" * number) for number in range(1, 30)))
    proxy.do("catch_up")
    assert wait_until(lambda: size() <= 2**20, PATIENCE)
    assert stored(proxy, TURNS) > 0
