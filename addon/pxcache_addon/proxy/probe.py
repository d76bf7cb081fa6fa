"""Asks the provider to count the tokens of the client's request, while the real request is being answered."""

import asyncio
from contextlib import suppress

from mitmproxy import http

from pxcache_addon.proxy import outbound
from pxcache_addon.proxy.faults import swallowed
from pxcache_addon.proxy.service import Service
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.diagnostics.billing import Counted
from pxcache_core.own_requests.probes import counted_tokens, probes
from pxcache_core.own_requests.request import Payload
from pxcache_core.prompt.jsonio import Unreadable

_GRACE_S = 2  # after the reply has ended


class Probe:
    """The counts for one request. `counted` stays None until all of them have come."""

    def __init__(self, service: Service, flow: http.HTTPFlow, exchange: Exchange) -> None:
        self.counted: Counted | None = None
        self._counting = asyncio.create_task(self._run(service, outbound.headers_of(flow), exchange))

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
    requests = await service.account(lambda: probes(exchange))
    if requests is None:
        return None
    whole, cacheable, sent = await asyncio.gather(*(_count(flow, request) for request in requests))
    assert whole is not None
    return Counted(whole, cacheable or whole, sent)


async def _count(flow: http.HTTPFlow, request: Payload | None) -> int | None:
    """Return the provider's count, or None for no request. Raises Unreadable if the provider gives none."""
    if request is None:
        return None
    reply = await outbound.post(flow, request)
    if reply.status is None or not reply.is_whole:
        raise Unreadable("the provider did not answer the token count")
    if reply.status == 200:
        count = counted_tokens(await asyncio.to_thread(reply.decoded))
        if count:
            return count
    raise Unreadable(f"the provider answered with status {reply.status} and no token count")
