"""Work that no request waits for: loading the vocabulary, pruning what is stored, and freeing ended flows."""

import asyncio
import gc
import sys
import time

from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.faults import swallowed
from pxcache_addon.proxy.service import Service
from pxcache_addon.proxy.shared_store import SharedStore
from pxcache_addon.proxy.sweeper import Sweeper
from pxcache_core.costs.tokens import vocabulary

_SWITCH_S = 0.001  # a request changes threads several times, and waits this long each time for a busy one
_PRUNE_EVERY_S = 3600
_DAY_S = 86_400


class Housekeeping:
    name = "pxcache-housekeeping"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._sweeper = Sweeper()
        self.addons = [SharedStore(service)]
        service.events.deferred.append(self._sweep)

    def running(self) -> None:
        sys.setswitchinterval(_SWITCH_S)
        self._service.recorder.start()
        self._task = self._task or asyncio.create_task(self._run())

    def done(self) -> None:
        if self._task:
            self._task.cancel()

    def _sweep(self, report: Report) -> None:
        own = len(report.exchange.request.body) if report.exchange else 0
        self._sweeper.note(report.flow, own + len(report.flow.request.raw_content or b""))

    async def _run(self) -> None:
        with swallowed(Exception):  # tokens are then estimated from characters
            await asyncio.to_thread(vocabulary)
        gc.freeze()  # the collector need not walk all that was loaded, in the middle of some request
        while True:
            await self.prune()
            await asyncio.sleep(_PRUNE_EVERY_S)

    async def prune(self) -> None:
        config, ledger = self._service.config, self._service.state.ledger
        with swallowed(Exception):  # the next request meets the same fault, and warns
            await asyncio.to_thread(ledger.prune, config.ledger_days * _DAY_S, config.ledger_mb * 2**20)
        before = time.time() - config.history_days * _DAY_S if config.history_days else 0
        with swallowed(Exception):  # the recorder meets the same fault
            await asyncio.to_thread(self._service.history.prune, before, config.history_requests)
