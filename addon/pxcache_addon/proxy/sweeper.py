"""Frees the bodies of ended flows.

mitmproxy leaves each flow in a reference cycle. Python's collector goes by the number of objects, not their size, so
with many clients at once it would let hundreds of megabytes wait.
"""

import ctypes
import gc
import sys
from weakref import WeakKeyDictionary

from mitmproxy.flow import Flow

_SLACK_BYTES = 8 * 2**20
_GROWTH = 1.25  # where flows are kept on purpose, as in mitmweb, collections become ever rarer


class Sweeper:
    def __init__(self, slack: int = _SLACK_BYTES) -> None:
        self._slack = self._allowed = slack
        self._sizes: WeakKeyDictionary[Flow, int] = WeakKeyDictionary()
        self._unchecked = 0

    def note(self, flow: Flow, size: int) -> None:
        """`flow` has ended, and holds about `size` bytes."""
        self._sizes[flow] = size
        self._unchecked += size
        if self._unchecked < self._slack:
            return
        self._unchecked = 0
        if self._held() > self._allowed:
            gc.collect(1)  # quick, and enough unless requests overlap
        if self._held() > self._allowed:
            gc.collect()
            _give_back()
            self._allowed = round(_GROWTH * self._held()) + self._slack

    def _held(self) -> int:
        return sum(self._sizes.values())


def _give_back() -> None:
    """glibc keeps the holes that bodies leave between longer-lived objects, unless asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
