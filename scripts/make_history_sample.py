"""Make a small history on SQLite and on PostgreSQL, with the event log that it was filled from.

    python scripts/make_history_sample.py NEW_FOLDER

Run it once for each version of the history's format, with a new folder under tests/samples. The events are those of the
first sample, pruned and purged alike, so every sample must give the answers that are stored with the first.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1]))

from pxcache_addon.storage.event_log import LOG_NAME, EventLog
from pxcache_addon.storage.folder import HISTORY_FILE
from pxcache_addon.storage.opening import history_of, import_folder
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.diagnostics.event import EVENT_VERSION, Event
from tests.fakes.postgres import Postgres, find_programs
from tests.fakes.traffic import DAY, START

_FIRST_LOG = Path(__file__).parents[1] / "tests" / "samples" / "history-v1" / "events.jsonl.gz"


def main(folder: Path) -> None:
    os.environ["TZ"] = "UTC"
    time.tzset()
    with tempfile.TemporaryDirectory() as scratch, Postgres() as postgres:
        with closing(EventLog(Path(scratch))) as log:
            for line in gzip.decompress(_FIRST_LOG.read_bytes()).splitlines():
                event = msgspec.json.decode(line, type=Event)
                event.version = EVENT_VERSION
                log.write(event)
        url = postgres.new_database()
        _fill(State(scratch))
        _fill(State(scratch, StoreUrl.parse(url)))
        files = {name: Path(scratch, name).read_bytes() for name in (LOG_NAME, HISTORY_FILE)}
        files["postgres.sql"] = _dump(url)
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))


def _fill(state: State) -> None:
    with closing(history_of(state)) as history:
        sum(import_folder(history, state.folder, sys.exit))
        history.prune(START + DAY / 2, most_requests=1000)
        history.purge("gone")


def _dump(url: str) -> bytes:
    """Return a database as plain SQL statements, without comments or commands for psql."""
    command = [find_programs() / "pg_dump", "--no-owner", "--rows-per-insert=1000", url]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines(keepends=True)
    return b"".join(line for line in lines if line.strip() and not line.startswith((b"--", b"\\")))


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("usage: make_history_sample.py NEW_FOLDER (a released sample is never made again)")
    main(Path(sys.argv[1]))
