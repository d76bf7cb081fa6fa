"""Sends the renewals that the core plans for idle conversations. Their credentials stay in memory."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from mitmproxy import http

from pxcache_addon.proxy import outbound
from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.options import Config
from pxcache_addon.proxy.service import Service, new_id
from pxcache_core.costs.allowance import Caps, Obstacle
from pxcache_core.costs.lifetime import interval, last_chance
from pxcache_core.diagnostics import dead_history
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.renewals import Pause, is_still_idle, plan_pause
from pxcache_core.diagnostics.renewing import Attempt, Renewing, Result
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.prompt.lru import Lru
from pxcache_core.store.session import Session

_PLANNING_DELAY_S = 1  # in a busy tool loop the next request comes first, and saves the work
_OVERHEAD_BYTES = 16_384  # of a conversation's headers, connection details and task
_TRUST_S = 60  # after a hit, for which renewals to the same endpoint may go side by side
_RETRY_S = 0.2  # while other renewals, perhaps of other proxies, have reserved the rest of the day's cap
_MOST_ENDPOINTS = 4096
_MOST_ATTEMPTS = 4  # at one renewal: a limit test and the renewal itself, in each of two forms

_Conversation = tuple[str, bytes]  # its tenant and its key, which another tenant's may equal


def renewal_notice(config: Config) -> str:
    """Return the line that tells the user at start that money is spent on renewals, or "" if none is."""
    caps = config.renewal_limit
    if caps is None:
        return ""
    most = f"${caps.day_usd:g} a day, with API keys only"
    return f"renews the cache of idle conversations (at most {most}); --set pxcache_keep_alive=0 turns that off"


@dataclass
class _Watch:
    """One idle conversation."""

    flow: http.HTTPFlow  # its last request; once the pause is planned, a copy without the body
    tenant: str
    event: str  # the id of that request's
    caps: Caps
    report: Report | None  # until the pause is planned
    size: int = 0  # in bytes of memory, from then on
    is_stopped: bool = False


@dataclass
class _Endpoint:
    """One model on one host. Unless a renewal there has just hit, one goes alone, so that a failure is paid once."""

    trial: asyncio.Lock = field(default_factory=asyncio.Lock)
    trusted_until: float = -math.inf  # on the monotonic clock


class KeepAlive:
    name = "pxcache-keep-alive"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._watches: dict[_Conversation, tuple[_Watch, asyncio.Task[None]]] = {}  # longest idle first
        self._endpoints: Lru[tuple[str, bytes], _Endpoint] = Lru(_MOST_ENDPOINTS)  # by tenant too
        self._notes: set[asyncio.Task[None]] = set()
        service.events.immediate.append(self._on_event)

    def running(self) -> None:
        if notice := renewal_notice(self._service.config):
            self._service.console.say(notice)

    def configure(self, updated: Collection[str]) -> None:
        """End the pauses that were planned under other limits."""
        self._stop_where(lambda watch: watch.caps != self._service.config.of_tenant(watch.tenant).renewal_limit)

    def done(self) -> None:
        self._stop_where(lambda watch: True)
        self._endpoints = Lru(_MOST_ENDPOINTS)

    def stop(self, conversation: _Conversation) -> None:
        """Send no more renewals for a conversation, and let go of its request."""
        if conversation in self._watches:
            watch, task = self._watches.pop(conversation)
            watch.is_stopped = True
            task.cancel()

    def forget(self, is_erased: Callable[[str], bool]) -> None:
        self._stop_where(lambda watch: is_erased(watch.tenant))

    def _stop_where(self, applies: Callable[[_Watch], bool]) -> None:
        for conversation, (watch, _) in list(self._watches.items()):
            if applies(watch):
                self.stop(conversation)

    def _on_event(self, report: Report) -> None:
        exchange = report.exchange
        event = report.event
        if event.relation is Relation.DIVERGES:  # after a reminder, lineage cannot tell that it replaces a request
            self._stop_where(lambda watch: watch.event == event.compared_with)
        caps = self._service.config.of_tenant(event.tenant).renewal_limit
        if not (caps and exchange and exchange.is_renewable):
            return
        if dead_history.may_end_a_history(exchange, event):
            note = asyncio.create_task(self._note_ended(report))
            self._notes.add(note)
            note.add_done_callback(self._notes.discard)
        was_taken = event.outcome in ("ok", "aborted")  # a person may interrupt a reply
        if not (was_taken and exchange.turn and event.cache_expires) or report.flow.websocket:
            return
        conversation = event.tenant, exchange.turn.conversation
        self.stop(conversation)
        watch = _Watch(report.flow, event.tenant, event.id, caps, report)
        delay = min(_PLANNING_DELAY_S, (event.cache_expires - event.time) / 10)
        self._watches[conversation] = watch, asyncio.create_task(self._watch(conversation, watch, delay))

    async def _note_ended(self, report: Report) -> None:
        assert report.exchange
        session = self._service.engine.session(report.exchange.request)
        with contextlib.suppress(Unreadable):
            await self._service.account(partial(dead_history.note_ended, session, report.exchange, report.event))

    async def _watch(self, conversation: _Conversation, watch: _Watch, delay: float) -> None:
        await asyncio.sleep(delay)
        watch.flow = outbound.like(watch.flow)
        watch.flow.request.raw_content = b""
        with contextlib.suppress(Unreadable):
            pause = await self._service.account(partial(self._plan, watch))
            if pause and self._make_room(watch, len(pause.renewal.request.body) + _OVERHEAD_BYTES):
                await self._renew_until_done(watch, pause)
        del self._watches[conversation]

    def _plan(self, watch: _Watch) -> Pause | None:
        report, watch.report = watch.report, None
        assert report and report.exchange and report.diagnosis
        return plan_pause(self._session(watch), report.exchange, report.diagnosis, watch.caps)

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
        renewing = Renewing(pause)
        used = pause.since
        for _ in range(pause.renewals):
            if used > time.time():  # the clock was put back, so the entry's age is unknown
                return
            await asyncio.sleep(used + interval(pause.lifetime) - time.time())
            # Once it is begun it is billed, so it is logged even if the conversation goes on meanwhile.
            result = await asyncio.shield(self._renew_in_turn(watch, renewing, used + last_chance(pause.lifetime)))
            if result is None or not result.is_hit:
                return
            used = result.event.time

    async def _renew_in_turn(self, watch: _Watch, renewing: Renewing, deadline: float) -> Result | None:
        """Send one renewal, after the trial of its endpoint if one is under way. Return None if none was sent."""
        name = watch.tenant, renewing.pause.endpoint
        endpoint = self._endpoints.get(name) or _Endpoint()
        self._endpoints.put(name, endpoint)
        async with endpoint.trial:
            if time.monotonic() > endpoint.trusted_until:
                return await self._renew(watch, renewing, endpoint, deadline)
        return await self._renew(watch, renewing, endpoint, deadline)

    async def _renew(self, watch: _Watch, renewing: Renewing, endpoint: _Endpoint, deadline: float) -> Result | None:
        """Send a renewal, after a test of its limit if it needs one. If either is refused, try its other form."""
        service = self._service
        result = None
        for _ in range(_MOST_ATTEMPTS):
            attempt = await self._reserve(watch, renewing, deadline)
            if attempt is None:
                break
            answer = await outbound.run_synthetic(watch.flow, attempt.request)
            outcome = answer.outcome(new_id(), renewing.pause.wire)
            result = await service.account(partial(renewing.settle, self._session(watch), attempt, outcome))
            service.publish(partial(Report, result.event, watch.flow))
            endpoint.trusted_until = time.monotonic() + _TRUST_S if result.is_trusted else -math.inf
            if not result.is_pending:
                break
        return result

    async def _reserve(self, watch: _Watch, renewing: Renewing, deadline: float) -> Attempt | None:
        """Return the reserved renewal, or None if it is not needed, not allowed, or too late to find its entry."""

        def begin() -> Attempt | Obstacle | None:
            session = self._session(watch)
            if watch.is_stopped or not is_still_idle(session, renewing.pause) or time.time() >= deadline:
                return None
            return renewing.begin(session, time.time())

        begun = await self._service.account(begin)
        while begun is Obstacle.RESERVED and time.time() + 2 * _RETRY_S < deadline:
            await asyncio.sleep(_RETRY_S)
            begun = await self._service.account(begin)
        if isinstance(begun, Obstacle):
            self._service.console.warn_once(str(begun))
            return None
        return begun

    def _session(self, watch: _Watch) -> Session:
        return Session(self._service.engine.ledger, watch.tenant)
