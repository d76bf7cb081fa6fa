"""Names the cause of a cache miss, and works out what the miss cost.

The proxy, the audit and the CI guard know different things about a request. Each fills in a `MissFacts` as far as it
can, and the first of the `RULES` that applies gives the cause. The manual's table of causes is made from those rules.
Those that rest on what is shown come first, and those that rest on what the counts suggest come after them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from pxcache_core.diagnostics.diff import Break, ToolChanges
from pxcache_core.prompt.usage import Counts

if TYPE_CHECKING:  # reports import this module, and need no model table
    from pxcache_core.catalog.models import CacheRules, Model

RECOUNT_ERROR = 0.01  # the share by which two counts of the same prefix may differ
SHORTEST_LIFETIME_S = 300  # that any provider gives an entry

_MOST_NAMED = 5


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
    Cause.UNEXPLAINED: "The prefix held and was fresh: the provider evicted it or served it from another machine.",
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


class Reach(Enum):
    """Where a request's read from the cache stopped."""

    NOTHING = auto()
    TOOLS = auto()  # behind the tools, and ahead of the system prompt's end
    HEAD = auto()  # behind the system prompt, and ahead of the end of the conversation's first request
    HISTORY = auto()


class Occurrence(StrEnum):
    """Something that an agent's log shows between two requests. Its words may take a name."""

    COMMAND = "/{}"
    RESUME = "a resume"
    TOOL_LOADED = "tool {} loaded"
    SERVER_CONNECTED = "MCP server {} connected"
    SERVER_LEFT = "MCP server {} disconnected"
    MIDNIGHT = "midnight"
    REWIND = "a rewind"
    THREAD_RESENT = "thread sent anew"
    RESULTS_CLEARED = "old tool results cleared"
    THINKING_DROPPED = "thinking dropped"


class Occurred(NamedTuple):
    what: Occurrence
    name: str = ""  # of the command, the tool or the server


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
    pause: float = 0  # in seconds
    best_effort: bool = False  # the provider caches unasked, and promises no hit
    reach: Reach | None = None
    lacks_reasoning: bool = False  # at a new prompt, the provider counted too few tokens for the old reasoning

    # An agent's log has the provider's counts, but not the requests.
    diagnosis: str = ""  # the type of Anthropic's `cache_miss_reason`
    occurred: Sequence[Occurred] = ()
    reach_is_guessed: bool = False  # the log does not show where the tools or the system prompt end
    may_have_expired: bool = False  # the pause was about long enough, but the times or the read leave a doubt
    minor_settings: Sequence[str] = ()  # those that changed and void the cache only in some cases
    same_head: bool = False  # the log holds the tools and the system prompt, and they did not change
    only_appended: bool | None = None  # the log shows that no earlier message changed, or that one did
    new_prompt: bool | None = None  # the request follows a user's prompt, and not a tool's result
    reads_earlier_request: bool = False  # the read ends about where an earlier request did
    reads_to_last_prompt: bool = False  # it ends about where the request with the previous prompt did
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

    @property
    def reads_no_history(self) -> bool:
        return self.reach in (Reach.NOTHING, Reach.TOOLS, Reach.HEAD)

    @property
    def reads_head(self) -> bool:
        return self.reach in (Reach.HEAD, Reach.HISTORY)

    @property
    def may_be_in_loop(self) -> bool:
        """Whether a provider that caches unasked got the request soon, and no log shows a user's prompt before it."""
        return self.best_effort and not self.new_prompt and self.pause < SHORTEST_LIFETIME_S

    @property
    def is_in_loop(self) -> bool:
        return self.may_be_in_loop and self.new_prompt is False

    @property
    def prefix_held(self) -> bool:
        """Whether a log shows that the request only added messages, and gives no reason to doubt its head."""
        return bool(self.only_appended) and (self.same_head or self.best_effort)

    @property
    def may_have_new_tools(self) -> bool:
        """Whether the tools may have changed unseen. `same_head` leaves out those that are loaded on demand."""
        server_changed = self.follows(Occurrence.SERVER_CONNECTED, Occurrence.SERVER_LEFT)
        return self.follows(Occurrence.TOOL_LOADED) or (server_changed and not self.same_head)

    def follows(self, *kinds: Occurrence) -> bool:
        return any(one.what in kinds for one in self.occurred)


class Verdict(NamedTuple):
    cause: Cause
    certainty: Certainty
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
    certainty: Certainty = Certainty.CERTAIN

    @property
    def advice(self) -> str:
        return ADVICE[self.cause]


def _tools_rule(cause: Cause, description: str, names: Callable[[ToolChanges], Sequence[str]]) -> Rule:
    return Rule(
        cause,
        f"{description} `detail` names the tools.",
        lambda facts: names(facts.blamed_head.tools),
        detail=lambda facts: _name_some(names(facts.blamed_head.tools)),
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
        detail=_name_marker,
        place=lambda facts: facts.history.place if facts.history else None,
    )


