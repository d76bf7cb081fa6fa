"""A provider's prompt cache, as far as it can be known from outside: what is warm, and what a request would cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from msgspec import Struct, structs

from pxcache_core.layers import Layer, prefix_hashes
from pxcache_core.ledger.session import Table
from pxcache_core.models import CacheRules
from pxcache_core.prompt import Kind, Prompt
from pxcache_core.usage import Usage
from pxcache_core.wire.base import dig

LOOKBACK = 20
TOLERATED_LOSS = 0.01  # of what a conversation would have cost without pxcache

_MOST_ENTRIES = 96
_ENTRY_KEY_BYTES = 12
_YOUNG_TURNS = 4
_LONGEST_HORIZON = 40  # sooner or later the client compacts a long conversation


@dataclass(frozen=True)
class Horizon:
    """What it costs to keep tokens in a conversation, in plain input tokens."""

    read: float
    write: float
    turns: int

    def cost(self, tokens: float, *, warm: bool = False) -> float:
        return tokens * ((self.read if warm else self.write) + self.read * self.turns)


def expected_turns(so_far: int) -> int:
    """A conversation tends to go on about as long as it has lasted; most young ones end at once."""
    return min(max(so_far - _YOUNG_TURNS, 0), _LONGEST_HORIZON)


class Warmth(Struct, frozen=True):
    """The entries that one conversation has left in the cache."""

    model: str = ""
    entries: dict[bytes, tuple[float, int]] = {}  # prefix hash -> last use, lifetime in seconds
    outlived: float = 0.0  # the longest idle time that an entry was seen to survive
    missed: bool = False  # the last predicted hit did
    distrusted: bool = False  # and nothing shows that the cache has recovered
    cushion: float = 0.0  # what could be lost now, with the conversation still about as cheap as without pxcache

    def holds_for(self, model: str) -> bool:
        return self.model == model and not self.distrusted

    def live(self, now: float) -> set[bytes]:
        """The keys of the entries that have not expired."""
        return {key for key, (used, lifetime) in self.entries.items() if now - used <= max(lifetime, self.outlived)}

    def renewed(self, now: float) -> "Warmth":
        """After the same request was sent once more."""
        last = max((used for used, _ in self.entries.values()), default=0.0)
        entries = {key: (now if used == last else used, lifetime) for key, (used, lifetime) in self.entries.items()}
        return structs.replace(self, entries=entries)

    @property
    def expires(self) -> float:
        """When the longest prefix goes cold."""
        used, lifetime = next(reversed(self.entries.values()), (0.0, 0))
        return used + max(lifetime, self.outlived)


WARMTHS = Table(b"w", Warmth, mutable=True)  # by turn: stored once the provider has answered it


class Shape:
    """A request as one model's cache sees it. Positions are prefix lengths, in layers."""

    def __init__(self, layers: Sequence[Layer], rules: CacheRules, prompt: Prompt | None = None) -> None:
        """`prompt` gives what the request says of its cache outside its blocks."""
        self.layers, self.rules = layers, rules
        self.needs_markers = rules.kind == "explicit" or bool(prompt and _declines_automatic_marker(prompt))
        self.sums = [0, *accumulate(layer.tokens for layer in layers)]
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
        return prefix_hashes(self.layers)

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

    def live_entries(self, warmth: Warmth, now: float) -> list[int]:
        live = warmth.live(now)
        return [at for at, prefix in enumerate(self.prefixes) if prefix[:_ENTRY_KEY_BYTES] in live]

    def hit(self, warmth: Warmth, now: float, shared: int) -> int:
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

    def left_behind(self, before: Warmth, now: float, hit: int) -> dict[bytes, tuple[float, int]]:
        """The entries along this request once it has been answered, shortest first."""
        entries, writes = {}, self.writes
        for at in sorted({*writes, *self.live_entries(before, now)})[-_MOST_ENTRIES:]:
            key = self.prefixes[at][:_ENTRY_KEY_BYTES]
            if at in writes:
                entries[key] = (now, self.rules.seconds(writes[at]))
            else:
                entries[key] = (now, before.entries[key][1]) if at == hit else before.entries[key]
        return entries


def _declines_automatic_marker(prompt: Prompt) -> bool:
    return bool(dig(prompt.body, "prompt_cache_options", "mode") == "explicit")


def units(usage: Usage, rules: CacheRules) -> float:
    """What the input cost, in plain input tokens."""
    unsplit = max((usage.written or 0) - sum(usage.written_by_lifetime.values()), 0)
    written = sum(tokens * rules.write_price(lifetime) for lifetime, tokens in usage.written_by_lifetime.items())
    return (usage.fresh or 0) + (usage.read or 0) * rules.read + written + unsplit * rules.write_price()
