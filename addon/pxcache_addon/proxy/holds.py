"""Holds a request while another writes the cache entry that it could read, which exists only once that is answered.

All of it is in this process's memory, and runs on the event loop.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.footprint import Footprint
from pxcache_core.prompt.lru import Lru

_MOST_ENTRIES = 20_000


@dataclass
class _Request:
    footprint: Footprint
    has_left: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)  # its reply has begun, or it has failed


class Holds:
    def __init__(self) -> None:
        self._under_way: dict[str, _Request] = {}  # by flow id
        self._warm: Lru[bytes, float] = Lru(_MOST_ENTRIES)  # when each entry expires

    def newly_shared(self, exchange: Exchange) -> int:
        """Return how many blocks a request shares with one under way, if its markers do not allow for that; else 0."""
        precedents = exchange.recurrence.precedents if exchange.recurrence else None
        if precedents is None or precedents.previous or not self._under_way:
            return 0
        own, others = Footprint.of(exchange).own, self._under_way.values()
        shared = max((own[key] for other in others for key in own.keys() & other.footprint.own.keys()), default=0)
        return shared if shared > max(precedents.seen, default=0) else 0

    async def wait(self, flow_id: str, exchange: Exchange, seconds: float) -> None:
        """Return when the request may leave: once no other is writing what it could read, or after `seconds`."""
        request = self._under_way[flow_id] = _Request(Footprint.of(exchange))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while writer := self._writer_for(request.footprint):
                    await writer.answered.wait()
        request.has_left = True

    def answered(self, flow_id: str) -> None:
        """Let go the requests that wait for this one, whose reply has begun."""
        if request := self._under_way.get(flow_id):
            footprint = request.footprint
            for key in footprint.written | self._warm_of(footprint):
                self._warm.put(key, time.time() + footprint.lifetime)
            request.answered.set()

    def end(self, flow_id: str) -> None:
        """Forget a request. If it failed, one of those that wait for it takes its place."""
        if request := self._under_way.pop(flow_id, None):
            request.answered.set()

    def _warm_of(self, footprint: Footprint) -> set[bytes]:
        now = time.time()
        return {key for key, expires in self._warm.get_many(footprint.readable).items() if now < expires}

    def _writer_for(self, footprint: Footprint) -> _Request | None:
        warm = max((footprint.readable[key] for key in self._warm_of(footprint)), default=0)
        cold = {key for key, size in footprint.readable.items() if size - warm >= footprint.least}
        writers = (other for other in self._under_way.values() if other.has_left and not other.answered.is_set())
        return next((other for other in writers if not cold.isdisjoint(other.footprint.written)), None)
