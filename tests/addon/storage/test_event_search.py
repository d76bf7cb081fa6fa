import os

import msgspec

from pxcache_addon.storage.event_log import EventLog
from pxcache_addon.storage.event_search import logged_layers
from pxcache_core.diagnostics.event import Event, LayerReport


def event(number):
    layer = LayerReport("messages", number, "user", "text", "dynamic", "ab", 1, 1)
    return Event(id=f"e{number}", time=1000.0 * number + 0.25, kind="turn", host="h", layers=[layer])


def test_an_event_is_found_in_whichever_file_holds_it(tmp_path):
    for number in range(1, 8):
        (tmp_path / f"events.{number}.jsonl").write_bytes(b'{"torn\n%b\n' % msgspec.json.encode(event(number)))
    log = EventLog(tmp_path)
    log.compact()
    log.append(msgspec.json.encode(event(8)))
    for path in tmp_path.glob("events.[0-9].*"):  # a file is compressed when the next is full
        changed = event(int(path.name.split(".")[1]) + (path.suffix == ".zst")).time + 1
        os.utime(path, (changed, changed))
    assert [logged_layers(tmp_path, event(number))[0].index for number in range(1, 9)] == list(range(1, 9))
    assert logged_layers(tmp_path, msgspec.structs.replace(event(3), time=3001.0)) == []
