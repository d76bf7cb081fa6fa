"""Rebuild the shipped table of waits from recorded traces: `python scripts/build_waits.py TRACES.json.gz`.

The file holds a list of traces. Each has `hands_over`, which says of every reply whether it left the move to a person,
and `waits`, the seconds from each request to the next.
"""

import gzip
import json
import sys
from pathlib import Path

from pxcache_core.costs.waits import WaitingFor, Waits

TABLE = Path(__file__).resolve().parents[1] / "core" / "pxcache_core" / "data" / "waits.toml"

_HEADER = """\
# How long {traces} Claude Code conversations waited from one request to the next, by who had the move.
# `resumed` counts the waits in each interval of `BOUNDS` in costs/waits.py. The rest of those `begun` never ended.
#
# Counted by scripts/build_waits.py from the anonymised traces in https://github.com/callanjfox/kv-cache-tester
# (commit 94f6046), each cut at its first compaction. Copyright 2024 Callan Fox, under the Apache License 2.0
# (https://www.apache.org/licenses/LICENSE-2.0).
"""


def main(source: Path) -> None:
    traces = json.loads(gzip.decompress(source.read_bytes()))
    counted = dict.fromkeys(WaitingFor, Waits())
    for trace in traces:
        for hands_over, wait in zip(trace["hands_over"], [*trace["waits"], None], strict=True):
            waiting_for = WaitingFor.PERSON if hands_over else WaitingFor.TOOL
            counted[waiting_for] = counted[waiting_for].with_begun()
            if wait is not None:
                counted[waiting_for] = counted[waiting_for].with_resumed(wait)
    sections = (
        f"\n[{waiting_for}]\nbegun = {waits.begun:.0f}\nresumed = {[round(count) for count in waits.resumed]}\n"
        for waiting_for, waits in counted.items()
    )
    TABLE.write_text(_HEADER.format(traces=len(traces)) + "".join(sections), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
