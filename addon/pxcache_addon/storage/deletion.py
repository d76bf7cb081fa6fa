"""Warns that a file of the state folder went away while pxcache was using it."""

import logging
import time
from pathlib import Path

from pxcache_core.prompt.lru import Lru

_QUIET_S = 60

_logger = logging.getLogger("pxcache")
_warned: Lru[Path, float] = Lru(16)


def warn_of_deletion(name: str, path: Path, loss: str) -> None:
    """Log a warning, unless one for this path has just been logged: each connection to a file notices on its own."""
    last = _warned.get(path)
    if last is None or time.monotonic() - last > _QUIET_S:
        _warned.put(path, time.monotonic())
        _logger.warning("pxcache warning: The %s %s was deleted or replaced while in use. %s", name, path, loss)
