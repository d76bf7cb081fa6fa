import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest
from filelock import FileLock

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.storage.event_log import EventLog, log_files, read_events
from pxcache_core.diagnostics.event import Event, LayerReport
from pxcache_core.diagnostics.layer_sharing import whole_layers


def event(number, **fields):
    return Event(id=str(number), time=1, kind="turn", host="h", **fields)


def line(number):
    return msgspec.json.encode(event(number))


def numbers_in(folder):
    return [int(event.id) for event in read_events(folder)]


def test_no_log_has_no_events(tmp_path):
    assert numbers_in(tmp_path / "absent") == []


def fill(folder, count, **limits):
    """Log events of 1 kB, ten to a file, and wait until the rotated files are compacted."""
    with closing(EventLog(folder, max_bytes=10_000, **limits)) as log:
        for number in range(count):
            log.write(event(number, error="x" * (1000 - len(line(number)))))


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def turn(number):
    layers = [LayerReport("messages", at, "user", "text", "history", "0" * 64, 1, 1) for at in range(number + 1)]
    return Event(id=str(number), time=1, kind="turn", host="h", conversation="talk", layers=layers)


def test_each_file_holds_all_the_layers_of_its_events_whoever_rotates_it(tmp_path):
    with closing(EventLog(tmp_path, max_bytes=20_000)) as log, closing(EventLog(tmp_path, max_bytes=1)) as other:
        for number in range(40):
            log.write(turn(number))
            if number == 20:
                other.write(turn(99))
    files = [[msgspec.json.decode(text, type=Event) for text in file.lines()] for file in log_files(tmp_path)]
    assert len(files) > 3
    assert sum(event.base is not None for events in files for event in events) > 30
    for events in files:
        by_id = {event.id: event for event in events}
        assert all(whole_layers(event, by_id.get) == turn(int(event.id)).layers for event in events)


def test_no_event_builds_on_one_from_more_than_an_hour_before(tmp_path):
    log = EventLog(tmp_path)
    minutes = [0, 30, 59, 61, 100, 9000]
    logged = [log.write(msgspec.structs.replace(turn(at), time=60 * minute)) for at, minute in enumerate(minutes)]
    assert [each.base and each.base.event for each in logged] == [None, "0", "1", None, "3", None]


def test_no_event_builds_on_one_that_was_not_logged(tmp_path):
    log = EventLog(tmp_path)
    log.write(turn(0))
    with FileLock(tmp_path / "events.lock"), pytest.raises(TimeoutError):
        log.write(turn(1))
    log.write(turn(2))
    assert list(read_events(tmp_path)) == [turn(0), turn(2)]


