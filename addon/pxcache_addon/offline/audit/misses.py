"""Finds a logged request's cache miss from the provider's counts, and its cause from what else the log says."""

from msgspec import Struct, structs

from pxcache_addon.offline.logs.logged import Head, Logged, Sent, as_name
from pxcache_core.catalog.models import CacheRules, Model, plain_id
from pxcache_core.costs.prices import units
from pxcache_core.diagnostics import causes
from pxcache_core.diagnostics.causes import RECOUNT_ERROR, Cause, name_tools
from pxcache_core.prompt.layers import label
from pxcache_core.prompt.usage import Usage

# For the causes whose usual advice supposes that the proxy saw the request.
ADVICE = causes.ADVICE | {
    Cause.EXPIRED: "With an API key, pxcache renews the cache during pauses. Otherwise compact before a long break.",
    Cause.UNEXPLAINED: "The log shows no cause. Use `pxcache run`, which sees the requests and finds it.",
}


class Loss(Struct, frozen=True, array_like=True):
    """What one miss cost, and why it happened."""

    cause: Cause
    detail: str  # names tools and settings, never prompt text
    tokens: int
    usd: float | None  # over reading those tokens

    def __str__(self) -> str:
        return f"{self.cause} ({self.detail})" if self.detail else self.cause


def loss_of(logged: Logged, model: Model, at: float) -> Loss | None:
    """Return the request's miss, or None if it read all that the one before it had sent, or if the log cannot tell."""
    usage, earlier, rules = logged.sent.usage, logged.earlier, model.cache
    if earlier is None or usage.read is None or usage.summed or earlier.usage.summed:
        return None
    resent = min(earlier.usage.input or 0, usage.input or 0)
    if (lost := resent - usage.read) <= rules.step + RECOUNT_ERROR * resent:
        return None
    usd = model.at_tiers(usage.tiers).dollars(_surcharge(usage, lost, rules), usage.input or 0, at)
    return Loss(*_cause(logged, earlier, rules), lost, usd)


def _surcharge(usage: Usage, lost: int, rules: CacheRules) -> float:
    """Return the cost of the first `lost` tokens after the hit, above reading them. Written ones come first."""
    written = min(lost, usage.written or 0)
    write_price = units(structs.replace(usage, fresh=0, read=0), rules) / (usage.written or 1)
    return written * write_price + (lost - written) - lost * rules.read


def _cause(logged: Logged, earlier: Sent, rules: CacheRules) -> tuple[Cause, str]:
    sent, before = logged.sent, earlier.usage
    idle = sent.at - earlier.at if sent.at and earlier.at else 0
    if plain_id(sent.model) != plain_id(earlier.model):
        return Cause.MODEL, f"was {label(as_name(earlier.model))}"
    if (before.input or 0) < rules.minimum and not sent.usage.read:
        return Cause.TOO_SHORT, f"the minimum is {rules.minimum:,} tokens"
    if rules.kind == "explicit" and (before.read or 0) + (before.written or 0) <= (sent.usage.read or 0):
        return Cause.NO_BREAKPOINT, ""
    if idle > rules.seconds(earlier.lifetime):
        return Cause.EXPIRED, f"idle for {idle / 60:,.0f} min"
    if logged.compacted:
        return Cause.HISTORY_COMPACTED, ""
    if sent.head and earlier.head and (change := _head_change(earlier.head, sent.head)):
        return change
    if sent.effort != earlier.effort:
        return Cause.SETTING, "effort"
    if sent.usage.tiers != before.tiers:
        return Cause.SETTING, "speed or service tier"
    if sent.version != earlier.version:
        return Cause.SYSTEM, "the agent was updated"
    if (sent.usage.input or 0) < (before.input or 0) * (1 - RECOUNT_ERROR):
        return Cause.HISTORY_EDITED, "the prompt became shorter"
    return Cause.UNEXPLAINED, ""


def _head_change(before: Head, after: Head) -> tuple[Cause, str] | None:
    old, new = (
        {as_name(t.get("name")): t for t in head.tools if not t.get("defer_loading")} for head in (before, after)
    )
    for cause, names in {
        Cause.TOOLS_ADDED: [name for name in new if name not in old],
        Cause.TOOLS_REMOVED: [name for name in old if name not in new],
        Cause.TOOLS_CHANGED: [name for name in new if new[name] != old.get(name)],
        Cause.TOOLS_REORDERED: [name for name, was in zip(new, old, strict=False) if name != was],
    }.items():
        if names:
            return cause, name_tools(list(map(label, names)))
    return (Cause.SYSTEM, "") if before.system != after.system else None
