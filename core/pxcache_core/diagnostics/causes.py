"""Names the cause of a cache miss, and works out what the miss cost.

The proxy, the audit and the CI guard know different things about a request. Each fills in a `MissFacts` as far as it
can, and the first of the `RULES` that applies gives the cause. The manual's table of causes is made from those rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from pxcache_core.catalog.models import CacheRules, Model
from pxcache_core.diagnostics.billing import Account  # forwards
from pxcache_core.diagnostics.branch_store import Branch  # forwards
from pxcache_core.diagnostics.diff import Break, ToolChanges, split_from, tool_changes
from pxcache_core.diagnostics.traces import Change  # forwards
from pxcache_core.prompt.layers import messages_of, same_layers, static_length  # forwards
from pxcache_core.prompt.usage import Counts

RECOUNT_ERROR = 0.01  # the share by which two counts of the same prefix may differ

_MOST_TOOLS_NAMED = 5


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


class Miss(Struct, frozen=True):
    """A cache miss, as an event records it."""

    cause: Cause
    detail: str  # names tools and settings, never prompt text
    lost_tokens: int
    lost_usd: float | None  # what those tokens cost above the price of reading them
    basis: str  # reported, or estimated where the provider gave no cache figure
    advice: str
    place: Break | None = None  # the change to blame: in the client's request, or in the sent one if it is pxcache's


class HeadChange(Struct, frozen=True, kw_only=True):
    """What the client changed in its tools or its system prompt."""

    place: Break | None = None
    tools: ToolChanges = ToolChanges()
    system: bool = False
    only_clock: bool = False  # nothing but a date, time or id changed in the system prompt
    was_absorbed: bool = False  # pxcache repaired the change, or the head that it sent stayed the same


class HistoryChange(Struct, frozen=True, kw_only=True):
    """What the client changed among its earlier messages."""

    place: Break
    only_clock: bool = False
    keeps_all: bool = False  # every earlier message is still there, in order
    drops_turns: bool = False  # turns are gone, or a summary has replaced them
    # A reminder is text that ended the earlier request and is missing from this one. It excludes the three above.
    reminder_marker: str | None = None  # whose marker ended an entry behind the reminder
    reminder_in_block: bool = False  # the reminder was the end of a longer block


class SharedText(Struct, frozen=True, kw_only=True):
    """What a one-shot request repeats of another. The unread tokens are divided by the first difference."""

    place: Break
    repeated: int
    unread_ahead: int  # in whole blocks ahead of the difference
    unread_inside: int  # at the start of the block that differs
    unread_behind: int
    only_clock: bool = False

    @property
    def most_unread(self) -> int:
        return max(self.unread_ahead, self.unread_inside, self.unread_behind)


class MissFacts(Struct, frozen=True, kw_only=True):
    """What is known of a request that read too little, and of the earlier request that it should have read.

    A field that is left out is unknown, and no rule applies because of it.
    """

    minimum: int = 0  # the fewest tokens that the model caches
    earlier_model: str | None = None  # if it was another
    expired_after: float | None = None  # the pause in seconds, if the entry did not last so long
    settings: Sequence[str] = ()  # those that changed and void the cache
    head: HeadChange | None = None
    is_too_short: bool = False  # the part that could be cached is below the minimum
    lacks_marker: bool = False  # the model caches only at markers, and none covered the unread part

    # An agent's log has the provider's counts, but not the requests.
    earlier_too_short: bool = False
    earlier_wrote_nothing: bool = False  # of the tokens that went unread
    logged_compaction: bool = False
    agent_updated: bool = False
    became_shorter: bool = False

    # The proxy has seen both requests.
    shared: SharedText | None = None
    history: HistoryChange | None = None
    sent_break: Break | None = None  # where the request that pxcache sent leaves the one that it sent before
    new_epoch: bool = False
    forks: bool = False
    provider_compacted: bool = False
    provider_counted_fewer: bool = False  # than for the earlier request, which this one holds
    shortened_by_pxcache: bool = False  # the client's own request would have reached the minimum
    beyond_lookback: bool = False
    fork_has_no_entry: bool = False
    declines_automatic_marker: bool = False
    billing_line_changed: bool = False  # on a host where that line is part of the prompt

    @property
    def blamed_head(self) -> HeadChange:
        """The change to the head, or no change if it was absorbed and something else explains the miss."""
        is_explained = self.settings or self.history or self.new_epoch
        if self.head is None or (self.head.was_absorbed and is_explained):
            return HeadChange()
        return self.head

    @property
    def own_break(self) -> Break | None:
        """The break in the sent request, unless the client's history explains it."""
        return None if self.history else self.sent_break


