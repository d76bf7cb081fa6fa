"""The table of causes: the first of the `RULES` that applies to the facts of a miss gives its cause.

Rules that rest on what is shown come first, and those that rest on what the counts suggest come after them. The
manual's table is made from these rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pxcache_core.diagnostics.causes import ADVICE, SHORTEST_LIFETIME_S, Cause, Certainty, Verdict
from pxcache_core.diagnostics.diff import Break, ToolChanges
from pxcache_core.diagnostics.miss_facts import HeadChange, HistoryChange, MissFacts, Occurrence, Reach, SharedText
from pxcache_core.prompt.layers import label

_MOST_NAMED = 5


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


def _name_pause_and_diagnosis(facts: MissFacts) -> str:
    """Name the pause, and the change that would have caused a miss without it."""
    if facts.diagnosis.endswith("_changed"):
        return f"{_name_pause(facts)}; the provider also reports {label(facts.diagnosis).replace('_', ' ')}"
    return _name_pause(facts)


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
        detail=_name_pause_and_diagnosis,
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
        "What pxcache sent changed, although it shortened no old turns.",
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
        "The logged tools and system prompt did not change, and even they were not read.",
        lambda facts: facts.same_head and facts.reach in (Reach.NOTHING, Reach.TOOLS),
        detail=lambda facts: "the tools and the system prompt were unchanged",
        certainty=Certainty.POSSIBLE,
    ),
    Rule(
        Cause.SETTING,
        "The provider's reason is `unavailable`, as it is when thinking or tool choice changed, "
        "and the head was read or a slash command came before.",
        lambda facts: (
            facts.diagnosis == "unavailable" and (facts.reach is Reach.HEAD or facts.follows(Occurrence.COMMAND))
        ),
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
    Rule(
        Cause.HEAD,
        "A provider that caches at markers read nothing, although the entries were alive.",
        lambda facts: facts.reach is Reach.NOTHING and not facts.best_effort,
        detail=lambda facts: "nothing was read, not even the tools",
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
