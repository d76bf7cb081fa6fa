"""Frees the bodies of ended flows, at a moment when no request waits.

mitmproxy leaves each flow in a reference cycle. Python's collector goes by the number of objects, not their size, so
with many clients at once it would let hundreds of megabytes wait. It would also stop whichever request happens to
allocate one object too many. So its own threshold is raised, and the thread that makes reports runs it instead.
"""

import ctypes
import gc
import sys
from weakref import WeakKeyDictionary

from mitmproxy.flow import Flow

from pxcache_addon.proxy.reports import Report

_SLACK_BYTES = 8 * 2**20
_FLOW_BYTES = 2**15  # besides its bodies
_GROWTH = 1.25  # where flows are kept on purpose, as in mitmweb, collections become ever rarer
_AUTOMATIC_THRESHOLD = 50_000  # new objects; ordinary LLM traffic is swept before it has made so many


def take_over_collection() -> None:
    """Make automatic collections rare, and spare them all that was loaded at the start."""
    gc.freeze()
    gc.set_threshold(_AUTOMATIC_THRESHOLD)


class Sweeper:
    """Collects garbage whenever the ended flows in memory outweigh `slack` bytes."""

    def __init__(self, slack: int = _SLACK_BYTES) -> None:
        self._slack = slack
        self._allowed = slack
        self._sizes: WeakKeyDictionary[Flow, int] = WeakKeyDictionary()
        self._unchecked = 0

    def on_report(self, report: Report) -> None:
        size = _FLOW_BYTES + len(report.flow.request.raw_content or b"")
        if report.flow.response:
            size += len(report.flow.response.raw_content or b"")
        self.note(report.flow, size)

    def note(self, flow: Flow, size: int) -> None:
        """Learn that a flow has ended, and that it holds about `size` bytes."""
        self._sizes[flow] = size
        self._unchecked += size
        if self._unchecked < self._slack:
            return
        self._unchecked = 0
        gc.collect(1)  # quick, and enough unless requests overlap
        if self._held() > self._allowed:
            gc.collect()
            _return_free_memory()
            self._allowed = round(_GROWTH * self._held()) + self._slack

    def _held(self) -> int:
        return sum(self._sizes.values())


def _return_free_memory() -> None:
    """Have glibc release the holes that bodies leave between longer-lived objects, which it otherwise keeps."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(ctypes.c_size_t(0))
