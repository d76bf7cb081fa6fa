"""A simulated provider that bills a request as pxcache would send it.

Where the recording has the provider's own usage, that is the answer for the client's request, and only the difference
is simulated: both requests are played to a model of the cache, and what the model gets wrong about the client's is
taken to hold for pxcache's too.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from pxcache_addon.replay.counting import Counting
from pxcache_core.catalog.models import CacheRules
from pxcache_core.costs.cache import Shape
from pxcache_core.costs.tokens import Calibration, Estimator
from pxcache_core.formats.base import marker_of
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.layers import BlockFingerprint, layers_of, shared_length
from pxcache_core.prompt.lru import Lru
from pxcache_core.prompt.usage import Usage

_UNCALIBRATED = Calibration()
_MODEL_ERROR = 0.02  # by how much a read may differ from its forecast with nothing else going on


@dataclass(slots=True)
class _Entry:
    tokens: int
    used: float
    lifetime: int


class _Hit(NamedTuple):
    """The tokens that a request finds in the cache, and those that it would find if no entry expired."""

    live: int
    ever: int


class Answer(NamedTuple):
    usage: Usage
    entries: list[_Entry]  # that the request read or wrote, shortest first

    def renew(self, now: float) -> Usage:
        """Return the usage of the same request sent again while its entries are warm, which keeps them so."""
        for entry in self.entries:
            entry.used = now
        total, read = self.usage.input or 0, self.entries[-1].tokens if self.entries else 0
        return Usage(total, max(total - read, 0), min(read, total), 0, output=0, tiers=self.usage.tiers)


class Provider:
    """Models one account's cache, shared by its conversations, with no early eviction."""

    def __init__(self) -> None:
        self._caches: dict[tuple[str, ...], dict[bytes, _Entry]] = defaultdict(dict)
        self._countings: dict[str, Counting] = {}  # by model

    def answer(self, exchange: Exchange, recorded: Usage) -> Answer:
        """Return the usage of the request as pxcache sends it. `recorded` is that of the client's, and may be empty."""
        if not recorded.input:
            sent = shape_of(exchange, "sent")
            hit, entries = self._play(exchange, "sent", sent)
            return Answer(sent.usage(hit.live), entries)
        counting = self._countings.setdefault(exchange.model.name, Counting(exchange.model))
        counting.learn(_layers_of(exchange, "client"), recorded)
        client, sent = (shape_of(exchange, side, counting.calibration) for side in ("client", "sent"))
        # What the estimate leaves unexplained is in both requests. If it is too high, so is that of the difference.
        left_out = (client.tokens - sent.tokens) * min(recorded.input / max(client.tokens, 1), 1)
        sent.scale_to(max(round(recorded.input - left_out), 1))
        client.scale_to(recorded.input)
        (foreseen, _), (hit, entries) = self._play(exchange, "client", client), self._play(exchange, "sent", sent)
        if recorded.fresh is None and not recorded.passes:  # the provider does not tell what it cached
            return Answer(structs.replace(sent.usage(hit.live), output=recorded.output, tiers=recorded.tiers), entries)
        real = recorded.read or 0
        read = min(max(round(_read(real, client, foreseen, sent, hit)), 0), sent.tokens)
        return Answer(_usage(recorded, client.usage(real), sent.usage(read), sent.rules), entries)

    def _play(self, exchange: Exchange, side: str, shape: Shape) -> tuple[_Hit, list[_Entry]]:
        """Return what a request finds in its side's cache, and the entries that it leaves there."""
        request, rules, now = exchange.request, shape.rules, exchange.request.at
        cache = self._caches[side, request.host, exchange.model.name, *exchange.prompt.settings.values()]
        cacheable = [at for at, tokens in enumerate(shape.sums) if at and tokens >= rules.minimum]
        reach = {at for mark in shape.writes for at in shape.lookback(mark)} if rules.kind == "explicit" else cacheable
        held = {at: cache[prefix] for at in reach if (prefix := shape.prefixes[at]) in cache}
        live = max((at for at, entry in held.items() if now - entry.used <= entry.lifetime), default=0)
        hit = _Hit(*(min(held[at].tokens, shape.tokens) if at else 0 for at in (live, max(held, default=0))))
        writes = dict.fromkeys(cacheable, "") if rules.kind == "automatic" else shape.writes
        seconds = {name: rules.seconds(name) for name in set(writes.values())}
        lifetimes = ({live: held[live].lifetime} if live else {}) | {at: seconds[name] for at, name in writes.items()}
        entries = [cache.setdefault(shape.prefixes[at], _Entry(shape.sums[at], now, 0)) for at in sorted(lifetimes)]
        for at, entry in zip(sorted(lifetimes), entries, strict=True):
            entry.used, entry.lifetime = now, lifetimes[at]
        return hit, entries


