"""Keeps the history up to date with the event log, on a thread for which no request waits."""

import threading
import time
from collections import deque
from pathlib import Path

from msgspec import structs

from pxcache_addon.history.logs import LogFollower
from pxcache_addon.history.store import History, HistoryError
from pxcache_addon.proxy import faults
from pxcache_addon.storage.waiting import wait_until
from pxcache_addon.workspace.files import UnreadableFile
from pxcache_core.diagnostics.event import Event

_GATHERING_S = 0.25  # events are stored together, and after the request that follows their reply has left
_RETRY_S = 2.0
_LONGEST_WAIT_S = 2.0  # for the page and for stopping; the next start reads what is left
_MOST_UNLOGGED = 10_000


class Recorder:
    """The log is its queue, so an event that meets a fault of the history is stored once that has ended."""

    def __init__(self, history: History, folder: Path) -> None:
        self.history = history
        self.problem = ""  # of the last try
        self.is_importing = False  # it is more than one batch behind
        self._has_noted = False
        self._follower = LogFollower(history, folder)
        self._unlogged: deque[Event] = deque(maxlen=_MOST_UNLOGGED)
        self._is_behind, self._is_closing = threading.Event(), threading.Event()
        self._storing = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="pxcache-history", daemon=True)

    def start(self) -> None:
        """Read the logs that are there, and follow them from then on."""
        if self._thread.ident is None:
            self._is_behind.set()
            self._thread.start()

    def note(self, unlogged: Event | None = None) -> None:
        """Learn that an event has been logged, or take one that could not be."""
        if unlogged:
            self._unlogged.append(structs.replace(unlogged, layers=[]))
        self._has_noted = True
        self._is_behind.set()

    def flush(self) -> None:
        """Store the noted events now, unless that takes long."""
        if not (self.is_importing or self.problem):
            self._catch_up(_LONGEST_WAIT_S)

    def until_stored(self, seconds: float) -> bool:
        """Wait for the noted events to be stored, through any fault, and return whether they were in time."""
        return not self._has_noted or wait_until(self._is_up_to_date, seconds)

    def close(self) -> None:
        self._is_closing.set()
        self._is_behind.set()
        if self._thread.is_alive():
            self._thread.join(_LONGEST_WAIT_S)

    def _is_up_to_date(self) -> bool:
        if not self._storing.acquire(blocking=False):
            return False
        try:
            return not self._is_behind.is_set()
        finally:
            self._storing.release()

    def _run(self) -> None:
        while not self._is_closing.is_set():
            self._is_behind.wait()
            self._is_closing.wait(_RETRY_S if self.problem else _GATHERING_S)
            self._catch_up(threading.TIMEOUT_MAX)
        self._catch_up(_LONGEST_WAIT_S)  # for what came during the last round
        self.history.close()

    def _catch_up(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if not self._storing.acquire(timeout=seconds):
            return
        try:
            if self._is_behind.is_set():
                self._is_behind.clear()
                self._store(deadline)
                self.problem = ""
        except HistoryError as error:
            self.problem = f"{error} Until it can be used, events are only logged."
            self._is_behind.set()
        except UnreadableFile as error:
            self.problem = f"{error}; the history lacks what cannot be read there"
        except Exception as error:
            self.problem = f"{faults.note(error)}, so the history is not up to date"
        finally:
            self.is_importing = False
            self._storing.release()

    def _store(self, deadline: float) -> None:
        held = self._unlogged.copy()
        self.history.add(held)
        for _ in held:
            self._unlogged.popleft()
        for done, _ in enumerate(self._follower.batches()):
            self.is_importing = done > 0
            if time.monotonic() > deadline:
                self._is_behind.set()
                return
