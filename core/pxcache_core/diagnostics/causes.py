"""Why a request read less from the cache than it had sent before, and what that cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from pxcache_core.catalog.models import Model
from pxcache_core.diagnostics.billing import Account
from pxcache_core.diagnostics.branch_store import Branch
from pxcache_core.diagnostics.diff import Break, split_from, tool_changes
from pxcache_core.diagnostics.traces import Change
from pxcache_core.prompt.layers import messages_of, same_layers, static_length


class Cause(StrEnum):
    CLOCK = "clock, date or id changed"
    SYSTEM = "system prompt changed"
    TOOLS_ADDED = "tools added"
    TOOLS_REMOVED = "tools removed"
    TOOLS_CHANGED = "tools changed"
    TOOLS_REORDERED = "tools reordered"
    HISTORY_EDITED = "history edited"
    HISTORY_INSERTED = "history inserted"
    HISTORY_COMPACTED = "history compacted"
    MODEL = "model changed"
    SETTING = "setting changed"
    EXPIRED = "entry expired"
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


ADVICE = {
    Cause.CLOCK: "Keep dates, times and ids out of the prefix: put them in the newest message.",
    Cause.SYSTEM: "Keep the system prompt fixed, and add new instructions as a message.",
    Cause.TOOLS_ADDED: "Load every tool before the first request, or add it as a deferred tool.",
    Cause.TOOLS_REMOVED: "Keep the tool list fixed, and refuse unwanted calls when they come.",
    Cause.TOOLS_CHANGED: "Keep anything that varies out of tool descriptions and schemas.",
    Cause.TOOLS_REORDERED: "Sort the tools, or switch pxcache_repair on.",
    Cause.HISTORY_EDITED: "Append to the history; every edit bills all that follows it again.",
    Cause.HISTORY_INSERTED: "Add new context at the end of the conversation, not among earlier messages.",
    Cause.HISTORY_COMPACTED: "Compact rarely, and best after a pause, when the cache is cold anyway.",
    Cause.MODEL: "Each model has its own cache: switch between conversations, not within one.",
    Cause.SETTING: "Choose thinking, effort and tool choice before the first request.",
    Cause.EXPIRED: "If such pauses are usual, use a longer lifetime, or an API key, which gets renewals.",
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
    Cause.UNEXPLAINED: "The prefix held and was fresh: the provider evicted it or served it from another machine.",
}
RECOUNT_ERROR = 0.01  # by which two counts of the same prefix may differ
_LEAST_LOSS = 128  # tokens
_MOST_TOOLS_NAMED = 5


class Miss(Struct, frozen=True):
    cause: Cause
    detail: str  # names tools and settings, never prompt text
    lost_tokens: int
    lost_usd: float | None
    basis: str  # reported, or estimated where the provider gave no cache figure
    advice: str
    place: Break | None = None  # the change to blame: in the client's request, or in the sent one if it is pxcache's


@dataclass(frozen=True)
class Comparison:
    """All that `explain` knows of a request and of the earlier one that it was compared with."""

    branch: Branch
    account: Account
    change_from: Callable[[str], Change | None]  # the client's change to blame, in a section or after it
    settings: list[str]  # that changed
    forks: bool
    summarised: bool
    repaired: bool  # what the client changed in its head was undone
    other_epochs: bool
    billing_line_changed: bool  # on a host where that line is part of the prompt
    other_caller: bool  # the earlier request had another credential or host, and so perhaps another cache
    repeats: bool  # it holds no reply to the earlier request, and may be somebody else's
    drops_reminder: bool  # its messages differ only in that they lack the text which ended the earlier request


class Verdict(NamedTuple):
    cause: Cause
    detail: str = ""
    place: Break | None = None


def explain(compared: Comparison, model: Model, at: float) -> Miss | None:
    """Return the request's cache miss with its cause and cost, or None if it read all that it could have."""
    account = compared.account
    resent, slack = _resent(compared)
    if (lost := resent - account.read) <= slack or _is_anothers(compared):
        return None
    verdict = _before_sending(compared, at) or _broken_prefix(compared) or _whole_prefix(compared, resent)
    if verdict.cause is Cause.UNEXPLAINED and compared.other_caller:
        return None
    return priced(verdict, lost, account, model, at)