def shape_of(exchange: Exchange, side: str, calibration: Calibration = _UNCALIBRATED) -> Shape:
    """Return one side's request, counted without the engine's calibration, which learns from this provider."""
    model, totals, prompt = exchange.model, exchange.memo, exchange.prompt
    layers = _layers_of(exchange, side)
    if side == "sent" and prompt.marker:
        prompt = structs.replace(prompt, marker=marker_of(exchange.value))
    return Shape(layers, Estimator(model, calibration, Lru(1)).sizes(layers), model.cache, prompt, (totals, side))


def _layers_of(exchange: Exchange, side: str) -> Sequence[BlockFingerprint]:
    blocks = exchange.blocks if side == "sent" else exchange.prompt.blocks
    return layers_of(blocks, exchange.context.estimator.measure, exchange.memo, side, exchange.model.name)


def _read(real: int, client: Shape, foreseen: _Hit, sent: Shape, hit: _Hit) -> float:
    """Return the tokens that pxcache's request reads, given that the client's read `real` and not what was foreseen."""
    slack = client.rules.step + _MODEL_ERROR * foreseen.live
    if abs(real - foreseen.live) <= slack:
        return hit.live + real - foreseen.live
    if real > foreseen.ever:  # Another conversation had sent more of it.
        share = min((sent.tokens - hit.ever) / max(client.tokens - foreseen.ever, 1), 1)
        return max(hit.live, hit.ever + (real - foreseen.ever) * share)
    common = min(client.sums[shared_length(client.layers, sent.layers)], hit.ever)
    same_place = real if real <= common else common + (real - common) * (hit.ever - common) / (foreseen.ever - common)
    # An entry outlived its time, or else the provider lost one, or the client changed what the recording does not show.
    return max(hit.live, same_place) if real > foreseen.live else min(hit.live, same_place)


def _usage(recorded: Usage, own: Usage, sent: Usage, rules: CacheRules) -> Usage:
    """Return the recorded usage, moved by the difference between the modelled ones of the client's request and ours."""
    if sent == own:
        return recorded
    total, read = sent.input or 0, sent.read or 0
    uncached = (recorded.input or 0) - (recorded.read or 0) - (recorded.written or 0)
    fresh = uncached + (sent.fresh or 0) - (own.fresh or 0)
    is_never_billed = rules.kind != "explicit" and own.written and not recorded.written  # as on some hosts
    written = 0 if is_never_billed else max(total - read - max(fresh, 0), 0)
    lifetimes = sent.written_by_lifetime or recorded.written_by_lifetime
    split = {name: round(written * tokens / sum(lifetimes.values())) for name, tokens in lifetimes.items()}
    counts = {"input": total, "fresh": total - read - written, "read": read, "written": written}
    first = next((one for one in recorded.passes if one.kind == "message"), None)
    passes = (
        structs.replace(one, **counts, written_by_lifetime=split) if one is first else one for one in recorded.passes
    )
    return structs.replace(recorded, **counts, written_by_lifetime=split, passes=tuple(passes))
