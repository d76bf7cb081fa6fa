"""The causes that a cache miss can have, what to do about each, and what a miss cost."""

from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from pxcache_core.diagnostics.diff import Break
from pxcache_core.prompt.usage import Counts

if TYPE_CHECKING:  # reports import this module, and need no model table
    from pxcache_core.catalog.models import CacheRules, Model

RECOUNT_ERROR = 0.01  # the share by which two counts of the same prefix may differ
SHORTEST_LIFETIME_S = 300  # that any provider gives an entry


class Cause(StrEnum):
    CLOCK = "clock, date or id changed"
    SYSTEM = "system prompt changed"
    HEAD = "system prompt or tools changed"
    TOOLS_ADDED = "tools added"
    TOOLS_REMOVED = "tools removed"
    TOOLS_CHANGED = "tools changed"
    TOOLS_REORDERED = "tools reordered"
    HISTORY_EDITED = "history edited"
    HISTORY_INSERTED = "history inserted"
    HISTORY_COMPACTED = "history compacted"
    REASONING_DROPPED = "earlier reasoning left out"
    MODEL = "model changed"
    SETTING = "setting changed"
    EXPIRED = "entry expired"
    EARLY_EXPIRY = "entry expired early"
    PROVIDER_MISSED = "provider missed"
    TOO_SHORT = "prefix too short"
    NO_BREAKPOINT = "no breakpoint"
    LOOKBACK = "beyond the look-back"
    MOVING_MARKER = "marker on a moving block"
    REMINDER_IN_BLOCK = "reminder inside a block"
    SHARED_UNMARKED = "shared prefix not marked"
    SHARED_IN_BLOCK = "shared text ends inside a block"
    SHARED_BEHIND_CHANGE = "shared text follows a change"
    EPOCH = "pxcache epoch"
    OWN_FAULT = "pxcache's own fault"
    UNEXPLAINED = "unexplained"


class Certainty(StrEnum):
    """How sure the cause of a miss is."""

    CERTAIN = "certain"  # the requests, the log or the provider show it
    LIKELY = "likely"  # the token counts fit it, and so does something else that is known
    POSSIBLE = "possible"  # it fits what is known, but so would another cause
    UNKNOWN = "unknown"  # the miss is unexplained, or its event does not say


ADVICE = {
    Cause.CLOCK: "Keep dates, times and ids out of the prefix: put them in the newest message.",
    Cause.SYSTEM: "Keep the system prompt fixed, and add new instructions as a message.",
    Cause.HEAD: "Keep the tools and the system prompt fixed for the whole conversation.",
    Cause.TOOLS_ADDED: "Load every tool before the first request, or add it as a deferred tool.",
    Cause.TOOLS_REMOVED: "Keep the tool list fixed, and refuse unwanted calls when they come.",
    Cause.TOOLS_CHANGED: "Keep anything that varies out of tool descriptions and schemas.",
    Cause.TOOLS_REORDERED: "Sort the tools, or switch pxcache_repair on.",
    Cause.HISTORY_EDITED: "Append to the history; every edit bills all that follows it again.",
    Cause.HISTORY_INSERTED: "Add new context at the end of the conversation, not among earlier messages.",
    Cause.HISTORY_COMPACTED: "Compact rarely, and best after a pause, when the cache is cold anyway.",
    Cause.REASONING_DROPPED: "Nothing to do: the reasoning of earlier turns was left out, so the rest had moved.",
    Cause.MODEL: "Each model has its own cache: switch between conversations, not within one.",
    Cause.SETTING: "Choose thinking, effort and tool choice before the first request.",
    Cause.EXPIRED: "If such pauses are usual, use a longer lifetime, or an API key, which gets renewals.",
    Cause.EARLY_EXPIRY: "This provider can drop an entry after a few idle minutes: keep pauses short.",
    Cause.PROVIDER_MISSED: "Nothing to do: the provider did not find what it had cached.",
    Cause.TOO_SHORT: "Nothing to do: caching starts once the prompt reaches the model's minimum.",
    Cause.NO_BREAKPOINT: "Put a cache marker on the last block; for Claude, pxcache_breakpoints does so from turn two.",
    Cause.LOOKBACK: "Put a marker where the previous request ended, or leave pxcache a free one.",
    Cause.MOVING_MARKER: "Put the marker on the last block that the next request keeps, ahead of the reminder.",
    Cause.REMINDER_IN_BLOCK: "Move the reminder into a block of its own, after the one that stays.",
    Cause.SHARED_UNMARKED: "Put a marker on the last shared block; pxcache_breakpoints does so from request two.",
    Cause.SHARED_IN_BLOCK: "Move the text that varies into a block of its own, after the shared text.",
    Cause.SHARED_BEHIND_CHANGE: "Move the text that varies behind the shared text, into a block of its own.",
    Cause.EPOCH: "Nothing to do: old turns were rewritten because that is expected to cost less.",
    Cause.OWN_FAULT: "The client's prefix held and pxcache's did not: see this request's warnings, and report it.",
    Cause.UNEXPLAINED: "Nothing changed or was due to expire: the provider dropped the entry or used another machine.",
}


class Miss(Struct, frozen=True):
    """A cache miss, as an event records it."""

    cause: Cause  # from the table of causes
    detail: str  # names tools and settings, never prompt text
    lost_tokens: int  # that had been sent before, and were not read from the cache
    lost_usd: float | None  # what those tokens cost above the price of reading them
    basis: str  # reported, or estimated where the provider gave no cache figure
    advice: str  # how to avoid such a miss
    place: Break | None = None  # the change to blame: in the client's request, or in the sent one if it is pxcache's
    certainty: Certainty = Certainty.UNKNOWN  # how sure the cause is


class Verdict(NamedTuple):
    cause: Cause
    certainty: Certainty
    detail: str = ""
    place: Break | None = None


def price_miss(verdict: Verdict, lost: int, billed: Counts, model: "Model", at: float, *, is_reported: bool) -> Miss:
    """Return the miss of `lost` tokens in a request that was billed so. `is_reported` tells whether its read was."""
    usd = model.dollars(surcharge(lost, billed, model.cache), billed.input or 0, at)
    basis = "reported" if is_reported else "estimated"
    return Miss(
        verdict.cause, verdict.detail, lost, usd, basis, ADVICE[verdict.cause], verdict.place, verdict.certainty
    )


def surcharge(lost: int, billed: Counts, rules: "CacheRules") -> float:
    """Return what the first `lost` tokens after the hit cost above reading them, in plain input tokens.

    In a request, the tokens that are written for the longest lifetime come first, and those that are not written last.
    """
    by_lifetime = billed.written_by_lifetime
    parts = sorted(((rules.write_price(name), size) for name, size in by_lifetime.items()), reverse=True)
    written_otherwise = max((billed.written or 0) - sum(by_lifetime.values()), 0)
    parts.append((rules.write_price(), written_otherwise))
    parts.append((1.0, lost))
    extra = 0.0
    for price, size in parts:
        taken = min(size, lost)
        extra += taken * (price - rules.read)
        lost -= taken
    return extra