class Verdict(NamedTuple):
    cause: Cause
    detail: str = ""
    place: Break | None = None


@dataclass(frozen=True)
class Rule:
    """One row of the table of causes. A cause has a row for each kind of evidence."""

    cause: Cause
    description: str
    applies: Callable[[MissFacts], object]  # the rule applies if this returns a true value
    detail: Callable[[MissFacts], str] = lambda facts: ""
    place: Callable[[MissFacts], Break | None] = lambda facts: None

    @property
    def advice(self) -> str:
        return ADVICE[self.cause]


def _tools_rule(cause: Cause, description: str, names: Callable[[ToolChanges], Sequence[str]]) -> Rule:
    return Rule(
        cause,
        f"{description} `detail` names the tools.",
        lambda facts: names(facts.blamed_head.tools),
        detail=lambda facts: name_tools(names(facts.blamed_head.tools)),
        place=lambda facts: facts.blamed_head.place,
    )


def _system_rule(cause: Cause, description: str, applies: Callable[[HeadChange], bool]) -> Rule:
    return Rule(
        cause,
        description,
        lambda facts: facts.blamed_head.system and applies(facts.blamed_head),
        place=lambda facts: facts.blamed_head.place,
    )


def _history_rule(cause: Cause, description: str, applies: Callable[[HistoryChange], object]) -> Rule:
    return Rule(
        cause,
        description,
        lambda facts: facts.history and applies(facts.history),
        detail=lambda facts: (facts.history and facts.history.reminder_marker) or "",
        place=lambda facts: facts.history and facts.history.place,
    )


def _one_shot_rule(cause: Cause, description: str, applies: Callable[[SharedText], bool]) -> Rule:
    return Rule(
        cause,
        description,
        lambda facts: facts.shared and applies(facts.shared),
        detail=lambda facts: f"{facts.shared and facts.shared.repeated:,} tokens repeat another request",
        place=lambda facts: facts.shared and facts.shared.place,
    )


def name_tools(names: Sequence[str]) -> str:
    """Return the first few names, and how many more there are."""
    listed = ", ".join(names[:_MOST_TOOLS_NAMED])
    if len(names) > _MOST_TOOLS_NAMED:
        return f"{listed} and {len(names) - _MOST_TOOLS_NAMED} more"
    return listed


def _name_minimum(facts: MissFacts) -> str:
    detail = f"the minimum is {facts.minimum:,} tokens"
    if facts.shortened_by_pxcache:
        return f"{detail}, which only the client's own request had reached"
    return detail


