"""Work that no request waits for: loading the vocabulary, pruning the ledger, and freeing ended flows."""

import asyncio
import contextlib
import gc

from pxcache_addon.proxy.audience import Report
from pxcache_addon.proxy.service import Service
from pxcache_addon.proxy.sweeper import Sweeper
from pxcache_core.ledger.store import LedgerError
from pxcache_core.tokens import vocabulary

_PRUNE_EVERY_S = 3600
_DAY_S = 86_400


class Housekeeping:
    name = "pxcache-housekeeping"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._sweeper = Sweeper()
        service.audience.in_a_lull.append(self._sweep)

    def running(self) -> None:
        self._task = self._task or asyncio.create_task(self._run())

    def done(self) -> None:
        if self._task:
            self._task.cancel()

    def _sweep(self, report: Report) -> None:
        own = len(report.exchange.job.request.body) if report.exchange else 0
        self._sweeper.note(report.flow, own + len(report.flow.request.raw_content or b""))

    async def _run(self) -> None:
        with contextlib.suppress(Exception):  # tokens are then estimated from characters
            await asyncio.to_thread(vocabulary)
        gc.freeze()  # the collector need not walk all that was loaded, in the middle of some request
        while True:
            config, ledger = self._service.config, self._service.state.ledger
            with contextlib.suppress(LedgerError):  # the next request meets the same fault, and warns
                await asyncio.to_thread(ledger.prune, config.ledger_days * _DAY_S, config.ledger_mb * 2**20)
            await asyncio.sleep(_PRUNE_EVERY_S)
