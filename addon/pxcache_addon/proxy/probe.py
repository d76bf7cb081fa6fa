"""The provider's own count of the client's request, fetched while the real request is being answered."""

import asyncio
from contextlib import suppress

from mitmproxy import http

from pxcache_addon.proxy import outbound
from pxcache_addon.proxy.faults import swallowed
from pxcache_addon.proxy.service import Service
from pxcache_core.diagnostics.billing import Counted
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.probes import counted_tokens, probes
from pxcache_core.pipeline.synthetic import SyntheticRequest
from pxcache_core.prompt.jsonio import Unreadable

_GRACE_S = 2  # after the reply has ended


class Probe:
    def __init__(self, service: Service, flow: http.HTTPFlow, exchange: Exchange) -> None:
        self.counted: Counted | None = None
        self._counting = asyncio.create_task(self._run(service, outbound.like(flow), exchange))

    async def finish(self) -> None:
        """Give the count a little longer, and then give up on it."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._counting, _GRACE_S)

    async def _run(self, service: Service, flow: http.HTTPFlow, exchange: Exchange) -> None:
        with swallowed(Exception):
            try:
                self.counted = await _counted(service, flow, exchange)
            except Unreadable as reason:
                exchange.warnings.append(f"pxcache_probe left the estimate in place: {reason}")


async def _counted(service: Service, flow: http.HTTPFlow, exchange: Exchange) -> Counted | None:
    if (requests := await service.account(lambda: probes(exchange))) is None:
        return None
    whole, cacheable, sent = await asyncio.gather(*(_count(flow, request) for request in requests))
    return Counted(whole, cacheable or whole, sent or None)


async def _count(flow: http.HTTPFlow, request: SyntheticRequest | None) -> int:
    """Return the provider's count, or 0 for no request. Raises Unreadable with the reason for none."""
    if request is None:
        return 0
    answer = await outbound.run_synthetic(flow, request)
    if answer.status is None or not answer.is_whole:
        raise Unreadable("the provider did not answer the token count")
    if answer.status != 200 or not (count := counted_tokens(await asyncio.to_thread(answer.decoded))):
        raise Unreadable(f"the provider answered with status {answer.status} and no token count")
    return count
