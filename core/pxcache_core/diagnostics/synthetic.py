"""The events of the requests that pxcache sends on its own account."""

from pxcache_core.catalog.models import Model
from pxcache_core.costs.prices import cost_of
from pxcache_core.diagnostics.billing import Bill
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import Outcome


def synthetic_event(begun: Event, model: Model, outcome: Outcome, at: float) -> Event:
    """Finish the event of a warm-up or a renewal. Without pxcache it would not have been sent, so all is a loss."""
    usage, event = outcome.reply.usage, outcome.complete(begun)
    event.time = at
    if usage.input is not None:
        basis = "estimated" if usage.fresh is None else "reported"
        cost = cost_of(usage, model, at)
        paid = cost.input_usd
        event.bill = Bill(
            billed_basis=basis,
            direct_basis="counted",
            billed_tokens=cost.tokens,
            direct_tokens=0,
            saved_tokens=-cost.tokens,
            billed_units=round(cost.units, 1),
            direct_units=0.0,
            billed_usd=paid,
            direct_usd=None if paid is None else 0.0,
            saved_usd=None if paid is None else -paid,
            output_usd=cost.output_usd,
        )
    return event
