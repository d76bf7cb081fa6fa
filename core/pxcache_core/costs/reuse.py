"""Forecasts which of a request's prefixes a later request will read, from what has recurred under its credential.

Two kinds of record teach it. A *trail* shows how much of a conversation's last request the next one kept. A *sighting*
shows that any recent request began with some prefix. Both hold only hashes and counts, and lend a request no text, so
they may match more loosely than lineage does.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct, msgpack, structs

from pxcache_core.costs.prefixes import Prefixes, Tail
from pxcache_core.prompt.blocks import Kind

_MOST_STALLS = 2  # one may be a single edit, and a needless write costs a quarter of what a missing one does
WANTED, READ = 1, 2  # as a sighting's `uses`


Ends = dict[int, tuple[bytes, Tail]]  # by length: the hash of a request's messages so far, and what followed
_ENDS = msgpack.Decoder(Ends)


class Reuse(Struct, frozen=True, array_like=True, gc=False):
    """The prefixes of a request that are worth an entry in the cache, as lengths; 0 where there is none."""

    warm: int = 0  # the longest that a recent request found worth an entry
    recurs: int = 0  # the longest that a recent request began with
    expected: int = 0  # the longest that the conversation's next request should begin with
    moving: Tail = Tail()  # what follows that
    stalls: int = 0  # requests in a row that kept no more of the one before than that one had kept
    is_first_read: bool = False  # no request has come back for the `warm` entry before
    is_due: bool = False  # the provider has billed that entry, so it should be read

    @property
    def longest(self) -> int:
        return max(self.warm, self.recurs, self.expected)

    @property
    def is_stalled(self) -> bool:
        """Return whether the conversation goes on, but keeps changing what it has sent."""
        return self.stalls >= _MOST_STALLS


class Sighting(Struct, frozen=True, array_like=True, gc=False):
    """The last answered request that began with some prefix."""

    at: float
    uses: int = 0  # 1 once a request found the prefix worth an entry, and 2 once another came back for that
    is_billed: bool = False  # the provider billed an entry that ends there


class Trail(Struct, frozen=True, array_like=True, gc=False):
    """An answered request, as the next one of its conversation is compared with it."""

    at: float
    head: bytes  # a hash of the head as it was sent
    packed_ends: bytes  # as objects they would take several times the memory that the ledger's copy allows for
    kept: int  # how much it had of the request before it
    reuse: Reuse
    is_billed: bool  # the provider billed an entry for `reuse.longest`
    was_repeated: bool = False  # it had been sent before and was now answered in full, so no retry is to come

    @property
    def ends(self) -> Ends:
        return _ENDS.decode(self.packed_ends)

    def with_ends(self, ends: Ends) -> "Trail":
        return structs.replace(self, packed_ends=msgpack.encode(ends))


class Precedents(NamedTuple):
    """What is known of the requests before this one."""

    prefixes: Prefixes
    seen: Mapping[int, Sighting]  # by length; only those so recent that an entry would have lasted
    previous: Trail | None  # of its conversation
    is_in_time: bool  # the entries of `previous` have not expired
    same: Trail | None  # of this same request, if it was lately answered
    has_parent: bool

    def forecast(self, head: bytes) -> Reuse:
        """Return the reuse of the request, if it goes out under the head with this hash."""
        same, blocks = self.same, self.prefixes.blocks
        # A retry gets the same markers. A one-shot request that is sent a third time is no longer taken for one.
        if same and (same.reuse.expected or same.reuse.is_stalled or not same.was_repeated):
            return structs.replace(same.reuse, is_first_read=same.is_billed or same.reuse.is_first_read, is_due=False)
        if self.previous:
            return self._following(self.previous, head)
        if self.has_parent:  # it was sent under another credential, or by an older release
            return Reuse(expected=len(blocks), is_first_read=True)
        goes_on = any(block.kind is Kind.RESULT for block in blocks)
        return structs.replace(self._sighted(), expected=len(blocks) * goes_on)

    def kept(self, head: bytes) -> int:
        """Return how much of the previous request this one begins with. Without one, that is taken to be the head."""
        if self.previous is None:
            return self.prefixes.head
        if self.previous.head != head:
            return 0
        ends = self.previous.ends
        alike = (length for length, hashed in self.prefixes.hashes(ends).items() if hashed == ends[length][0])
        return max(alike, default=self.prefixes.head)

    def _sighted(self) -> Reuse:
        warm = max((length for length, sighting in self.seen.items() if sighting.uses), default=0)
        entry = self.seen.get(warm) or Sighting(0)
        return Reuse(warm, max(self.seen, default=0), is_first_read=entry.uses == WANTED, is_due=entry.is_billed)

    def _following(self, previous: Trail, head: bytes) -> Reuse:
        kept, before, reuse = self.kept(head), previous.reuse, self._sighted()
        if self.is_in_time and 0 < before.longest <= kept and before.longest >= reuse.warm:
            is_new = before.longest > before.warm
            reuse = structs.replace(reuse, warm=before.longest, is_first_read=is_new, is_due=previous.is_billed)
        if kept > previous.kept and (end := previous.ends.get(kept)):  # the stable prefix grows
            moving, stalls = end[1], 0
        else:
            moving, stalls = before.moving, before.stalls + 1
        expected = moving.start(self.prefixes.blocks) if stalls < _MOST_STALLS else 0
        recurs = max(reuse.recurs, kept if expected or self.is_in_time else 0)
        return structs.replace(reuse, recurs=recurs, expected=expected, moving=moving, stalls=stalls)

    def trail(self, head: bytes, reuse: Reuse, now: float, *, is_billed: bool, broke_off: bool) -> Trail:
        """Return the trail that the request leaves once it is answered, if only by a reply that `broke_off`."""
        prefixes = self.prefixes
        hashes = prefixes.hashes({*prefixes.own_ends(), reuse.warm, reuse.recurs, reuse.expected})
        ends = {length: (hashed, Tail.after(length, prefixes.blocks)) for length, hashed in hashes.items()}
        kept = self.same.kept if self.same else self.kept(head)
        was_repeated = self.same is not None and not broke_off
        return Trail(now, head, msgpack.encode(ends), kept, reuse, is_billed, was_repeated)

    def sightings(self, reuse: Reuse, now: float, *, is_billed: bool) -> dict[int, Sighting]:
        """Return the sightings that it leaves, by length. A conversation that grows needs none beyond its head."""
        head, left = self.prefixes.head, {}
        grows = self.previous is not None and not reuse.stalls
        for length in {head} - {0} if grows else self.prefixes.shared_ends():
            last = self.seen.get(length) or Sighting(now)
            uses = max(last.uses, WANTED * (length == reuse.recurs))
            if length == reuse.warm or length == head < reuse.longest:  # the head is marked with what follows it
                uses = READ
            left[length] = Sighting(now, uses, last.is_billed or (is_billed and length == reuse.longest))
        return left
