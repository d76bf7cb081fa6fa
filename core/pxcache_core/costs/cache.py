"""A provider's prompt cache, as far as it can be known from outside: what is warm, and what a request would cost.

A `Shape` is a request as the cache sees it, and `CacheModel` holds the entries and the rules by which a request reads
and writes them. Diagnosis gives the model one conversation's entries, which the ledger keeps as a `CacheState`. Replay,
prediction and holds give it those of a whole account.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from msgspec import Struct, field, structs

from pxcache_core.catalog.models import CacheRules
from pxcache_core.costs.measured import MeasuredLayers, TokenSums
from pxcache_core.costs.waits import WaitingFor
from pxcache_core.formats.fields import dig
from pxcache_core.prompt.blocks import Block, Kind, Marker, Prompt
from pxcache_core.prompt.usage import Usage
from pxcache_core.store.table import Table

LOOKBACK = 20
MOST_MARKERS = 4
HORIZON = 70  # the requests that follow on average in recorded agent conversations, at any age
TOLERATED_LOSS = 0.01  # of what a conversation would have cost without pxcache

_MOST_ENTRIES = 96  # that are kept for a conversation
_ENTRY_KEY_BYTES = 12

Entries = dict[bytes, tuple[float, int]]  # by the start of a prefix's hash: its last use, and its lifetime in seconds


@dataclass(frozen=True)
class Pricing:
    """What it costs to keep tokens in a conversation, in plain input tokens."""

    read: float
    write: float
    turns: int

    def cost(self, tokens: float, *, warm: bool = False) -> float:
        first_use = self.read if warm else self.write
        return tokens * (first_use + self.read * self.turns)

    def least_removal(self, tokens: int) -> int:
        """Return how many of these warm tokens must go for writing the rest again to pay."""
        return round(tokens * (1 - self.cost(1, warm=True) / self.cost(1)))


class CacheState(Struct, frozen=True):
    """The entries that one conversation has left in the cache, and how the conversation has fared."""

    model: str = ""
    entries: Entries = {}  # prefixes of its last request, shortest first
    outlived: float = 0.0  # the longest idle time that an entry was seen to survive
    missed: bool = False  # the last request was predicted to hit, and missed
    distrusted: bool = False  # it missed, and nothing shows that the cache has recovered
    # What could be lost now, with the conversation still about as cheap as without pxcache.
    saved_so_far: float = field(default=0.0, name="cushion")
    branch: bytes = b""  # the key under which diagnosis keeps the request
    direct: float = 0.0  # what the conversation would have cost so far without pxcache
    waiting_for: WaitingFor | None = field(default=None, name="mover")  # None unless another request is expected

    def holds_for(self, model: str) -> bool:
        """Return whether a request to this model can rely on the entries."""
        return self.model == model and not self.distrusted

    def live(self, now: float) -> Entries:
        """Return the entries that have not expired."""
        return CacheModel(self.entries, self.outlived).live(now)

    def renewed(self, now: float, cost: float = 0) -> "CacheState":
        """Return the state after the same request was sent once more, at this cost."""
        last_used = self.last_used
        entries = dict(self.entries)
        CacheModel(entries).renew([key for key, (used, _) in self.entries.items() if used == last_used], now)
        return structs.replace(self, entries=entries, saved_so_far=self.saved_so_far - cost)

    @property
    def last_used(self) -> float:
        return max(self.entries.values(), default=(0.0, 0))[0]

    @property
    def lifetime(self) -> int:
        """The lifetime with which the longest prefix was written, in seconds."""
        return next(reversed(self.entries.values()), (0.0, 0))[1]

    @property
    def expires(self) -> float:
        """When the longest prefix goes cold."""
        used, lifetime = next(reversed(self.entries.values()), (0.0, 0))
        return used + max(lifetime, self.outlived)


CACHE_STATES = Table(b"w", CacheState)  # by turn: stored once the provider has answered it


class Shape:
    """A request as one model's cache sees it. A prefix is given by its length, in layers."""

    def __init__(
        self, layers: MeasuredLayers, sums: Sequence[int], rules: CacheRules, prompt: Prompt | None = None
    ) -> None:
        """`sums` are the tokens of each prefix, from the empty one on. `prompt` has the request's cache settings."""
        self.layers = layers
        self.rules = rules
        self.needs_markers = rules.kind == "explicit" or bool(prompt and declines_automatic_marker(prompt))
        self.marks = {length: layers[length - 1].marker or "" for length in self.layers.marked}  # with their lifetimes
        if prompt and prompt.marker:
            self.marks.setdefault(len(layers), prompt.marker.lifetime)
        elif not self.needs_markers:
            self.marks.setdefault(len(layers), "")
        self._set_sums(sums)

    def _set_sums(self, sums: Sequence[int]) -> None:
        self.sums = sums
        self.tokens = sums[-1]
        # The marks that leave an entry, shortest first.
        self.writes = {length: name for length, name in self.marks.items() if sums[length] >= self.rules.minimum}

    @property
    def sizes(self) -> list[int]:
        """The tokens of each layer."""
        return [end - start for start, end in pairwise(self.sums)]

    def key(self, length: int) -> bytes:
        """Return the key of a prefix's entry."""
        return self.layers.hashes[length][:_ENTRY_KEY_BYTES]

    def tokens_up_to(self, length: int, chars: int) -> int:
        """Return the tokens of a prefix and of the first `chars` characters of the layer that follows it."""
        tokens = self.sums[length]
        if chars and length < len(self.layers):
            tokens += (self.sums[length + 1] - tokens) * chars // max(self.layers[length].chars, 1)
        return tokens

    def scale_to(self, total: int, cacheable: int | None = None) -> None:
        """Stretch the estimates to a known total, and to a known count up to the last marker."""
        sums = self.sums
        edge = len(self.layers)
        known = total
        if cacheable is not None:
            edge = max(self.marks, default=0)
            known = min(cacheable, total) if edge else 0
        estimated = sums[edge]
        factor_ahead = known / max(estimated, 1)
        factor_behind = (total - known) / max(self.tokens - estimated, 1)

        def scaled(length: int) -> int:
            if length <= edge:
                return round(sums[length] * factor_ahead)
            return round(known + (sums[length] - estimated) * factor_behind)

        self._set_sums(TokenSums(len(self.layers), scaled))

    def start(self, length: int) -> "Shape":
        """Return the request that would have ended after `length` layers, with its later markers at that end."""
        shape = Shape(MeasuredLayers(self.layers[:length], self.layers), self.sums[: length + 1], self.rules)
        shape.marks = {min(mark, length): lifetime for mark, lifetime in self.marks.items()}
        shape._set_sums(shape.sums)
        return shape

    def live_entries(self, state: CacheState, now: float) -> list[int]:
        """Return the prefixes of this request that are warm, shortest first."""
        return sorted(self.layers.hashes.find(state.live(now)).values())

    def readable(self) -> Iterator[int]:
        """Yield the prefixes at which the provider looks for an entry, longest first."""
        if self.rules.kind == "explicit":
            for mark in reversed(self.writes):
                yield from self._lookback(mark)
        elif self.marks:
            yield from range(len(self.layers), 0, -1)

    def _lookback(self, mark: int) -> Iterator[int]:
        """Yield the prefixes that a marker reaches. A run of calls, or of results, counts as one step."""
        steps = 0
        for length in range(mark, 0, -1):
            if steps == LOOKBACK:
                return
            yield length
            kind = self.layers[length - 1].kind
            is_in_run = length > 1 and kind in (Kind.CALL, Kind.RESULT) and self.layers[length - 2].kind is kind
            if not is_in_run:
                steps += 1

    def usage(self, read: int) -> Usage:
        """Return the usage that the provider would report, had `read` tokens been read."""
        written: dict[str, int] = {}
        covered = read
        for length, lifetime in self.writes.items():
            name = lifetime or self.rules.lifetime
            tokens = self.sums[length]
            if tokens > covered and (self.rules.kind == "explicit" or self.rules.write_price(name) > 1):
                written[name] = written.get(name, 0) + tokens - covered
                covered = tokens
        return Usage(self.tokens, max(self.tokens - covered, 0), read, covered - read, written)


