"""Prices recorded requests under some profiles. `pxcache replay` and `pxcache audit` both run on this.

Each profile has a lane: the real engine with a ledger in memory, a cache at the simulated provider, and the renewals
that the proxy would send. Nothing is sent and nothing is stored.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from pxcache_addon.offline.extra_steps import ExtraSteps, Lines
from pxcache_addon.offline.provider import Answer, Provider
from pxcache_addon.offline.recordings.recorded import Recorded
from pxcache_addon.providers.endpoints import usual_host
from pxcache_addon.reporting.figures import Breakdown
from pxcache_core import formats
from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.conversation.request import Request
from pxcache_core.conversation.simulation import Simulation
from pxcache_core.costs.budget import Caps
from pxcache_core.costs.lifetime import interval
from pxcache_core.diagnostics.diagnoser import Diagnosis
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.engine import Engine
from pxcache_core.own_requests.abandoned import note_abandoned
from pxcache_core.own_requests.pauses import plan_pause
from pxcache_core.own_requests.renewing import Renewing
from pxcache_core.own_requests.request import OwnRequest
from pxcache_core.own_requests.threads import HeldThread
from pxcache_core.prompt.jsonio import Unreadable, parse
from pxcache_core.prompt.usage import Reply, Usage
from pxcache_core.steps.settings import Settings


class Profile(NamedTuple):
    """A profile's settings, with the caps on its renewals if it sends any."""

    settings: Settings
    renewal_limit: Caps | None


class Runner:
    """Plays each request in a lane for each profile.

    `model` replaces the model of every request, and `fallback_model` stands in where a request names none.
    """

    def __init__(
        self,
        profiles: Mapping[str, Profile],
        models: ModelTable,
        tools: ToolCatalog,
        *,
        model: str = "",
        fallback_model: str = "",
    ) -> None:
        new_engine = partial(Engine, None, models, tools, simulation=Simulation())
        lines = Lines()
        self.lanes = {name: Lane(new_engine(), profile, lines) for name, profile in profiles.items()}
        self.without_model = 0  # the requests that got the fallback model
        self.with_usage = 0  # the requests whose recorded usage was the basis of their bill
        self._provider = Provider()
        self._model = model
        self._fallback_model = fallback_model

    def play(self, recorded: Recorded, at: float, *, is_counted: bool = True) -> None:
        """Play a request at this time. One that is not counted adds to no sum. Raises Unreadable."""
        own_model, request = _as_request(recorded, at)
        model = self._model or own_model or self._fallback_model
        reply = recorded.reply or Reply()
        if model != own_model:
            request = _with_model(request, model)
            reply = structs.replace(reply, usage=Usage())  # which was another model's
        exchanges = {name: lane.prepare(request) for name, lane in self.lanes.items()}
        answers = self._provider.answer(exchanges, reply.usage, has_unseen_change=recorded.has_unseen_change)
        for name, lane in self.lanes.items():
            lane.settle(exchanges[name], reply, answers[name], is_counted=is_counted)
        if not (self._model or own_model):
            self.without_model += 1
        if reply.usage.input:
            self.with_usage += 1

    def finish(self) -> None:
        """Send the renewals that follow the last requests: the proxy cannot know that a conversation has ended."""
        for lane in self.lanes.values():
            lane.renew_until(math.inf)


def _as_request(recorded: Recorded, at: float) -> tuple[str, Request]:
    """Return the model that a recorded request names, and the request with the usual host and path if it has none."""
    model = recorded.model
    path = recorded.path
    if model is None:
        body = parse(recorded.body).value
        path = path or formats.usual_path(body)
        route = formats.route(path)
        if route is None or route.purpose is formats.Purpose.COUNT:
            raise Unreadable("not a call that generates a reply")
        model = str(body.get("model") or "")
        if recorded.path and route.model:
            model = route.model
    return model, Request(
        recorded.host or usual_host(model),
        path,
        recorded.body,
        at,
        is_login=recorded.subscription,
        keeps_betas=recorded.subscription,
        betas=recorded.betas,
        renewable=recorded.renewable,
        subagent=recorded.subagent,
    )


