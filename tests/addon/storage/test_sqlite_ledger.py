import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from pxcache_addon.sqlite_ledger import LedgerStats, SqliteLedger
from pxcache_core.ledger.interface import LedgerError

DAY = 86_400
NOBODY = 65_534
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux permissions and limits")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def ledger(tmp_path, clock):
    with closing(SqliteLedger(tmp_path / "state #1?" / "ledger.db", clock)) as ledger:
        yield ledger


def connect(ledger):
    return closing(sqlite3.connect(ledger.path, isolation_level=None))


def write_and_die(ledger, then=""):
    program = f"""
import os, pathlib, sqlite3, sys
from pxcache_addon.storage.sqlite import SqliteLedger
ledger = SqliteLedger(pathlib.Path(sys.argv[1]))
ledger.add(b"s", {{b"k": b"v"}})
sqlite3.connect(sys.argv[1]).executescript({then!r})
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program, ledger.path]).returncode != 0


def test_the_file_is_made_on_first_use(ledger):
    assert not ledger.path.parent.exists()
    ledger.check()
    assert ledger.path.exists()


def test_a_record_survives_a_kill(ledger):
    write_and_die(ledger)
    assert ledger.read([b"k"]) == {b"k": b"v"}


@linux_only
def test_only_the_owner_has_access(ledger):
    ledger.put(b"s", {})
    assert [path.stat().st_mode & 0o077 for path in (ledger.path.parent, *ledger.path.parent.iterdir())] == [0] * 4


def test_a_lock_is_waited_for_once(ledger):
    def wait_ms():
        with ledger._database.connection() as db:
            return db.execute("PRAGMA busy_timeout").fetchone()[0]

    ledger.put(b"s", {b"k": b"v"})
    with connect(ledger) as other:
        other.execute("BEGIN IMMEDIATE")
        for _ in range(2):
            with pytest.raises(LedgerError, match=r"ledger\.db is locked"):
                ledger.put(b"s", {})
            assert ledger.read([b"k"]) == {b"k": b"v"}
            assert wait_ms() == 10
    assert ledger.add(b"s", {b"new": b"v"})
    assert wait_ms() == 1000


@pytest.mark.parametrize(
    ("change", "message"),
    [("PRAGMA user_version = 99", "from a newer pxcache"), ("PRAGMA application_id = 7", "another program's")],
)
def test_a_file_that_is_not_ours_is_left_alone(ledger, change, message):
    write_and_die(ledger, then=change)
    before = ledger.path.read_bytes()
    for call in (lambda: ledger.read([b"k"]), lambda: ledger.put(b"s", {}), ledger.purge):
        with pytest.raises(LedgerError, match=message):
            call()
    ledger.close()
    assert ledger.path.read_bytes() == before


def test_an_upgrade_by_another_process_stops_writes(ledger):
    ledger.put(b"s", {})
    with connect(ledger) as other:
        other.execute("PRAGMA user_version = 99")
    with pytest.raises(LedgerError, match="newer"):
        ledger.put(b"s", {})


@pytest.mark.parametrize("intact_bytes", [0, 5 * 4096])
def test_a_damaged_file_is_left_alone_until_it_is_moved(ledger, intact_bytes):
    ledger.put(b"s", {b"k": b"v"})
    ledger.close()
    whole = ledger.path.read_bytes()
    damaged = whole[:intact_bytes].ljust(len(whole), b"?")
    ledger.path.write_bytes(damaged)
    for call in (lambda: ledger.read([b"k"]), lambda: ledger.put(b"t", {})):
        with pytest.raises(LedgerError, match=r"is damaged.*move it"):
            call()
    ledger.close()
    assert ledger.path.read_bytes() == damaged
    ledger.path.rename(ledger.path.with_name("old"))
    assert ledger.add(b"s", {b"k": b"v"})


@linux_only
def test_a_deleted_folder_is_made_again(ledger):
    ledger.put(b"s", {})
    shutil.rmtree(ledger.path.parent)
    ledger.put(b"s", {b"k": b"v"})
    with closing(SqliteLedger(ledger.path)) as other:
        assert other.read([b"k"]) == {b"k": b"v"}


@contextmanager
def without_root():
    """Permissions do not bind root."""
    user = os.getuid()
    os.setresuid(user or NOBODY, user or NOBODY, user)
    try:
        yield
    finally:
        os.setresuid(user, user, user)


@linux_only
@pytest.mark.parametrize("target", [".", "ledger.db"])
def test_a_read_only_ledger_is_read_and_recovers(target):
    with (
        without_root(),
        tempfile.TemporaryDirectory() as folder,
        closing(SqliteLedger(Path(folder, "ledger.db"))) as ledger,
    ):
        ledger.put(b"s", {b"k": b"v"})
        ledger.close()
        Path(folder, target).chmod(0o500)
        with pytest.raises(LedgerError, match="read-only"):
            ledger.add(b"s", {b"new": b"v"})
        assert ledger.read([b"k", b"new"]) == {b"k": b"v"}
        Path(folder, target).chmod(0o700)
        assert ledger.add(b"s", {b"new": b"v"})


@linux_only
@pytest.mark.parametrize("is_open", [True, False])
def test_a_full_disk_stores_nothing_and_recovers(ledger, is_open):
    import resource

    records = {b"small": b"v", b"large": bytes(500_000)}
    ledger.put(b"s", {b"k": b"v"})
    if not is_open:
        ledger.close()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(LedgerError, match="full"):
            ledger.add(b"s", records)
        assert ledger.read([b"k", *records]) == {b"k": b"v"}
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ledger.add(b"s", records)


def test_a_scope_vanishes_whole_and_may_resume_during_pruning(ledger, clock, monkeypatch):
    records = {b"%d" % n: bytes(5000) for n in range(300)}
    ledger.put(b"old", records)
    clock.now = 1
    ledger.put(b"resumed", {b"r": b"v"})
    clock.now = 40 * DAY
    seen = []

    def traffic(_):
        seen.append(len(ledger.read(list(records))))
        ledger.put(b"resumed", {})

    monkeypatch.setattr("time.sleep", traffic)
    assert ledger.prune(DAY, 10**9) == 1
    assert len(seen) > 5
    assert set(seen) == {0}
    assert ledger.read([b"r"]) == {b"r": b"v"}
    assert ledger.path.stat().st_size < 100_000


def test_purge_leaves_no_text_while_a_proxy_runs(ledger):
    for n in range(50):
        ledger.put(b"s", {b"%d" % (n % 20): b"private words" * 30 * n})
    with closing(SqliteLedger(ledger.path)) as command:
        command.purge()
    assert not any(b"private" in path.read_bytes() for path in ledger.path.parent.iterdir())
    assert ledger.stats() == LedgerStats(scopes=0, bytes=0)
    assert ledger.add(b"s", {b"0": b"v"})
