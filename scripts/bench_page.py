"""Times the drawing of the live page, on a history that scripts/bench_history.py has filled.

    python scripts/bench_page.py FOLDER [--runs N]

Times are of the processor, with the file in the system's cache: the first run, and the median of all.
"""

import argparse
import statistics
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

from pxcache_addon.storage.folder import HISTORY_FILE
from pxcache_addon.storage.history import History, SqliteHistory
from pxcache_addon.web import view
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import Query
from pxcache_addon.web.recent_texts import RecentTexts
from pxcache_addon.web.viewer import LOCAL_USER, Viewer
from pxcache_core.store.interface import MemoryLedger
from pxcache_core.store.view import CachedLedger

_WEEK_S = 7 * 86_400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    if not (given.folder / HISTORY_FILE).exists():
        parser.error(f"{given.folder} holds no history; fill it with scripts/bench_history.py")
    with closing(SqliteHistory(given.folder)) as history:
        for name, (viewer, query) in _visits(history).items():
            prompts = Prompts(viewer, RecentTexts(), CachedLedger(MemoryLedger()))
            times = []
            for _ in range(given.runs):
                began = time.process_time()
                view.render(view.Scene(viewer, query, "balanced", 8080), history, prompts)
                times.append((time.process_time() - began) * 1e3)
            print(f"{name:40}{times[0]:8.0f} ms{statistics.median(times):8.0f} ms", flush=True)


def _visits(history: History) -> dict[str, tuple[Viewer, Query]]:
    with history.reading() as everything:
        total = everything.total()
        [dearest] = everything.misses(1)
    print(f"{total.requests:,} requests")
    queries = {
        "opening": Query(),
        "the last week": Query(since=datetime.fromtimestamp((total.last or 0) - _WEEK_S).isoformat()),
        "a common tag": Query(tag="feature=search"),
        "two tags": Query(tag="feature=search,customer=7"),
        "the dearest miss": Query(request=dearest.id),
        "the requests in no conversation": Query(conversation=""),
        "misses": Query(view="misses"),
        **{f"spending by {by}": Query(view="spending", by=by) for by in ("day", "conversation", "tag", "tenant")},
        "savings": Query(view="savings"),
    }
    return {name: (LOCAL_USER, query) for name, query in queries.items()} | {"a tenant": (Viewer("user0"), Query())}


if __name__ == "__main__":
    main()
