"""A request's layers with running totals, from which the size of any prefix follows without a pass over them."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import add, mul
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

    def __iter__(self) -> Iterator[int]:
        return map(self._compute, self._lengths)


class _Totals:
    """Running totals over the layers of a head, or over those of the messages."""

    def __init__(self) -> None:
        self.marked: list[int] = []  # the lengths of the prefixes that end with a marker
        self.chars = dict.fromkeys(_COLUMNS, 0)  # by kind of text
        self.calls: defaultdict[str, int] = defaultdict(int)  # by the tool's name
        self._rows = array("q", [0] * _ROW)

    def row(self, length: int) -> Sequence[int]:
        return self._rows[length * _ROW : (length + 1) * _ROW]

    def with_end(self, kept: int, dropped: Layers, added: Layers) -> "_Totals":
        """Return the totals if `added` follow the first `kept` layers, in place of `dropped`."""
        totals = _Totals()
        totals.marked = self.marked[: bisect_right(self.marked, kept)]
        totals.chars = self.chars.copy()
        totals.calls = self.calls.copy()
        totals._rows = self._rows[: (kept + 1) * _ROW]
        for layer in dropped:
            totals._count(layer, -1)
        row = totals._rows[-_ROW:]
        for length, layer in enumerate(added, kept + 1):
            row[0] += layer.tokens
            row[_COLUMNS[layer.bucket]] += layer.text_tokens
            totals._rows += row
            totals._count(layer, 1)
            if layer.marker is not None:
                totals.marked.append(length)
        return totals

    def _count(self, layer: BlockFingerprint, times: int) -> None:
        self.chars[layer.bucket] += times * layer.chars
        if layer.kind is Kind.CALL:
            self.calls[layer.name] += times


class MeasuredLayers(list[BlockFingerprint]):
    """A list of layers that knows its prefix hashes, its markers and its totals. Do not change it.

    If `like` is such a list too, only the layers that differ from it are counted. The head has totals of its own, so
    a client with a clock in its system prompt does not have its messages counted again on every turn.
    """

    hashes = PrefixHashes()
    _of_head = _Totals()
    _of_messages = _Totals()

    def __init__(self, layers: Iterable[BlockFingerprint] = (), like: Layers = ()) -> None:
        super().__init__(layers)
        if isinstance(like, MeasuredLayers):
            self.hashes = like.hashes
            self._of_head = like._of_head
            self._of_messages = like._of_messages
        else:
            like = []
        self.head = static_length(self)  # in layers
        earlier_head = static_length(like)
        kept = equal_messages(like, self)
        shared = self.head + kept
        self._of_messages = self._of_messages.with_end(kept, like[earlier_head + kept :], self[shared:])
        if like[:earlier_head] != self[: self.head]:
            self._of_head = _Totals().with_end(0, [], self[: self.head])
            shared = 0
        self.hashes = self.hashes.extended(shared, [layer.identity for layer in self[shared:]])
        self._whole = list(map(add, self._of_head.row(self.head), self._of_messages.row(len(self) - self.head)))

    def shared_with(self, earlier: Layers) -> int:
        """Return how many layers open both requests, as a cache sees them."""
        if isinstance(earlier, MeasuredLayers):
            return self.hashes.shared_with(earlier.hashes)
        return shared_length(earlier, self)

    @property
    def marked(self) -> list[int]:
        """The lengths of the prefixes that end with a marker."""
        return self._of_head.marked + [self.head + length for length in self._of_messages.marked]

    @property
    def called(self) -> set[str]:
        """The names of the tools that the messages call."""
        return {name for name, calls in self._of_messages.calls.items() if calls}

    @property
    def chars(self) -> dict[str, int]:
        """The characters of each kind of text."""
        return {bucket: chars + self._of_messages.chars[bucket] for bucket, chars in self._of_head.chars.items()}

    @property
    def text_tokens(self) -> dict[Bucket, int]:
        """The unscaled tokens of each kind of text."""
        return dict(zip(_BUCKETS, self._whole[1:], strict=True))

    @property
    def other_tokens(self) -> int:
        """The tokens that are not text, such as those of images."""
        return int(self._whole[0])

    def sums(self, scales: Mapping[Bucket, float]) -> TokenSums:
        """Return the size of each prefix for a model that counts each kind of text at these scales."""
        weights = [1.0, *map(scales.__getitem__, _BUCKETS)]
        whole_head = self._of_head.row(self.head)

        def tokens(length: int) -> int:
            if length <= self.head:
                row: Iterable[int] = self._of_head.row(length)
            else:
                row = map(add, whole_head, self._of_messages.row(length - self.head))
            return round(sum(map(mul, row, weights)))

        return TokenSums(len(self), tokens)


def reused_messages(earlier: Layers, later: Layers) -> int:
    """Return how many message layers the later request has taken over from the earlier one, as the same objects.

    A layer is only ever taken over with all the message layers before it, so a binary search finds the last.
    """
    earlier_head = static_length(earlier)
    head = static_length(later)
    places = range(min(len(earlier) - earlier_head, len(later) - head))
    return bisect_left(places, True, key=lambda at: earlier[earlier_head + at] is not later[head + at])


def equal_messages(earlier: Layers, later: Layers) -> int:
    """Return how many layers open the messages of both requests and are equal in every field, markers included."""
    reused = reused_messages(earlier, later)
    return reused + common_length(earlier[static_length(earlier) + reused :], later[static_length(later) + reused :])
