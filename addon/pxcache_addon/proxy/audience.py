"""Who hears of an event once it is in the log: the console, the page and the other parts of the addon."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from mitmproxy import http

from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.faults import contained
from pxcache_core.diagnose.event import Event
from pxcache_core.diagnose.examiner import Findings
from pxcache_core.jsonio import Unreadable
from pxcache_core.pipeline.prepare import Exchange

_LULL_S = 0.02


@dataclass(frozen=True)
class Report:
    """An event, with what is known of its request. A skipped request or an errand has only the event."""

    event: Event
    flow: http.HTTPFlow
    exchange: Exchange | None = None
    findings: Findings | None = None


Listener = Callable[[Report], None]


class Audience:
    """An agent may follow a reply with a request at once, so those who can wait hear when that has left."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.at_once: list[Listener] = []
        self.in_a_lull: list[Listener] = [lambda report: console.show(report.event)]
        self._waiting: deque[Report] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._is_closing = False

    def announce(self, report: Report) -> None:
        self._tell(self.at_once, report)
        self._waiting.append(report)
        if self._is_closing:
            self.catch_up()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LULL_S, self.catch_up)

    def close(self) -> None:
        """The event loop may not last until the next lull."""
        self._is_closing = True
        self.catch_up()

    def catch_up(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._waiting:
            self._tell(self.in_a_lull, self._waiting.popleft())

    def _tell(self, listeners: Iterable[Listener], report: Report) -> None:
        for listener in listeners:
            try:
                contained(partial(listener, report))
            except Unreadable as fault:
                self._console.warn_once(str(fault))
