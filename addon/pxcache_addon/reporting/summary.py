"""Figures and events in words, for the console and for a flow's comment."""

from datetime import datetime

from pxcache_addon.reporting.escaping import escape_control
from pxcache_addon.reporting.numbers import dollars as dollars
from pxcache_addon.reporting.numbers import percent as percent
from pxcache_addon.reporting.numbers import tokens as tokens
from pxcache_addon.reporting.quota import describe_quota
from pxcache_addon.reporting.totals import Amount
from pxcache_core.diagnostics.causes import Cause, Miss
from pxcache_core.diagnostics.diff import Break
from pxcache_core.diagnostics.event import Event

HASH_CHARS = 8


def money(amount: Amount) -> str:
    """Format dollars, adding "+ unknown" if some requests have no price."""
    return dollars(amount.usd) + " + unknown" * (0 < amount.unpriced < amount.requests)


def size(count: int) -> str:
    """Format a number of bytes."""
    return f"{count} bytes" if count < 1000 else f"{count / 1e3:.0f} KB" if count < 999_500 else f"{count / 1e6:.1f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def moment(at: float) -> str:
    """Format a timestamp in local time."""
    return datetime.fromtimestamp(at).isoformat(" ", "seconds")


def role_of(role: str, name: str) -> str:
    """Return a layer's role label; a user block with a tool's name is that tool's result."""
    return f"{'tool' if role == 'user' else role}-{name}" if name else role


def place(found: Break) -> str:
    offset = "" if found.offset is None else f", char {found.offset}{'' if found.exact else '+'}"
    return f"{found.section}[{found.index}] ({role_of(found.role, found.name)}{offset})"


def blamed_break(event: Event) -> Break | None:
    """Return the change in the client's request that its miss is blamed on, if one is."""
    miss = event.miss
    return miss.place if miss and miss.cause not in (Cause.EPOCH, Cause.OWN_FAULT) else None


def main_break(event: Event) -> Break | None:
    """Return the client's change that cost money, or else its first change."""
    return blamed_break(event) or event.divergence


def kind_of(event: Event) -> str:
    return f"turn {event.turn}" if event.kind == "turn" else event.kind.replace("_", "-")


def cause_of(miss: Miss) -> str:
    return f"{miss.cause} ({miss.detail})" if miss.detail else miss.cause


def one_line(event: Event) -> str:
    if event.kind == "skipped":
        return escape_control(f"{event.id} {event.host} | passed on unread: {event.skipped}")
    if event.shadow and event.skipped:
        return escape_control(f"{event.id} no shadow check of {event.shadow.request}: {event.skipped}")
    provider = event.provider_diagnosis and f"the provider says {event.provider_diagnosis}"
    quota = f"quota {describe_quota(event.quota, event.time)}" if event.quota else ""
    parts = (
        ending(event),
        _usage(event),
        _saving(event),
        _prefix(event),
        _miss(event),
        provider,
        rereads(event),
        quota,
    )
    return escape_control(
        " | ".join([f"{event.id} {event.model or event.host} {kind_of(event)}", *filter(None, parts)])
    )


def rereads(event: Event) -> str:
    """Describe the request's new re-reads, or return ""."""
    new = (one for one in event.rereads if one.results)
    return ", ".join(f"{counted(one.results, 're-read')} after {one.step}, {dollars(one.usd)}" for one in new)


def ending(event: Event) -> str:
    """Describe how a request failed, or return ""."""
    if event.outcome == "ok":
        return ""
    return " ".join(filter(None, (event.outcome, str(event.status) * (event.outcome == "rejected"), event.error)))


def _usage(event: Event) -> str:
    usage = event.usage
    if usage.input is None:
        return "usage unknown" if event.outcome == "ok" and event.kind != "count" else ""
    counts = {"read": usage.read, "written": usage.written, "fresh": usage.fresh}
    split = ", ".join(f"{name} {tokens(count)}" for name, count in counts.items() if count is not None)
    hit = f"in {tokens(usage.input)}, hit {percent(event.hit_rate)}{f' ({split})' if split else ''}"
    billed = (
        f"{tokens(event.bill.billed_tokens)} in {counted(len(usage.passes), 'pass')}"
        if event.bill and usage.passes
        else ""
    )
    return ", ".join(filter(None, (hit, billed, *usage.tiers)))


def _saving(event: Event) -> str:
    steps = f" [{', '.join(event.steps)}]" if event.steps else ""
    if event.bill is None or event.bill.direct_basis == "unchanged":
        return steps.strip()
    about = "~" if "estimated" in (event.bill.direct_basis, event.bill.billed_basis) else ""
    price = "price unknown" if event.bill.saved_usd is None else dollars(event.bill.saved_usd)
    return f"saved {about}{tokens(event.bill.saved_tokens)} tokens, {price}{steps}"


def _prefix(event: Event) -> str:
    if event.client is None or event.relation is None:
        return ""
    held = {True: " held", False: " changed", None: ""}[event.static_prefix_held]
    hashes = f"static {event.client.static_sha256[:HASH_CHARS]}{held}, full {event.client.full_sha256[:HASH_CHARS]}"
    found = main_break(event)
    aside = ", which is not the cause" if event.miss and not blamed_break(event) else ""
    return f"{hashes} | {f'diverges at {place(found)}{aside}' if found else event.relation}"


def _miss(event: Event) -> str:
    if (miss := event.miss) is None:
        return ""
    price = "" if miss.lost_usd is None else f", {dollars(miss.lost_usd)}"
    return f"MISS: {cause_of(miss)}, lost {tokens(miss.lost_tokens)} tokens{price}"
