"""Sends the renewals that the core plans for idle conversations. Their credentials stay in memory."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from mitmproxy import http

from pxcache_addon.proxy import logins, outbound, signals
from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.options import Config
from pxcache_addon.proxy.service import Service, new_id
from pxcache_addon.proxy.tee import Tee
from pxcache_core.costs import allowance
from pxcache_core.costs.allowance import Caps
from pxcache_core.costs.lifetime import interval
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.diagnostics.renewals import Pause, is_still_idle, plan_pause, settle_renewal
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.store.session import Session

_PLANNING_DELAY_S = 1  # in a busy tool loop the next request comes first, and saves the work
_OVERHEAD_BYTES = 16_384  # of a conversation's headers, connection details and task
_ABOUT_THE_KEY = (401, 402, 403, 429)  # the statuses that other renewals with the same key would get too
_ON_A_LOGIN = (
    "pxcache_keep_alive sends requests with a subscription's login, which uses its quota and may break its terms; "
    "unset it to renew with API keys only"
)

_Conversation = tuple[str, bytes]  # its tenant and its key, which another tenant's may equal


def renewal_notice(config: Config) -> str:
    """Return the line that tells the user at start that money is spent on renewals, or "" if none is."""
    if not (limit := config.renewal_limit):
        return ""
    most = f"${limit.day_usd:g} a day, with API keys only" if isinstance(limit, Caps) else f"{limit} times a pause"
    return f"renews the cache of idle conversations (at most {most}); --set pxcache_keep_alive=0 turns that off"


@dataclass
class _Watch:
    """One idle conversation."""

    flow: http.HTTPFlow  # its last request; once the pause is planned, a copy without the body
    tenant: str
    credential: str
    event: str  # the id of that request's
    limit: Caps | int
    report: Report | None  # until the pause is planned
    size: int = 0  # in bytes of memory, from then on


class KeepAlive:
    name = "pxcache-keep-alive"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._watches: dict[_Conversation, tuple[_Watch, asyncio.Task[None]]] = {}  # longest idle first
        service.events.immediate.append(self._start)

    def running(self) -> None:
        if notice := renewal_notice(self._service.config):
            self._service.console.say(notice)

    def configure(self, updated: Collection[str]) -> None:
        """End the pauses that were planned under other limits."""
        for conversation, (watch, _) in list(self._watches.items()):
            if watch.limit != self._service.config.of_tenant(watch.tenant).renewal_limit:
                self.stop(conversation)

    def done(self) -> None:
        for conversation in list(self._watches):
            self.stop(conversation)

    def stop(self, conversation: _Conversation) -> None:
        """Send no more renewals for a conversation, and let go of its request."""
        if watched := self._watches.pop(conversation, None):
            watched[1].cancel()

    def forget(self, is_erased: Callable[[str], bool]) -> None:
        for conversation, (watch, _) in list(self._watches.items()):
            if is_erased(watch.tenant):
                self.stop(conversation)

    def _stop_after(self, event: str) -> None:
        """Stop renewing a request that another has replaced. After a reminder, lineage cannot tell that it has."""
        for conversation, (watch, _) in list(self._watches.items()):
            if watch.event == event:
                self.stop(conversation)

    def _start(self, report: Report) -> None:
        exchange, event = report.exchange, report.event
        if event.relation is Relation.DIVERGES:
            self._stop_after(event.compared_with)
        limit = self._service.config.of_tenant(event.tenant).renewal_limit
        if not (limit and exchange and exchange.turn and event.cache_expires) or report.flow.websocket:
            return
        if signals.is_signed(report.flow.request):  # pxcache signs no request of its own
            return
        request, conversation = exchange.request, (event.tenant, exchange.turn.conversation)
        if isinstance(limit, Caps):
            if not exchange.is_renewable or event.outcome not in ("ok", "aborted"):  # a person may interrupt a reply
                return
        elif event.outcome != "ok":
            return
        elif logins.is_login(report.flow.request, exchange.model.host):
            self._service.console.warn_once(_ON_A_LOGIN)
        self.stop(conversation)
        watch = _Watch(report.flow, request.tenant, request.credential, event.id, limit, report)
        delay = min(_PLANNING_DELAY_S, (event.cache_expires - event.time) / 10)
        self._watches[conversation] = watch, asyncio.create_task(self._watch(conversation, watch, delay))

    async def _watch(self, conversation: _Conversation, watch: _Watch, delay: float) -> None:
        await asyncio.sleep(delay)
        watch.flow = outbound.like(watch.flow)
        watch.flow.request.raw_content = b""
        with contextlib.suppress(Unreadable):
            pause = await self._service.account(partial(self._plan, watch))
            if pause and self._make_room(watch, len(pause.request.body) + _OVERHEAD_BYTES):
                await self._renew_until_done(watch, pause)
        del self._watches[conversation]

    def _plan(self, watch: _Watch) -> Pause | None:
        report, watch.report = watch.report, None
        assert report and report.exchange and report.diagnosis
        return plan_pause(self._session(watch), report.exchange, report.diagnosis, watch.limit)

    def _make_room(self, watch: _Watch, size: int) -> bool:
        """Drop the longest idle conversations until this one fits in the memory budget, and return whether it does."""
        budget = self._service.config.keep_alive_mb * 2**20
        if size > budget:
            return False
        excess = size + sum(other.size for other, _ in self._watches.values()) - budget
        for conversation, (other, _) in list(self._watches.items()):
            if excess > 0 and other.size:
                excess -= other.size
                self.stop(conversation)
        watch.size = size
        return True

    async def _renew_until_done(self, watch: _Watch, pause: Pause) -> None:
        used = pause.since
        for sent in range(pause.renewals):
            await asyncio.sleep(used + interval(pause.lifetime) - time.time())
            if not await self._service.account(partial(is_still_idle, self._session(watch), pause)):
                return
            if time.time() >= used + pause.lifetime:  # the reply took that long, or the machine slept
                return
            used = time.time()
            # Once it is begun it is billed, so it is logged even if the conversation goes on meanwhile.
            if not await asyncio.shield(self._renew(watch, pause, is_first=not sent)):
                return

    async def _renew(self, watch: _Watch, pause: Pause, *, is_first: bool) -> bool:
        """Send one renewal if the caps allow it, and return whether the entry was still there."""
        service, at, tee = self._service, time.time(), Tee(pause.wire)
        if isinstance(watch.limit, Caps):
            reserve = partial(allowance.reserve, self._session(watch), watch.limit, pause.usd, at, is_first=is_first)
            if obstacle := await service.account(reserve):
                service.console.warn_once(obstacle)
                return False
        if response := await outbound.run_synthetic(watch.flow, pause.request):
            tee(response.get_content(strict=False) or b"")
        ended = Outcome(new_id(), tee.close(), response.status_code if response else None)
        service.publish(partial(self._book, watch, pause, ended, at))
        if ended.status in _ABOUT_THE_KEY:
            for conversation, (other, _) in list(self._watches.items()):
                if (other.tenant, other.credential) == (watch.tenant, watch.credential):
                    self.stop(conversation)
        return ended.outcome == "ok" and bool(ended.reply.usage.read)

    def _book(self, watch: _Watch, pause: Pause, ended: Outcome, at: float) -> Report:
        session = self._session(watch)
        event = settle_renewal(session, pause, ended, at)
        # Without a reply the price is unknown, and the expected one stands.
        if isinstance(watch.limit, Caps) and (event.bill or event.outcome == "rejected"):
            allowance.correct(session, ((event.bill and event.bill.billed_usd) or 0) - pause.usd, at)
        return Report(event, watch.flow)

    def _session(self, watch: _Watch) -> Session:
        return Session(self._service.engine.caches.ledger, watch.tenant)
