"""Decides whether a logged request read less from the cache than it could have, and gathers the facts on the cause.

A log seldom holds the requests. It has the provider's counts, which tell where a read stopped, and it has what the user
and the agent did in between.
"""

from collections import deque
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

from pxcache_addon.offline.audit.heads import HeadGuess, HeadRead, HeadSizes
from pxcache_addon.offline.fields import as_name
from pxcache_addon.offline.logs.logged import Head, Logged, Sent
from pxcache_core.catalog.models import CacheRules, Model, plain_id
from pxcache_core.diagnostics.cause_rules import find_cause
from pxcache_core.diagnostics.causes import RECOUNT_ERROR, SHORTEST_LIFETIME_S, Miss, price_miss
from pxcache_core.diagnostics.diff import compare_tools
from pxcache_core.diagnostics.miss_facts import HeadChange, MissFacts, Occurred, Occurrence, Reach
from pxcache_core.prompt.layers import label

_MOST_SIZES = 500  # of earlier requests, with which a read is compared
_COARSEST_STEP = 2048  # tokens by which the read of a provider that caches unasked may fall short of an entry
_LITTLE = 0.75  # of the earlier request. A larger read by such a provider is never taken for the head alone.
_TIMING_ERROR = 0.05  # the share of a lifetime by which a log's times may understate a pause
# The slash commands that can change a setting without the log showing its value.
_SETTING_COMMANDS = {"login": "account", "effort": "effort", "fast": "speed"}


class Finding(NamedTuple):
    miss: Miss
    guess: HeadGuess | None  # if other logs may name the cause more surely


class MissFinder:
    """Takes the requests of one log in order."""

    def __init__(self) -> None:
        self.heads = HeadSizes()
        self._sizes: deque[int] = deque(maxlen=_MOST_SIZES)

    def find(self, logged: Logged, model: Model, at: float) -> Finding | None:
        """Return the request's miss, or None if it read all that the one before it sent, or if the log cannot tell."""
        usage = logged.sent.usage
        earlier = logged.earlier
        self._note_sizes(logged)
        if usage.read is None or usage.summed:
            return None
        if earlier is None:
            self.heads.learn(HeadRead.of(logged))
            return None
        resent = min(earlier.usage.input or 0, usage.input or 0)
        lost = resent - usage.read
        if lost <= model.cache.step + RECOUNT_ERROR * resent or earlier.usage.summed:
            return None
        head_read = HeadRead.of(logged)
        facts = _Inquiry(logged, earlier, model.cache, self.heads, self._sizes).facts(head_read)
        verdict = find_cause(facts)
        self.heads.learn(head_read)
        guess = None
        if head_read and facts.reach_is_guessed and not (facts.best_effort or facts.same_head):
            guess = HeadGuess.of(head_read, facts)
        return Finding(price_miss(verdict, lost, usage, model.at_tiers(usage.tiers), at, is_reported=True), guess)

    def _note_sizes(self, logged: Logged) -> None:
        sent = logged.sent
        size = sent.usage.input or 0
        sent.opening = size
        sent.prompted = size
        self._sizes.append(size)
        earlier = logged.earlier
        if earlier and earlier.opening:
            if earlier.opening < size:
                sent.opening = earlier.opening
            if not logged.new_prompt:
                sent.prompted = earlier.prompted


