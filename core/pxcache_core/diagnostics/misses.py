"""Decides whether a request read less from the cache than it could have, and gathers the facts that name the cause."""

from typing import NamedTuple

from pxcache_core.catalog.models import Model
from pxcache_core.conversation.branch_store import Branch
from pxcache_core.diagnostics.billing import Account
from pxcache_core.diagnostics.cause_rules import find_cause
from pxcache_core.diagnostics.causes import RECOUNT_ERROR, SHORTEST_LIFETIME_S, Cause, Miss, price_miss
from pxcache_core.diagnostics.comparison import Comparison
from pxcache_core.diagnostics.diff import Break, ToolChanges, split_from, tool_changes
from pxcache_core.diagnostics.event import Relation
from pxcache_core.diagnostics.miss_facts import HeadChange, HistoryChange, MissFacts, Reach
from pxcache_core.diagnostics.traces import LocatedChange
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import messages_of, static_length, turn_start

_LEAST_LOSS = 128  # tokens


class MissInquiry(NamedTuple):
    """All that is known of a request and of the earlier one that it should have read."""

    compared: Comparison
    account: Account
    own: Branch  # the request itself, as it will be stored
    settings: list[str]  # those that changed

    def miss(self, model: Model) -> Miss | None:
        """Return the request's cache miss with its cause and cost, or None if it read all that it could have."""
        account = self.account
        resent, slack = self._resent()
        lost = resent - account.read
        if lost <= slack or self._is_anothers():
            return None
        verdict = find_cause(self._facts(resent))
        if verdict.cause in (Cause.UNEXPLAINED, Cause.EARLY_EXPIRY) and self.compared.has_other_caller:
            return None
        return price_miss(verdict, lost, account.billed, model, account.sent.now, is_reported=account.is_read_reported)

    def _is_anothers(self) -> bool:
        """Return whether the request only repeats a prompt that was cached under another key, and so lost nothing."""
        compared = self.compared
        repeats = compared.relation is not Relation.CONTINUES and self.own.turns <= compared.branch.turns
        return repeats and (compared.has_other_caller or "prompt_cache_key" in self.settings)

    def _resent(self) -> tuple[int, float]:
        """Return how many tokens repeat the earlier request, and how many may go unread with nothing wrong."""
        account = self.account
        branch = self.compared.branch
        sent = account.sent
        left = branch.left_for(sent.shape.tokens)
        is_comparable = sent.extends and "model" not in self.settings
        if is_comparable and left is not None and account.usage.size:
            resent = min(left, sent.shape.tokens)
            slack = sent.slack(resent)
            if account.is_read_reported:
                slack = sent.shape.rules.step + RECOUNT_ERROR * resent
        else:
            resent = sent.shape.sums[turn_start(sent.shape.layers, self._turns_resent())]
            if is_comparable:
                resent = min(resent, left or branch.context or resent)
            slack = sent.slack(resent)
        if branch.context and branch.reported is None:  # how much its searches added to the history can only be guessed
            slack = max(slack, resent / 2)
        # A coarse cache may leave much unread, but a loss that the request itself makes certain counts at any size.
        if self._certain_loss(resent) > _LEAST_LOSS:
            slack = _LEAST_LOSS
        return resent, slack

    def _certain_loss(self, resent: int) -> int:
        sent = self.account.sent
        if sent.extends and (self.account.read or self.account.predicted):
            return 0
        if sent.extends:
            return resent
        if self.compared.drops_reminder and sent.shape.rules.kind != "automatic":
            return resent - sent.shape.sums[sent.shared]
        return resent - sent.shared_tokens

    def _turns_resent(self) -> int:
        """Return how many of the request's turns the earlier one had, in whatever form."""
        compared = self.compared
        layers = compared.layers
        newest = layers[-1].turn
        if compared.is_summarised or (compared.holds_all_messages and compared.messages == compared.earlier_messages):
            return newest + 1
        if compared.forks:
            return layers[min(compared.shared, len(layers) - 1)].turn
        # Turns may have been put in or taken out, so look for where the earlier request's end is now. A copy of it in
        # the part that has not changed, such as an earlier "go on", is not that end.
        end = compared.branch.client[-1]
        changed = layers[layers.head + compared.shared_messages :]
        moved = (layer.turn for layer in reversed(changed) if layer.turn < newest and layer.identity == end.identity)
        return min(next(moved, end.turn) + 1, newest)

    def _facts(self, resent: int) -> MissFacts:
        account = self.account
        branch = self.compared.branch
        sent = account.sent
        shape = sent.shape
        broke, head, history = self._changes()
        has_expired = branch.sent_cache.entries and sent.now > max(branch.sent_cache.expires, sent.cache.expires)
        # Only a loss that the cache model foresaw can be put down to a missing entry.
        is_foreseen = 2 * (resent - account.predicted) >= resent - account.read
        is_explicit = shape.rules.kind == "explicit"
        last_marker = max(shape.writes, default=0)
        skips_entry = any(sent.hit < length <= last_marker for length in shape.live_entries(sent.cache, sent.now))
        had_entries = bool(branch.sent_cache.entries) or not shape.needs_markers
        marks_a_message = last_marker > shape.layers.head
        caches_billing_line = not self.compared.exchange.model.host.strips_billing_line
        counted_fewer = (account.usage.input or 0) < (branch.reported or 0) * (1 - RECOUNT_ERROR)
        pause = sent.now - branch.at
        only_head_lasted = pause >= SHORTEST_LIFETIME_S and account.read <= shape.sums[turn_start(shape.layers, 1)]
        return MissFacts(
            minimum=shape.rules.minimum,
            earlier_model=branch.model if "model" in self.settings else None,
            expired_after=pause if has_expired else None,
            settings=self.settings,
            head=head,
            is_too_short=resent < shape.rules.minimum,
            lacks_marker=is_foreseen and shape.needs_markers,
            pause=pause,
            best_effort=not is_explicit,
            reach=Reach.HEAD if only_head_lasted and not is_explicit else None,
            lacks_reasoning=counted_fewer and not self.compared.forks and self._ends_reasoned_turn(),
            history=history,
            sent_break=broke,
            new_epoch=self.own.epochs != branch.epochs,
            forks=self.compared.forks,
            provider_compacted=account.usage.compacted,
            provider_counted_fewer=counted_fewer,
            shortened_by_pxcache=account.client.forecast > 0,
            beyond_lookback=is_foreseen and is_explicit and skips_entry,
            fork_has_no_entry=is_foreseen and self.compared.forks and had_entries and marks_a_message,
            declines_automatic_marker=not is_explicit,
            billing_line_changed=caches_billing_line and self.own.billing_line != branch.billing_line,
        )

    def _ends_reasoned_turn(self) -> bool:
        """Return whether the request brings a new prompt after reasoning, which some models then leave out."""
        layers = self.compared.layers
        return layers[-1].kind is Kind.TEXT and any(layer.kind is Kind.THINKING for layer in layers)

    def _changes(self) -> tuple[Break | None, HeadChange | None, HistoryChange | None]:
        """Return where the sent request broke its prefix, and the client's changes that may have caused that."""
        sent = self.account.sent
        split = split_from(sent.earlier, sent.shape.layers)
        if split is None:
            return None, None, None
        head = self._head_change(split.found)
        change = self.compared.blame_from("messages")
        if change is None:
            return split.found, head, None
        if not self.compared.drops_reminder:
            return split.found, head, self._history_change(change)
        history = self._dropped_reminder(change)
        if history:
            return split.found, head, history
        # The cache could have done without the reminder, so the break is harmless.
        if head and head.was_absorbed:
            head = None
        return None, head, None

    def _head_change(self, broke: Break) -> HeadChange | None:
        """Return what the client changed ahead of its messages. Tools count as changed only if the sent ones broke."""
        client = self.account.client
        sent = self.account.sent
        was_absorbed = self.compared.is_repaired or sent.shared > static_length(sent.earlier)
        change = self.compared.blame_from("tools")
        if change and change.found.section == "tools":
            tools = tool_changes(client.earlier, client.shape.layers)
            if broke.section != "tools":
                tools = ToolChanges(tools.added, tools.removed)
            if tools != ToolChanges():
                return HeadChange(place=change.found, tools=tools, was_absorbed=was_absorbed)
            change = self.compared.blame_from("system")
        if change and change.found.section == "system":
            return HeadChange(place=change.found, system=True, only_clock=change.only_clock, was_absorbed=was_absorbed)
        return None

    def _history_change(self, change: LocatedChange) -> HistoryChange:
        before = messages_of(self.compared.branch.client)
        now = messages_of(self.compared.layers)
        remaining = (layer.identity for layer in now)
        return HistoryChange(
            place=change.found,
            only_clock=change.only_clock,
            keeps_all=all(layer.identity in remaining for layer in before),
            drops_turns=self.compared.is_summarised or (len(now) < len(before) and now[-1].turn < before[-1].turn),
        )

    def _dropped_reminder(self, change: LocatedChange) -> HistoryChange | None:
        """Return how a reminder that is gone caused the miss, or None if the cache could have done without it."""
        branch = self.compared.branch
        sent = self.account.sent
        ahead = sent.shape.sums[sent.shared]
        if ahead - sent.forecast <= sent.slack(ahead):
            if sent.forecast - self.account.read <= sent.slack(sent.forecast) and change.found.offset:
                return HistoryChange(place=change.found, reminder_in_block=True)
            return None
        if len(sent.shape.live_entries(branch.sent_cache, sent.now)) == len(branch.sent_cache.live(sent.now)):
            return None  # no entry ended behind it
        if any(layer.marker is not None for layer in branch.client[change.found.layer :]):
            whose = "the client's own marker"
        elif branch.sent[-1].marker is not None:
            whose = "pxcache's, which now moves it"
        else:
            whose = "the automatic marker"
        return HistoryChange(place=change.found, reminder_marker=whose)
