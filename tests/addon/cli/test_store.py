"""The commands on a PostgreSQL store, and copying a folder into one."""

import shutil
from contextlib import closing

import pytest

from pxcache_addon.storage.opening import history_of
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from tests.fakes.driver import BOUND
from tests.fakes.traffic import traffic
from tests.fakes.work import START, busy, log, long_talk, run


@pytest.fixture
def team(store, tmp_path):
    state = State(tmp_path / "another proxy", StoreUrl.parse(store))
    with closing(state.ledger):
        yield state


@pytest.mark.parametrize("tenant", ["", "ann"])
def test_a_conversation_goes_on_in_the_store_that_its_folder_was_copied_to(pxcache, agent, store, team, tenant):
    driver, talk = agent("anthropic", "max", model=BOUND, markers=True), long_talk(3, 300, thinks=True)
    last = driver.play(talk)[-1]
    assert not last.untouched
    assert " and 4 events from " in pxcache("copy", "--store", store, "--tenant", tenant).stdout
    assert "Copied 0 records and 0 events" in pxcache("copy", "--store", store, "--tenant", tenant).stdout
    driver.ledger, driver.flags = team.ledger, {"tenant": tenant}
    driver.restart()
    driver.configure("lossless")  # so only the copy can give the earlier forms
    [sent] = driver.play(busy(talk, 1, thinks=True))
    assert sent.extends(last)
    assert (sent.event.conversation, sent.event.miss) == (last.event.conversation, None)
    with closing(history_of(team)) as history, history.reading() as view:
        assert {name: totals.requests for name, totals in view.groups("tenant").items()} == {tenant: 4}


def test_the_store_keeps_its_own_records_and_gets_events_that_left_the_log(pxcache, state, store, team):
    events = list(traffic(1020))
    for event in events[4:]:  # so many of one time that they are not copied in one batch
        event.time = events[4].time
    with closing(history_of(state)) as history:
        history.add(events)
    state.ledger.put(b"s", {b"a": b"folder", b"b": b"folder"})
    team.ledger.put(b"s", {b"a": b"store"})
    said = pxcache("copy", "--store", store).output
    assert "Copied 1 record and 1,020 events" in said
    assert "its own version of 1 record" in said
    assert team.ledger.read([b"a", b"b"]) == {b"a": b"store", b"b": b"folder"}


def test_copying_needs_a_store_and_something_to_copy(pxcache):
    assert "--store" in pxcache("copy", status=2).stderr
    assert "holds no ledger" in pxcache("copy", "--store", "postgresql:///unused", status=2).stderr


def test_commands_read_the_store_without_the_folder(pxcache, pxcache_json, agent, state, store, monkeypatch):
    output = log("long", 2000)
    first, last = agent("anthropic", "max", keep_originals=True).play(run(START, "make", output))
    report = pxcache_json("report")
    pxcache("copy", "--store", store)
    state.ledger.close()
    shutil.rmtree(state.folder)
    assert pxcache_json("report", "--store", store) == report
    monkeypatch.setenv("PXCACHE_STORE", store)
    assert pxcache_json("inspect")["id"] == last.event.id
    assert pxcache_json("inspect", first.event.id)["id"] == first.event.id
    assert pxcache("recover", *last.exchange.changes.originals).stdout == output
    said = pxcache("purge", "--yes").output + pxcache("recover", *last.exchange.changes.originals, status=2).output
    assert "postgresql://team@" in said
    assert "hunter" not in said
    assert not state.folder.exists()