def priced(verdict: Verdict, lost: int, account: Account, model: Model, at: float) -> Miss:
    """Return the miss of `lost` tokens, with what they cost above a read."""
    cause, detail, place = verdict
    money = model.dollars(account.surcharge(lost), account.sent.shape.tokens, at)
    basis = "reported" if account.is_read_reported else "estimated"
    return Miss(cause, detail, lost, money, basis, ADVICE[cause], place)


def _is_anothers(compared: Comparison) -> bool:
    """Return whether the request only repeats a prompt that was cached under another key, and so lost nothing."""
    return compared.repeats and (compared.other_caller or "prompt_cache_key" in compared.settings)


def _resent(compared: Comparison) -> tuple[int, float]:
    """Return how many tokens repeat the earlier request, and how many may go unread with nothing wrong."""
    account, branch, sent = compared.account, compared.branch, compared.account.sent
    extends, left = sent.extends, branch.left_for(sent.shape.tokens)
    is_comparable = extends and "model" not in compared.settings
    if is_comparable and left is not None and account.usage.size:
        resent = min(left, sent.shape.tokens)
        slack = sent.shape.rules.step + RECOUNT_ERROR * resent if account.is_read_reported else sent.slack(resent)
    else:
        turns = _turns_resent(compared)
        resent = sent.shape.sums[sum(layer.turn < turns for layer in sent.shape.layers)]
        resent = min(resent, left or branch.context or resent) if is_comparable else resent
        slack = sent.slack(resent)
    if branch.context and branch.reported is None:  # how much its searches added to the history can only be guessed
        slack = max(slack, resent / 2)
    # A coarse cache may leave much unread, but a loss that the request itself makes certain counts at any size.
    is_whole_block = compared.drops_reminder and sent.shape.rules.kind != "automatic"
    readable = sent.shape.sums[sent.shared] if is_whole_block else sent.shared_tokens
    certain = resent - readable if not extends else 0 if account.read or account.predicted else resent
    return resent, _LEAST_LOSS if certain > _LEAST_LOSS else slack


def _turns_resent(compared: Comparison) -> int:
    client, earlier = compared.account.client, compared.branch.client
    layers = client.shape.layers
    newest = layers[-1].turn
    if compared.summarised or same_layers(messages_of(earlier), messages_of(layers)):
        return newest + 1
    if compared.forks:
        return layers[min(client.shared, len(layers) - 1)].turn
    # Turns may have been put in or taken out, so look for where the earlier request's end is now.
    moved = (layer.turn for layer in reversed(layers) if layer.identity == earlier[-1].identity and layer.turn < newest)
    return min(next(moved, earlier[-1].turn) + 1, newest)


def _before_sending(compared: Comparison, now: float) -> Verdict | None:
    """Return a cause that would have lost the entry whatever the request held: another model, or expiry."""
    branch = compared.branch
    if "model" in compared.settings:
        return Verdict(Cause.MODEL, f"was {branch.model}")
    if branch.sent_warmth.entries and now > max(branch.sent_warmth.expires, compared.account.sent.warmth.expires):
        return Verdict(Cause.EXPIRED, f"idle for {(now - branch.at) / 60:.0f} min")
    return None


def _broken_prefix(compared: Comparison) -> Verdict | None:
    """Return the change, the client's or pxcache's, that broke the sent prefix, or None if it held."""
    sent = compared.account.sent
    split = split_from(sent.earlier, sent.shape.layers)
    broke = split.found if split else None
    head = _head_verdict(compared, broke) if broke else None
    if head and not compared.repaired and sent.shared <= static_length(sent.earlier):
        return head
    if compared.settings:
        return Verdict(Cause.SETTING, ", ".join(compared.settings))
    if broke is None:
        return None
    if change := compared.change_from("messages"):
        return _reminder_verdict(compared, change) if compared.drops_reminder else _history_verdict(compared, change)
    if compared.other_epochs:
        return Verdict(Cause.EPOCH, place=broke)
    return head or (None if compared.forks else Verdict(Cause.OWN_FAULT, place=broke))


