"""Figures and events in words, for the console and for a flow's comment."""

from datetime import datetime

from pxcache_addon.inert import inert
from pxcache_addon.totals import Amount
from pxcache_core.diagnose.causes import Miss
from pxcache_core.diagnose.diff import Break
from pxcache_core.diagnose.event import Event

HASH_CHARS = 8


def tokens(count: int | None) -> str:
    if count is None:
        return "?"
    magnitude = abs(count)
    return str(count) if magnitude < 1000 else f"{count / 1e3:.1f}k" if magnitude < 999_950 else f"{count / 1e6:.2f}M"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    digits = f"{abs(amount):,.{2 if abs(amount) >= 1 else 4}f}"
    return f"{'-' if amount < 0 and digits.strip('0.') else ''}${digits}"


def money(amount: Amount) -> str:
    """Says so where some of the requests have no price."""
    return dollars(amount.usd) + " + unknown" * (0 < amount.unpriced < amount.requests)


def percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:z.0%}"


def size(count: int) -> str:
    """Of bytes."""
    return f"{count} bytes" if count < 1000 else f"{count / 1e3:.0f} KB" if count < 999_500 else f"{count / 1e6:.1f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def moment(at: float) -> str:
    """In local time."""
    return datetime.fromtimestamp(at).isoformat(" ", "seconds")


def role_of(role: str, name: str) -> str:
    """As a signature names it: what bears a tool's name on the user's side is that tool's result."""
    return f"{'tool' if role == 'user' else role}-{name}" if name else role


def place(found: Break) -> str:
    offset = "" if found.offset is None else f", char {found.offset}{'' if found.exact else '+'}"
    return f"{found.section}[{found.index}] ({role_of(found.role, found.name)}{offset})"


def kind_of(event: Event) -> str:
    return f"turn {event.turn}" if event.kind == "turn" else event.kind.replace("_", "-")


def cause_of(miss: Miss) -> str:
    return f"{miss.cause} ({miss.detail})" if miss.detail else miss.cause


def one_line(event: Event) -> str:
    if event.kind == "skipped":
        return inert(f"{event.id} {event.host} | passed on unread: {event.skipped}")
    provider = event.provider_diagnosis and f"the provider says {event.provider_diagnosis}"
    parts = (ending(event), _usage(event), _saving(event), _prefix(event), _miss(event), provider)
    return inert(" | ".join([f"{event.id} {event.model or event.host} {kind_of(event)}", *filter(None, parts)]))


def ending(event: Event) -> str:
    """Empty for a request that went well."""
    if event.outcome == "ok":
        return ""
    return " ".join(filter(None, (event.outcome, str(event.status) * (event.outcome == "rejected"), event.error)))


def _usage(event: Event) -> str:
    usage = event.usage
    if usage.input is None:
        return "usage unknown" if event.outcome == "ok" and event.kind != "count" else ""
    counts = {"read": usage.read, "written": usage.written, "fresh": usage.fresh}
    split = ", ".join(f"{name} {tokens(count)}" for name, count in counts.items() if count is not None)
    return f"in {tokens(usage.input)}, hit {percent(event.hit_rate)}{f' ({split})' if split else ''}"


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
    return f"{hashes} | {f'diverges at {place(event.divergence)}' if event.divergence else event.relation}"


def _miss(event: Event) -> str:
    if (miss := event.miss) is None:
        return ""
    price = "" if miss.lost_usd is None else f", {dollars(miss.lost_usd)}"
    return f"MISS: {cause_of(miss)}, lost {tokens(miss.lost_tokens)} tokens{price}"