def _one_shot_rule(cause: Cause, description: str, applies: Callable[[SharedText], bool]) -> Rule:
    return Rule(
        cause,
        description,
        lambda facts: facts.shared and applies(facts.shared),
        detail=_name_repeat,
        place=lambda facts: facts.shared.place if facts.shared else None,
    )


def _diagnosis_rule(cause: Cause, diagnosis: str, detail: Callable[[MissFacts], str] = lambda facts: "") -> Rule:
    return Rule(
        cause,
        f"An agent's log holds the provider's own reason, `{diagnosis}`.",
        lambda facts: facts.diagnosis == diagnosis,
        detail=detail,
    )


def _reach_rules(cause: Cause, reach: Reach, part: str) -> tuple[Rule, Rule]:
    """Return the rules for a read that stops behind one part of the head, so that the next part must have changed."""
    return (
        Rule(
            cause,
            f"The read stops behind {part}, whose size other reads in the logs show.",
            lambda facts: facts.reach is reach and not facts.reach_is_guessed,
            detail=lambda facts: f"the read stops behind {part}",
            certainty=Certainty.LIKELY,
        ),
        Rule(
            cause,
            f"The read stops behind {part}, to judge by the size of the conversation's first request.",
            lambda facts: facts.reach is reach,
            detail=lambda facts: f"the read stops at about the end of {part}",
            certainty=Certainty.POSSIBLE,
        ),
    )


def _name_update(facts: MissFacts) -> str:
    return "the agent was updated" if facts.agent_updated else ""


def _name_pause(facts: MissFacts) -> str:
    return f"idle for {(facts.expired_after or facts.pause) / 60:.0f} min"


def _name_some(names: Sequence[str]) -> str:
    """Return the first few names, and how many more there are."""
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        return f"{listed} and {len(names) - _MOST_NAMED} more"
    return listed


def _name_marker(facts: MissFacts) -> str:
    assert facts.history
    return facts.history.reminder_marker or ""


