"""Works out where an agent's tools and its system prompt end, from the reads in its logs.

Claude reads only as far as a cache marker, and agents put theirs behind the tools and behind the system prompt. A read
that stops short of a conversation's first request therefore stops at one of those two places. Such reads come from the
first requests of conversations and sub-agents, and from misses.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from pxcache_addon.offline.fields import as_name
from pxcache_addon.offline.logs.logged import Logged
from pxcache_core.diagnostics.cause_rules import find_cause
from pxcache_core.diagnostics.causes import ADVICE, RECOUNT_ERROR, Miss, Verdict
from pxcache_core.diagnostics.miss_facts import MissFacts, Reach

_SAME_PLACE = 0.05  # the share by which two reads to the same marker may differ, as when a path differs
_ALIKE = 0.25  # the share by which the first requests of two conversations with the same head may differ
_USUAL_HEAD = 0.8  # of a first request. With nothing else to go by, a shorter read is taken to stop behind the tools.


class HeadRead(NamedTuple):
    """A read that stopped inside a conversation's first request."""

    setup: str  # requests of the same setup have about the same head, if their openings are alike too
    opening: int  # the size of that first request
    tokens: int
    is_whole: bool  # the head is known not to have changed, so that the read covers it

    @classmethod
    def of(cls, logged: Logged) -> "HeadRead | None":
        """Return the request's read, or None if it read nothing or at least the whole first request."""
        sent = logged.sent
        read = sent.usage.read or 0
        if not 0 < read < sent.opening * (1 - RECOUNT_ERROR):
            return None
        setup = as_name(f"{sent.model} {sent.version} {logged.subagent} {logged.project}")
        is_whole = logged.diagnosis == "messages_changed" or (logged.compacted and not logged.diagnosis)
        return cls(setup, sent.opening, read, is_whole)

    @property
    def guessed_reach(self) -> Reach:
        return Reach.HEAD if self.tokens >= _USUAL_HEAD * self.opening else Reach.TOOLS

    def is_comparable(self, other: "HeadRead") -> bool:
        return other.tokens < self.opening and abs(other.opening - self.opening) <= _ALIKE * self.opening


class HeadGuess(NamedTuple):
    """A read whose own log does not show where it stopped, with the verdict on its miss for each answer."""

    read: HeadRead
    behind_tools: Verdict
    behind_head: Verdict

    @classmethod
    def of(cls, read: HeadRead, facts: MissFacts) -> "HeadGuess":
        behind_tools = find_cause(replace(facts, reach=Reach.TOOLS, reach_is_guessed=False))
        behind_head = find_cause(replace(facts, reach=Reach.HEAD, reach_is_guessed=False))
        return cls(read, behind_tools, behind_head)


class HeadSizes:
    """The places at which reads have stopped so far."""

    def __init__(self) -> None:
        self._by_setup: dict[str, set[HeadRead]] = defaultdict(set)

    @property
    def reads(self) -> list[HeadRead]:
        return [read for reads in self._by_setup.values() for read in reads]

    def learn(self, read: HeadRead | None) -> None:
        if read:
            self._by_setup[read.setup].add(read)

    def reach_of(self, read: HeadRead) -> Reach | None:
        """Return the part of the head behind which a read stopped, or None if the other reads do not tell."""
        others = list(filter(read.is_comparable, self._by_setup[read.setup]))
        margin = _SAME_PLACE * read.tokens
        if any(other.tokens > read.tokens + margin for other in others):
            return Reach.TOOLS
        if any(other.is_whole or other.tokens < read.tokens - margin for other in others):
            return Reach.HEAD
        return None

    def confirm(self, miss: Miss, guess: HeadGuess) -> Miss:
        """Return a miss with the cause that these reads show, or as it is if they do not tell."""
        reach = self.reach_of(guess.read)
        if reach is None:
            return miss
        cause, certainty, detail, _ = guess.behind_tools if reach is Reach.TOOLS else guess.behind_head
        return replace(miss, cause=cause, certainty=certainty, detail=detail, advice=ADVICE[cause])
