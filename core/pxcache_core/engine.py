"""The core as one object: requests in, bytes out; replies in, events out."""

from collections.abc import Callable
from contextlib import suppress

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable
from pxcache_core.diagnostics.branch_store import caller_of
from pxcache_core.diagnostics.diagnoser import Diagnoser, Diagnosis, expect_usual
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.pipeline import handover, learn
from pxcache_core.pipeline.exchange import Exchange, Role
from pxcache_core.pipeline.forecast import why_no_epoch
from pxcache_core.pipeline.parsing import Parsed, parse
from pxcache_core.pipeline.prepare import prepare, retract
from pxcache_core.pipeline.request import Request
from pxcache_core.pipeline.resume import SharedCaches
from pxcache_core.pipeline.settings import Settings
from pxcache_core.store import scope_use
from pxcache_core.store.ledger import Ledger, MemoryLedger
from pxcache_core.store.session import CachedLedger, Session, WaitUntil


class Engine:
    """Safe to use from several threads."""

    def __init__(
        self,
        ledger: Ledger | None = None,
        models: ModelTable | None = None,
        tools: ToolCatalog | None = None,
        wait_until: WaitUntil | None = None,
    ) -> None:
        cached = CachedLedger(MemoryLedger() if ledger is None else ledger, wait_until)
        self.caches = SharedCaches(cached, models or ModelTable(), tools or ToolCatalog(), caller_of)
        self.ledger = cached
        self._unsettled: list[Callable[[], None]] = []
        self.models = self.caches.models
        self.tools = self.caches.tools
        self._diagnoser = Diagnoser(self.models)

    def session(self, request: Request) -> Session:
        return Session(self.caches.ledger, request.tenant)

    def forget(self, prefix: bytes) -> None:
        """Drop from memory what is held of the tenant whose keys start with `prefix`. The ledger is left alone."""
        self.caches.forget(prefix)
        self._diagnoser.forget(prefix)

    def parse(self, request: Request) -> Parsed:
        """Read a request, without the ledger. Raises Unreadable for a body that is no request in a known format."""
        return parse(request, self.caches.checkpoints.prefixes(request.tenant))

    def prepare(self, request: Request | Parsed, settings: Settings, *, trial: bool = False) -> Exchange:
        """Return what goes out for a request. A `trial` stores nothing. Raises Unreadable, as `parse` does."""
        while self._unsettled:
            with suppress(IndexError):
                self._unsettled.pop(0)()
        parsed = request if isinstance(request, Parsed) else self.parse(request)
        return prepare(self.caches, parsed, settings, trial=trial)

    def try_prepare(self, request: Request, settings: Settings) -> Exchange | None:
        """Return what goes out if the request adds only a little to a conversation in memory; else None."""
        return None

    def record_reply(self, exchange: Exchange, outcome: Outcome, settle_now: Callable[[], None]) -> None:
        """Keep in memory what the conversation's next request needs of a reply. `settle` must follow."""
        self._unsettled.append(settle_now)

    def why_no_epoch(self, request: Request, settings: Settings) -> str:
        """Return why a request would begin no epoch, or nothing if it would. It stores nothing. Raises Unreadable."""
        return why_no_epoch(self.caches, request, settings)

    def retract(self, exchange: Exchange, status: int) -> Exchange | None:
        """Return what goes out after a refusal; None if the refusal is not pxcache's doing."""
        return retract(self.caches, exchange, status)

    def analyse(self, exchange: Exchange) -> None:
        """Do now the part of `settle` that needs no reply. `settle` does it otherwise."""
        self._diagnoser.analysis(exchange)

    def announce(self, exchange: Exchange) -> None:
        """Let other proxies know now that a conversation has gone on. `settle` does it otherwise."""
        session = self.session(exchange.request)
        session.stage(exchange.match.own_scope, handover.latest_record(exchange))
        session.flush()

    def settle(self, exchange: Exchange, outcome: Outcome) -> Diagnosis:
        """Learn from how an exchange ended, and return its event."""
        session = self.session(exchange.request)
        stored = handover.latest_record(exchange)
        try:
            self._mark_scopes(session, exchange, outcome)
            if exchange.role is not Role.COUNT and outcome.was_taken:
                expect_usual(session, exchange)
                stored |= learn.reply_records(session, exchange, outcome.reply, broke_off=outcome.outcome != "ok")
                learn.learn_of_model(session, exchange, outcome.reply, self._diagnoser.analysis(exchange).sent)
            return self._diagnoser.diagnose(session, exchange, outcome, stored)
        finally:  # one write for all, since the next request waits for it, and needs what was learnt even after a fault
            if stored:
                session.stage(exchange.match.own_scope, stored)
            session.flush()

    def _mark_scopes(self, session: Session, exchange: Exchange, outcome: Outcome) -> None:
        """Mark the scopes of a request that leaves records: its forms, or the diagnosis of its reply."""
        if exchange.turn or (exchange.role is Role.TURN and outcome.was_taken):
            new_blocks = len(exchange.changes.forms)
            scope_use.mark(session, exchange.match, new_blocks, exchange.request.at, self.caches.touched)
