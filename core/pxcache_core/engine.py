"""The core as one object: requests in, bytes out; replies in, events out."""

from dataclasses import dataclass

from pxcache_core.diagnose.billing import Counted
from pxcache_core.diagnose.event import Event
from pxcache_core.diagnose.examiner import Examiner, Findings, was_taken
from pxcache_core.ledger.session import Memory
from pxcache_core.ledger.store import Ledger, MemoryLedger
from pxcache_core.models import ModelTable
from pxcache_core.pipeline.job import Request, Workshop
from pxcache_core.pipeline.learn import learn
from pxcache_core.pipeline.prepare import Exchange, Role, prepare
from pxcache_core.settings import Settings
from pxcache_core.tools import Toolbook
from pxcache_core.usage import Reply


@dataclass(frozen=True)
class Ended:
    """How an exchange ended."""

    id: str  # for its event
    reply: Reply
    status: int | None = 200  # None if no reply began
    aborted: bool = False
    counted: Counted | None = None

    @property
    def outcome(self) -> str:
        if self.status is not None and self.status >= 300:
            return "rejected"
        return "aborted" if self.aborted or self.status is None else "error" if self.reply.error else "ok"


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

    def settle(self, exchange: Exchange, ended: Ended) -> Findings:
        reply = ended.reply
        event = event_for(exchange, ended, exchange.role)
        if exchange.role is not Role.COUNT and was_taken(event):
            learn(exchange, reply)
        return self._examiner.examine(exchange, reply, event, ended.counted)


def event_for(exchange: Exchange, ended: Ended, kind: str) -> Event:
    job, reply = exchange.job, ended.reply
    return Event(
        id=ended.id,
        time=job.request.at,
        kind=kind,
        host=job.request.host,
        format=job.route.wire.name,
        model=job.prompt.model or reply.model,
        profile=job.settings.profile,
        outcome=ended.outcome,
        status=ended.status,
        stop=reply.stop,
        error=reply.error,
        usage=reply.usage,
        hit_rate=None if reply.usage.hit_rate is None else round(reply.usage.hit_rate, 4),
        provider_diagnosis=reply.diagnosis,
    )