class CacheModel:
    """The entries in one cache, and how requests read and write them. No entry is evicted before its time."""

    def __init__(self, entries: MutableMapping[bytes, tuple[float, int]] | None = None, outlived: float = 0.0) -> None:
        """Entries are taken to last for `outlived` seconds, if that is longer than their lifetime."""
        self.entries = {} if entries is None else entries
        self._outlived = outlived

    def live(self, now: float) -> Entries:
        """Return the entries that have not expired."""
        least_use = now - self._outlived
        return {
            key: entry for key, entry in self.entries.items() if now - entry[0] <= entry[1] or entry[0] >= least_use
        }

    def read(self, shape: Shape, now: float) -> int:
        """Return the longest prefix that a request finds in the cache."""
        for length in shape.readable():
            entry = self.entries.get(shape.key(length))
            if entry and now - entry[0] <= max(entry[1], self._outlived):
                return length
        return 0

    def play(self, shape: Shape, now: float) -> dict[bytes, int]:
        """Answer a request, and return the keys and lengths of the entries that it read or wrote.

        An automatic cache keeps every prefix that is long enough, and any other only those that end at a marker.
        """
        writes = shape.writes
        if shape.rules.kind == "automatic":
            lengths = range(1, len(shape.layers) + 1)
            writes = dict.fromkeys(lengths[bisect_left(shape.sums, shape.rules.minimum, 1) - 1 :], "")
        return self._write(shape, now, self.read(shape, now), writes)

    def renew(self, keys: Iterable[bytes], now: float) -> None:
        """Start the lifetime of these entries again."""
        for key in keys:
            self.entries[key] = (now, self.entries[key][1])

    def left_behind(self, shape: Shape, now: float, read: int) -> Entries:
        """Return what a conversation keeps after a request that read this prefix: the live entries along it.

        For an automatic cache, the entry at the request's end stands for all shorter ones. The entries must be prefixes
        of one request, shortest first, so those along this request come first and a binary search finds the last.
        """

        def length_of(key: bytes) -> float:
            return shape.layers.hashes.find([key]).get(key, math.inf)

        live = self.live(now)
        keys = list(live)
        if keys and length_of(keys[-1]) == math.inf:
            del keys[bisect_left(keys, math.inf, key=length_of) :]
        for key in CacheModel(live)._write(shape, now, read, shape.writes):
            if key not in keys:
                insort(keys, key, key=length_of)
        return {key: live[key] for key in keys[-_MOST_ENTRIES:]}

    def _write(self, shape: Shape, now: float, read: int, writes: dict[int, str]) -> dict[bytes, int]:
        used = {}
        if read and shape.key(read) in self.entries:
            used[shape.key(read)] = read
            self.renew(used, now)
        entries = {lifetime: (now, shape.rules.seconds(lifetime)) for lifetime in set(writes.values())}
        for length, lifetime in writes.items():
            key = shape.key(length)
            used[key] = length
            self.entries[key] = entries[lifetime]
        return used


def free_slots(blocks: Sequence[Block], request_marker: Marker | None) -> int:
    """Return how many more cache markers a request may have."""
    taken = len(list(filter(attrgetter("marker"), blocks)))
    taken += sum(len(block.inner_markers) for block in filter(attrgetter("inner_markers"), blocks))
    if request_marker:
        taken += 1
    return MOST_MARKERS - taken


def declines_automatic_marker(prompt: Prompt) -> bool:
    """Return whether the request asks OpenAI to keep entries only at its own markers."""
    return bool(dig(prompt.body, "prompt_cache_options", "mode") == "explicit")
