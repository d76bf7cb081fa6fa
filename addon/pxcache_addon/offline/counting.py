"""Learns from recorded usage how a provider counts tool results, which are most of what pxcache takes out."""

from collections.abc import Hashable

from pxcache_core.agents.content import Bucket
from pxcache_core.catalog.models import Model
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import Layers
from pxcache_core.prompt.usage import Usage

_PRIOR_TOKENS = 500  # the model table's own scale weighs as much as one result of this size
_MOST_ERROR = 2  # a growth beyond this factor of its estimate has another cause


class Counting:
    """Fits one model's tokens for each o200k_base token, by least squares.

    In a tool loop, a request is larger than the last one and its reply by just the new results. The largest results
    weigh most, since what a log leaves out is a small part of them.
    """

    def __init__(self, model: Model) -> None:
        self._prior = model.tokenizer
        self._products = model.tokenizer * _PRIOR_TOKENS**2
        self._squares = _PRIOR_TOKENS**2
        self._totals: dict[Hashable, int] = {}  # of each request with its reply, by where the request ends

    def learn(self, layers: Layers, usage: Usage) -> None:
        """Take in a client's request and its recorded usage."""
        if not (layers and usage.size) or usage.passes:
            return
        self._totals[_end_of(layers)] = usage.size + (usage.output or 0)
        earlier = list(layers)
        results = []
        while earlier and earlier[-1].kind is Kind.RESULT:
            results.append(earlier.pop())
        while earlier and earlier[-1].role == "assistant":
            earlier.pop()
        if not earlier:
            return
        before = self._totals.get(_end_of(earlier))
        if before:
            estimate = sum(result.text_tokens for result in results)
            counted = usage.size - before - sum(result.tokens for result in results)
            if estimate / _MOST_ERROR < counted / self._prior < estimate * _MOST_ERROR:
                self._products += estimate * counted
                self._squares += estimate**2

    @property
    def scales(self) -> dict[Bucket, float]:
        """The scales so far. The head and the thinking were sized from the usage already, and keep the table's."""
        learnt = dict.fromkeys(Bucket, self._products / self._squares)
        return learnt | dict.fromkeys((Bucket.STATIC, Bucket.THINKING), self._prior)


def _end_of(layers: Layers) -> Hashable:
    return len(layers), layers[-1].identity
