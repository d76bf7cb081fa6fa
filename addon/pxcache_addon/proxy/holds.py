"""Holds a request while another writes the cache entry that it could read, which exists only once that is answered.

All of it is in this process's memory, and runs on the event loop.
"""

import asyncio
import contextlib
import time
from functools import cached_property

from cachetools import LRUCache

from pxcache_core.agents.content import Bucket
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.cache import CacheModel, Shape
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.costs.tokens import Guess, guess_tokens
from pxcache_core.diagnostics.analysis import sent_prompt
from pxcache_core.prompt.blocks import Block
from pxcache_core.prompt.layers import layers_of

_MOST_ENTRIES = 20_000
_LEAST_TOKENS = 1024  # fewer are not worth a wait


class _PendingRequest:
    """A request that is held or under way."""

    def __init__(self, exchange: Exchange) -> None:
        request = exchange.request
        prompt = exchange.prompt
        # All that requests must have in common to share entries.
        self.account = (request.tenant, request.credential, request.host, exchange.model.name, repr(prompt.settings))
        self.tenant = request.tenant
        self.prefixes = exchange.recurrence.history.prefixes if exchange.recurrence else None
        kept = exchange.memo.kept
        layers = MeasuredLayers(layers_of(exchange.blocks, _guess_size, exchange.memo, "held"), kept.get("held", ()))
        kept["held"] = layers
        self.shape = Shape(layers, layers.sums(dict.fromkeys(Bucket, 1)), exchange.model.cache, sent_prompt(exchange))
        self.has_left = False
        self.answered = asyncio.Event()  # its reply has begun, or it has failed

    @cached_property
    def own_entries(self) -> CacheModel:
        """A cache that holds only what this request writes, and is to be read at time 0."""
        cache = CacheModel()
        cache.play(self.shape, 0)
        return cache


class Holds:
    def __init__(self) -> None:
        self._pending: dict[str, _PendingRequest] = {}  # by flow id
        self._caches: LRUCache[object, CacheModel] = LRUCache(_MOST_ENTRIES, _weight)  # by account

    def newly_shared(self, exchange: Exchange) -> int:
        """Return how many blocks a request shares with one under way, if its markers do not allow for that; else 0."""
        if exchange.recurrence is None or exchange.recurrence.history.previous:
            return 0
        history = exchange.recurrence.history
        own = history.prefixes
        others = [
            other.prefixes
            for other in self._pending.values()
            if other.prefixes and other.tenant == exchange.request.tenant
        ]
        shared = max(map(own.shared_with, others), default=0)
        if shared <= max(history.seen, default=0):
            return 0
        tokens = guess_tokens(sum(block.size for block in own.blocks[:shared]), Guess.AT_LEAST)
        if tokens < max(exchange.model.cache.minimum, _LEAST_TOKENS):
            return 0
        return shared

    async def wait(self, flow_id: str, exchange: Exchange, seconds: float) -> None:
        """Return when the request may leave: once no other is writing what it could read, or after `seconds`."""
        request = _PendingRequest(exchange)
        self._pending[flow_id] = request
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while writer := self._writer_for(request):
                    await writer.answered.wait()
        request.has_left = True

    def answered(self, flow_id: str) -> None:
        """Let go the requests that wait for this one, whose reply has begun."""
        request = self._pending.get(flow_id)
        if request is None:
            return
        now = time.time()
        cache = self._caches.pop(request.account, None) or CacheModel()
        cache.play(request.shape, now)
        if _weight(cache) > _MOST_ENTRIES:  # keep the half that was written last
            cache = CacheModel(dict(list(cache.live(now).items())[-_MOST_ENTRIES // 2 :]))
        self._caches[request.account] = cache
        request.answered.set()

    def end(self, flow_id: str) -> None:
        """Forget a request. If it failed, one of those that wait for it takes its place."""
        request = self._pending.pop(flow_id, None)
        if request:
            request.answered.set()

    def _writer_for(self, request: _PendingRequest) -> _PendingRequest | None:
        """Return a request under way that writes an entry from which this one could read much more than it can now."""
        shape = request.shape
        cache = self._caches.get(request.account) or CacheModel()
        worth_a_wait = shape.sums[cache.read(shape, time.time())] + max(shape.rules.minimum, _LEAST_TOKENS)
        if shape.tokens < worth_a_wait:
            return None
        for other in self._pending.values():
            is_writing = other.account == request.account and other.has_left and not other.answered.is_set()
            if is_writing and shape.sums[other.own_entries.read(shape, 0)] >= worth_a_wait:
                return other
        return None


def _guess_size(block: Block) -> tuple[int, int, str]:
    return guess_tokens(block.size, Guess.AT_LEAST), 0, Bucket.PROSE


def _weight(cache: CacheModel) -> int:
    return len(cache.entries) + 1