class _Inquiry:
    """Compares a request that read too little with the one that it continues."""

    def __init__(
        self, logged: Logged, earlier: Sent, rules: CacheRules, heads: HeadSizes, sizes: Iterable[int]
    ) -> None:
        self._logged = logged
        self._earlier = earlier
        self._rules = rules
        self._heads = heads
        self._sizes = sizes
        sent = logged.sent
        self._size = sent.usage.input or 0
        self._read = sent.usage.read or 0
        self._earlier_size = earlier.usage.input or 0
        self._pause = sent.at - earlier.at if sent.at and earlier.at else 0
        self._lifetime = rules.seconds(earlier.lifetime)
        self._best_effort = rules.kind != "explicit"
        # A read may be so many tokens from the size of the request whose entry it found.
        self._margin = max(rules.step, _COARSEST_STEP) if self._best_effort else RECOUNT_ERROR * self._read

    def facts(self, head_read: HeadRead | None) -> MissFacts:
        logged = self._logged
        sent = logged.sent
        earlier = self._earlier
        head = _head_change(earlier.head, sent.head)
        same_head = head == HeadChange()
        reach, is_guessed = self._reach(head_read, same_head=same_head)
        lacks_reasoning = self._lacks_reasoning()
        cached_before = (earlier.usage.read or 0) + (earlier.usage.written or 0)
        may_shrink = self._best_effort and logged.new_prompt and logged.only_appended  # by its reasoning
        return MissFacts(
            minimum=self._rules.minimum,
            earlier_model=None if plain_id(sent.model) == plain_id(earlier.model) else label(as_name(earlier.model)),
            expired_after=self._pause if self._has_expired(reach) else None,
            settings=[] if lacks_reasoning and reach is Reach.HISTORY else sent.changed_settings(earlier),
            head=None if logged.diagnosis == "messages_changed" else head,  # which says that the head was the same
            pause=self._pause,
            best_effort=self._best_effort,
            reach=reach,
            lacks_reasoning=lacks_reasoning,
            diagnosis=logged.diagnosis,
            occurred=self._occurred(),
            reach_is_guessed=is_guessed,
            may_have_expired=self._pause > self._lifetime * (1 - _TIMING_ERROR),
            minor_settings=_changed_minor_settings(logged, earlier),
            same_head=same_head,
            only_appended=logged.only_appended,
            new_prompt=logged.new_prompt,
            reads_earlier_request=any(map(self._reads_to, self._sizes)),
            reads_to_last_prompt=self._reads_to(earlier.prompted) and earlier.prompted != self._earlier_size,
            earlier_too_short=self._earlier_size < self._rules.minimum and not self._read,
            earlier_wrote_nothing=not self._best_effort and cached_before <= self._read,
            logged_compaction=logged.compacted,
            agent_updated=sent.version != earlier.version,
            became_shorter=self._size < self._earlier_size * (1 - RECOUNT_ERROR) and not may_shrink,
        )

    def _reads_to(self, size: int) -> bool:
        return self._read > 0 and abs(self._read - size) <= self._margin

    def _reach(self, found: HeadRead | None, *, same_head: bool) -> tuple[Reach, bool]:
        """Return where the read stopped, and whether that is a guess."""
        if not self._read:
            return Reach.NOTHING, False
        if self._best_effort:  # Such a read can stop anywhere, so other reads tell nothing about it.
            most_of_head = min(self._logged.sent.opening + self._margin, _LITTLE * self._earlier_size)
            if self._read > most_of_head:
                return Reach.HISTORY, False
            return found.guessed_reach if found else Reach.HEAD, True
        if found is None:
            return Reach.HISTORY, False
        reach = self._heads.reach_of(found)
        if reach:
            return reach, False
        return Reach.HEAD if same_head else found.guessed_reach, True

    def _has_expired(self, reach: Reach) -> bool:
        """Return whether the entry was surely gone. A read of some of the history shows that it may have lasted."""
        if self._pause <= self._lifetime or reach is Reach.HISTORY:
            return False
        return (self._logged.sent.at or 0) - (self._logged.maybe_renewed or 0) > self._lifetime

    def _lacks_reasoning(self) -> bool:
        """Return whether a new prompt's request is too small to hold the last reply, and reads up to old reasoning."""
        logged = self._logged
        earlier = self._earlier
        if not (logged.new_prompt and self._read and self._size < self._earlier_size + (earlier.usage.output or 0)):
            return False
        if not self._best_effort:
            return self._reads_to(earlier.prompted)
        if self._read >= earlier.prompted - self._margin:
            return True
        # Reasoning from further back is blamed only where the agent changed nothing. After a pause, a read of just the
        # first request is more likely one of the head, which other conversations kept in the cache.
        leeway = self._rules.step if self._pause < SHORTEST_LIFETIME_S else -self._margin
        return bool(logged.only_appended) and self._read >= logged.sent.opening - leeway

    def _occurred(self) -> list[Occurred]:
        """Return what the log records between the two requests, and what their own fields show."""
        sent = self._logged.sent
        earlier = self._earlier
        occurred = [Occurred(one.what, one.name and label(as_name(one.name))) for one in self._logged.occurred]
        if sent.thinking_dropped > earlier.thinking_dropped:
            occurred.append(Occurred(Occurrence.THINKING_DROPPED))
        if sent.results_cleared > earlier.results_cleared:
            occurred.append(Occurred(Occurrence.RESULTS_CLEARED))
        is_new_day = sent.at and earlier.at and date.fromtimestamp(sent.at) != date.fromtimestamp(earlier.at)
        if is_new_day and self._pause <= self._lifetime:
            occurred.append(Occurred(Occurrence.MIDNIGHT))
        return list(dict.fromkeys(occurred))


def _changed_minor_settings(logged: Logged, earlier: Sent) -> list[str]:
    before = earlier.minor_settings or {}
    now = logged.sent.minor_settings or {}
    changed = [name for name, value in now.items() if value and before.get(name) and value != before[name]]
    commands = [one.name for one in logged.occurred if one.what is Occurrence.COMMAND]
    changed += [_SETTING_COMMANDS[name] for name in commands if name in _SETTING_COMMANDS]
    return list(dict.fromkeys(changed))


def _head_change(before: Head | None, after: Head | None) -> HeadChange | None:
    if before is None or after is None:
        return None
    if before is after:
        return HeadChange()
    return HeadChange(
        tools=compare_tools(_loaded_tools(before), _loaded_tools(after)), system=before.system != after.system
    )


def _loaded_tools(head: Head) -> list[tuple[str, object]]:
    return [(label(as_name(str(tool.get("name") or ""))), tool) for tool in head.tools if not tool.get("defer_loading")]
