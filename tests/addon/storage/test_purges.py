import json

import pytest

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.storage import purges
from pxcache_addon.storage.event_log import EventLog, read_events
from pxcache_addon.storage.purges import Purge
from pxcache_addon.storage.state import State
from pxcache_core.diagnostics.event import Event
from pxcache_core.store.interface import MemoryLedger
from pxcache_core.store.table import tenant_prefix

ALICE = Purge(tenant_prefix("alice"), 100.0)
EVENTS = [
    {"id": str(at), "time": at, "tenant": name, "kind": "turn", "host": "h"}
    for at in (1, 2, 3, 101)
    for name in ("alice", "alice2", "")
]
KEPT = [event for event in EVENTS if event["tenant"] != "alice" or event["time"] > ALICE.time]
LINES = "".join(f"{json.dumps(event)}\n" for event in EVENTS)


def logged(folder):
    return [{name: getattr(event, name) for name in EVENTS[0]} for event in read_events(folder)]


def test_every_purge_is_listed():
    ledger, made = MemoryLedger(), [Purge(tenant_prefix(f"t{number}"), number) for number in range(40)]
    for purge in made:
        purges.announce(ledger, purge)
    assert purges.announced(ledger) == made


def test_a_purge_reaches_rotated_and_compressed_files_and_spares_later_events(tmp_path):
    log = EventLog(tmp_path, max_bytes=150)
    for event in EVENTS:
        log.write(Event(**event))
    log.compact()
    assert list(tmp_path.glob("*.zst"))
    assert purges.apply_to_log(State(tmp_path), [ALICE]) == 3
    assert logged(tmp_path) == KEPT


@pytest.mark.parametrize(
    "saved",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        f'{LINES}{{"id": "torn", "tenant": "alice", "ti'.encode(),
    ],
    ids=["Notepad", "torn"],
)
def test_a_log_is_purged_however_it_was_saved(tmp_path, saved):
    (tmp_path / "events.jsonl").write_bytes(saved)
    assert purges.apply_to_log(State(tmp_path), [ALICE]) == 3
    assert [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()] == KEPT


@pytest.mark.parametrize(
    "saved",
    [LINES.encode("utf-16"), "\n".join(json.dumps(event, indent=2) for event in EVENTS).encode()],
    ids=["UTF-16", "indented"],
)
def test_a_log_whose_tenants_cannot_be_told_is_named_and_kept(tmp_path, saved):
    (tmp_path / "events.jsonl").write_bytes(saved)
    with pytest.raises(UnreadableFile, match=r"events\.jsonl, line \d: not a pxcache event on one line of UTF-8"):
        purges.apply_to_log(State(tmp_path), [ALICE])
    assert (tmp_path / "events.jsonl").read_bytes() == saved


def test_a_damaged_file_is_named_and_kept_and_the_others_are_purged(tmp_path):
    (tmp_path / "events.1.jsonl.zst").write_bytes(b"no zstd")
    for name in ("events.2.jsonl", "events.jsonl"):
        (tmp_path / name).write_text(LINES)
    with pytest.raises(UnreadableFile, match=r"events\.1\.jsonl\.zst"):
        purges.apply_to_log(State(tmp_path), [ALICE])
    (tmp_path / "events.1.jsonl.zst").unlink()
    assert logged(tmp_path) == KEPT * 2


def test_a_purge_reads_the_log_only_once(tmp_path):
    for erased in (3, 0):
        (tmp_path / "events.jsonl").write_text(LINES)
        assert purges.apply_to_log(State(tmp_path), [ALICE]) == erased
