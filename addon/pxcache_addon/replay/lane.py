"""Plays requests through the real pipeline under one profile, with the renewals that the proxy would send."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from pxcache_addon.replay.provider import Answer, Provider
from pxcache_addon.replay.rereads import Rereads
from pxcache_addon.reporting.totals import Report
from pxcache_core.costs import allowance
from pxcache_core.costs.allowance import Caps
from pxcache_core.costs.lifetime import interval
from pxcache_core.diagnostics.diagnoser import Diagnosis
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.diagnostics.renewals import plan_pause, settle_renewal
from pxcache_core.engine import Engine
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.request import Request
from pxcache_core.pipeline.settings import Settings
from pxcache_core.prompt.usage import Reply


class Profile(NamedTuple):
    settings: Settings
    renewal_limit: Caps | int


class Lane:
    """Has its own ledger and provider. `report` adds up the requests and their renewals."""

    def __init__(self, engine: Engine, profile: Profile) -> None:
        self.report = Report(most_misses=0)
        self.epochs = 0
        self.rereads_usd = 0.0
        self._engine, (self._settings, self._limit), self._provider = engine, profile, Provider()
        self._ids = map(str, itertools.count())
        self._idle: dict[bytes, tuple[float, Iterator[float]]] = {}  # the next renewal, and those after it
        self._rereads: dict[bytes, Rereads] = defaultdict(Rereads)

    def send(self, request: Request, recorded: Reply, *, is_counted: bool = True) -> None:
        """Play a request, given what is known of its real reply. Raises Unreadable."""
        self._renew_until(request.at)
        is_planned = isinstance(self._limit, Caps)
        exchange = self._engine.prepare(replace(request, renewable=request.renewable and is_planned), self._settings)
        answer = self._provider.answer(exchange, recorded.usage)
        reply = structs.replace(recorded, model=exchange.prompt.model, usage=answer.usage)
        diagnosis = self._engine.settle(exchange, Outcome(next(self._ids), reply))
        conversation = exchange.turn.conversation if exchange.turn else b""
        if self._limit and conversation and diagnosis.event.cache_expires and (exchange.is_renewable or not is_planned):
            renewals = self._renewals(exchange, diagnosis, answer, is_counted)
            self._idle[conversation] = next(renewals), renewals
        rereads = self._rereads[conversation].cost(exchange, answer.usage, reply) if exchange.changed else 0
        if is_counted:
            self.report.add(diagnosis.event)
            self.epochs += diagnosis.event.epoch is not None
            model = exchange.model.at_tiers(answer.usage.tiers)
            self.rereads_usd += model.dollars(rereads, answer.usage.input or 0, request.at) or 0

    def finish(self) -> None:
        """Send the renewals that follow the last requests: the proxy cannot know that a conversation has ended."""
        self._renew_until(math.inf)

    def _renew_until(self, now: float) -> None:
        for conversation, (due, renewals) in list(self._idle.items()):
            if due < now:
                del self._idle[conversation]
                if later := next((at for at in renewals if at >= now), None):
                    self._idle[conversation] = later, renewals

    def _renewals(self, exchange: Exchange, diagnosis: Diagnosis, answer: Answer, is_counted: bool) -> Iterator[float]:
        """Yield the time of each renewal of a request's entry, and send it when the next is asked for."""
        event, limit = diagnosis.event, self._limit
        step = interval((event.cache_expires or event.time) - event.time)
        yield event.time + step  # Most conversations go on before this, and so need no plan.
        if not (pause := plan_pause(self._engine.session(exchange.request), exchange, diagnosis, limit)):
            return
        for number in range(1, pause.renewals + 1):
            session, at = self._engine.session(exchange.request), event.time + number * step
            if isinstance(limit, Caps) and allowance.reserve(session, limit, pause.usd, at, is_first=number == 1):
                return
            renewal = settle_renewal(session, pause, Outcome(next(self._ids), Reply(usage=answer.renew(at))), at)
            if is_counted:
                self.report.add(renewal)
            yield at + step
