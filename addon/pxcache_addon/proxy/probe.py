"""The provider's own count of the client's request, fetched while the real request is being answered."""

import asyncio

from mitmproxy import http

from pxcache_addon.proxy import outbound
from pxcache_addon.proxy.service import Service
from pxcache_core.diagnose.billing import Counted
from pxcache_core.errands import counted_tokens, probes
from pxcache_core.pipeline.prepare import Exchange

_GRACE_S = 2  # after the reply has ended


class Probe:
    def __init__(self, service: Service, flow: http.HTTPFlow, exchange: Exchange) -> None:
        self._service = service
        self._counting = asyncio.create_task(_count(service, outbound.like(flow), exchange))

    async def result(self) -> Counted | None:
        counting = self._counting
        await self._service.wait_while_idle(counting, _GRACE_S)
        return counting.result() if counting.done() and not (counting.cancelled() or counting.exception()) else None


async def _count(service: Service, flow: http.HTTPFlow, exchange: Exchange) -> Counted | None:
    errands = await service.account(lambda: probes(exchange))
    replies = await asyncio.gather(*(outbound.run_errand(flow, errand) for errand in errands))
    answers = [reply.get_content(strict=False) for reply in replies if reply and reply.status_code == 200]
    counts = [count for answer in answers if (count := counted_tokens(answer or b""))]
    return Counted(counts[0], counts[-1]) if errands and len(counts) == len(errands) else None
