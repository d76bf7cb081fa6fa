"""Why a request read less from the cache than it had sent before, and what that cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct

from pxcache_core.diagnose.billing import Account
from pxcache_core.diagnose.branches import Branch, Kinship, Relation
from pxcache_core.diagnose.diff import Break, tool_changes
from pxcache_core.layers import Layer, static_length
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
    Cause.NO_BREAKPOINT: "Mark the last block with cache_control; pxcache_breakpoints does so from the second turn.",
    Cause.LOOKBACK: "Put a marker where the previous request ended, or leave pxcache a free one.",
    Cause.EPOCH: "Nothing to do: old turns were rewritten because that is expected to cost less.",
    Cause.OWN_FAULT: "The client's prefix held and pxcache's did not: see this request's warnings, and report it.",
    Cause.UNEXPLAINED: "The prefix held and was fresh: the provider evicted it or served it from another machine.",
}
_RECOUNT_ERROR = 0.01


class Miss(Struct, frozen=True):
    cause: Cause
    detail: str  # names tools and settings, never prompt text
    lost_tokens: int
    lost_usd: float | None
    basis: str  # reported, or estimated where the provider gave no cache figure
    advice: str


@dataclass(frozen=True)
class Evidence:
    kin: Kinship
    account: Account
    found: Break | None  # in the client's request
    only_clock: bool
    settings: list[str]  # that changed
    began_epoch: bool
    billing_line_changed: bool  # on a host where that line is part of the prompt


def explain(evidence: Evidence, model: Model, at: float) -> Miss | None:
    """None where the request read all that it could have."""
    account, branch = evidence.account, evidence.kin.branch
    if branch is None or not (lost := _lost_tokens(evidence, branch)):
        return None
    cause, detail = _cause(evidence, branch, at)
    rules, shape = model.cache, account.sent.shape
    repaid = rules.write_price(shape.writes[max(shape.writes)]) if shape.writes else 1.0
    money = model.dollars(lost * (repaid - rules.read), shape.tokens, at)
    return Miss(cause, detail, lost, money, "estimated" if account.usage.read is None else "reported", ADVICE[cause])


def _lost_tokens(evidence: Evidence, branch: Branch) -> int:
    account, relation = evidence.account, evidence.kin.relation
    sent, client = account.sent, account.client
    if sent.shared == len(branch.sent) and branch.reported and account.usage.read is not None:
        resent = min(branch.reported, sent.shape.tokens)
        slack = sent.shape.rules.step + _RECOUNT_ERROR * resent
    else:
        layers = sent.shape.layers
        everything = evidence.kin.summarised or layers[-1].turn <= 0 or relation is Relation.RETRY
        turn = layers[-1].turn + 1 if everything else layers[-1].turn
        if relation is not Relation.DIVERGES and client.shared < len(client.shape.layers):
            turn = min(turn, client.shape.layers[client.shared].turn)
        resent = sent.shape.sums[next((at for at, layer in enumerate(layers) if layer.turn >= turn), len(layers))]
        slack = (
            account.slack(resent)
            if sent.shared == len(branch.sent) or relation is Relation.FORK
            else sent.shape.rules.step
        )
    return resent - account.read if resent - account.read > slack else 0


def _cause(evidence: Evidence, branch: Branch, now: float) -> tuple[Cause, str]:
    account, sent = evidence.account, evidence.account.sent
    rules, idle = sent.shape.rules, now - branch.at
    if "model" in evidence.settings:
        return Cause.MODEL, f"was {branch.model}"
    if branch.sent_warmth.entries and now > sent.warmth.expires and not evidence.settings:
        return Cause.EXPIRED, f"idle for {idle / 60:.0f} min"
    if sent.shared < min(len(branch.sent), len(sent.shape.layers)):
        broke_at = sent.shape.layers[sent.shared]
        if evidence.found and evidence.kin.relation is Relation.DIVERGES and not _repaired(evidence, broke_at.turn):
            return _client_cause(evidence, evidence.found, branch)
        if evidence.began_epoch:
            return Cause.EPOCH, ""
        if evidence.kin.relation is not Relation.FORK:
            return Cause.OWN_FAULT, f"at {broke_at.section}[{broke_at.index}]"
    if evidence.settings:
        return Cause.SETTING, ", ".join(evidence.settings)
    if (branch.reported or sum(layer.tokens for layer in branch.sent)) < rules.minimum:
        return Cause.TOO_SHORT, f"the minimum is {rules.minimum:,} tokens"
    if not account.missed_prediction:
        if rules.kind == "explicit":
            return _marker_cause(evidence)
        if evidence.kin.relation is Relation.FORK and not sent.hit:
            return Cause.EXPIRED, "no entry is left where this fork begins"
    if evidence.billing_line_changed:
        return Cause.CLOCK, "the client's billing line, which this host does not strip"
    return Cause.UNEXPLAINED, ""


def _repaired(evidence: Evidence, sent_turn: int) -> bool:
    """Whether the client broke only its head, which was repaired: then the cause is not the client's."""
    client = evidence.account.client
    if evidence.found is None or evidence.found.section == "messages" or sent_turn < 0:
        return False
    return (
        evidence.began_epoch
        or _messages(client.earlier) == _messages(client.shape.layers)[: len(_messages(client.earlier))]
    )


def _messages(layers: Sequence[Layer]) -> list[tuple[bytes, int, str]]:
    return [layer.identity for layer in layers[static_length(layers) :]]


def _marker_cause(evidence: Evidence) -> tuple[Cause, str]:
    sent = evidence.account.sent
    beyond = [at for at in sent.shape.live_entries(sent.warmth, sent.now) if at > sent.hit]
    if beyond and max(sent.shape.writes, default=0) >= beyond[0]:
        return Cause.LOOKBACK, ""
    if (
        evidence.kin.relation is Relation.FORK
        and sent.shape.writes
        and any(layer.marker is not None for layer in sent.earlier)
    ):
        return Cause.EXPIRED, "no entry is left where this fork begins"
    return Cause.NO_BREAKPOINT, ""


def _client_cause(evidence: Evidence, found: Break, branch: Branch) -> tuple[Cause, str]:
    account = evidence.account
    layers = account.client.shape.layers
    head_held = account.sent.shared >= static_length(account.sent.shape.layers) == static_length(branch.sent)
    if found.section != "messages" and not head_held:
        tools = tool_changes(branch.client, layers)
        tools_held = account.sent.shape.layers[account.sent.shared].section != "tools" and not (
            tools.added or tools.removed
        )
        for cause, names in {
            Cause.TOOLS_ADDED: tools.added,
            Cause.TOOLS_REMOVED: tools.removed,
            Cause.TOOLS_CHANGED: tools.changed,
            Cause.TOOLS_REORDERED: tools.moved,
        }.items():
            if names and not tools_held:
                return cause, ", ".join(names[:5])
        return Cause.CLOCK if evidence.only_clock and found.section == "system" else Cause.SYSTEM, ""
    if evidence.only_clock and found.section == "messages":
        return Cause.CLOCK, ""
    before, now = _messages(branch.client), _messages(layers)
    remaining = iter(now)
    if all(identity in remaining for identity in before):
        return Cause.HISTORY_INSERTED, ""
    shrunk = evidence.kin.summarised or (len(now) < len(before) and layers[-1].turn < branch.client[-1].turn)
    return Cause.HISTORY_COMPACTED if shrunk else Cause.HISTORY_EDITED, ""
