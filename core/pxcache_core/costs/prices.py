"""Prices the usage that a provider reported: every pass, input and output, at the tier that served it."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from pxcache_core.catalog.models import CacheRules, Model
from pxcache_core.prompt.usage import Counts, Usage

FindModel = Callable[[str], Model]  # by id, on the request's host


class Cost(Struct, frozen=True):
    """What one reply cost. Dollars are None if a model that worked on it has no price."""

    tokens: int  # of input
    units: float  # the input's cost, in plain input tokens of the requested model
    input_usd: float | None
    output_usd: float | None

    @property
    def usd(self) -> float | None:
        return _total([self.input_usd, self.output_usd])


def cost_of(usage: Usage, model: Model, at: float, find: FindModel | None = None) -> Cost:
    """Return the cost of a reply from `model` at that time. `find` looks up the model of a pass that names its own."""
    if not usage.passes:
        return _of_pass(usage, model.at_tiers(usage.tiers), at)
    passes = [(one, find(one.model) if find and one.model else model) for one in usage.passes]
    costs = [_of_pass(counts, by.at_tiers(usage.tiers), at) for counts, by in passes]
    weights = [by.price / model.price if by.price and model.price else 1.0 for _, by in passes]
    return Cost(
        sum(cost.tokens for cost in costs),
        sum(cost.units * weight for cost, weight in zip(costs, weights, strict=True)),
        _total(cost.input_usd for cost in costs),
        _total(cost.output_usd for cost in costs),
    )


def units(usage: Counts, rules: CacheRules) -> float:
    """Return what one pass's input cost, in plain input tokens. Input that is not said to be cached costs in full."""
    read, written, split = usage.read or 0, usage.written or 0, 0.0
    fresh = max((usage.input or 0) - read - written, 0) if usage.fresh is None else usage.fresh
    for lifetime, tokens in usage.written_by_lifetime.items():
        written, split = written - tokens, split + tokens * rules.write_price(lifetime)
    return fresh + read * rules.read + split + (written * rules.write_price() if written > 0 else 0)


def _of_pass(usage: Counts, model: Model, at: float) -> Cost:
    size, weighted = usage.input or 0, units(usage, model.cache)
    return Cost(size, weighted, model.dollars(weighted, size, at), model.output_dollars(usage.output or 0, size, at))


def _total(amounts: Iterable[float | None]) -> float | None:
    known = list(amounts)
    return None if None in known else sum(filter(None, known), 0.0)
