"""The core as one object: requests in, bytes out; replies in, events out."""

from typing import Any

from pxcache_core.diagnose.ending import Ended
from pxcache_core.diagnose.examiner import Examiner, Findings
from pxcache_core.ledger.session import Memory
from pxcache_core.ledger.store import Ledger, MemoryLedger
from pxcache_core.models import ModelTable
from pxcache_core.pipeline.job import Request, Workshop
from pxcache_core.pipeline.learn import learn
from pxcache_core.pipeline.prepare import Exchange, Role, prepare
from pxcache_core.settings import Settings
from pxcache_core.tools import Toolbook


class Engine:
    """Safe to use from several threads."""

    def __init__(
        self, ledger: Ledger | None = None, models: ModelTable | None = None, tools: Toolbook | None = None
    ) -> None:
        self.shop = Workshop(
            Memory(MemoryLedger() if ledger is None else ledger), models or ModelTable(), tools or Toolbook()
        )
        self._examiner = Examiner()

    def prepare(self, request: Request, settings: Settings, *, trial: bool = False) -> Exchange:
        """Raises Unreadable for a body that is no request in a known format. A `trial` stores nothing."""
        return prepare(self.shop, request, settings, trial=trial)

    def study(self, exchange: Exchange) -> None:
        """Do now the part of `settle` that needs no reply. `settle` does it otherwise."""
        self._examiner.studies.make_ahead(exchange)

    def settle(self, exchange: Exchange, ended: Ended) -> Findings:
        job = exchange.job
        to_store: dict[bytes, Any] = {}
        try:
            if exchange.role is not Role.COUNT and ended.was_taken:
                learn(exchange, ended.reply, to_store)
            return self._examiner.examine(exchange, ended, to_store)
        finally:  # one write for both, and the next request needs what was learnt even after a fault
            if to_store:
                job.session.put(job.thread.chain.scope(), to_store)