RULES = (
    _one_shot_rule(
        Cause.SHARED_UNMARKED,
        "One-shot requests begin with the same blocks, and no entry ended there.",
        lambda shared: shared.unread_ahead == shared.most_unread,
    ),
    _one_shot_rule(
        Cause.SHARED_IN_BLOCK,
        "One-shot requests begin alike and part inside a block, as with a document and a question in one.",
        lambda shared: shared.unread_inside == shared.most_unread,
    ),
    _one_shot_rule(
        Cause.CLOCK,
        "One-shot requests share long text, but behind a date, time or id.",
        lambda shared: shared.only_clock,
    ),
    _one_shot_rule(
        Cause.SHARED_BEHIND_CHANGE,
        "One-shot requests share long text, but behind something that varies, such as a name.",
        lambda shared: True,
    ),
    Rule(
        Cause.MODEL,
        "The earlier request went to another model, which `detail` names.",
        lambda facts: facts.earlier_model is not None,
        detail=lambda facts: f"was {facts.earlier_model}",
    ),
    Rule(
        Cause.TOO_SHORT,
        "In an agent's log, the earlier request was below the model's minimum.",
        lambda facts: facts.earlier_too_short,
        detail=_name_minimum,
    ),
    Rule(
        Cause.NO_BREAKPOINT,
        "In an agent's log, the earlier request never wrote the unread tokens.",
        lambda facts: facts.earlier_wrote_nothing,
    ),
    Rule(
        Cause.EXPIRED,
        "The pause was longer than the entry's lifetime.",
        lambda facts: facts.expired_after is not None,
        detail=lambda facts: f"idle for {(facts.expired_after or 0) / 60:.0f} min",
    ),
    Rule(Cause.HISTORY_COMPACTED, "An agent's log records a compaction.", lambda facts: facts.logged_compaction),
    _tools_rule(Cause.TOOLS_ADDED, "A tool is new.", lambda tools: tools.added),
    _tools_rule(Cause.TOOLS_REMOVED, "A tool is gone.", lambda tools: tools.removed),
    _tools_rule(Cause.TOOLS_CHANGED, "A definition differs, if only in key order.", lambda tools: tools.changed),
    _tools_rule(Cause.TOOLS_REORDERED, "The same tools come in another order.", lambda tools: tools.moved),
    _system_rule(Cause.CLOCK, "Only a date, time or id changed in the system prompt.", lambda head: head.only_clock),
    _system_rule(Cause.SYSTEM, "The system prompt changed in any other way.", lambda head: True),
    Rule(
        Cause.SETTING,
        "A setting changed that voids the cache. `detail` names it.",
        lambda facts: facts.settings,
        detail=lambda facts: ", ".join(facts.settings),
    ),
    Rule(
        Cause.SYSTEM,
        "An agent's log shows that the agent was updated in between.",
        lambda facts: facts.agent_updated,
        detail=lambda facts: "the agent was updated",
    ),
    Rule(
        Cause.HISTORY_EDITED,
        "An agent's log shows that the prompt became shorter.",
        lambda facts: facts.became_shorter,
        detail=lambda facts: "the prompt became shorter",
    ),
    _history_rule(
        Cause.MOVING_MARKER,
        "The earlier request ended with a reminder that this one lacks, and its entry ended behind that. "
        "`detail` says whose marker it was.",
        lambda history: history.reminder_marker,
    ),
    _history_rule(
        Cause.REMINDER_IN_BLOCK,
        "Such a reminder was the end of a longer block, which could therefore not be read.",
        lambda history: history.reminder_in_block,
    ),
    _history_rule(Cause.CLOCK, "Only a date, time or id changed in a message.", lambda history: history.only_clock),
    _history_rule(
        Cause.HISTORY_INSERTED,
        "All earlier messages are there, with others among them.",
        lambda history: history.keeps_all,
    ),
    _history_rule(
        Cause.HISTORY_COMPACTED,
        "The client dropped turns, or replaced them by a summary.",
        lambda history: history.drops_turns,
    ),
    _history_rule(Cause.HISTORY_EDITED, "An earlier message differs in any other way.", lambda history: True),
    Rule(
        Cause.EPOCH,
        "pxcache rewrote old turns on purpose.",
        lambda facts: facts.own_break and facts.new_epoch,
        place=lambda facts: facts.own_break,
    ),
    Rule(
        Cause.OWN_FAULT,
        "What pxcache sent changed, with no epoch.",
        lambda facts: facts.own_break and not facts.forks,
        place=lambda facts: facts.own_break,
    ),
    Rule(
        Cause.HISTORY_COMPACTED,
        "The provider says that it replaced the history by a summary.",
        lambda facts: facts.provider_compacted,
        detail=lambda facts: "by the provider",
    ),
    Rule(
        Cause.TOO_SHORT,
        "The prefix is below the model's minimum.",
        lambda facts: facts.is_too_short,
        detail=_name_minimum,
    ),
    Rule(
        Cause.LOOKBACK,
        "The entry lies 20 or more blocks before the next marker.",
        lambda facts: facts.beyond_lookback,
    ),
    Rule(
        Cause.EXPIRED,
        "A fork begins where no entry is left.",
        lambda facts: facts.fork_has_no_entry,
        detail=lambda facts: "no entry is left where this fork begins",
    ),
    Rule(
        Cause.NO_BREAKPOINT,
        "`prompt_cache_options.mode` is `explicit`, and no marker covered the prefix.",
        lambda facts: facts.lacks_marker and facts.declines_automatic_marker,
        detail=lambda facts: "prompt_cache_options.mode is explicit",
    ),
    Rule(
        Cause.NO_BREAKPOINT,
        "The model caches only at markers, and none covered the prefix.",
        lambda facts: facts.lacks_marker,
    ),
    Rule(
        Cause.CLOCK,
        "Claude Code's billing line changed, on a host that keeps it in the prompt.",
        lambda facts: facts.billing_line_changed,
        detail=lambda facts: "the client's billing line, which this host does not strip",
    ),
    Rule(
        Cause.HISTORY_COMPACTED,
        "The provider counted fewer tokens than before, although the request grew.",
        lambda facts: facts.provider_counted_fewer and not facts.forks,
        detail=lambda facts: "by the provider, which counted fewer tokens than before",
    ),
    Rule(Cause.UNEXPLAINED, "None of the above applies.", lambda facts: True),
)


