"""An event in words, for the console and for a flow's comment."""

from pxcache_addon.inert import inert
from pxcache_core.diagnose.diff import Break
from pxcache_core.diagnose.event import Event

_HASH_CHARS = 8


def tokens(count: int | None) -> str:
    if count is None:
        return "?"
    size = abs(count)
    return str(count) if size < 1000 else f"{count / 1e3:.1f}k" if size < 999_950 else f"{count / 1e6:.2f}M"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    digits = f"{abs(amount):,.{2 if abs(amount) >= 1 else 4}f}"
    return f"{'-' if amount < 0 and digits.strip('0.') else ''}${digits}"


def place(found: Break) -> str:
    who = "-".join(filter(None, (found.role, found.name)))
    offset = "" if found.offset is None else f", char {found.offset}{'' if found.exact else '+'}"
    return f"{found.section}[{found.index}] ({who}{offset})"


def one_line(event: Event) -> str:
    if event.kind == "skipped":
        return inert(f"{event.id} {event.host} | passed on unread: {event.skipped}")
    what = f"turn {event.turn}" if event.kind == "turn" else event.kind.replace("_", "-")
    parts = (_ending(event), _usage(event), _saving(event), _prefix(event), _miss(event))
    return inert(" | ".join([f"{event.id} {event.model or event.host} {what}", *filter(None, parts)]))


def _ending(event: Event) -> str:
    if event.outcome == "ok":
        return ""
    return " ".join(filter(None, (event.outcome, str(event.status) * (event.outcome == "rejected"), event.error)))


def _usage(event: Event) -> str:
    usage = event.usage
    if usage.input is None:
        return "usage unknown" if event.outcome == "ok" and event.kind != "count" else ""
    hit = "unknown" if event.hit_rate is None else f"{event.hit_rate:.0%}"
    counts = {"read": usage.read, "written": usage.written, "fresh": usage.fresh}
    split = ", ".join(f"{name} {tokens(count)}" for name, count in counts.items() if count is not None)
    return f"in {tokens(usage.input)}, hit {hit}{f' ({split})' if split else ''}"


def _saving(event: Event) -> str:
    steps = f" [{', '.join(event.steps)}]" if event.steps else ""
    if event.bill is None or event.bill.direct_basis == "unchanged":
        return steps.strip()
    about = "~" if "estimated" in (event.bill.direct_basis, event.bill.billed_basis) else ""
    money = "price unknown" if event.bill.saved_usd is None else dollars(event.bill.saved_usd)
    return f"saved {about}{tokens(event.bill.saved_tokens)} tokens, {money}{steps}"


def _prefix(event: Event) -> str:
    if event.client is None or event.relation is None:
        return ""
    held = {True: " held", False: " changed", None: ""}[event.static_prefix_held]
    hashes = f"static {event.client.static_sha256[:_HASH_CHARS]}{held}, full {event.client.full_sha256[:_HASH_CHARS]}"
    return f"{hashes} | {f'diverges at {place(event.divergence)}' if event.divergence else event.relation}"


def _miss(event: Event) -> str:
    if (miss := event.miss) is None:
        return ""
    detail = f" ({miss.detail})" if miss.detail else ""
    money = "" if miss.lost_usd is None else f", {dollars(miss.lost_usd)}"
    provider = f"; the provider says {event.provider_diagnosis}" if event.provider_diagnosis else ""
    return f"MISS: {miss.cause}{detail}, lost {tokens(miss.lost_tokens)} tokens{money}{provider}"
