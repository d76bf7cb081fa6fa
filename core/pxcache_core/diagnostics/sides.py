"""The client's request and the sent one, each with the cache entries that it could have read."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from pxcache_core.conversation.branch_store import Branch, Parked
from pxcache_core.costs.cache import CacheModel, CacheState, Shape
from pxcache_core.prompt.layers import Layers, same_layers, turn_start

_ESTIMATE_ERROR = 0.1


class Side:
    """One version of a request, the client's or the one sent, with what its own history left in the cache."""

    def __init__(
        self, shape: Shape, earlier: Layers, cache: CacheState, now: float, offset: int = 0, *, voided: bool = False
    ) -> None:
        """`offset` is how many characters the request still shares of the first layer that changed.

        `voided` says that `earlier` went to another model or had other settings, so that `cache` is of older requests.
        """
        self.shape = shape
        self.earlier = earlier
        self.cache = cache
        self.now = now
        self.offset = offset
        self.voided = voided
        self.shared = shape.layers.shared_with(earlier)
        self.shared_tokens = shape.tokens_up_to(self.shared, offset)
        self.extends = self.shared == len(earlier)
        self._model = CacheModel(cache.entries, cache.outlived)
        self.hit = self._hit()  # the prefix that it should read, in layers
        self.forecast = self._forecast()  # the tokens that it should read

    def _hit(self) -> int:
        shape = self.shape
        if shape.rules.kind != "automatic":
            return self._model.read(shape, self.now)
        # The entry at the earlier request's end stands for all its prefixes.
        reach = self.shared
        if self.voided:
            reach = self._model.read(shape, self.now)
        if shape.marks and self.now <= self.cache.expires and shape.sums[reach] >= shape.rules.minimum:
            return reach
        return 0

    def _forecast(self) -> int:
        rules = self.shape.rules
        is_warm = self.now <= self.cache.expires and not self.voided
        if rules.kind == "automatic" and is_warm and self.shared_tokens >= rules.minimum:
            return self.shared_tokens  # such a cache reads on into a changed layer, up to the change
        return self.shape.sums[self.hit]

    @property
    def head_tokens(self) -> int:
        return self.shape.sums[self.shape.layers.head]

    def slack(self, tokens: int) -> float:
        """Return how far a read of about `tokens` may be from its forecast with nothing wrong."""
        return self.shape.rules.step + _ESTIMATE_ERROR * tokens

    def reads_past_head(self, read: int) -> bool:
        return read > self.head_tokens + self.slack(self.head_tokens)

    def with_cache(self, cache: CacheState, *, voided: bool = False) -> "Side":
        return Side(self.shape, self.earlier, cache, self.now, self.offset, voided=voided)

    def cache_after(self, model: str, *, missed: bool, rewritten: bool) -> CacheState:
        """Return what the request leaves in the cache, which has lost all earlier entries if the request `missed`."""
        before = CacheModel() if missed else self._model
        entries = before.left_behind(self.shape, self.now, self.hit)
        distrusted = missed and (self.cache.missed or not rewritten)
        return CacheState(model, entries, self.cache.outlived, missed, distrusted)


class Sides(NamedTuple):
    client: Side
    sent: Side

    @property
    def only_sent_broke(self) -> bool:
        """Whether pxcache changed a prefix that the client had kept."""
        return self.client.extends and not self.sent.extends


def on_record(client: Shape, sent: Shape, branch: Branch | None, now: float, offset: int = 0) -> Sides:
    """Return both sides with the entries that `branch` left. `offset` is that of the break in the client's request."""
    if branch is None:
        return Sides(Side(client, [], CacheState(), now), Side(sent, [], CacheState(), now))
    own = Side(client, branch.client, branch.client_cache, now, offset)
    out = Side(sent, branch.sent, branch.sent_cache, now)
    if offset and same_layers(client.layers[own.shared : own.shared + 1], sent.layers[out.shared : out.shared + 1]):
        out = Side(sent, branch.sent, branch.sent_cache, now, offset)
    return Sides(own, out)


def after_switch(sides: Sides, parked: Parked) -> Sides:
    """Return the sides of a request with another model or other settings than the last, and the entries for those."""
    return Sides(
        sides.client.with_cache(CacheState(entries=parked.client), voided=True),
        sides.sent.with_cache(CacheState(entries=parked.sent), voided=True),
    )


def as_read_shows(sides: Sides, branch: Branch | None, read: int, head_is_shared: Callable[[], bool]) -> Sides:
    """Correct the cache model when the provider reports a read of entries that were thought cold or were unknown.

    Else an epoch that gave up such an entry would count as a saving. A read of only the head shows nothing if
    `head_is_shared` with another conversation, and even otherwise too little to plan on: it counts for this bill alone.
    """
    sent = sides.sent
    if not read or sent.now <= sent.cache.expires:
        return sides
    if branch is None:
        warm = _after_unseen_request(sides)
    else:
        idle = sent.now - max(branch.at, sent.cache.last_used)
        if sent.reads_past_head(read):
            return _with_each(sides, lambda cache: structs.replace(cache, outlived=idle))
        warm = _with_each(sides, lambda cache: _later_by(cache, idle))
    expected = max(warm.sent.forecast, sent.head_tokens)
    fits = warm.only_sent_broke and read >= expected - sent.slack(expected) and not sent.forecast
    if fits and (sent.reads_past_head(read) or not head_is_shared()):
        return warm
    return sides


def _with_each(sides: Sides, change: Callable[[CacheState], CacheState]) -> Sides:
    """Change both caches alike, but not the client's if its entry had a shorter lifetime than the sent one."""
    client, sent = sides
    if not 0 < client.cache.lifetime < sent.cache.lifetime:
        client = client.with_cache(change(client.cache))
    return Sides(client, sent.with_cache(change(sent.cache)))


def _later_by(cache: CacheState, seconds: float) -> CacheState:
    entries = {key: (used + seconds, lifetime) for key, (used, lifetime) in cache.entries.items()}
    return structs.replace(cache, entries=entries)


def _after_unseen_request(sides: Sides) -> Sides:
    """Return the sides as if the client had just sent, without pxcache, all that precedes its newest turn."""
    client, sent = sides
    layers = client.shape.layers
    length = 0
    if layers and layers[-1].turn > 0:
        length = turn_start(layers, layers[-1].turn)
    before = client.shape.start(length)
    cache = CacheState(entries=CacheModel().left_behind(before, client.now, 0))
    return Sides(
        Side(client.shape, before.layers, cache, client.now, client.offset),
        Side(sent.shape, before.layers, cache, sent.now, sent.offset),
    )
