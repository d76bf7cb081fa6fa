"""Work that no request waits for: loading the vocabulary, pruning what is stored, and freeing ended flows."""

import asyncio
import gc
import sys
import time

from pxcache_addon.proxy.catching_up import CatchingUp
from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.faults import swallowed
from pxcache_addon.proxy.service import Service
from pxcache_addon.proxy.shared_store import SharedStore
from pxcache_addon.proxy.sweeper import Sweeper
from pxcache_core.costs.tokens import vocabulary

_SWITCH_S = 0.001  # a request changes threads several times, and waits this long each time for a busy one
_PRUNE_EVERY_S = 3600
_CHECK_EVERY_S = 1
_HEADROOM = 0.1  # of the ledger's limit: pruning frees this much, and runs again once this much has been written
_DAY_S = 86_400


class Housekeeping:
    name = "pxcache-housekeeping"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._sweeper = Sweeper()
        self.addons = [SharedStore(service), CatchingUp(service)]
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
            due = time.monotonic() + _PRUNE_EVERY_S
            while time.monotonic() < due:
                await asyncio.sleep(_CHECK_EVERY_S)
                if self._service.state.ledger.bytes_written > _HEADROOM * self._service.config.ledger_mb * 2**20:
                    await self._prune_ledger()

    async def _prune_ledger(self) -> None:
        config = self._service.config
        ledger = self._service.state.ledger
        ledger.bytes_written = 0
        max_bytes = int((1 - _HEADROOM) * config.ledger_mb * 2**20)
        with swallowed(Exception):  # the next request meets the same fault, and warns
            await asyncio.to_thread(ledger.prune, config.ledger_days * _DAY_S, max_bytes, self._warn_of_shortage)

    def _warn_of_shortage(self) -> None:
        self._service.console.warn_once(
            f"pxcache_ledger_mb={self._service.config.ledger_mb} does not hold one day's conversations; raise it. "
            "Those idle for over an hour may be forgotten, and those in use are kept even above the limit"
        )

    async def prune(self) -> None:
        config = self._service.config
        await self._prune_ledger()
        before = time.time() - config.history_days * _DAY_S if config.history_days else 0
        with swallowed(Exception):  # the recorder meets the same fault
            await asyncio.to_thread(self._service.history.prune, before, config.history_requests)
