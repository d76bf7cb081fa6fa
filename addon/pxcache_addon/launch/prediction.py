"""The usage that a provider would have reported, for requests that a mock server answered."""

import threading
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from msgspec import structs

from pxcache_addon.offline.provider import Provider
from pxcache_core.conversation.exchange import Exchange, Role
from pxcache_core.costs.cache import Shape
from pxcache_core.diagnostics.diff import first_difference
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.prompt.usage import Usage

PREDICTED = "the usage is predicted; the server's own figures were set aside"

_TEXTS_COMPARED = 8  # the latest that followed one prefix


class Prediction:
    """Puts the usage from a model of the provider's cache in place of a mock's, which is made up or missing."""

    def __init__(self) -> None:
        self._provider = Provider()
        # The texts that have followed each prefix of each model, with the time at which they expire.
        self._following: dict[tuple[str, bytes], dict[str, float]] = defaultdict(dict)
        self._lock = threading.Lock()

    def amend(self, exchange: Exchange, outcome: Outcome) -> Outcome:
        """Return the outcome with the predicted usage."""
        usage = Usage()  # of a request that continues a stored response, diagnosis has the better forecast
        if outcome.outcome == "ok" and not (exchange.prompt.continues or exchange.role is Role.COUNT):
            with self._lock:
                usage = self._usage(exchange)
        exchange.warnings.append(PREDICTED)
        return replace(outcome, reply=structs.replace(outcome.reply, usage=usage))

    def _usage(self, exchange: Exchange) -> Usage:
        answer = self._provider.answer({"sent": exchange}, Usage())["sent"]
        shape = answer.played.shape
        if shape.rules.kind == "automatic":
            shared = self._shared_tokens(exchange, shape)
            if shared >= max(shape.rules.minimum, answer.usage.read or 0):
                return shape.usage(shared)
        return answer.usage

    def _shared_tokens(self, exchange: Exchange, shape: Shape) -> int:
        """Return the tokens that repeat a recent request. An automatic cache reads into a block, up to its change."""
        now = exchange.request.at
        shared = 0
        texts = (block.text for block in exchange.blocks if not block.hidden)
        for length, text in enumerate(texts):
            earlier = self._following[exchange.model.name, shape.key(length)]
            live = [other for other in islice(reversed(earlier), _TEXTS_COMPARED) if now <= earlier[other]]
            if text and live:
                shared = shape.tokens_up_to(length, max(first_difference(text, other) for other in live))
            earlier.pop(text, None)
            earlier[text] = now + shape.rules.seconds()
        return shared
