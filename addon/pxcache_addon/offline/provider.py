"""A simulated provider that bills a request as pxcache would send it.

Where the recording has the provider's own usage, that is the answer for the client's request, and only the difference
is simulated: both requests are played to a model of the cache, and what the model gets wrong about the client's is
taken to hold for pxcache's too.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from pxcache_addon.offline.counting import Counting
from pxcache_core.agents.content import Bucket
from pxcache_core.catalog.models import CacheRules
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.cache import CacheModel, Shape
from pxcache_core.diagnostics.analysis import RequestAnalysis, analyse
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.prompt.usage import Usage

_CLIENT = ""  # names the cache of the client's own requests
_MODEL_ERROR = 0.02  # by how much a read may differ from its forecast with nothing else going on


class _Played(NamedTuple):
    """A request that was played to a cache."""

    shape: Shape
    live: int  # the tokens that it found
    ever: int  # those that it would have found if no entry expired
    cache: CacheModel
    entries: list[bytes]  # the keys of those that it read or wrote
    cached: int  # the tokens in the longest of them


class _SizedCache:
    """A cache that remembers the size with which each entry was first written, since later estimates differ."""

    def __init__(self) -> None:
        self._cache = CacheModel()
        self._tokens: dict[bytes, int] = {}

    def play(self, shape: Shape, now: float) -> _Played:
        live = self._size(shape, self._cache.read(shape, now))
        ever = self._size(shape, self._cache.read(shape, -math.inf))
        lengths = self._cache.play(shape, now)
        for key, length in lengths.items():
            if key not in self._tokens:
                self._tokens[key] = shape.sums[length]
        cached = self._size(shape, max(lengths.values(), default=0))
        return _Played(shape, min(live, shape.tokens), min(ever, shape.tokens), self._cache, list(lengths), cached)

    def _size(self, shape: Shape, length: int) -> int:
        return self._tokens[shape.key(length)] if length else 0


class Answer(NamedTuple):
    usage: Usage
    played: _Played  # pxcache's request

    def renew(self, now: float) -> Usage:
        """Return the usage of the same request sent again while its entries are warm, which keeps them so."""
        self.played.cache.renew(self.played.entries, now)
        total = self.usage.input or 0
        read = min(self.played.cached, total)
        return Usage(total, total - read, read, 0, output=0, tiers=self.usage.tiers)


class _Direct(NamedTuple):
    """The client's own request, which was recorded with its usage."""

    usage: Usage
    analysis: RequestAnalysis
    scales: Mapping[Bucket, float]
    estimate: int  # of its tokens, at those scales
    foreseen: _Played
    would_miss_anyway: bool  # its entry had expired, but a warm one would have been of no use


