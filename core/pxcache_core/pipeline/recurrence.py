"""Keeps in the ledger what `costs.reuse` learns, so that every proxy on one store sets the same markers.

All keys come from the request itself, so the reads join the first of the lineage. The writes join those of the reply.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import structs

from pxcache_core.catalog.models import Model
from pxcache_core.costs.cache import CacheState
from pxcache_core.costs.prefixes import Prefixes, end_of_turn, head_hash, key_of
from pxcache_core.costs.returns import Returns
from pxcache_core.costs.reuse import WANTED, Precedents, Reuse, Sighting, Trail
from pxcache_core.formats import CHAT, RESPONSES
from pxcache_core.formats.base import Wire
from pxcache_core.pipeline.parsing import Parsed
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.usage import Usage
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session, Table

SIGHTINGS = Table(b"g", Sighting)  # by `Prefixes.keys`
TRAILS = Table(b"G", Trail)  # by the key of the whole request, and by that of its newest turn
RETURNS = Table(b"j", Returns)  # by `Prefixes.tools_key`
WARMED = Table(b"k", float)  # when a head was warmed, by `warm_up_key`

_MOST_ADDED_TURNS = 6


class Recurrence(NamedTuple):
    """What the ledger knew of a request's prefixes when it left."""

    precedents: Precedents
    returns: Returns
    now: float

    def worthwhile(self, sent: Sequence[Block]) -> Reuse:
        """Return the prefixes to mark if these blocks go out, as lengths in the client's own blocks."""
        reuse = self.returns.worthwhile(self.precedents.forecast(head_hash(sent)))
        blocks = self.precedents.prefixes.blocks
        lengths = {"warm": reuse.warm, "recurs": reuse.recurs, "expected": reuse.expected}
        return structs.replace(reuse, **{name: blocks[at - 1].index + 1 for name, at in lengths.items() if at})

    def informs(self, later: Prompt) -> bool:
        """Return whether a later request's markers may depend on what this one leaves, though it has no parent here."""
        prefixes, seen = self.precedents.prefixes, self.precedents.seen
        pairs = zip(prefixes.blocks, (block for block in later.blocks if not block.hidden), strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0].digest == pair[1].digest, pairs))
        is_new = any(max(seen, default=0) < length <= shared for length in prefixes.shared_ends())
        may_follow = shared >= prefixes.head and any(b.turn > prefixes.blocks[-1].turn for b in later.blocks[-1:])
        return not self.precedents.has_parent and (is_new or may_follow)

    def records(
        self, sent: Sequence[Block], usage: Usage, *, was_marked: bool, was_refused: bool, broke_off: bool
    ) -> dict[bytes, Any]:
        """Return what is to be stored once the provider has billed the request."""
        precedents, prefixes, head = self.precedents, self.precedents.prefixes, head_hash(sent)
        reuse, whole = precedents.forecast(head), len(prefixes.blocks)
        is_billed = bool(was_marked and (usage.read or usage.written)) and self.returns.worthwhile(reuse) == reuse
        trail = precedents.trail(head, reuse, self.now, is_billed=is_billed, broke_off=broke_off)
        sightings = precedents.sightings(reuse, self.now, is_billed=is_billed)
        keys = prefixes.keys([*sightings, whole])
        stored = SIGHTINGS.records({keys[length]: sighting for length, sighting in sightings.items()})
        stored |= TRAILS.record(keys[whole], trail.with_ends({whole: trail.ends[whole]}))
        stored |= TRAILS.record(prefixes.turn_key(prefixes.blocks[-1].turn), trail)
        if precedents.same is None or was_refused:
            returns = self.returns.after(reuse, usage, was_marked=was_marked, was_refused=was_refused)
            stored |= RETURNS.record(prefixes.tools_key(), returns) if returns != self.returns else {}
        return stored


