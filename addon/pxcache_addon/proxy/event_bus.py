"""Passes each logged event to the console, the page and the other parts of the addon."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from mitmproxy import http

from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.faults import contained
from pxcache_core.diagnostics.diagnoser import Diagnosis
from pxcache_core.diagnostics.event import Event
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.jsonio import Unreadable

_LULL_S = 0.02


@dataclass(frozen=True)
class Report:
    """An event, with what is known of its request. A skipped or synthetic request has only the event."""

    event: Event
    flow: http.HTTPFlow
    exchange: Exchange | None = None
    diagnosis: Diagnosis | None = None
    problem: str = ""  # in logging it


Listener = Callable[[Report], None]


class EventBus:
    """Dispatches events. Deferred listeners run once the next request is sent, or after 20 ms."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.immediate: list[Listener] = []
        self.deferred: list[Listener] = [lambda report: console.show(report.event)]
        self._waiting: deque[Report] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._is_closing = False

    def announce(self, report: Report) -> None:
        self._tell(self.immediate, report)
        self._waiting.append(report)
        if self._is_closing:
            self.catch_up()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LULL_S, self.catch_up)

    def close(self) -> None:
        """Dispatch all events at once from now on, since the event loop is about to stop."""
        self._is_closing = True
        self.catch_up()

    def catch_up(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._waiting:
            self._tell(self.deferred, self._waiting.popleft())

    def _tell(self, listeners: Iterable[Listener], report: Report) -> None:
        for listener in listeners:
            try:
                contained(partial(listener, report))
            except Unreadable as fault:
                self._console.warn_once(str(fault))
