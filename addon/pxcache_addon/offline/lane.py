"""Plays requests through the real pipeline under one profile, with the renewals that the proxy would send."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from pxcache_addon.offline.rereads import Rereads
from pxcache_addon.replay.provider import Answer, Provider
from pxcache_addon.reporting.figures import Breakdown as Report
from pxcache_core.conversation.request import Request
from pxcache_core.costs.allowance import Caps
from pxcache_core.costs.lifetime import interval
from pxcache_core.diagnostics import dead_history
from pxcache_core.diagnostics.branch_store import BRANCHES
from pxcache_core.diagnostics.diagnoser import Diagnosis
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.diagnostics.renewals import is_still_idle, plan_pause
from pxcache_core.diagnostics.renewing import Attempt, Renewing
from pxcache_core.engine import Engine
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.usage import Reply
from pxcache_core.steps.settings import Settings


class Profile(NamedTuple):
    settings: Settings
    renewal_limit: Caps | None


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
        is_renewable = request.renewable and self._limit is not None
        exchange = self._engine.prepare(replace(request, renewable=is_renewable), self._settings)
        answer = self._provider.answer(exchange, recorded.usage)
        reply = structs.replace(recorded, model=exchange.prompt.model, usage=answer.usage)
        diagnosis = self._engine.settle(exchange, Outcome(next(self._ids), reply))
        conversation = exchange.turn.conversation if exchange.turn else b""
        if exchange.is_renewable and dead_history.may_end_a_history(exchange, diagnosis.event):
            dead_history.note_ended(self._engine.session(request), exchange, diagnosis.event)
        if exchange.is_renewable and conversation and diagnosis.event.cache_expires:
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
        assert self._limit
        event = diagnosis.event
        branch = self._engine.session(exchange.request).get(BRANCHES, diagnosis.branch)
        step = interval(branch.sent_warmth.lifetime if branch else 0)
        yield event.time + step  # Most conversations go on before this, and so need no plan.
        pause = plan_pause(self._engine.session(exchange.request), exchange, diagnosis, self._limit)
        if pause is None:
            return
        renewing = Renewing(pause)
        for number in range(1, pause.renewals + 1):
            session = self._engine.session(exchange.request)
            at = event.time + number * step
            attempt = renewing.begin(session, at) if is_still_idle(session, pause) else None
            if not isinstance(attempt, Attempt):
                return
            result = renewing.settle(session, attempt, Outcome(next(self._ids), Reply(usage=answer.renew(at))))
            if is_counted:
                self.report.add(result.event)
            if not result.is_hit:
                return
            yield at + step