def find_cause(facts: MissFacts) -> Verdict:
    """Return the verdict of the first rule that applies."""
    rule = next(rule for rule in RULES if rule.applies(facts))
    return Verdict(rule.cause, rule.detail(facts), rule.place(facts))


def price_miss(verdict: Verdict, lost: int, billed: Counts, model: Model, at: float, *, is_reported: bool) -> Miss:
    """Return the miss of `lost` tokens in a request that was billed so. `is_reported` tells whether its read was."""
    usd = model.dollars(_surcharge(lost, billed, model.cache), billed.input or 0, at)
    basis = "reported" if is_reported else "estimated"
    return Miss(verdict.cause, verdict.detail, lost, usd, basis, ADVICE[verdict.cause], verdict.place)


def _surcharge(lost: int, billed: Counts, rules: CacheRules) -> float:
    """Return what the first `lost` tokens after the hit cost above reading them, in plain input tokens.

    In a request, the tokens that are written for the longest lifetime come first, and those that are not written last.
    """
    by_lifetime = billed.written_by_lifetime
    parts = sorted(((rules.write_price(name), size) for name, size in by_lifetime.items()), reverse=True)
    written_otherwise = max((billed.written or 0) - sum(by_lifetime.values()), 0)
    parts.append((rules.write_price(), written_otherwise))
    parts.append((1.0, lost))
    surcharge = 0.0
    for price, size in parts:
        taken = min(size, lost)
        surcharge += taken * (price - rules.read)
        lost -= taken
    return surcharge


# forwards: all that follows gathers the proxy's facts, and belongs with the diagnoser.

_LEAST_LOSS = 128  # tokens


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


def explain(compared: Comparison, model: Model, at: float) -> Miss | None:
    """Return the request's cache miss with its cause and cost, or None if it read all that it could have."""
    account = compared.account
    resent, slack = _resent(compared)
    lost = resent - account.read
    if lost <= slack or _is_anothers(compared):
        return None
    verdict = find_cause(_facts(compared, resent, at))
    if verdict.cause is Cause.UNEXPLAINED and compared.other_caller:
        return None
    return priced(verdict, lost, account, model, at)


def priced(verdict: Verdict, lost: int, account: Account, model: Model, at: float) -> Miss:
    return price_miss(verdict, lost, account.billed, model, at, is_reported=account.is_read_reported)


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


