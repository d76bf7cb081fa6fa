"""Why a request read less from the cache than it had sent before, and what that cost."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from pxcache_core.diagnose.billing import Account
from pxcache_core.diagnose.branches import Branch
from pxcache_core.diagnose.diff import Break, split_from, tool_changes
from pxcache_core.diagnose.traces import Change
from pxcache_core.layers import messages_of, same_layers, static_length
from pxcache_core.models import Model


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
    Cause.EXPIRED: "Use a longer cache lifetime, or pxcache_keep_alive, if such pauses are usual.",
    Cause.TOO_SHORT: "Nothing to do: caching starts once the prompt reaches the model's minimum.",
    Cause.NO_BREAKPOINT: "Put a cache marker on the last block; for Claude, pxcache_breakpoints does so from turn two.",
    Cause.LOOKBACK: "Put a marker where the previous request ended, or leave pxcache a free one.",
    Cause.EPOCH: "Nothing to do: old turns were rewritten because that is expected to cost less.",
    Cause.OWN_FAULT: "The client's prefix held and pxcache's did not: see this request's warnings, and report it.",
    Cause.UNEXPLAINED: "The prefix held and was fresh: the provider evicted it or served it from another machine.",
}
_RECOUNT_ERROR = 0.01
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
class Evidence:
    """A request, against the earlier one that it was compared with."""

    branch: Branch
    account: Account
    change_from: Callable[[str], Change | None]  # the client's first divergence in a section or after it
    settings: list[str]  # that changed
    forks: bool
    summarised: bool
    repaired: bool  # what the client changed in its head was undone
    other_epochs: bool
    billing_line_changed: bool  # on a host where that line is part of the prompt


class _Verdict(NamedTuple):
    cause: Cause
    detail: str = ""
    place: Break | None = None


def explain(evidence: Evidence, model: Model, at: float) -> Miss | None:
    """None where the request read all that it could have."""
    account = evidence.account
    resent, slack = _resent(evidence)
    if (lost := resent - account.read) <= slack:
        return None
    cause, detail, place = _before_sending(evidence, at) or _broken_prefix(evidence) or _whole_prefix(evidence, resent)
    money = model.dollars(account.surcharge(lost), account.sent.shape.tokens, at)
    basis = "estimated" if account.usage.read is None else "reported"
    return Miss(cause, detail, lost, money, basis, ADVICE[cause], place)


def _resent(evidence: Evidence) -> tuple[int, float]:
    """The tokens that stand for what the earlier request held, and how many may go unread with nothing wrong."""
    account, branch, sent = evidence.account, evidence.branch, evidence.account.sent
    extends = sent.shared == len(branch.sent)
    if extends and branch.reported and account.usage.input and "model" not in evidence.settings:
        resent = min(branch.reported, sent.shape.tokens)
        slack = account.slack(resent) if account.usage.read is None else sent.shape.rules.step + _RECOUNT_ERROR * resent
    else:
        turns = _turns_resent(evidence)
        resent = sent.shape.sums[sum(layer.turn < turns for layer in sent.shape.layers)]
        slack = account.slack(resent)
    # A coarse cache may leave much unread, but a loss that the request itself makes certain counts at any size.
    certain = resent - sent.shared_tokens if not extends else 0 if account.read or account.predicted else resent
    return resent, _LEAST_LOSS if certain > _LEAST_LOSS else slack


def _turns_resent(evidence: Evidence) -> int:
    client, earlier = evidence.account.client, evidence.branch.client
    layers = client.shape.layers
    newest = layers[-1].turn
    if evidence.summarised or same_layers(messages_of(earlier), messages_of(layers)):
        return newest + 1
    if evidence.forks:
        return layers[min(client.shared, len(layers) - 1)].turn
    # Turns may have been put in or taken out, so look for where the earlier request's end is now.
    moved = (layer.turn for layer in reversed(layers) if layer.identity == earlier[-1].identity and layer.turn < newest)
    return min(next(moved, earlier[-1].turn) + 1, newest)


def _before_sending(evidence: Evidence, now: float) -> _Verdict | None:
    """The causes that would have lost the entry whatever the request held."""
    branch = evidence.branch
    if "model" in evidence.settings:
        return _Verdict(Cause.MODEL, f"was {branch.model}")
    if branch.sent_warmth.entries and now > max(branch.sent_warmth.expires, evidence.account.sent.warmth.expires):
        return _Verdict(Cause.EXPIRED, f"idle for {(now - branch.at) / 60:.0f} min")
    return None


def _broken_prefix(evidence: Evidence) -> _Verdict | None:
    """Who changed what went out, if it changed."""
    sent = evidence.account.sent
    split = split_from(sent.earlier, sent.shape.layers)
    broke = split.found if split else None
    head = _head_verdict(evidence, broke) if broke else None
    if head and not evidence.repaired and sent.shared <= static_length(sent.earlier):
        return head
    if evidence.settings:
        return _Verdict(Cause.SETTING, ", ".join(evidence.settings))
    if broke is None:
        return None
    if change := evidence.change_from("messages"):
        return _history_verdict(evidence, change)
    if evidence.other_epochs:
        return _Verdict(Cause.EPOCH, place=broke)
    return head or (None if evidence.forks else _Verdict(Cause.OWN_FAULT, place=broke))


def _head_verdict(evidence: Evidence, broke: Break) -> _Verdict | None:
    """What the client changed ahead of its messages. The order of the tools is no cause if theirs held as sent."""
    client = evidence.account.client
    change = evidence.change_from("tools")
    if change and change.found.section == "tools":
        tools = tool_changes(client.earlier, client.shape.layers)
        for cause, names in {
            Cause.TOOLS_ADDED: tools.added,
            Cause.TOOLS_REMOVED: tools.removed,
            Cause.TOOLS_CHANGED: tools.changed if broke.section == "tools" else (),
            Cause.TOOLS_REORDERED: tools.moved if broke.section == "tools" else (),
        }.items():
            if names:
                more = f" and {len(names) - _MOST_TOOLS_NAMED} more" if len(names) > _MOST_TOOLS_NAMED else ""
                return _Verdict(cause, ", ".join(names[:_MOST_TOOLS_NAMED]) + more, change.found)
        change = evidence.change_from("system")
    if change and change.found.section == "system":
        return _Verdict(Cause.CLOCK if change.only_clock else Cause.SYSTEM, place=change.found)
    return None


def _history_verdict(evidence: Evidence, change: Change) -> _Verdict:
    client = evidence.account.client
    before, now = messages_of(client.earlier), messages_of(client.shape.layers)
    remaining = (layer.identity for layer in now)
    if change.only_clock:
        cause = Cause.CLOCK
    elif all(layer.identity in remaining for layer in before):
        cause = Cause.HISTORY_INSERTED
    elif evidence.summarised or (len(now) < len(before) and now[-1].turn < before[-1].turn):
        cause = Cause.HISTORY_COMPACTED
    else:
        cause = Cause.HISTORY_EDITED
    return _Verdict(cause, place=change.found)


def _whole_prefix(evidence: Evidence, resent: int) -> _Verdict:
    """Why a prefix that went out unchanged was not read."""
    account, branch, sent = evidence.account, evidence.branch, evidence.account.sent
    rules = sent.shape.rules
    if resent < rules.minimum:
        shortened = ", which only the client's own request had reached" if account.client.forecast else ""
        return _Verdict(Cause.TOO_SHORT, f"the minimum is {rules.minimum:,} tokens{shortened}")
    foreseen = 2 * (resent - account.predicted) >= resent - account.read
    if foreseen and (verdict := _no_entry(evidence)):
        return verdict
    if evidence.billing_line_changed:
        return _Verdict(Cause.CLOCK, "the client's billing line, which this host does not strip")
    if not evidence.forks and (account.usage.input or 0) < (branch.reported or 0) * (1 - _RECOUNT_ERROR):
        return _Verdict(Cause.HISTORY_COMPACTED, "by the provider, which counted fewer tokens than before")
    return _Verdict(Cause.UNEXPLAINED)


def _no_entry(evidence: Evidence) -> _Verdict | None:
    sent = evidence.account.sent
    shape, explicit = sent.shape, sent.shape.rules.kind == "explicit"
    last_marker = max(shape.writes, default=0)
    if explicit and any(sent.hit < at <= last_marker for at in shape.live_entries(sent.warmth, sent.now)):
        return _Verdict(Cause.LOOKBACK)
    if evidence.forks and last_marker and shape.layers[last_marker - 1].turn >= 0:
        return _Verdict(Cause.EXPIRED, "no entry is left where this fork begins")
    if not shape.needs_markers:
        return None
    return _Verdict(Cause.NO_BREAKPOINT, "" if explicit else "prompt_cache_options.mode is explicit")