class Lookup:
    """Finds a request's `Recurrence`. Making one queues its reads."""

    def __init__(self, session: Session, parsed: Parsed, model: Model) -> None:
        self._session, self._request, self._warm_up_key = session, parsed.request, warm_up_key(parsed.prompt, model)
        seed = digest(parsed.request.credential, parsed.request.host, model.name)
        prefixes = self._prefixes = Prefixes(seed, parsed.prompt)
        blocks, shared = prefixes.blocks, prefixes.shared_ends()
        earlier = [end_of_turn(blocks[-1].turn - back, blocks) for back in (1, 2)]
        keys = prefixes.keys([*shared, *earlier])
        self._sighted, self._whole = {length: keys[length] for length in shared}, keys[len(blocks)]
        # The previous request is one that this one adds to, or else one whose newest reply this one holds.
        exact = (keys[end] for end in earlier if end > prefixes.head)
        self._previous = [*exact, *map(prefixes.turn_key, _likely_last_turns(blocks))]
        session.expect(SIGHTINGS, *self._sighted.values())
        session.expect(TRAILS, self._whole, *self._previous)
        session.expect(RETURNS, prefixes.tools_key())
        session.expect(WARMED, self._warm_up_key)

    def find(self, lifetime: float, cache: CacheState | None, *, has_parent: bool) -> Recurrence:
        """`lifetime` is that of the request's entries in seconds, and `cache` is what its parent left."""
        session, now = self._session, self._request.at
        trails = session.get_many(TRAILS, [self._whole, *self._previous])
        previous, same = next((trails[key] for key in self._previous if key in trails), None), trails.get(self._whole)
        precedents = Precedents(
            self._prefixes,
            self._seen(now - lifetime),
            previous,
            is_in_time=bool(previous and now <= max(previous.at + lifetime, cache.expires if cache else 0)),
            same=same if same and now <= same.at + lifetime else None,
            has_parent=has_parent,
        )
        return Recurrence(precedents, session.get(RETURNS, self._prefixes.tools_key()) or Returns(), now)

    def _seen(self, since: float) -> dict[int, Sighting]:
        """Return the recent sightings by length. A warm-up counts as one, and so does a request that is under way."""
        found, prefixes = self._session.get_many(SIGHTINGS, self._sighted.values()), self._prefixes
        seen = {length: found[key] for length, key in self._sighted.items() if key in found and found[key].at >= since}
        if prefixes.head and (at := self._session.get(WARMED, self._warm_up_key)) is not None and at >= since:
            seen.setdefault(prefixes.head, Sighting(at, WANTED))
        if shared := self._request.shared_blocks:
            seen.setdefault(min(shared, len(prefixes.blocks)), Sighting(self._request.at))
        return seen


def _likely_last_turns(blocks: Sequence[Block]) -> list[int]:
    """Return the turns in which the previous request may have ended, the likeliest first."""
    newest = blocks[-1].turn
    # A tool loop adds one turn or repeats one. Without tools, clients add their own turns, as Aider does for files.
    has_results = any(block.kind is Kind.RESULT for block in reversed(blocks))
    turns = [newest - 1, newest] if has_results else range(newest - 1, max(newest - _MOST_ADDED_TURNS, 1) - 1, -1)
    return [turn for turn in turns or [newest - 1] if turn >= 0]


def takes_markers(wire: Wire, model: Model) -> bool:
    """Return whether the model caches only at markers, and the request has room for them."""
    has_field = wire.takes_markers or (model.host.chat_markers and wire is CHAT)
    return has_field and model.host.takes_new_fields and model.cache.kind == "explicit"


def is_learnt(parsed: Parsed, model: Model) -> bool:
    """Return whether pxcache can mark this request's prefixes. A delta does not show them."""
    wire = parsed.route.wire
    takes_breakpoints = model.cache.breakpoints and model.host.takes_new_fields and wire in (CHAT, RESPONSES)
    is_asked = any(block.in_chain and block.role != "assistant" for block in parsed.prompt.blocks)
    return parsed.chain is not None and is_asked and (takes_breakpoints or takes_markers(wire, model))


def warm_up_key(prompt: Prompt, model: Model) -> bytes:
    """Return the key of a warmed head. The command that warms it cannot know how a client will send its credential."""
    return key_of(model.name.encode(), head_hash(prompt.blocks))
