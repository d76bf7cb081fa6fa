"""A request's layers with running totals, from which the size of any prefix follows without a pass over them."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import mul
from typing import Any

from pxcache_core.agents.content import Bucket
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import BlockFingerprint, Layers, PrefixHashes, shared_length, static_length
from pxcache_core.prompt.memo import common_length

# A row of totals has the tokens that are not text, and then the unscaled tokens of each kind of text.
_BUCKETS = list(Bucket)
_COLUMNS = {bucket.value: column for column, bucket in enumerate(_BUCKETS, 1)}
_ROW = len(_BUCKETS) + 1


class TokenSums(Sequence[int]):
    """The tokens in a request's first n layers, for each n from none to all. A sum is worked out when it is needed."""

    def __init__(self, layers: int, compute: Callable[[int], int]) -> None:
        self._lengths = range(layers + 1)
        self._compute = compute

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, length: Any) -> Any:
        if isinstance(length, slice):
            return list(map(self._compute, self._lengths[length]))
        return self._compute(self._lengths[length])


class MeasuredLayers(list[BlockFingerprint]):
    """A list of layers that knows its prefix hashes, its markers and its totals. Do not change it.

    If `like` is such a list too, only the layers that differ from it cost time.
    """

    def __init__(self, layers: Iterable[BlockFingerprint] = (), like: Layers = ()) -> None:
        super().__init__(layers)
        shared = 0
        if isinstance(like, MeasuredLayers):
            shared = equal_length(like, self)
        if isinstance(like, MeasuredLayers) and shared:
            self._take_over(like, shared)
        else:
            self.hashes = PrefixHashes()
            self.marked: list[int] = []  # the lengths of the prefixes that end with a marker
            self.chars: Counter[str] = Counter()  # by kind of text
            self.calls: Counter[str] = Counter()  # by the tool's name
            self._totals = array("q", [0] * _ROW)
        added = self[shared:]
        self.hashes = self.hashes.extended(shared, [layer.identity for layer in added])
        row = self._totals[-_ROW:]
        for length, layer in enumerate(added, shared + 1):
            row[0] += layer.tokens
            row[_COLUMNS[layer.bucket]] += layer.text_tokens
            self._totals += row
            self._count(layer, 1)
            if layer.marker is not None:
                self.marked.append(length)

    def _take_over(self, like: "MeasuredLayers", shared: int) -> None:
        self.hashes = like.hashes
        self.marked = like.marked[: bisect_right(like.marked, shared)]
        self.chars = like.chars.copy()
        self.calls = like.calls.copy()
        self._totals = like._totals[: (shared + 1) * _ROW]
        for layer in like[shared:]:
            self._count(layer, -1)

    def _count(self, layer: BlockFingerprint, times: int) -> None:
        self.chars[layer.bucket] += times * layer.chars
        if layer.kind is Kind.CALL:
            self.calls[layer.name] += times

    def shared_with(self, earlier: Layers) -> int:
        """Return how many layers open both requests, as a cache sees them."""
        if isinstance(earlier, MeasuredLayers):
            return self.hashes.shared_with(earlier.hashes)
        return shared_length(earlier, self)

    @property
    def text_tokens(self) -> dict[Bucket, int]:
        """The unscaled tokens of each kind of text."""
        return dict(zip(_BUCKETS, self._totals[-len(_BUCKETS) :], strict=True))

    @property
    def other_tokens(self) -> int:
        """The tokens that are not text, such as those of images."""
        return self._totals[-_ROW]

    def sums(self, scales: Mapping[Bucket, float]) -> TokenSums:
        """Return the size of each prefix for a model that counts each kind of text at these scales."""
        weights = [1.0, *(scales[bucket] for bucket in _BUCKETS)]
        totals = self._totals

        def tokens(length: int) -> int:
            start = length * _ROW
            return round(sum(map(mul, totals[start : start + _ROW], weights)))

        return TokenSums(len(self), tokens)


def reused_messages(earlier: Layers, later: Layers) -> int:
    """Return how many message layers the later request has taken over from the earlier one, as the same objects.

    A layer is only ever taken over with all the message layers before it, so a binary search finds the last.
    """
    earlier_head = static_length(earlier)
    head = static_length(later)
    places = range(min(len(earlier) - earlier_head, len(later) - head))
    return bisect_left(places, True, key=lambda at: earlier[earlier_head + at] is not later[head + at])


def equal_length(earlier: Layers, later: Layers) -> int:
    """Return how many layers open both requests and are equal in every field, markers included."""
    head = static_length(later)
    start = 0
    if earlier[: static_length(earlier)] == later[:head]:
        start = head + reused_messages(earlier, later)
    return start + common_length(earlier[start:], later[start:])
