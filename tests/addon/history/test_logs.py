"""Filling the history from event logs."""

import json
from contextlib import closing

import msgspec
import pytest

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.history import logs
from pxcache_addon.history.logs import LogFollower
from pxcache_addon.storage.event_log import EventLog
from pxcache_addon.storage.history import SqliteHistory as open_history
from tests.fakes.traffic import traffic

EVENTS = list(traffic(40))
LINES = [msgspec.json.encode(event) for event in EVENTS]


def stored(history):
    with history.reading() as view:
        return sorted(event.id for event in view.events(100))


def ids(events):
    return [event.id for event in events]


def test_each_line_is_parsed_once_through_rotation_compression_and_restarts(history, tmp_path, monkeypatch):
    parsed, parse = [], logs.event_on_line
    monkeypatch.setattr(logs, "event_on_line", lambda line: parsed.append(line.strip()) or parse(line))
    log, follower = EventLog(tmp_path, max_bytes=6000), LogFollower(history, tmp_path)
    for at, line in enumerate(LINES):
        log.append(line)
        if at % 7 == 0:
            log.compact()
            (follower if at % 2 else LogFollower(history, tmp_path)).catch_up()
    follower.catch_up()
    assert list(tmp_path.glob("*.zst"))
    assert (stored(history), parsed) == (ids(EVENTS), LINES)


def test_a_line_that_is_being_written_is_read_when_whole_and_a_torn_one_never(history, tmp_path):
    log, follower = EventLog(tmp_path), LogFollower(history, tmp_path)
    for end in (50, len(LINES[0]) + 50):
        log.path.write_bytes(b"\n".join(LINES)[:end])
        follower.catch_up()
    assert stored(history) == ids(EVENTS[:1])
    log.path.write_bytes(b"\n".join(LINES[:3])[:-50])
    assert follower.catch_up() == 1
    log.append(LINES[3])
    assert follower.catch_up() == 1
    assert stored(history) == ids([*EVENTS[:2], EVENTS[3]])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: "".join(json.dumps(json.loads(line), indent=2) for line in text.splitlines()).encode(),
        lambda text: text.replace(text.splitlines()[1], "").rstrip().encode(),
    ],
)
def test_a_log_that_an_editor_saved_is_read_again(history, tmp_path, saved):
    path = tmp_path / "events.jsonl"
    path.write_bytes(b"\n".join([*LINES[:3], b""]))
    LogFollower(history, tmp_path).catch_up()
    path.write_bytes(saved(b"\n".join([*LINES[:9], b""]).decode()))
    assert LogFollower(history, tmp_path).catch_up() == 6
    assert stored(history) == ids(EVENTS[:9])


def test_damage_is_named_each_time_and_hides_no_other_event(history, tmp_path):
    (tmp_path / "events.1.jsonl.zst").write_bytes(b"not zstd")
    (tmp_path / "events.jsonl").write_bytes(b"\n".join([LINES[0], b"[1]", LINES[1], b""]))
    for _ in range(2):
        with pytest.raises(UnreadableFile, match=r"events\.1\.jsonl\.zst"):
            LogFollower(history, tmp_path).catch_up()
    assert stored(history) == ids(EVENTS[:2])


@pytest.mark.parametrize("deleted", ["history.sqlite3*", "*"])
def test_a_follower_reads_rotated_files_again_after_a_deletion(tmp_path, deleted):
    def append(lines):
        for line in lines:
            log.append(line)
        log.compact()

    with closing(open_history(tmp_path)) as history:
        log, follower = EventLog(tmp_path, max_bytes=6000), LogFollower(history, tmp_path)
        append(LINES[:20])
        follower.catch_up()
        for path in tmp_path.glob(deleted):
            path.unlink()
        append(LINES[20:])
        follower.catch_up()
        assert stored(history) == ids(EVENTS[20:] if deleted == "*" else EVENTS)
