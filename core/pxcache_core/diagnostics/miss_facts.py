"""What can be known of a request that read too little from the cache.

The proxy, the audit and the CI guard know different things about a request. Each fills in a `MissFacts` as far as it
can, and `cause_rules` names the cause from that.
"""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from pxcache_core.diagnostics.causes import SHORTEST_LIFETIME_S
from pxcache_core.diagnostics.diff import Break, ToolChanges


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
    def is_in_loop(self) -> bool:
        """Whether a provider that caches unasked got the request soon, and a log shows no user's prompt before it."""
        return self.best_effort and self.new_prompt is False and self.pause < SHORTEST_LIFETIME_S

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