def _name_repeat(facts: MissFacts) -> str:
    assert facts.shared
    return f"{facts.shared.repeated:,} tokens repeat another request"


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
        detail=_name_pause,
    ),
    Rule(Cause.HISTORY_COMPACTED, "An agent's log records a compaction.", lambda facts: facts.logged_compaction),
    _tools_rule(Cause.TOOLS_ADDED, "A tool is new.", lambda tools: tools.added),
    _tools_rule(Cause.TOOLS_REMOVED, "A tool is gone.", lambda tools: tools.removed),
    _tools_rule(Cause.TOOLS_CHANGED, "A definition differs, if only in key order.", lambda tools: tools.changed),
    _tools_rule(Cause.TOOLS_REORDERED, "The same tools come in another order.", lambda tools: tools.moved),
    _system_rule(Cause.CLOCK, "Only a date, time or id changed in the system prompt.", lambda head: head.only_clock),
    _system_rule(Cause.SYSTEM, "The system prompt changed in any other way.", lambda head: True),
    _diagnosis_rule(Cause.TOOLS_CHANGED, "tools_changed"),
    _diagnosis_rule(Cause.SYSTEM, "system_changed", _name_update),
    Rule(
        Cause.HISTORY_EDITED,
        "An agent's log records that old tool results were cleared, or a rewind.",
        lambda facts: facts.follows(Occurrence.RESULTS_CLEARED, Occurrence.REWIND) and facts.reads_head,
    ),
    Rule(
        Cause.REASONING_DROPPED,
        "An agent's log records that the agent or the provider dropped thinking.",
        lambda facts: facts.follows(Occurrence.THINKING_DROPPED) and facts.reads_head,
    ),
    _diagnosis_rule(Cause.HISTORY_EDITED, "messages_changed"),
    Rule(
        Cause.SETTING,
        "A setting changed that voids the cache. `detail` names it.",
        lambda facts: facts.settings,
        detail=lambda facts: ", ".join(facts.settings),
    ),
    _diagnosis_rule(Cause.MODEL, "model_changed", lambda facts: "the model or its speed"),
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
        Cause.SYSTEM,
        "An agent's log shows that the agent was updated in between.",
        lambda facts: facts.agent_updated and facts.reads_no_history and not facts.same_head,
        detail=_name_update,
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.REASONING_DROPPED,
        "At a new prompt the provider counts too few tokens to include the reasoning of earlier turns.",
        lambda facts: facts.lacks_reasoning,
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.HISTORY_COMPACTED,
        "The provider counted fewer tokens than before, although the request grew.",
        lambda facts: facts.provider_counted_fewer and not facts.forks,
        detail=lambda facts: "by the provider, which counted fewer tokens than before",
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.EXPIRED,
        "The pause was about the entry's lifetime or longer, but something may have renewed it, or a part lasted.",
        lambda facts: facts.may_have_expired,
        detail=_name_pause,
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.CLOCK,
        "The date changed between two logged requests, and none of the history was read.",
        lambda facts: (
            facts.follows(Occurrence.MIDNIGHT)
            and facts.reads_no_history
            and not (facts.same_head or facts.only_appended)
        ),
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.EARLY_EXPIRY,
        "After a pause of 5 minutes or more, a provider that caches unasked read none of the history.",
        lambda facts: facts.best_effort and facts.pause >= SHORTEST_LIFETIME_S and facts.reads_no_history,
        detail=_name_pause,
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.TOOLS_CHANGED,
        "Nothing was read after a tool was loaded, or an MCP server came or went.",
        lambda facts: facts.reach is Reach.NOTHING and facts.may_have_new_tools,
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.SETTING,
        "None of the history was read after a change that can void the cache, such as of the account or the sandbox.",
        lambda facts: facts.minor_settings and facts.reads_no_history,
        detail=lambda facts: ", ".join(facts.minor_settings),
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.HISTORY_EDITED,
        "An agent's log shows that an earlier message changed.",
        lambda facts: facts.only_appended is False,
        detail=lambda facts: "an earlier message differs",
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.HISTORY_EDITED,
        "An agent's log shows that the prompt became shorter.",
        lambda facts: facts.became_shorter and facts.reach is not Reach.TOOLS,
        detail=lambda facts: "the prompt became shorter",
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.REASONING_DROPPED,
        "At a new prompt, a provider that caches unasked reads just as far as the previous prompt.",
        lambda facts: facts.best_effort and facts.new_prompt and facts.reads_to_last_prompt,
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.PROVIDER_MISSED,
        "Within one loop of tool calls, a provider that caches unasked reads only the head or an earlier request.",
        lambda facts: facts.is_in_loop and (facts.reads_no_history or facts.reads_earlier_request),
        certainty=Certainty.LIKELY,
    ),
    Rule(
        Cause.PROVIDER_MISSED,
        "An agent's log shows that the request only added to the earlier one.",
        lambda facts: facts.prefix_held,
        detail=lambda facts: "the request only added to the one before",
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.PROVIDER_MISSED,
        "A provider that caches unasked reads only the head or an earlier request, in a log that marks no prompts.",
        lambda facts: facts.may_be_in_loop and (facts.reads_no_history or facts.reads_earlier_request),
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.PROVIDER_MISSED,
        "The logged tools and system prompt did not change, and even they were not read.",
        lambda facts: facts.same_head and facts.reach in (Reach.NOTHING, Reach.TOOLS),
        detail=lambda facts: "the tools and the system prompt were unchanged",
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.SETTING,
        "After a slash command the provider's reason is `unavailable`, as it is when thinking or tool choice changed.",
        lambda facts: facts.diagnosis == "unavailable" and facts.follows(Occurrence.COMMAND),
        certainty=Certainty.POSSIBLE,
    ),
    *_reach_rules(Cause.SYSTEM, Reach.TOOLS, "the tools"),
    *_reach_rules(Cause.HISTORY_EDITED, Reach.HEAD, "the system prompt"),
    Rule(
        Cause.HISTORY_EDITED,
        "A provider that caches at markers reads only as far as an earlier logged request.",
        lambda facts: facts.reads_earlier_request and not facts.best_effort,
        detail=lambda facts: "the read stops where an earlier request ended",
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.HEAD,
        "Nothing was read after a resume or a slash command.",
        lambda facts: facts.reach is Reach.NOTHING and facts.follows(Occurrence.RESUME, Occurrence.COMMAND),
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.PROVIDER_MISSED,
        "The provider's reason is `previous_message_not_found`, and nothing points to a change.",
        lambda facts: facts.diagnosis == "previous_message_not_found",
        detail=lambda facts: "it had no record of the request before",
        certainty=Certainty.POSSIBLE,
    ),
    Rule(Cause.UNEXPLAINED, "None of the above applies.", lambda facts: True, certainty=Certainty.UNKNOWN),
)


def find_cause(facts: MissFacts) -> Verdict:
    """Return the verdict of the first rule that applies. Its detail ends with what came just before the request."""
    rule = next(rule for rule in RULES if rule.applies(facts))
    details = [rule.detail(facts)]
    if facts.occurred:
        details.append("just before: " + _name_some([one.what.value.format(one.name) for one in facts.occurred]))
    return Verdict(rule.cause, rule.certainty, "; ".join(filter(None, details)), rule.place(facts))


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
