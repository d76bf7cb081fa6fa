import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.storage import event_log
from pxcache_addon.storage.event_log import EventLog, read_log, read_log_backwards

EVENTS = [{"n": n, "tool": "café", "parts": [{"a": 1}]} for n in range(3)]
LINES = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in EVENTS)


def assert_holds(folder, events):
    assert list(read_log(folder)) == events
    assert list(read_log_backwards(folder)) == events[::-1]


def test_no_log_has_no_events(tmp_path):
    assert_holds(tmp_path / "absent", [])


def fill(folder, numbers, **limits):
    """Log events of 1 kB, ten to a file, and return them once the rotated files are compacted."""
    log, events = (
        EventLog(folder, max_bytes=10_500, **limits),
        [{"id": f"e{n:03}", "text": "x" * 1000} for n in numbers],
    )
    for event in events:
        log.append(json.dumps(event).encode())
    log._compactor.shutdown()
    return events


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def test_all_but_the_newest_rotated_file_are_compressed(tmp_path):
    events = fill(tmp_path, range(35))
    assert names(tmp_path) == ["events.1.jsonl.zst", "events.2.jsonl.zst", "events.3.jsonl", "events.jsonl"]
    assert_holds(tmp_path, events)
    assert events[3] in read_log_backwards(tmp_path, b"e003")
    assert events[13] not in read_log_backwards(tmp_path, b"e003")
    assert os.name != "posix" or {path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == {0}


def test_history_is_kept_by_its_bytes_on_disk(tmp_path):
    events = fill(tmp_path, range(400), keep_bytes=12_000)
    kept = list(read_log(tmp_path))
    assert 100 < len(kept) < 400
    assert kept == events[-len(kept) :]
    assert sum(path.stat().st_size for path in tmp_path.glob("events.*.jsonl*")) <= 12_000


def test_what_a_line_repeats_from_far_back_costs_little(tmp_path):
    lines = [json.dumps({"text": random.Random(n).randbytes(100_000).hex()}) + "\n" for n in range(50)]
    (tmp_path / "events.1.jsonl").write_text("".join(lines * 3))
    (tmp_path / "events.2.jsonl").touch()
    EventLog(tmp_path).compact()
    assert (tmp_path / "events.1.jsonl.zst").stat().st_size < 1.2 * 50 * 100_000


def test_plain_files_of_an_earlier_release_are_read_while_they_are_compressed(tmp_path):
    for n in range(8, 12):
        (tmp_path / f"events.{n}.jsonl").write_text(f'{{"n":{n}}}\n{{"torn')
    forwards, backwards = read_log(tmp_path), read_log_backwards(tmp_path)
    first, last = next(forwards), next(backwards)
    EventLog(tmp_path).compact()
    assert len(list(tmp_path.glob("*.zst"))) == 3
    assert [first, *forwards] == [last, *backwards][::-1] == [{"n": n} for n in range(8, 12)]


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace", "pathlib.Path.unlink"])
def test_a_crash_during_compression_loses_and_repeats_nothing(tmp_path, step):
    for n in range(3):
        (tmp_path / f"events.{n}.jsonl").write_text(f'{{"n":{n}}}\n')
    program = f"""
import os, pathlib, sys
from pxcache_addon.storage.event_log import EventLog
{step} = lambda *_: os._exit(9)
EventLog(pathlib.Path(sys.argv[1])).compact()
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 9
    assert_holds(tmp_path, [{"n": n} for n in range(3)])
    EventLog(tmp_path).compact()
    assert names(tmp_path) == ["events.0.jsonl.zst", "events.1.jsonl.zst", "events.2.jsonl"]
    assert_holds(tmp_path, [{"n": n} for n in range(3)])


def test_appends_go_on_while_a_file_is_being_compressed(tmp_path, monkeypatch):
    begun, appended, waits = threading.Event(), threading.Event(), []
    monkeypatch.setattr(event_log, "_compress", lambda path: begun.set() or waits.append(appended.wait(20)) or path)
    log = EventLog(tmp_path, max_bytes=1)
    for n in range(6):
        log.append(b'{"n":%d}' % n)
        assert n < 2 or begun.wait(20)
    appended.set()
    log._compactor.shutdown()
    assert all(waits)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_compressed_file_is_named(tmp_path, damage):
    fill(tmp_path, range(25))
    path = tmp_path / "events.1.jsonl.zst"
    path.write_bytes(damage(path.read_bytes()))
    for reader in (read_log, read_log_backwards):
        with pytest.raises(UnreadableFile, match=r"events\.1\.jsonl\.zst: the zstd data"):
            list(reader(tmp_path))


def test_rotation_does_not_disturb_a_reader(tmp_path):
    log = EventLog(tmp_path, max_bytes=1)
    for n in range(3):
        log.append(b'{"n":%d}' % n)
    reader = read_log(tmp_path)
    first = next(reader)
    log.append(b'{"n":3}')
    assert [event["n"] for event in (first, *reader)][:3] == [0, 1, 2]


def test_lines_longer_than_a_block(tmp_path):
    events = [{"text": "x" * size} for size in (10, 200_000, 65_523, 10)]
    for event in events:
        EventLog(tmp_path).append(json.dumps(event).encode())
    assert_holds(tmp_path, events)


def test_a_line_torn_anywhere_is_skipped(tmp_path):
    line = '{"a":"é\\u00e9\\n","b":[true,-1.5e3,{}]}'.encode()
    for torn in [*(line[:cut] for cut in range(len(line))), line[:7] + b"\0" * 9]:
        (tmp_path / "events.jsonl").write_bytes(b'{"n":1}\n' + torn)
        assert_holds(tmp_path, [{"n": 1}])
        EventLog(tmp_path).append(b'{"n":2}')
        assert_holds(tmp_path, [{"n": 1}, {"n": 2}])


@pytest.mark.parametrize(
    "data",
    [
        *(LINES.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be")),
        LINES.replace("\n", "\r\n\r\n").encode(),
        "\n".join(json.dumps(event, indent=2) for event in EVENTS).encode(),
    ],
    ids=["mark", "utf-16", "utf-16-be", "crlf", "pretty"],
)
def test_a_log_saved_by_an_editor(tmp_path, data):
    (tmp_path / "events.jsonl").write_bytes(data)
    assert_holds(tmp_path, EVENTS)


@pytest.mark.parametrize("damage", ["oops", "[1]"])
def test_other_damage_is_named_once_it_is_reached(tmp_path, damage):
    (tmp_path / "events.jsonl").write_text(f'{{}}\n{damage}\n{{"n":1}}\n')
    backwards = read_log_backwards(tmp_path)
    assert next(backwards) == {"n": 1}
    for reader in (backwards, read_log(tmp_path)):
        with pytest.raises(UnreadableFile, match=r"events\.jsonl, line 2"):
            list(reader)


def test_processes_append_and_rotate_at_once(tmp_path):
    program = """
import pathlib, sys
from pxcache_addon.storage.event_log import EventLog
log = EventLog(pathlib.Path(sys.argv[1]), max_bytes=500)
for n in range(200):
    log.append(b'{"writer":%d,"n":%d}' % (int(sys.argv[2]), n))
"""
    writers = [subprocess.Popen([sys.executable, "-c", program, tmp_path, str(writer)]) for writer in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    events = list(read_log(tmp_path))
    for writer in range(3):
        assert [event["n"] for event in events if event["writer"] == writer] == list(range(200))


def test_a_long_line_that_another_writer_has_begun_is_not_taken_for_a_torn_one(tmp_path):
    line = json.dumps({"text": "x" * 30_000}).encode()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: EventLog(tmp_path).append(line), range(400)))
    assert (tmp_path / "events.jsonl").read_bytes().splitlines() == [line] * 400


def test_a_lock_that_is_never_released_is_a_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "_LOCK_WAIT_S", 0.01)
    with FileLock(tmp_path / "events.lock"), pytest.raises(TimeoutError):
        EventLog(tmp_path).append(b"{}")
    EventLog(tmp_path).append(b'{"n":1}')
    assert_holds(tmp_path, [{"n": 1}])


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_only_the_owner_has_access(tmp_path):
    folder = tmp_path / "state"
    EventLog(folder).append(b"{}")
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_failure_is_an_os_error(tmp_path):
    (tmp_path / "events.jsonl").mkdir()
    with pytest.raises(OSError, match=r"events\.jsonl"):
        EventLog(tmp_path).append(b"{}")