def test_all_but_the_newest_rotated_file_are_compressed(tmp_path):
    fill(tmp_path, 35)
    assert names(tmp_path) == ["events.1.jsonl.zst", "events.2.jsonl.zst", "events.3.jsonl", "events.jsonl"]
    assert numbers_in(tmp_path) == list(range(35))
    assert os.name != "posix" or {path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == {0}


def test_history_is_kept_by_its_bytes_on_disk(tmp_path):
    fill(tmp_path, 400, keep_bytes=20_000)
    kept = numbers_in(tmp_path)
    assert 100 < len(kept) < 400
    assert kept == list(range(400 - len(kept), 400))
    assert sum(path.stat().st_size for path in tmp_path.glob("events.*.jsonl*")) <= 20_000


def test_plain_files_of_an_earlier_release_are_read_while_they_are_compressed(tmp_path):
    for number in range(8, 12):
        (tmp_path / f"events.{number}.jsonl").write_bytes(line(number) + b'\n{"torn')
    reader = read_events(tmp_path)
    first = next(reader)
    EventLog(tmp_path).compact()
    assert len(list(tmp_path.glob("*.zst"))) == 3
    assert [event.id for event in (first, *reader)] == ["8", "9", "10", "11"]


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace", "pathlib.Path.unlink"])
def test_a_crash_during_compression_loses_and_repeats_nothing(tmp_path, step):
    for number in range(3):
        (tmp_path / f"events.{number}.jsonl").write_bytes(line(number))
    program = f"""
import os, pathlib, sys
from pxcache_addon.storage.event_log import EventLog
{step} = lambda *_: os._exit(9)
EventLog(pathlib.Path(sys.argv[1])).compact()
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 9
    assert numbers_in(tmp_path) == [0, 1, 2]
    EventLog(tmp_path).compact()
    assert names(tmp_path) == ["events.0.jsonl.zst", "events.1.jsonl.zst", "events.2.jsonl"]
    assert numbers_in(tmp_path) == [0, 1, 2]


def test_appends_go_on_while_a_file_is_being_compressed(tmp_path, monkeypatch):
    begun = threading.Event()
    appended = threading.Event()
    waits = []

    def stalled_fsync(_):
        begun.set()
        waits.append(appended.wait(20))

    monkeypatch.setattr(os, "fsync", stalled_fsync)
    with closing(EventLog(tmp_path, max_bytes=1)) as log:
        for number in range(6):
            log.write(event(number))
            assert number < 2 or begun.wait(20)
        appended.set()
    assert all(waits)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_compressed_file_is_named(tmp_path, damage):
    fill(tmp_path, 25)
    path = tmp_path / "events.1.jsonl.zst"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UnreadableFile, match=r"events\.1\.jsonl\.zst: the zstd data"):
        numbers_in(tmp_path)


def test_rotation_does_not_disturb_a_reader(tmp_path):
    log = EventLog(tmp_path, max_bytes=1)
    for number in range(3):
        log.write(event(number))
    reader = read_events(tmp_path)
    first = next(reader)
    log.write(event(3))
    assert [event.id for event in (first, *reader)][:3] == ["0", "1", "2"]


def test_a_line_torn_anywhere_is_skipped(tmp_path):
    whole = '{"id":"9","time":1,"kind":"turn","host":"é\\u00e9\\n","b":[true,-1.5e3,{}]}'.encode()
    for torn in [*(whole[:cut] for cut in range(len(whole))), whole[:7] + b"\0" * 9]:
        (tmp_path / "events.jsonl").write_bytes(line(1) + b"\n" + torn)
        assert numbers_in(tmp_path) == [1]
        EventLog(tmp_path).write(event(2))
        assert numbers_in(tmp_path) == [1, 2]
        assert EventLog(tmp_path).erase(lambda *_: True) == 2  # which any other bad line would stop


def test_processes_append_and_rotate_at_once(tmp_path):
    program = """
import pathlib, sys
from pxcache_addon.storage.event_log import EventLog
from pxcache_core.diagnostics.event import Event
log = EventLog(pathlib.Path(sys.argv[1]), max_bytes=30_000)
for n in range(200):
    log.write(Event(id=str(n), time=1, kind="turn", host=sys.argv[2]))
"""
    writers = [subprocess.Popen([sys.executable, "-c", program, tmp_path, str(writer)]) for writer in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    events = list(read_events(tmp_path))
    for writer in "012":
        assert [int(event.id) for event in events if event.host == writer] == list(range(200))


def test_a_long_line_that_another_writer_has_begun_is_not_taken_for_a_torn_one(tmp_path):
    long = event(0, error="x" * 30_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: EventLog(tmp_path).write(long), range(400)))
    assert (tmp_path / "events.jsonl").read_bytes().splitlines() == [msgspec.json.encode(long)] * 400


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_only_the_owner_has_access(tmp_path):
    folder = tmp_path / "state"
    EventLog(folder).write(event(0))
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_failure_is_an_os_error(tmp_path):
    (tmp_path / "events.jsonl").mkdir()
    with pytest.raises(OSError, match=r"events\.jsonl"):
        EventLog(tmp_path).write(event(0))
