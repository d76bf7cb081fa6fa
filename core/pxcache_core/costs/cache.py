"""A provider's prompt cache, as far as it can be known from outside: what is warm, and what a request would cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from msgspec import Struct, structs

from pxcache_core.catalog.models import CacheRules
from pxcache_core.costs.waits import Mover
from pxcache_core.formats.base import dig
from pxcache_core.prompt.blocks import Block, Kind, Marker, Prompt
from pxcache_core.prompt.layers import BlockFingerprint, prefix_hashes
from pxcache_core.prompt.memo import PrefixMemo
from pxcache_core.prompt.usage import Usage
from pxcache_core.store.session import Table

LOOKBACK = 20
MOST_MARKERS = 4
HORIZON = 70  # the requests that follow on average in recorded agent conversations, at any age
TOLERATED_LOSS = 0.01  # of what a conversation would have cost without pxcache

_MOST_ENTRIES = 96
_ENTRY_KEY_BYTES = 12


@dataclass(frozen=True)
class Pricing:
    """What it costs to keep tokens in a conversation, in plain input tokens."""

    read: float
    write: float
    turns: int

    def cost(self, tokens: float, *, warm: bool = False) -> float:
        return tokens * ((self.read if warm else self.write) + self.read * self.turns)

    def least_removal(self, tokens: int) -> int:
        """Return how many of these warm tokens must go for writing the rest again to pay."""
        return round(tokens * (1 - self.cost(1, warm=True) / self.cost(1)))


class CacheState(Struct, frozen=True):
    """The entries that one conversation has left in the cache."""

    model: str = ""
    entries: dict[bytes, tuple[float, int]] = {}  # prefix hash -> last use, lifetime in seconds
    outlived: float = 0.0  # the longest idle time that an entry was seen to survive
    missed: bool = False  # the last predicted hit did
    distrusted: bool = False  # and nothing shows that the cache has recovered
    cushion: float = 0.0  # what could be lost now, with the conversation still about as cheap as without pxcache
    branch: bytes = b""  # the key under which diagnosis keeps the request
    direct: float = 0.0  # what the conversation would have cost so far without pxcache
    mover: Mover | None = None  # None unless another request is expected

    saved_so_far = property(lambda self: self.cushion)
    waiting_for = property(lambda self: self.mover)

    def holds_for(self, model: str) -> bool:
        return self.model == model and not self.distrusted

    def live(self, now: float) -> set[bytes]:
        """The keys of the entries that have not expired."""
        return {key for key, (used, lifetime) in self.entries.items() if now - used <= max(lifetime, self.outlived)}

    def renewed(self, now: float, cost: float = 0) -> "CacheState":
        """Return the state after the same request was sent once more, at this cost."""
        last = self.last_used
        entries = {key: (now if used == last else used, lifetime) for key, (used, lifetime) in self.entries.items()}
        return structs.replace(self, entries=entries, cushion=self.cushion - cost)

    @property
    def last_used(self) -> float:
        return max((used for used, _ in self.entries.values()), default=0.0)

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
    """A request as one model's cache sees it. Positions are prefix lengths, in layers."""

    def __init__(
        self,
        layers: Sequence[BlockFingerprint],
        sizes: Sequence[int],
        rules: CacheRules,
        prompt: Prompt | None = None,
        memo: tuple[PrefixMemo | None, str] = (None, ""),
    ) -> None:
        """`sizes` are the layers' tokens. `prompt` gives what the request says of its cache outside its blocks."""
        self.layers, self.sizes, self.rules, self._memo = layers, sizes, rules, memo
        self.needs_markers = rules.kind == "explicit" or bool(prompt and declines_automatic_marker(prompt))
        self.sums = [0, *accumulate(sizes)]
        marks = {at: layer.marker for at, layer in enumerate(layers, 1) if layer.marker is not None}
        if prompt and prompt.marker:
            marks.setdefault(len(layers), prompt.marker.lifetime)
        elif not self.needs_markers:
            marks.setdefault(len(layers), "")
        self.marks = marks

    @property
    def writes(self) -> dict[int, str]:
        """The marks that leave an entry, with their lifetimes."""
        return {at: lifetime for at, lifetime in self.marks.items() if self.sums[at] >= self.rules.minimum}

    @cached_property
    def prefixes(self) -> list[bytes]:
        return prefix_hashes(self.layers, *self._memo)

    @property
    def tokens(self) -> int:
        return self.sums[-1]

    def scale_to(self, total: int, cacheable: int | None = None) -> None:
        """Stretch the estimates to a known total, and to a known count up to the last marker."""
        last = len(self.layers) if cacheable is None else max(self.marks, default=0)
        known = total if cacheable is None else min(cacheable, total) * bool(last)
        base, rest = self.sums[last], self.tokens - self.sums[last]
        head, tail = known / max(base, 1), (total - known) / max(rest, 1)
        self.sums = [round(size * head) for size in self.sums[: last + 1]] + [
            round(known + (size - base) * tail) for size in self.sums[last + 1 :]
        ]

    def live_entries(self, warmth: CacheState, now: float) -> list[int]:
        live = warmth.live(now)
        return [at for at, prefix in enumerate(self.prefixes) if prefix[:_ENTRY_KEY_BYTES] in live]

    def hit(self, warmth: CacheState, now: float, shared: int) -> int:
        """How much would be read, where `shared` layers are common with the conversation's last request."""
        if not self.marks:
            return 0
        if self.rules.kind == "automatic":
            hit = shared if now <= warmth.expires else 0
            return hit if self.sums[hit] >= self.rules.minimum else 0
        readable = set(self.live_entries(warmth, now))
        if self.rules.kind == "explicit":
            readable &= {at for mark in self.writes for at in self.lookback(mark)}
        return max(readable, default=0)

    def lookback(self, mark: int) -> Iterator[int]:
        """The positions at which a marker finds entries. A run of calls, or of results, counts once."""
        steps = 0
        while mark and steps < LOOKBACK:
            yield mark
            mark -= 1
            kind = self.layers[mark].kind
            steps += not (mark and kind in (Kind.CALL, Kind.RESULT) and self.layers[mark - 1].kind is kind)

    def usage(self, read: int) -> Usage:
        """The bill, had `read` tokens been read."""
        written: dict[str, int] = {}
        covered = read
        for at, lifetime in sorted(self.writes.items()):
            name = lifetime or self.rules.lifetime
            if self.sums[at] > covered and (self.rules.kind == "explicit" or self.rules.write_price(name) > 1):
                written[name] = written.get(name, 0) + self.sums[at] - covered
                covered = self.sums[at]
        return Usage(self.tokens, max(self.tokens - covered, 0), read, covered - read, written)

    def left_behind(self, before: CacheState, now: float, hit: int) -> dict[bytes, tuple[float, int]]:
        """The entries along this request once it has been answered, shortest first."""
        entries, writes = {}, self.writes
        for at in sorted({*writes, *self.live_entries(before, now)})[-_MOST_ENTRIES:]:
            key = self.prefixes[at][:_ENTRY_KEY_BYTES]
            if at in writes:
                entries[key] = (now, self.rules.seconds(writes[at]))
            else:
                entries[key] = (now, before.entries[key][1]) if at == hit else before.entries[key]
        return entries


def free_slots(blocks: Sequence[Block], request_marker: Marker | None) -> int:
    taken = [marker for block in blocks if block.marker or block.inner_markers for marker in block.markers]
    return MOST_MARKERS - len(taken) - (request_marker is not None)


def declines_automatic_marker(prompt: Prompt) -> bool:
    return bool(dig(prompt.body, "prompt_cache_options", "mode") == "explicit")
