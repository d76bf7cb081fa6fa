"""How an exchange ended, and the parts of its event that need no diagnosis."""

from dataclasses import dataclass

from msgspec import structs

from pxcache_core.diagnose.billing import Counted
from pxcache_core.diagnose.event import Event
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.usage import Reply


@dataclass(frozen=True)
class Ended:
    id: str  # for its event; unique in the ledger
    reply: Reply
    status: int | None = 200  # None if no reply began
    aborted: bool = False
    counted: Counted | None = None

    @property
    def outcome(self) -> str:
        if self.status is not None and self.status >= 300:
            return "rejected"
        return "aborted" if self.aborted or self.status is None else "error" if self.reply.error else "ok"

    @property
    def was_taken(self) -> bool:
        """Whether the provider worked on the request, even if its reply then broke off."""
        return self.outcome == "ok" or self.reply.usage.input is not None

    def complete(self, event: Event) -> Event:
        reply = self.reply
        return structs.replace(
            event,
            id=self.id,
            model=event.model or reply.model,
            outcome=self.outcome,
            status=self.status,
            stop=reply.stop,
            error=reply.error,
            usage=reply.usage,
            hit_rate=None if reply.usage.hit_rate is None else round(reply.usage.hit_rate, 4),
            provider_diagnosis=reply.diagnosis,
        )


def begin_event(exchange: Exchange, kind: str) -> Event:
    """For `Ended.complete` to finish."""
    job = exchange.job
    return Event(
        id="",
        time=job.request.at,
        kind=kind,
        host=job.request.host,
        format=job.route.wire.name,
        model=job.prompt.model,
        profile=job.settings.profile,
    )
