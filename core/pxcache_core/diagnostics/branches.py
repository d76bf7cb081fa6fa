"""Chooses the earlier request to compare with, among all the conversations that pass through at once.

That is nearly always the parent that the exact match found. If the request does not simply add to it, the loose search
of `conversation.similar` proposes branches, and the one that has most in common with the request is taken.
"""

from collections.abc import Callable, Iterator
from typing import Any

from pxcache_core.conversation import similar
from pxcache_core.conversation.branch_store import BRANCHES, Branch, BranchStore
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.diagnostics.comparison import Comparison
from pxcache_core.diagnostics.event import Relation
from pxcache_core.prompt.layers import messages_of, turn_start
from pxcache_core.store.table import Table
from pxcache_core.store.view import LedgerView

ANCHORS = Table(b"a", bytes)  # a branch's key, by the keys of the parts of its requests

_LEAST_OVERLAP = 2  # layers
_MOST_CANDIDATES = 4  # for each kind of key, so that chance matches of one kind crowd out none of another


class BranchSearch:
    """Finds the earlier request for one request, and leaves the keys by which later ones find this one."""

    def __init__(
        self,
        view: LedgerView,
        store: BranchStore,
        exchange: Exchange,
        layers: MeasuredLayers,
        compare: Callable[[Branch], Comparison],
    ) -> None:
        """`layers` are the client's, and `compare` puts them beside an earlier request's."""
        self._view = view
        self._store = store
        self._exchange = exchange
        self._layers = layers
        self._compare = compare
        self._head = layers.head
        self._seed = exchange.request.credential.encode()

    def latest_with_head(self) -> Branch | None:
        """Return the last branch that had the request's tools and system prompt, without its layers."""
        key = self._view.get(ANCHORS, self._layers.hashes[self._head])
        if key is None:
            return None
        return self._view.get(BRANCHES, key)

    def find(self, *, has_summary: bool) -> Comparison | None:
        """Return the closest earlier request. One that `has_summary` in place of a history shares only its head."""
        match = self._exchange.match
        branch = self._store.of_turn(match.parent.key) if match.parent else None
        parent = self._compare(branch) if branch else None
        if parent and parent.relation is Relation.EXTENDS:
            return parent
        closest = next(filter(None, map(_closest, self._candidates(parent))), None)
        if closest:
            # Two conversations may open with the same words. Only one agent's opening, sent again soon, is the same.
            is_other_opening = self._layers[-1].turn <= 0 and closest.relation is Relation.DIVERGES
            if closest.is_summarised or not is_other_opening or closest.reopens():
                return closest
        if has_summary:
            for candidate in self.under([self._layers.hashes[self._head]]):
                if candidate.is_summarised:
                    return candidate
        return None

    def under(self, *kinds: list[bytes]) -> list[Comparison]:
        """Return the requests that were stored under some of these keys, the first few for each kind of key."""
        for keys in kinds:
            self._view.expect(ANCHORS, *keys)
        names: list[bytes] = []
        for keys in kinds:
            names += list(dict.fromkeys(similar.search(self._view, ANCHORS, keys)))[:_MOST_CANDIDATES]
        return list(map(self._compare, self._store.load(names)))

    def records(self, branch: bytes, more_keys: list[bytes]) -> dict[bytes, Any]:
        """Return the records by which the loose search finds this request, which is stored as `branch`."""
        layers = self._layers
        keys = [layers.hashes[self._head], *more_keys]
        end = next(self._ends(self._head, len(layers)), None)
        if end:
            keys += [layers.hashes[end], similar.ending_key(layers, end, self._head)]
        if end and layers[-1].kind in similar.REMINDER_KINDS and not self._exchange.match.resumed:
            keys += self._keys_without_reminder(layers[-1].turn)
        return ANCHORS.records(dict.fromkeys(keys, branch))

    def _candidates(self, parent: Comparison | None) -> Iterator[list[Comparison]]:
        """Yield groups of requests, the likeliest first. A group is looked up only if those before it did not fit."""
        newest = self._layers[-1].turn
        recent = max(turn_start(self._layers, newest - 1), self._head)
        turns = similar.earlier_turns(newest)
        yield self._ending_within(recent, len(self._layers)) + self._reminded(turns[:1])
        yield self._ending_within(self._head, recent) + list(filter(None, [parent]))
        # The last reply may now stand elsewhere. One in the part that both begin with may be a common example, though.
        yield [found for found in self._reminded(turns[1:]) if found.shared_messages < found.earlier_messages - 2]

    def _ends(self, start: int, stop: int) -> Iterator[int]:
        """Yield the lengths at which a request may have ended, which is on the user's side. The longest is first."""
        return (length for length in range(stop, start, -1) if self._layers[length - 1].role != "assistant")

    def _ending_within(self, start: int, stop: int) -> list[Comparison]:
        """Return the requests that this one begins with, or that ended as one of its prefixes does."""
        ends = list(self._ends(start, stop))
        whole = [self._layers.hashes[end] for end in ends]
        endings = [similar.ending_key(self._layers, end, self._head) for end in ends]
        return self.under(whole, endings)

    def _reminded(self, turns: list[int]) -> list[Comparison]:
        """Return requests that ended in these turns with a reminder, and so at no place that this request has."""
        found = self.under(*(self._keys_without_reminder(turn) for turn in turns))
        if turns != [0]:
            return found
        # Many conversations open alike, so an opening must fit exactly.
        return [opening for opening in found if opening.reminder]

    def _keys_without_reminder(self, turn: int) -> list[bytes]:
        """Return keys for a request that ended in this turn, which leave out the text that it may have ended with."""
        layers = self._layers
        if turn == 0:
            return similar.opening_keys(self._seed, self._exchange.prompt.blocks[layers[self._head].origin])
        end = turn_start(layers, turn + 1)
        while end > self._head and layers[end - 1].role != "assistant":
            end -= 1
        return [similar.ending_key(layers, end, self._head, b"reminds" + self._seed)]


def _closest(candidates: list[Comparison]) -> Comparison | None:
    """Return the request that has most in common with this one, unless all have too little."""
    ranks = {}
    for candidate in candidates:
        branch = candidate.branch
        overlap = candidate.shared_messages
        if not (candidate.holds_all_messages or candidate.reminder):
            mine = {layer.identity for layer in messages_of(candidate.layers)}
            theirs = {layer.identity for layer in messages_of(branch.client)}
            overlap = len(mine & theirs)
            if not candidate.shared_messages and overlap < max(_LEAST_OVERLAP, min(len(mine), len(theirs)) / 2):
                continue
        is_held_whole = candidate.shared == len(branch.client)
        ranks[candidate] = (is_held_whole, candidate.shared_messages, overlap, candidate.shared, branch.at)
    return max(ranks, key=ranks.__getitem__, default=None)
