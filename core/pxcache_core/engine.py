"""The core as one object: requests in, bytes out; replies in, events out."""

from collections.abc import Callable

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable
from pxcache_core.conversation import epochs, refusals, replies
from pxcache_core.conversation.append import Append, find_by_bytes
from pxcache_core.conversation.context import Resources, recalibrate
from pxcache_core.conversation.exchange import Exchange, Role
from pxcache_core.conversation.reading import route_of
from pxcache_core.conversation.replies import Replies, UnsettledReply
from pxcache_core.conversation.request import Request
from pxcache_core.conversation.rewrite import faults
from pxcache_core.conversation.simulation import Simulation
from pxcache_core.cutting.lines import split_at_newlines
from pxcache_core.diagnostics.diagnoser import Diagnoser, Diagnosis
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.parts import forget_tools
from pxcache_core.prompt.lru import Lru
from pxcache_core.steps import pointers, review
from pxcache_core.steps.settings import Settings
from pxcache_core.store.interface import Ledger, MemoryLedger
from pxcache_core.store.records import Turn
from pxcache_core.store.view import CachedLedger, LedgerView, WaitUntil

_INTERRUPTED_BYTES = 32 * 2**20  # of the bodies that wait to be taken up by `prepare`


class Engine:
    """Prepares requests and accounts for their replies. Any number of threads may use it.

    A caller needs only `prepare` and `settle`. One that serves clients from an event loop also calls `try_prepare` and
    `record_reply` there, and can then leave `settle` until the next request has gone out.
    """

    def __init__(
        self,
        ledger: Ledger | None = None,
        models: ModelTable | None = None,
        tools: ToolCatalog | None = None,
        wait_until: WaitUntil | None = None,
        *,
        simulation: Simulation | None = None,
    ) -> None:
        self.ledger = CachedLedger(MemoryLedger() if ledger is None else ledger, wait_until)
        self.models = models or ModelTable()
        self.tools = tools or ToolCatalog()
        self._resources = Resources(self.ledger, self.models, self.tools, simulation)
        self._replies = Replies(self._resources)
        self._diagnoser = Diagnoser(self.models, describes=simulation is None)
        self._interrupted: Lru[int, Append] = Lru(_INTERRUPTED_BYTES)  # by the identity of the request

    def session(self, request: Request) -> LedgerView:
        return LedgerView(self.ledger, request.tenant)

    def forget(self, prefix: bytes) -> None:
        """Drop from memory what is held of the tenant whose keys start with `prefix`. The ledger is left alone."""
        self._resources.forget(prefix)
        self._diagnoser.forget(prefix)
        self._interrupted.drop_where(lambda _: True)
        forget_tools()
        _forget_split_texts()
        review.file_names.cache_clear()

    def new_bytes(self, request: Request) -> int:
        """Return how many bytes a request adds to a conversation in memory, without parsing it."""
        _, overlap = find_by_bytes(self._resources, request, route_of(request))
        return overlap.new_bytes(request.body) if overlap else len(request.body)

    def try_prepare(self, request: Request, settings: Settings) -> Exchange | None:
        """Do what `prepare` does, or return None where that would take long. `prepare` then goes on from there."""
        append = Append(self._resources, self._replies, request, settings)
        exchange = append.run_quickly()
        if exchange is None and append.has_begun:
            self._interrupted.put(id(request), append, len(request.body))
        return exchange

    def prepare(self, request: Request, settings: Settings, *, trial: bool = False) -> Exchange:
        """Return what goes out for a request. A `trial` stores nothing.

        Raises Unreadable for a body that is no request in a known format, and HistoryNeeded for a delta whose client
        should send its whole conversation.
        """
        append = self._interrupted.pop(id(request))
        if append is None:
            append = Append(self._resources, self._replies, request, settings, trial=trial)
        return append.run()

    def retract(self, exchange: Exchange, status: int) -> Exchange | None:
        """Return what goes out after a refusal; None if the refusal is not pxcache's doing."""
        return refusals.retract(self._resources, exchange, status)

    def announce(self, exchange: Exchange) -> None:
        """Let other proxies know now that a conversation has gone on. `settle` does it otherwise."""
        view = self.session(exchange.request)
        replies.announce(view, exchange)
        view.flush()

    def record_reply(self, exchange: Exchange, outcome: Outcome, settle_now: Callable[[], None]) -> None:
        """Keep what the conversation's next request needs of a reply, without waiting. `settle` must follow.

        A request that weighs an epoch needs the accounts too, and calls `settle_now` if they are still to be made.
        """
        unsettled = self._add_reply(exchange, outcome, settle_now)
        if unsettled:
            self._replies.record(unsettled, may_wait=False)

    def settle(self, exchange: Exchange, outcome: Outcome) -> Diagnosis:
        """Account for how an exchange ended, work ahead for the next request, and return the event."""
        view = self.session(exchange.request)
        unsettled = self._add_reply(exchange, outcome)
        try:
            if unsettled:
                self._replies.record(unsettled, may_wait=True)
                view = unsettled.view or view
                recalibrate(view, exchange.context)
            replies.announce(view, exchange)
            replies.mark_scopes(self._resources, view, exchange, was_billed=outcome.was_taken)
            diagnosis = self._diagnoser.diagnose(view, exchange, outcome)
            if unsettled and exchange.turn and not self._resources.simulation:  # in which no request waits
                self._work_ahead(view, exchange, exchange.turn)
            return diagnosis
        finally:  # the next request needs what was learnt, even after a fault
            view.flush()
            self._replies.remove(exchange)

    def _add_reply(
        self, exchange: Exchange, outcome: Outcome, settle_now: Callable[[], None] | None = None
    ) -> UnsettledReply | None:
        """Add the reply to those that are not accounted for, unless the provider did no work that leaves records."""
        if exchange.role is Role.COUNT or not outcome.was_taken:
            return None
        return self._replies.add(UnsettledReply(exchange, outcome.reply, outcome.outcome != "ok", settle_now))

    def _work_ahead(self, view: LedgerView, exchange: Exchange, turn: Turn) -> None:
        """Weigh the next epoch, and index the new text. A later request does either itself if this fails."""
        try:
            epochs.forecast(self._resources, view, exchange.conversation)
            # A later request may have taken the index by now.
            for kept in self._resources.conversations.of_tenant(exchange.request.tenant):
                if kept.index and kept.turn and kept.turn.conversation == turn.conversation:
                    kept.index.catch_up()
            _forget_split_texts()
        except Exception:
            faults.debug("working ahead failed", exc_info=True)


def _forget_split_texts() -> None:
    """Drop the lines of the last few results. The steps share them, and they may take many megabytes."""
    split_at_newlines.cache_clear()
    pointers.split.cache_clear()
