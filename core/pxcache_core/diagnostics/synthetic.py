"""What the requests that pxcache sends on its own account can cost, what they did cost, and their events."""

from typing import NamedTuple

from msgspec import structs

from pxcache_core.catalog.models import Model
from pxcache_core.costs.prices import cost_of
from pxcache_core.diagnostics.billing import Bill
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.base import marker_of
from pxcache_core.formats.sampling import output_limit
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.synthetic import head_of
from pxcache_core.prompt.usage import Usage
from pxcache_core.store.chain import digest

ESTIMATE_MARGIN = 1.25  # on a count of tokens that the provider did not report
TOLERATED_OUTPUT = 64  # tokens beyond a limit, since providers count a few of their own

_GAVE_UP_WAITING = (408, 499)
_OVERLOADED = 529


class WorstCase(NamedTuple):
    """A request that reads nothing from the cache, writes all of its input there, and draws all its output."""

    tokens: int
    lifetime: str  # the dearest that its markers ask for
    output: int
    tiers: tuple[str, ...]

    @classmethod
    def of(cls, exchange: Exchange, event: Event, tokens: int, output: int) -> "WorstCase":
        """Return the worst case of a request with the markers of `exchange`, on either side, and its service tier."""
        markers = [marker_of(exchange.value), exchange.prompt.marker]
        markers += [marker for block in (*exchange.blocks, *exchange.prompt.blocks) for marker in block.markers]
        rules = exchange.model.cache
        lifetimes = sorted({rules.lifetime, *(marker.lifetime for marker in markers if marker and marker.lifetime)})
        return cls(tokens, max(lifetimes, key=rules.write_price), output, event.usage.tiers)

    @classmethod
    def of_warm_up(cls, exchange: Exchange, event: Event) -> "WorstCase":
        """Return the worst case of a request for the static prefix of `exchange`, whose size nobody has reported."""
        tokens = sum(exchange.context.estimator.blocks(head_of(exchange.blocks)))
        output = output_limit(exchange.wire.shortest_reply(exchange.value)) or 0
        return cls.of(exchange, event, round(ESTIMATE_MARGIN * tokens), output)

    @property
    def usage(self) -> Usage:
        return Usage(self.tokens, 0, 0, self.tokens, {self.lifetime: self.tokens}, self.output, tiers=self.tiers)

    def usd(self, model: Model, at: float) -> float:
        return cost_of(self.usage, model, at).usd or 0.0


def endpoint_of(exchange: Exchange) -> bytes:
    """Return a digest of where a request goes: its host, its API and its model."""
    return digest("endpoint", exchange.request.host, exchange.wire.name, exchange.prompt.model)


def may_be_billed(outcome: Outcome) -> bool:
    """Return whether the model may have run. A gateway's 5xx or timeout can come after the provider took a request."""
    status = outcome.status
    if status is None:
        return outcome.was_sent
    return status < 300 or status in _GAVE_UP_WAITING or (status >= 500 and status != _OVERLOADED)


def synthetic_event(begun: Event, model: Model, outcome: Outcome, at: float, worst: WorstCase | None = None) -> Event:
    """Finish the event of a request that pxcache made.

    Without pxcache it would not have been sent, so its input and its output are both a loss. Whatever the reply does
    not report is taken from `worst`.
    """
    event = outcome.complete(begun)
    event.time = at
    usage = outcome.reply.usage
    if worst and usage.input is None and may_be_billed(outcome):
        usage = worst.usage
    elif worst and (usage.output is None or outcome.outcome != "ok"):  # the model may have gone on after the last count
        usage = structs.replace(usage, output=max(usage.output or 0, worst.output))
    if usage.input is not None:
        is_reported = usage is outcome.reply.usage and usage.fresh is not None
        event.bill = _loss(usage, model, at, "reported" if is_reported else "estimated")
    return event


def _loss(usage: Usage, model: Model, at: float, basis: str) -> Bill:
    cost = cost_of(usage, model, at)
    paid = cost.usd
    nothing = None if paid is None else 0.0
    return Bill(
        billed_basis=basis,
        direct_basis="counted",
        billed_tokens=cost.tokens,
        direct_tokens=0,
        saved_tokens=-cost.tokens,
        billed_units=round(cost.units + (usage.output or 0) * model.output, 1),
        direct_units=0.0,
        billed_usd=paid,
        direct_usd=nothing,
        saved_usd=None if paid is None else -paid,
        output_usd=nothing,
    )


def billed_usd(event: Event) -> float:
    return (event.bill and event.bill.billed_usd) or 0.0
