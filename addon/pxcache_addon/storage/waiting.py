"""Bounds the time that requests wait for the ledger."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from pxcache_core.store.interface import LedgerError

STORE_WAIT_S = 3.0

_PROBE_EVERY_S = 0.2
_HANDOVER_S = 1.0  # for another proxy to store a reply; it never will if it was killed
_FIRST_PAUSE_S = 0.002


@dataclass
class _Budget:
    seconds: float


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """Limit the time that all of the block's calls to the store take together."""
    token = _budget.set(_Budget(seconds))
    try:
        yield
    finally:
        _budget.reset(token)


def may_wait() -> bool:
    """Return False inside `waiting_at_most(0)`, as on the event loop."""
    budget = _budget.get()
    return budget is None or budget.seconds > 0


@contextmanager
def time_for_call() -> Iterator[float]:
    """Yield the seconds that one call may take, and charge what it took to the enclosing `waiting_at_most`."""
    budget = _budget.get() or _Budget(STORE_WAIT_S)
    start = time.monotonic()
    try:
        yield budget.seconds
    finally:
        budget.seconds -= time.monotonic() - start


class CircuitBreaker:
    """Remembers that a store did not answer, so that later calls fail at once, until a background probe works."""

    def __init__(self, probe: Callable[[], object]) -> None:
        self.fault: str | None = None
        self._probe = probe
        self._lock = threading.Lock()

    def trip(self, fault: str) -> None:
        with self._lock:
            if not self.fault:
                self.fault = fault
                threading.Thread(target=self._probe_until_it_works, name="pxcache-store-probe", daemon=True).start()

    def reset(self) -> None:
        self.fault = None

    def _probe_until_it_works(self) -> None:
        while self.fault:
            try:
                self._probe()
            except LedgerError:
                time.sleep(_PROBE_EVERY_S)
            else:
                self.reset()
                return


def wait_until(condition: Callable[[], bool], seconds: float = _HANDOVER_S) -> bool:
    """Try a condition at growing intervals, and return whether it came true in time."""
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE_S
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        if condition():
            return True
        pause = min(pause * 1.5, _PROBE_EVERY_S)
    return False
