"""Replays recorded requests under several settings, against a simulated provider. It stores nothing."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from msgspec import structs

from pxcache_addon.offline.lane import Lane, Profile
from pxcache_addon.offline.recordings import Recorded
from pxcache_addon.providers.endpoints import usual_host
from pxcache_addon.reporting.figures import Amount
from pxcache_core import formats
from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable
from pxcache_core.conversation.request import Request
from pxcache_core.engine import Engine
from pxcache_core.prompt.jsonio import Unreadable, parse
from pxcache_core.prompt.usage import Reply, Usage
from pxcache_core.steps.settings import Settings

_PACE_S = 10.0  # between requests that have no time
_WEEK_S = 7 * 24 * 3600


class Replay:
    """Runs a lane per profile. `model` overrides each request's; `fallback_model` fills in a missing one."""

    def __init__(
        self,
        profiles: Mapping[str, Profile],
        models: ModelTable,
        tools: ToolCatalog,
        *,
        model: str,
        fallback_model: str,
    ) -> None:
        direct, *others = [Engine(None, models, tools) for _ in range(len(profiles) + 1)]
        self.direct = Lane(direct, Profile(Settings.of("observe"), None))
        self.lanes = {name: Lane(engine, profiles[name]) for name, engine in zip(profiles, others, strict=True)}
        self.left_out: Counter[str] = Counter()  # by reason
        self.without_model = 0
        self.anchored = 0  # the requests whose usage was recorded
        self._model, self._fallback_model = model, fallback_model
        self._keys: set[int] = set()

    def send(self, recorded: Recorded, at: float) -> None:
        """Play a request in every lane, unless it is a log's copy of one that was played."""
        if recorded.key in self._keys:
            return
        if recorded.key is not None:
            self._keys.add(recorded.key)
        try:
            request, reply = self._request(recorded, at), recorded.reply or Reply()
            if request.body is not recorded.body or request.path != (recorded.path or request.path):
                reply = structs.replace(reply, usage=Usage())  # which was another model's
            request = replace(request, subagent=recorded.subagent, renewable=recorded.renewable)
            self.direct.send(request, reply)
        except Unreadable as reason:
            self.left_out[str(reason)] += 1
            return
        self.anchored += bool(reply.usage.input)
        for lane in self.lanes.values():
            lane.send(request, reply)

    def finish(self) -> None:
        for lane in self.lanes.values():
            lane.finish()

    def saved(self, lane: Lane) -> Amount:
        direct, billed = self.direct.report.total.billed, lane.report.total.billed
        usd = None if direct.usd is None or billed.usd is None else direct.usd - billed.usd
        return replace(billed, tokens=direct.tokens - billed.tokens, usd=usd)

    def bill_ratio(self, lane: Lane) -> float | None:
        direct = self.direct.report.total.billed_units
        return lane.report.total.billed_units / direct if direct else None

    def _request(self, recorded: Recorded, at: float) -> Request:
        document = parse(recorded.body)
        path = recorded.path or formats.usual_path(document.value)
        route = formats.route(path)
        if route is None or route.purpose is formats.Purpose.COUNT:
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
    """Yield each request with its time, moving an overlapping recording later by whole weeks.

    That leaves its cache cold, and keeps the time of day, on which some prices depend. A log with usage keeps its own
    times, since it tells what was warm.
    """
    clock: float | None = None
    for recording in recordings:
        shift: float | None = None
        for recorded in recording:
            if recorded.at is None:
                clock = now if clock is None else clock + _PACE_S
            else:
                if shift is None:
                    behind = 0 if clock is None or recorded.key is not None else clock - recorded.at
                    shift = (math.ceil(behind / _WEEK_S) + 1) * _WEEK_S if behind > 0 else 0
                clock = recorded.at + shift
            yield recorded, clock
