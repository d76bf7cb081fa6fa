"""Events in words: the console's line for a request, and the phrases that the other views share with it."""

from collections.abc import Iterable
from datetime import datetime

from pxcache_addon.reporting.escaping import escape_control
from pxcache_addon.reporting.figures import Amount
from pxcache_addon.reporting.numbers import counted, dollars, percent, tokens
from pxcache_addon.reporting.words import NOT_CACHED, SHORTENED, cause_phrase, step_phrase, step_phrases
from pxcache_core.diagnostics.causes import Cause, Miss
from pxcache_core.diagnostics.diff import Break
from pxcache_core.diagnostics.event import TOO_LARGE, Event
from pxcache_core.prompt.usage import Quota, Usage

HASH_CHARS = 8
STATIC_PREFIX_STATES = {True: "unchanged", False: "changed", None: ""}


def joined(separator: str, *parts: str) -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def with_detail(text: str, detail: str) -> str:
    """Return `text`, followed by `detail` in parentheses if there is one."""
    if detail:
        return f"{text} ({detail})"
    return text


def money(amount: Amount) -> str:
    """Format dollars, adding "+ unknown" if some requests have no price."""
    if 0 < amount.unpriced < amount.requests:
        return f"{dollars(amount.usd)} + unknown"
    return dollars(amount.usd)


def price(usd: float | None) -> str:
    """Format the dollars that follow a number of tokens."""
    if usd is None:
        return "price unknown"
    return dollars(usd)


def role_of(role: str, name: str) -> str:
    """Return a layer's role label. A user block with a tool's name is that tool's result."""
    if not name:
        return role
    if role == "user":
        return f"tool-{name}"
    return f"{role}-{name}"


def place(found: Break) -> str:
    """Format where a request changed, as in `messages[4] (tool-Bash, char 120)`."""
    detail = role_of(found.role, found.name)
    if found.offset is not None:
        detail += f", char {found.offset}"
        if not found.exact:
            detail += "+"
    return f"{found.section}[{found.index}] ({detail})"


def blamed_break(event: Event) -> Break | None:
    """Return the change in the client's request that its miss is blamed on, if there is one."""
    if event.miss is None or event.miss.cause in (Cause.EPOCH, Cause.OWN_FAULT):
        return None
    return event.miss.place


def main_break(event: Event) -> Break | None:
    """Return the client's change that cost money, or else its first change."""
    return blamed_break(event) or event.divergence


def kind_of(event: Event) -> str:
    if event.kind == "turn":
        return f"turn {event.turn}"
    return event.kind.replace("_", "-")


def cause_of(miss: Miss) -> str:
    return with_detail(cause_phrase(miss.cause), miss.detail)


def cache_split(usage: Usage) -> dict[str, int]:
    """Return the input tokens by what the cache did with them, as far as the provider reported that."""
    counts = {"read": usage.read, "written": usage.written, NOT_CACHED: usage.fresh}
    return {name: count for name, count in counts.items() if count is not None}


def rereads(event: Event) -> str:
    """Describe the request's new re-reads. The text is empty if it has none."""
    new = (one for one in event.rereads if one.results)
    return ", ".join(
        f"{counted(one.results, 'result')} fetched again ({step_phrase(one.step)}), {dollars(one.usd)}" for one in new
    )


def describe_quota(quotas: Iterable[Quota], now: float) -> str:
    """Return each limit's use and the local time of its reset, as in `5h 42% used, resets 14:30`."""
    return "; ".join(_quota(quota, now) for quota in quotas)


def _quota(quota: Quota, now: float) -> str:
    if quota.resets is None:
        return f"{quota.window} {quota.used:.0%} used"
    reset = datetime.fromtimestamp(quota.resets)
    when = f"{reset:%H:%M}"
    if reset.date() != datetime.fromtimestamp(now).date():
        when = f"{reset:%b %d} {when}"
    if quota.resets <= now:
        return f"{quota.window} was {quota.used:.0%} used, reset {when}"
    return f"{quota.window} {quota.used:.0%} used, resets {when}"


def ending(event: Event) -> str:
    """Describe how a request ended, as in `ok` or `rejected 429 rate_limit_error`."""
    if event.outcome == "ok":
        return "ok"
    if event.asks_for_resend:
        return f"to be resent whole ({event.error})"
    if event.outcome == "rejected":
        return joined(" ", f"rejected {event.status}", event.error)
    return joined(" ", event.outcome, event.error)


def one_line(event: Event) -> str:
    """Return the line about a request that the console and a flow's comment show."""
    if event.kind == "skipped":
        return escape_control(f"{event.id} {event.host} | passed on unread: {event.skipped}")
    if event.shadow and event.skipped:
        return escape_control(f"{event.id} no shadow check of {event.shadow.request}: {event.skipped}")
    parts = [f"{event.id} {event.model or event.host} {kind_of(event)}"]
    if event.outcome != "ok":
        parts.append(ending(event))
    parts += [_usage(event), _saving(event), _prefix(event), _miss(event)]
    if event.provider_diagnosis:
        parts.append(f"the provider says {event.provider_diagnosis}")
    parts.append(rereads(event))
    if event.quota:
        parts.append(f"quota {describe_quota(event.quota, event.time)}")
    return escape_control(joined(" | ", *parts))


def _usage(event: Event) -> str:
    usage = event.usage
    if usage.input is None:
        if event.outcome == "ok" and event.kind != "count":
            return "usage unknown"
        return ""
    split = ", ".join(f"{name} {tokens(count)}" for name, count in cache_split(usage).items())
    parts = [f"in {tokens(usage.input)}", with_detail(f"hit {percent(event.hit_rate)}", split)]
    if event.bill and usage.passes:
        parts.append(f"{tokens(event.bill.billed_tokens)} in {counted(len(usage.passes), 'pass')}")
    return joined(", ", *parts, *usage.tiers)


def _saving(event: Event) -> str:
    parts = []
    bill = event.bill
    if bill and bill.direct_basis == TOO_LARGE and bill.direct_units >= bill.billed_units:
        parts.append("no saving counted: too large without pxcache")
    elif bill and bill.direct_basis != "unchanged":
        saved = tokens(bill.saved_tokens)
        if "estimated" in (bill.direct_basis, bill.billed_basis):
            saved = f"~{saved}"
        parts.append(f"saved {saved} tokens, {price(bill.saved_usd)}")
    if event.steps:
        parts.append(f"[{step_phrases(event.steps)}]")
    return " ".join(parts)


def _prefix(event: Event) -> str:
    if event.client is None or event.relation is None:
        return ""
    static = joined(" ", "tools and system prompt", STATIC_PREFIX_STATES[event.static_prefix_held])
    static_hash = event.client.static_sha256[:HASH_CHARS]
    hashes = f"{static} (hash {static_hash}), whole request (hash {event.client.full_sha256[:HASH_CHARS]})"
    found = main_break(event)
    if found is None:
        return f"{hashes} | {event.relation}"
    if event.miss and not blamed_break(event):
        return f"{hashes} | diverges at {place(found)}, which is not the cause"
    return f"{hashes} | diverges at {place(found)}"


def _miss(event: Event) -> str:
    miss = event.miss
    if miss is None:
        return ""
    if miss.cause is Cause.EPOCH:
        text = f"{SHORTENED}, at the cost of {tokens(miss.lost_tokens)} cached tokens"
    else:
        text = f"MISS: {cause_of(miss)}, lost {tokens(miss.lost_tokens)} tokens"
    if miss.lost_usd is not None:
        text += f", {dollars(miss.lost_usd)}"
    return text
