"""Faults of pxcache's own, caught so that no request hangs and no prompt text reaches a log."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pxcache_core.jsonio import Unreadable

T = TypeVar("T")


class Fault(Unreadable):
    """Its message says where, and leaves out the error's, which may quote a prompt."""


def contained(work: Callable[[], T]) -> T:
    """Raises only Unreadable."""
    try:
        return work()
    except Unreadable:
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        raise Fault(f"pxcache failed with {type(error).__name__} at {place}") from None
