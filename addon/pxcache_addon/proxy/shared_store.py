"""What a proxy does only when it shares a PostgreSQL store with others."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from mitmproxy import ctx

from pxcache_addon.proxy.service import Service
from pxcache_addon.storage.store_url import concealed
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.rewrite import Fallback
from pxcache_core.store.ledger import LedgerError

_RETURN_S = 20  # how long a request that was refused for lack of its forms waits for the store
_CHECK_EVERY_S = 0.2


class SharedStore:
    name = "pxcache-shared-store"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._is_running = False

    def running(self) -> None:
        self._is_running = True
        self.configure(["pxcache_store"])

    def configure(self, updated: Collection[str]) -> None:
        if not (self._is_running and "pxcache_store" in updated):
            return
        if (url := ctx.options.pxcache_store) != (harmless := concealed(url)):
            ctx.options.update(pxcache_store=harmless)  # mitmweb and mitmproxy show every option
        self.done()
        self._task = asyncio.create_task(self._run()) if self._service.state.store else None

    def done(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        """Connect ahead of the first request."""
        try:
            await asyncio.to_thread(self._service.state.ledger.read, [])
        except LedgerError as error:
            self._service.console.warn_once(f"{error} Until it can be used, new blocks go as they came.")


def lacks_forms(service: Service, exchange: Exchange) -> bool:
    """Return whether bound thinking went out without the forms that it is bound to, because the store was away."""
    is_unknown = exchange.fallback is Fallback.LEDGER and exchange.turn is None
    return bool(service.state.store and is_unknown and exchange.context.frozen)


async def with_stored_forms(service: Service, refused: Exchange) -> Exchange | None:
    """Wait for the store, and return the request under its forms; None if it stays away, or they change nothing."""
    deadline = time.monotonic() + _RETURN_S
    while time.monotonic() < deadline:
        again = await service.rewrite(partial(_unless_away, service, refused))
        if again and not lacks_forms(service, again):
            return again if again.body != refused.body else None
        await asyncio.sleep(_CHECK_EVERY_S)
    return None


def _unless_away(service: Service, refused: Exchange) -> Exchange | None:
    try:
        service.state.ledger.read([])
    except LedgerError:
        return None
    return service.prepare(replace(refused.request, at=time.time()))
