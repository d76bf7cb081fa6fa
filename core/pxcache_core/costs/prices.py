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
    costs = []
    weighted = []
    for counts in usage.passes:
        worker = model
        if find and counts.model:
            worker = find(counts.model)
        cost = _of_pass(counts, worker.at_tiers(usage.tiers), at)
        costs.append(cost)
        weight = worker.price / model.price if worker.price and model.price else 1.0
        weighted.append(cost.units * weight)
    return Cost(
        sum(cost.tokens for cost in costs),
        sum(weighted),
        _total(cost.input_usd for cost in costs),
        _total(cost.output_usd for cost in costs),
    )


def units(usage: Counts, rules: CacheRules) -> float:
    """Return what one pass's input cost, in plain input tokens. Input that is not said to be cached costs in full."""
    read = usage.read or 0
    written = usage.written or 0
    fresh = usage.fresh
    if fresh is None:
        fresh = max((usage.input or 0) - read - written, 0)
    cost = fresh + read * rules.read
    for lifetime, tokens in usage.written_by_lifetime.items():
        cost += tokens * rules.write_price(lifetime)
        written -= tokens
    if written > 0:  # for a lifetime that the reply does not name
        cost += written * rules.write_price()
    return cost


def _of_pass(usage: Counts, model: Model, at: float) -> Cost:
    size = usage.input or 0
    weighted = units(usage, model.cache)
    return Cost(size, weighted, model.dollars(weighted, size, at), model.output_dollars(usage.output or 0, size, at))


def _total(amounts: Iterable[float | None]) -> float | None:
    known = list(amounts)
    if None in known:
        return None
    return sum(filter(None, known), 0.0)