class Provider:
    """Models one account's cache, shared by its conversations, with no early eviction.

    It counts tokens without the engine's calibration, which learns from this provider.
    """

    def __init__(self) -> None:
        self._caches: dict[tuple[str, ...], _SizedCache] = defaultdict(_SizedCache)
        self._countings: dict[str, Counting] = {}  # by model

    def answer(
        self, versions: Mapping[str, Exchange], recorded: Usage, *, has_unseen_change: bool = False
    ) -> dict[str, Answer]:
        """Return the usage of each version of one request. The versions of one name have a cache of their own.

        `recorded` is the usage of the client's request, and may be empty. Raises Unreadable if it is, and the request
        is too large for the model. There is then no direct bill to compare with. `has_unseen_change` says that the
        client's request broke the cache in a way that no version shows.
        """
        if not recorded.input:
            return {name: self._modelled(name, exchange) for name, exchange in versions.items()}
        direct = self._direct(next(iter(versions.values())), recorded, has_unseen_change)
        return {name: self._beside(direct, name, exchange) for name, exchange in versions.items()}

    def _modelled(self, name: str, exchange: Exchange) -> Answer:
        analysis = analyse(exchange)
        scales = dict.fromkeys(Bucket, exchange.model.tokenizer)
        client = analysis.shape(exchange, analysis.client.layers, scales, sent=False)
        if exchange.model.is_too_large(client.tokens, len(exchange.request.body)):
            raise Unreadable("too large for the model, so the provider would have refused it")
        played = self._play(exchange, name, analysis.shape(exchange, analysis.sent.layers, scales, sent=True))
        return Answer(played.shape.usage(played.live), played)

    def _direct(self, exchange: Exchange, recorded: Usage, has_unseen_change: bool) -> _Direct:
        analysis = analyse(exchange)
        if exchange.model.name not in self._countings:
            self._countings[exchange.model.name] = Counting(exchange.model)
        counting = self._countings[exchange.model.name]
        counting.learn(analysis.client.layers, recorded)
        scales = counting.scales
        client = analysis.shape(exchange, analysis.client.layers, scales, sent=False)
        estimate = client.tokens
        client.scale_to(recorded.input or 0)
        foreseen = self._play(exchange, _CLIENT, client)
        has_expired = foreseen.live < foreseen.ever
        return _Direct(recorded, analysis, scales, estimate, foreseen, has_expired and has_unseen_change)

    def _beside(self, direct: _Direct, name: str, exchange: Exchange) -> Answer:
        """Return the recorded usage, moved by what the sent request does differently."""
        recorded = direct.usage
        counted = recorded.input or 0
        analysis = analyse(exchange, direct.analysis)
        sent = analysis.shape(exchange, analysis.sent.layers, direct.scales, sent=True)
        # What the estimate leaves unexplained is in both requests. If it is too high, so is that of the difference.
        left_out = (direct.estimate - sent.tokens) * min(counted / max(direct.estimate, 1), 1)
        sent.scale_to(max(round(counted - left_out), 1))
        played = self._play(exchange, name, sent)
        if recorded.fresh is None and not recorded.passes:  # the provider does not tell what it cached
            usage = structs.replace(sent.usage(played.live), output=recorded.output, tiers=recorded.tiers)
            return Answer(usage, played)
        real = recorded.read or 0
        read = min(max(round(_read(real, direct.foreseen, played)), 0), sent.tokens)
        if direct.would_miss_anyway:
            read = min(read, real)
        return Answer(_usage(recorded, direct.foreseen.shape.usage(real), sent.usage(read), sent.rules), played)

    def _play(self, exchange: Exchange, name: str, shape: Shape) -> _Played:
        request = exchange.request
        cache = self._caches[name, request.host, exchange.model.name, *exchange.prompt.settings.values()]
        return cache.play(shape, request.at)


def _read(real: int, client: _Played, sent: _Played) -> float:
    """Return the tokens that pxcache's request reads, given that the client's read `real` and not what was foreseen."""
    slack = client.shape.rules.step + _MODEL_ERROR * client.live
    if abs(real - client.live) <= slack:
        return sent.live + real - client.live
    if real > client.ever:  # Another conversation had sent more of it.
        share = min((sent.shape.tokens - sent.ever) / max(client.shape.tokens - client.ever, 1), 1)
        return max(sent.live, sent.ever + (real - client.ever) * share)
    common = min(client.shape.sums[sent.shape.layers.shared_with(client.shape.layers)], sent.ever)
    same_place: float = real
    if real > common:
        same_place = common + (real - common) * (sent.ever - common) / (client.ever - common)
    if real > client.live:  # An entry outlived its time.
        return max(sent.live, same_place)
    # The provider lost an entry, or the client changed what the recording does not show.
    return min(sent.live, same_place)


def _usage(recorded: Usage, own: Usage, sent: Usage, rules: CacheRules) -> Usage:
    """Return the recorded usage, moved by the difference between the modelled ones of the client's request and ours."""
    if sent == own:
        return recorded
    total = sent.input or 0
    read = sent.read or 0
    uncached = (recorded.input or 0) - (recorded.read or 0) - (recorded.written or 0)
    fresh = uncached + (sent.fresh or 0) - (own.fresh or 0)
    written = max(total - read - max(fresh, 0), 0)
    if rules.kind != "explicit" and own.written and not recorded.written:  # some hosts never bill a write
        written = 0
    lifetimes = sent.written_by_lifetime or recorded.written_by_lifetime
    split = {name: round(written * tokens / sum(lifetimes.values())) for name, tokens in lifetimes.items()}
    counts = {"input": total, "fresh": total - read - written, "read": read, "written": written}
    passes = list(recorded.passes)
    for at, one in enumerate(passes):
        if one.kind == "message":  # the first is the request as it was sent
            passes[at] = structs.replace(one, **counts, written_by_lifetime=split)
            break
    return structs.replace(recorded, **counts, written_by_lifetime=split, passes=tuple(passes))
