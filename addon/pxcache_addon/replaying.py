"""Replays recorded requests under several settings, against a model of the provider's cache. It stores nothing."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from pxcache_addon.endpoints import usual_host
from pxcache_addon.recordings import Recorded
from pxcache_addon.totals import Amount, Report
from pxcache_core import wire
from pxcache_core.cache.model import Shape
from pxcache_core.diagnose.ending import Ended
from pxcache_core.engine import Engine
from pxcache_core.jsonio import Unreadable, parse
from pxcache_core.layers import layers_of
from pxcache_core.models import ModelTable
from pxcache_core.pipeline.job import Request
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.settings import Settings
from pxcache_core.tools import Toolbook
from pxcache_core.usage import Reply, Usage

_PACE_S = 10.0  # between requests that have no time
_WEEK_S = 7 * 24 * 3600


class _ProviderCache:
    """The entries of one account, which all its conversations share. Nothing is evicted before its time."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, ...], dict[bytes, tuple[float, int]]] = {}

    def bill(self, exchange: Exchange) -> Usage:
        job, blocks = exchange.job, exchange.rewrite.blocks
        rules, now = job.model.cache, job.request.at
        shape = Shape(layers_of(blocks, job.estimator.blocks(blocks)), rules, job.prompt)
        entries = self._entries.setdefault((job.request.host, job.model.name, *job.prompt.settings.values()), {})
        cacheable = [at for at, tokens in enumerate(shape.sums) if at and tokens >= rules.minimum]
        reach = [at for mark in shape.writes for at in shape.lookback(mark)] if rules.kind == "explicit" else cacheable
        held = {at: entries[prefix] for at in reach if (prefix := shape.prefixes[at]) in entries}
        hit = max((at for at, (used, lifetime) in held.items() if now - used <= lifetime), default=0)
        writes = dict.fromkeys(cacheable, "") if rules.kind == "automatic" else shape.writes
        lifetimes = ({hit: held[hit][1]} if hit else {}) | {at: rules.seconds(name) for at, name in writes.items()}
        entries.update({shape.prefixes[at]: (now, lifetime) for at, lifetime in lifetimes.items()})
        return shape.usage(shape.sums[hit])


class Lane:
    """The whole recording under one set of settings, with a ledger and a cache of its own."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.report = Report(most_misses=0)
        self.epochs = 0
        self._engine, self._settings, self._cache = engine, settings, _ProviderCache()

    def send(self, request: Request) -> None:
        exchange = self._engine.prepare(request, self._settings)
        reply = Reply(model=exchange.job.prompt.model, usage=self._cache.bill(exchange))
        event = self._engine.settle(exchange, Ended(str(self.report.total.requests), reply)).event
        self.report.add(event)
        self.epochs += event.epoch is not None


class Replay:
    """`model` replaces every request's own; `fallback_model` is for those that name none."""

    def __init__(
        self, profiles: Mapping[str, Settings], models: ModelTable, tools: Toolbook, *, model: str, fallback_model: str
    ) -> None:
        direct, *others = engines = [Engine(None, models, tools) for _ in range(len(profiles) + 1)]
        for engine in engines:
            engine.shop.measures = direct.shop.measures  # each text is counted once
        self.direct = Lane(direct, Settings.of("observe"))
        self.lanes = {name: Lane(engine, profiles[name]) for name, engine in zip(profiles, others, strict=True)}
        self.left_out: Counter[str] = Counter()  # by reason
        self.without_model = 0
        self._model, self._fallback_model = model, fallback_model

    def send(self, recorded: Recorded, at: float) -> None:
        try:
            request = self._request(recorded, at)
            self.direct.send(request)
        except Unreadable as reason:
            self.left_out[str(reason)] += 1
            return
        for lane in self.lanes.values():
            lane.send(request)

    def saved(self, lane: Lane) -> Amount:
        direct, billed = self.direct.report.total.billed, lane.report.total.billed
        usd = None if direct.usd is None or billed.usd is None else direct.usd - billed.usd
        return replace(billed, tokens=direct.tokens - billed.tokens, usd=usd)

    def bill_ratio(self, lane: Lane) -> float | None:
        direct = self.direct.report.total.billed_units
        return lane.report.total.billed_units / direct if direct else None

    def _request(self, recorded: Recorded, at: float) -> Request:
        document = parse(recorded.body)
        path = recorded.path or wire.usual_path(document.value)
        route = wire.route(path)
        if route is None or route.purpose is wire.Purpose.COUNT:
            raise Unreadable("not a call that generates a reply")
        prompt = route.read(document.value)
        if prompt.continues:
            raise Unreadable("continues a stored response, which the recording does not hold")
        own = prompt.model if recorded.path else str(document.value.get("model") or "")
        model = self._model or own or self._fallback_model
        self.without_model += not (self._model or own)
        if model == own:
            return Request(recorded.host or usual_host(model), path, recorded.body, at)
        if route.model:
            return Request(usual_host(model), path.replace(route.model, model), recorded.body, at)
        return Request(usual_host(model), path, document.encode(document.value | {"model": model}), at)


def in_time(recordings: Iterable[Iterable[Recorded]], now: float) -> Iterator[tuple[Recorded, float]]:
    """Each request with its time. A recording that starts before the last one ended is moved on by whole weeks.

    That leaves the cache cold for it, and keeps the hours by which some prices go.
    """
    clock: float | None = None
    for recording in recordings:
        shift: float | None = None
        for recorded in recording:
            if recorded.at is None:
                clock = now if clock is None else clock + _PACE_S
            else:
                if shift is None:
                    behind = 0 if clock is None else clock - recorded.at
                    shift = (math.ceil(behind / _WEEK_S) + 1) * _WEEK_S if behind > 0 else 0
                clock = recorded.at + shift
            yield recorded, clock
