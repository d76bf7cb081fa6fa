"""Stores the writes that waited during an outage of the ledger, and warns of any that are lost."""

import asyncio
import time
from contextlib import suppress

from pxcache_addon.proxy.service import Service
from pxcache_addon.reporting.summary import counted, moment
from pxcache_addon.storage.waiting import STORE_WAIT_S, waiting_at_most
from pxcache_core.ledger.interface import LedgerError
from pxcache_core.ledger.view import CachedLedger

_TRY_EVERY_S = 0.5
_LAST_TRY_S = 10
_CONSEQUENCE = "After a restart or at another proxy, their conversations may lose their cache and any bound thinking"


class CatchingUp:
    """Does not wait for the next request, since the proxy may stop first, or the conversation go on at another."""

    name = "pxcache-catching-up"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._is_losing = False

    def running(self) -> None:
        self._task = self._task or asyncio.create_task(self._run())

    def done(self) -> None:
        if self._task:
            self._task.cancel()
            self._try_last(self._service.engine.ledger)
            self._service.state.ledger.close()

    async def _run(self) -> None:
        while True:
            cached = self._service.engine.ledger
            await asyncio.sleep(_TRY_EVERY_S)
            if cached.owed:
                with suppress(LedgerError):
                    await asyncio.to_thread(repay_some, cached)
            self._report_overflow(cached)
            if cached is not self._service.engine.ledger:  # an option has named another ledger
                await asyncio.to_thread(self._try_last, cached)

    def _report_overflow(self, cached: CachedLedger) -> None:
        """Warn when writes begin to be lost, and again with their number when the outage is over."""
        backlog = cached.owed
        if backlog.lost and not self._is_losing:
            self._is_losing = True
            self._service.console.warn_once(
                f"the ledger is away, and since {moment(time.time())} there is no memory for more of its writes. "
                f"{_CONSEQUENCE}"
            )
        if backlog.lost and not backlog:
            self._warn_of_loss(backlog.lost)
            self._is_losing = False
            backlog.lost = 0

    def _try_last(self, cached: CachedLedger) -> None:
        with suppress(LedgerError), waiting_at_most(_LAST_TRY_S):
            cached.repay()
        if lost := len(cached.owed) + cached.owed.lost:
            self._warn_of_loss(lost)

    def _warn_of_loss(self, writes: int) -> None:
        self._service.console.warn_once(
            f"{counted(writes, 'write')} before {moment(time.time())} did not reach the ledger. {_CONSEQUENCE}"
        )


@waiting_at_most(STORE_WAIT_S)
def repay_some(cached: CachedLedger) -> None:
    """Store as much of what is owed as one request would, since every request's write waits for this."""
    cached.repay()
