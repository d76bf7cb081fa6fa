"""The process that a BackgroundProxy starts."""

import json
import sys
from pathlib import Path

from pxcache_addon.launch import mitm

if __name__ == "__main__":
    sys.stdout = sys.stderr  # the real one is for messages to the parent
    port, defaults, settings = json.loads(sys.stdin.readline())
    quiet = [*defaults, "termlog_verbosity=error", "flow_detail=0"]
    mitm.run(Path(__file__).with_name("supervised.py"), port, quiet, settings)
