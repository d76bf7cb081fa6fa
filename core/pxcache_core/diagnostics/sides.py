"""The client's request and the sent one, each with the cache entries that it could have read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from msgspec import structs

from pxcache_core.costs.cache import CacheState, Shape
from pxcache_core.diagnostics.branch_store import Branch, Parked
from pxcache_core.prompt.layers import BlockFingerprint, same_layers, shared_length, static_length

_ESTIMATE_ERROR = 0.1


@dataclass
class Side:
    """One version of a request, the client's or the one sent, with what its own history left in the cache."""

    shape: Shape
    earlier: Sequence[BlockFingerprint]
    warmth: CacheState
    now: float
    offset: int = 0  # the characters that it still shares of the first layer that changed
    voided: bool = False  # `earlier` went to another model or had other settings, so `warmth` is of older requests

    @cached_property
    def shared(self) -> int:
        return shared_length(self.earlier, self.shape.layers)

    @cached_property
    def hit(self) -> int:
        reach = max(self.shape.live_entries(self.warmth, self.now), default=0) if self.voided else self.shared
        return self.shape.hit(self.warmth, self.now, reach)

    @property
    def extends(self) -> bool:
        return self.shared == len(self.earlier)

    @property
    def shared_tokens(self) -> int:
        sums, at = self.shape.sums, self.shared
        if not self.offset or at == len(self.shape.layers):
            return sums[at]
        return sums[at] + (sums[at + 1] - sums[at]) * self.offset // max(self.shape.layers[at].chars, 1)

    @property
    def head_tokens(self) -> int:
        return self.shape.sums[static_length(self.shape.layers)]

    @cached_property
    def forecast(self) -> int:
        """Return the tokens that it should read. An automatic cache reads on into a changed layer, up to the change."""
        rules, is_warm = self.shape.rules, self.now <= self.warmth.expires and not self.voided
        if rules.kind == "automatic" and is_warm and self.shared_tokens >= rules.minimum:
            return self.shared_tokens
        return self.shape.sums[self.hit]

    def slack(self, tokens: int) -> float:
        """Return how far a read of about `tokens` may be from its forecast with nothing wrong."""
        return self.shape.rules.step + _ESTIMATE_ERROR * tokens

    def reads_past_head(self, read: int) -> bool:
        return read > self.head_tokens + self.slack(self.head_tokens)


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
    own, out = (
        Side(client, branch.client, branch.client_warmth, now, offset),
        Side(sent, branch.sent, branch.sent_warmth, now),
    )
    if offset and same_layers(client.layers[own.shared :][:1], sent.layers[out.shared :][:1]):
        out.offset = offset
    return Sides(own, out)


def after_switch(sides: Sides, parked: Parked) -> Sides:
    """Return the sides of a request with another model or other settings than the last, and the entries for those."""
    return Sides(
        replace(sides.client, warmth=CacheState(entries=parked.client), voided=True),
        replace(sides.sent, warmth=CacheState(entries=parked.sent), voided=True),
    )


def as_read_shows(sides: Sides, branch: Branch | None, read: int, head_is_shared: Callable[[], bool]) -> Sides:
    """Return the sides with the entries that were thought cold or were unknown, if a read of `read` shows them warm.

    Else an epoch that gave up such an entry would count as a saving. A read of only the head shows nothing if
    `head_is_shared` with another conversation, and even otherwise too little to plan on: it counts for this bill alone.
    """
    sent = sides.sent
    if not read or sent.now <= sent.warmth.expires:
        return sides
    if branch is None:
        warm = _after_unseen_request(sides)
    else:
        idle = sent.now - max(branch.at, sent.warmth.last_used)
        if sent.reads_past_head(read):
            return _with_each(sides, lambda warmth: structs.replace(warmth, outlived=idle))
        warm = _with_each(sides, lambda warmth: _later_by(warmth, idle))
    expected = max(warm.sent.forecast, sent.head_tokens)
    fits = warm.only_sent_broke and read >= expected - sent.slack(expected) and not sent.forecast
    return warm if fits and (sent.reads_past_head(read) or not head_is_shared()) else sides


def _with_each(sides: Sides, change: Callable[[CacheState], CacheState]) -> Sides:
    """Change both caches alike, but not the client's if its entry had a shorter lifetime than the sent one."""
    lifetime = sides.sent.warmth.lifetime
    return Sides(
        *(one if 0 < one.warmth.lifetime < lifetime else replace(one, warmth=change(one.warmth)) for one in sides)
    )


def _later_by(warmth: CacheState, seconds: float) -> CacheState:
    return structs.replace(
        warmth, entries={key: (used + seconds, life) for key, (used, life) in warmth.entries.items()}
    )


def _after_unseen_request(sides: Sides) -> Sides:
    """Return the sides as if the client had just sent, without pxcache, all that precedes its newest turn."""
    shape, now = sides.client.shape, sides.client.now
    earlier = [layer for layer in shape.layers if layer.turn < shape.layers[-1].turn > 0]
    before = Shape(earlier, [end - start for start, end in pairwise(shape.sums[: len(earlier) + 1])], shape.rules)
    before.marks = {min(at, len(earlier)): lifetime for at, lifetime in shape.marks.items()}
    warmth = CacheState(entries=before.left_behind(CacheState(), now, 0))
    return Sides(*(replace(one, earlier=earlier, warmth=warmth) for one in sides))
