"""The usage that a provider would have reported, for requests that a mock server answered."""

import threading
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from msgspec import structs

from pxcache_addon.replay.provider import Provider, shape_of
from pxcache_core.costs.cache import Shape
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.pipeline.exchange import Exchange, Role
from pxcache_core.prompt.memo import common_length
from pxcache_core.prompt.usage import Usage

PREDICTED = "the usage is predicted; the server's own figures were set aside"

_TEXTS_COMPARED = 8  # the latest that followed one prefix


class Prediction:
    """Puts the usage from a model of the provider's cache in place of a mock's, which is made up or missing."""

    def __init__(self) -> None:
        self._provider = Provider()
        self._following: dict[tuple[str, bytes], dict[str, float]] = defaultdict(dict)  # each text, and its expiry
        self._lock = threading.Lock()

    def amend(self, exchange: Exchange, outcome: Outcome) -> Outcome:
        usage = Usage()  # of a request that continues a stored response, diagnosis has the better forecast
        if outcome.outcome == "ok" and not (exchange.prompt.continues or exchange.role is Role.COUNT):
            with self._lock:
                usage = self._usage(exchange)
        exchange.warnings.append(PREDICTED)
        return replace(outcome, reply=structs.replace(outcome.reply, usage=usage))

    def _usage(self, exchange: Exchange) -> Usage:
        usage = self._provider.answer(exchange, Usage()).usage
        if exchange.model.cache.kind != "automatic":
            return usage
        shape = shape_of(exchange, "sent")
        shared = self._shared_tokens(exchange, shape)
        return shape.usage(shared) if shared >= max(shape.rules.minimum, usage.read or 0) else usage

    def _shared_tokens(self, exchange: Exchange, shape: Shape) -> int:
        """Return the tokens that repeat a recent request. An automatic cache reads into a block, up to its change."""
        shared, now = 0, exchange.request.at
        for at, layer in enumerate(shape.layers):
            text = exchange.blocks[layer.origin].text if layer.origin >= 0 else ""
            earlier = self._following[exchange.model.name, shape.prefixes[at]]
            live = [other for other in islice(reversed(earlier), _TEXTS_COMPARED) if now <= earlier[other]]
            if text and live:
                common = max(common_length(text, other) for other in live)
                shared = shape.sums[at] + (shape.sums[at + 1] - shape.sums[at]) * common // len(text)
            earlier.pop(text, None)
            earlier[text] = now + shape.rules.seconds()
        return shared