def _with_model(request: Request, model: str) -> Request:
    """Return the request as it would go to another model, which either its path or its body names."""
    request = replace(request, host=usual_host(model))
    route = formats.route(request.path)
    if route and route.model:
        return replace(request, path=request.path.replace(route.model, model))
    document = parse(request.body)
    return replace(request, body=document.encode(document.value | {"model": model}))


class Lane:
    """What happens to a recording under one profile. `sums` adds up the requests and their renewals."""

    def __init__(self, engine: Engine, profile: Profile, lines: Lines) -> None:
        self.sums = Breakdown(most_misses=0)
        self.epochs = 0
        self._engine = engine
        self._profile = profile
        self._event_ids = map(str, itertools.count())
        self._extra_steps: dict[bytes, ExtraSteps] = defaultdict(partial(ExtraSteps, lines))  # by conversation
        # By conversation: when its next renewal is due, and the generator that sends it.
        self._renewals: dict[bytes, tuple[float, Iterator[float]]] = {}

    @property
    def extra_steps_usd(self) -> float:
        """What the agent is likely to spend because text was hidden from it. It is not part of `sums`."""
        return sum(steps.usd for steps in self._extra_steps.values())

    def prepare(self, request: Request) -> Exchange:
        """Send the renewals that are due before a request, and return what goes out for it. Raises Unreadable."""
        self.renew_until(request.at)
        if self._profile.renewal_limit is None and request.renewable:
            request = replace(request, renewable=False)
        exchange = self._engine.prepare(request, self._profile.settings)
        if exchange.prompt.continues:
            raise Unreadable("continues a stored response, which the recording does not hold")
        return exchange

    def settle(self, exchange: Exchange, recorded: Reply, answer: Answer, *, is_counted: bool) -> None:
        """Account for a request, given what is known of its real reply and how the simulated provider billed it."""
        reply = structs.replace(recorded, model=exchange.prompt.model, usage=answer.usage)
        diagnosis = self._engine.settle(exchange, Outcome(next(self._event_ids), reply))
        event = diagnosis.event
        conversation = exchange.turn.conversation if exchange.turn else b""
        if exchange.is_renewable:
            note_abandoned(self._engine.session(exchange.request), exchange, event)
        if exchange.is_renewable and conversation and event.cache_expires:
            renewals = self._send_renewals(exchange, diagnosis, answer, is_counted)
            self._renewals[conversation] = next(renewals), renewals
        if event.bill:
            usd = (event.bill.billed_usd or 0) + (event.bill.output_usd or 0)
            self._extra_steps[conversation].add(exchange, usd, is_counted=is_counted)
        if not is_counted:
            return
        self.sums.add(event)
        if event.epoch:
            self.epochs += 1

    def renew_until(self, now: float) -> None:
        """Send the renewals that are due before this time."""
        for conversation, (due, renewals) in list(self._renewals.items()):
            if due >= now:
                continue
            del self._renewals[conversation]
            for next_due in renewals:
                if next_due >= now:
                    self._renewals[conversation] = next_due, renewals
                    break

    def _send_renewals(
        self, exchange: Exchange, diagnosis: Diagnosis, answer: Answer, is_counted: bool
    ) -> Iterator[float]:
        """Yield the time of each renewal of a request's entry, and send it when the next time is asked for."""
        assert self._profile.renewal_limit and diagnosis.cache
        start = diagnosis.event.time
        step = interval(diagnosis.cache.lifetime)
        yield start + step  # Most conversations go on before this, and so need no plan.
        thread = HeldThread.created_by(exchange) if exchange.prompt.in_thread else None
        view = self._engine.session(exchange.request)
        pause = plan_pause(view, exchange, diagnosis, self._profile.renewal_limit, thread)
        if pause is None:
            return
        renewing = Renewing(pause)
        for number in range(1, pause.renewals + 1):
            view = self._engine.session(exchange.request)
            at = start + number * step
            if not isinstance(renewing.begin(view, at), OwnRequest):
                return
            event = renewing.settle(view, Outcome(next(self._event_ids), Reply(usage=answer.renew(at))))
            if is_counted:
                self.sums.add(event)
            if not renewing.has_hit:
                return
            yield at + step
