"""The accounting of replies, and which of it a request waits for."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import takewhile

from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.faults import contained
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.parsing import Parsed
from pxcache_core.prompt.jsonio import Unreadable

_QUICK_BYTES = 2**20  # the time to book a reply grows with its request


class Booking:
    """Makes and logs one event, once, on whichever thread needs it first. So no request queues behind another's."""

    def __init__(self, work: Callable[[], Report], exchange: Exchange | None) -> None:
        self.report: Future[Report] = Future()
        self._work, self._exchange = work, exchange
        self._lock = threading.Lock()

    def run(self) -> None:
        with self._lock:
            if not self.report.done():
                try:
                    self.report.set_result(contained(self._work))
                except Unreadable as fault:
                    self.report.set_exception(fault)

    def run_after(self, earlier: Iterable["Booking"]) -> None:
        """Run once those of `earlier` that are running and may explain this one's miss have ended.

        A one-shot request is compared with the recent ones under its credential, and so are its predicted hits.
        """
        for other in earlier:
            if self._opener and other._opener == self._opener:
                with other._lock:
                    pass
        self.run()

    @property
    def _opener(self) -> tuple[str, str] | None:
        """Return the tenant and credential of a request without a parent, and None for any other."""
        if self._exchange is None or self._exchange.match.parent:
            return None
        return self._exchange.request.tenant, self._exchange.request.credential

    def may_precede(self, parsed: Parsed) -> bool:
        """Return whether a request may continue this one: it holds its last block, or opens alike under one key."""
        earlier, request = self._exchange, parsed.request
        if earlier is None or earlier.request.tenant != request.tenant:
            return False
        own = earlier.checkpoint.parsed
        if parsed.chain and (own.chain or earlier.match.chain).tip in reversed(parsed.chain.keys.values()):
            return True
        if parsed.chain is None or own.chain is None:  # a delta does not show how it opened
            return earlier.request.credential == request.credential and earlier.wire is parsed.route.wire
        return earlier.request.credential == request.credential and _opening(own) == _opening(parsed)

    def informs(self, parsed: Parsed) -> bool:
        """Return whether another conversation's markers may depend on this one, and it is small enough to wait for."""
        earlier, request = self._exchange, parsed.request
        if not (earlier and earlier.recurrence) or len(earlier.request.body) > _QUICK_BYTES:
            return False
        return self._opener == (request.tenant, request.credential) and earlier.recurrence.informs(parsed.prompt)


def _opening(parsed: Parsed) -> list[bytes]:
    """Return the digests of the messages ahead of the first reply."""
    return [block.digest for block in takewhile(lambda block: not block.turn, parsed.prompt.blocks) if not block.static]