def _head_verdict(compared: Comparison, broke: Break) -> Verdict | None:
    """Return what the client changed ahead of its messages. Its tools count as reordered only if ours broke too."""
    client = compared.account.client
    change = compared.change_from("tools")
    if change and change.found.section == "tools":
        tools = tool_changes(client.earlier, client.shape.layers)
        for cause, names in {
            Cause.TOOLS_ADDED: tools.added,
            Cause.TOOLS_REMOVED: tools.removed,
            Cause.TOOLS_CHANGED: tools.changed if broke.section == "tools" else (),
            Cause.TOOLS_REORDERED: tools.moved if broke.section == "tools" else (),
        }.items():
            if names:
                return Verdict(cause, name_tools(names), change.found)
        change = compared.change_from("system")
    if change and change.found.section == "system":
        return Verdict(Cause.CLOCK if change.only_clock else Cause.SYSTEM, place=change.found)
    return None


def name_tools(names: Sequence[str]) -> str:
    """Return the first few names, and how many more there are."""
    more = f" and {len(names) - _MOST_TOOLS_NAMED} more" if len(names) > _MOST_TOOLS_NAMED else ""
    return ", ".join(names[:_MOST_TOOLS_NAMED]) + more


def _history_verdict(compared: Comparison, change: Change) -> Verdict:
    client = compared.account.client
    before, now = messages_of(client.earlier), messages_of(client.shape.layers)
    remaining = (layer.identity for layer in now)
    if change.only_clock:
        cause = Cause.CLOCK
    elif all(layer.identity in remaining for layer in before):
        cause = Cause.HISTORY_INSERTED
    elif compared.summarised or (len(now) < len(before) and now[-1].turn < before[-1].turn):
        cause = Cause.HISTORY_COMPACTED
    else:
        cause = Cause.HISTORY_EDITED
    return Verdict(cause, place=change.found)


def _reminder_verdict(compared: Comparison, change: Change) -> Verdict | None:
    """Return what a reminder that is gone has cost, or None if the cache could have done without it."""
    branch, sent = compared.branch, compared.account.sent
    ahead = sent.shape.sums[sent.shared]
    if ahead - sent.forecast <= sent.slack(ahead):
        is_inside = sent.forecast - compared.account.read <= sent.slack(sent.forecast) and change.found.offset
        return Verdict(Cause.REMINDER_IN_BLOCK, place=change.found) if is_inside else None
    if len(sent.shape.live_entries(branch.sent_warmth, sent.now)) == len(branch.sent_warmth.live(sent.now)):
        return None  # no entry ended behind it
    client = any(layer.marker is not None for layer in branch.client[change.found.layer :])
    ours = branch.sent[-1].marker is not None
    whose = "the client's own marker" if client else "pxcache's, which now moves it" if ours else "the automatic marker"
    return Verdict(Cause.MOVING_MARKER, whose, change.found)


def _whole_prefix(compared: Comparison, resent: int) -> Verdict:
    """Return why a prefix that went out unchanged was not read."""
    account, branch, sent = compared.account, compared.branch, compared.account.sent
    rules = sent.shape.rules
    if account.usage.compacted:
        return Verdict(Cause.HISTORY_COMPACTED, "by the provider")
    if resent < rules.minimum:
        shortened = ", which only the client's own request had reached" if account.client.forecast else ""
        return Verdict(Cause.TOO_SHORT, f"the minimum is {rules.minimum:,} tokens{shortened}")
    foreseen = 2 * (resent - account.predicted) >= resent - account.read
    if foreseen and (verdict := _no_entry(compared)):
        return verdict
    if compared.billing_line_changed:
        return Verdict(Cause.CLOCK, "the client's billing line, which this host does not strip")
    if not compared.forks and (account.usage.input or 0) < (branch.reported or 0) * (1 - RECOUNT_ERROR):
        return Verdict(Cause.HISTORY_COMPACTED, "by the provider, which counted fewer tokens than before")
    return Verdict(Cause.UNEXPLAINED)


def _no_entry(compared: Comparison) -> Verdict | None:
    sent = compared.account.sent
    shape, explicit = sent.shape, sent.shape.rules.kind == "explicit"
    last_marker = max(shape.writes, default=0)
    if explicit and any(sent.hit < at <= last_marker for at in shape.live_entries(sent.warmth, sent.now)):
        return Verdict(Cause.LOOKBACK)
    had_entries = compared.branch.sent_warmth.entries or not shape.needs_markers
    if compared.forks and had_entries and last_marker and shape.layers[last_marker - 1].turn >= 0:
        return Verdict(Cause.EXPIRED, "no entry is left where this fork begins")
    if not shape.needs_markers:
        return None
    return Verdict(Cause.NO_BREAKPOINT, "" if explicit else "prompt_cache_options.mode is explicit")