def _facts(compared: Comparison, resent: int, now: float) -> MissFacts:
    account = compared.account
    branch = compared.branch
    sent = account.sent
    shape = sent.shape
    split = split_from(sent.earlier, shape.layers)
    broke = split.found if split else None
    head = history = None
    if broke:
        head = _head_change(compared, broke)
        change = compared.change_from("messages")
        if change and compared.drops_reminder:
            history = _dropped_reminder(compared, change)
        elif change:
            history = _history_change(compared, change)
        if change and history is None:  # the cache could have done without the reminder, so the break is harmless
            broke = None
            if head and head.was_absorbed:
                head = None
    has_expired = branch.sent_warmth.entries and now > max(branch.sent_warmth.expires, sent.warmth.expires)
    # Only a loss that the cache model foresaw can be put down to a missing entry.
    is_foreseen = 2 * (resent - account.predicted) >= resent - account.read
    is_explicit = shape.rules.kind == "explicit"
    last_marker = max(shape.writes, default=0)
    skips_entry = any(sent.hit < at <= last_marker for at in shape.live_entries(sent.warmth, sent.now))
    had_entries = bool(branch.sent_warmth.entries) or not shape.needs_markers
    marks_a_message = last_marker > 0 and shape.layers[last_marker - 1].turn >= 0
    return MissFacts(
        minimum=shape.rules.minimum,
        earlier_model=branch.model if "model" in compared.settings else None,
        expired_after=now - branch.at if has_expired else None,
        settings=compared.settings,
        head=head,
        is_too_short=resent < shape.rules.minimum,
        lacks_marker=is_foreseen and shape.needs_markers,
        history=history,
        sent_break=broke,
        new_epoch=compared.other_epochs,
        forks=compared.forks,
        provider_compacted=account.usage.compacted,
        provider_counted_fewer=(account.usage.input or 0) < (branch.reported or 0) * (1 - RECOUNT_ERROR),
        shortened_by_pxcache=account.client.forecast > 0,
        beyond_lookback=is_foreseen and is_explicit and skips_entry,
        fork_has_no_entry=is_foreseen and compared.forks and had_entries and marks_a_message,
        declines_automatic_marker=not is_explicit,
        billing_line_changed=compared.billing_line_changed,
    )


def _head_change(compared: Comparison, broke: Break) -> HeadChange | None:
    """Return what the client changed ahead of its messages. Tools count as changed or moved only if ours broke too."""
    client = compared.account.client
    sent = compared.account.sent
    was_absorbed = compared.repaired or sent.shared > static_length(sent.earlier)
    change = compared.change_from("tools")
    if change and change.found.section == "tools":
        tools = tool_changes(client.earlier, client.shape.layers)
        if broke.section != "tools":
            tools = ToolChanges(tools.added, tools.removed)
        if tools != ToolChanges():
            return HeadChange(place=change.found, tools=tools, was_absorbed=was_absorbed)
        change = compared.change_from("system")
    if change and change.found.section == "system":
        return HeadChange(place=change.found, system=True, only_clock=change.only_clock, was_absorbed=was_absorbed)
    return None


def _history_change(compared: Comparison, change: Change) -> HistoryChange:
    client = compared.account.client
    before = messages_of(client.earlier)
    now = messages_of(client.shape.layers)
    remaining = (layer.identity for layer in now)
    return HistoryChange(
        place=change.found,
        only_clock=change.only_clock,
        keeps_all=all(layer.identity in remaining for layer in before),
        drops_turns=compared.summarised or (len(now) < len(before) and now[-1].turn < before[-1].turn),
    )


def _dropped_reminder(compared: Comparison, change: Change) -> HistoryChange | None:
    """Return how a reminder that is gone caused the miss, or None if the cache could have done without it."""
    branch = compared.branch
    sent = compared.account.sent
    ahead = sent.shape.sums[sent.shared]
    if ahead - sent.forecast <= sent.slack(ahead):
        if sent.forecast - compared.account.read <= sent.slack(sent.forecast) and change.found.offset:
            return HistoryChange(place=change.found, reminder_in_block=True)
        return None
    if len(sent.shape.live_entries(branch.sent_warmth, sent.now)) == len(branch.sent_warmth.live(sent.now)):
        return None  # no entry ended behind it
    if any(layer.marker is not None for layer in branch.client[change.found.layer :]):
        whose = "the client's own marker"
    elif branch.sent[-1].marker is not None:
        whose = "pxcache's, which now moves it"
    else:
        whose = "the automatic marker"
    return HistoryChange(place=change.found, reminder_marker=whose)
