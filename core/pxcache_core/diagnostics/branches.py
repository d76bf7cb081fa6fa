"""Chooses the earlier request to compare with, among all the conversations that pass through at once.

That is nearly always the parent that the exact match found. If the request does not simply add to it, the loose search
of `conversation.similar` proposes branches, and the one that has most in common with the request is taken.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pxcache_core.conversation import similar
from pxcache_core.conversation.branch_store import BRANCHES, Branch, BranchStore
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.diagnostics import landmarks
from pxcache_core.diagnostics.event import Relation
from pxcache_core.diagnostics.traces import Traces
from pxcache_core.ledger.table import Table
from pxcache_core.ledger.view import LedgerView
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import Layers, messages_of, same_layers, shared_length, static_length, turn_start

ANCHORS = Table(b"a", bytes)  # a branch's key, by the keys of the parts of its requests

_LEAST_OVERLAP = 2  # layers
_MOST_CANDIDATES = 4  # for each kind of key, so that chance matches of one kind crowd out none of another


class EarlierRequest(NamedTuple):
    relation: Relation
    branch: Branch | None = None
    summarised: bool = False  # the request has a summary in place of the branch's history


class BranchSearch:
    """Finds the earlier request for one request, and leaves the keys by which later ones find this one."""

    def __init__(
        self, view: LedgerView, store: BranchStore, exchange: Exchange, layers: MeasuredLayers, blocks: list[Block]
    ) -> None:
        """`layers` are the client's, and `blocks` those of its blocks that are cached."""
        self._view = view
        self._store = store
        self._exchange = exchange
        self._layers = layers
        self._blocks = blocks
        self._head = static_length(layers)
        self._seed = exchange.request.credential.encode()

    def latest_with_head(self) -> Branch | None:
        """Return the last branch that had the request's tools and system prompt, without its layers."""
        key = self._view.get(ANCHORS, self._layers.hashes[self._head])
        if key is None:
            return None
        return self._view.get(BRANCHES, key)

    def find(self, traces: Traces, summary: bytes | None) -> EarlierRequest:
        """Return the closest earlier request. `summary` is the digest of a message that stands for a history."""
        match = self._exchange.match
        parent = self._store.of_turn(match.parent.key) if match.parent else None
        if parent and self._layers.shared_with(parent.client) == len(parent.client) < len(self._layers):
            return EarlierRequest(Relation.EXTENDS, parent)
        closest = next(filter(None, map(self._closest, self._candidates(parent))), None)
        if closest:
            if self._was_summarised(closest, summary):
                return EarlierRequest(Relation.DIVERGES, closest, summarised=True)
            relation = self._relation(closest)
            # Two conversations may open with the same words. Only one agent's opening, sent again soon, is the same.
            if self._layers[-1].turn > 0 or relation is not Relation.DIVERGES or self._reopens(closest, traces):
                return EarlierRequest(relation, closest)
        if summary:
            for branch in self._search([self._layers.hashes[self._head]]):
                if self._was_summarised(branch, summary):
                    return EarlierRequest(Relation.DIVERGES, branch, summarised=True)
        return EarlierRequest(Relation.NEW)

    def records(self, branch: bytes) -> dict[bytes, Any]:
        """Return the records by which the loose search finds this request, which is stored as `branch`."""
        layers = self._layers
        keys = [layers.hashes[self._head]]
        end = next(self._ends(self._head, len(layers)), None)
        if end:
            keys += [layers.hashes[end], similar.ending_key(layers, end, self._head)]
        if end and layers[-1].kind in similar.REMINDER_KINDS and not self._exchange.match.resumed:
            keys += self._keys_without_reminder(layers[-1].turn)
        return ANCHORS.records(dict.fromkeys(keys, branch))

    def _candidates(self, parent: Branch | None) -> Iterator[list[Branch]]:
        """Yield groups of branches, the likeliest first. A group is looked up only if those before it did not fit."""
        newest = self._layers[-1].turn
        recent = max(turn_start(self._layers, newest - 1), self._head)
        turns = similar.earlier_turns(newest)
        yield self._ending_within(recent, len(self._layers)) + self._reminded(turns[:1])
        yield self._ending_within(self._head, recent) + list(filter(None, [parent]))
        # The last reply may now stand elsewhere. One in the part that both begin with may be a common example, though.
        yield [
            branch
            for branch in self._reminded(turns[1:])
            if shared_messages(branch.client, self._layers) < len(messages_of(branch.client)) - 2
        ]

    def _ends(self, start: int, stop: int) -> Iterator[int]:
        """Yield the lengths at which a request may have ended, which is on the user's side. The longest is first."""
        return (length for length in range(stop, start, -1) if self._layers[length - 1].role != "assistant")

    def _ending_within(self, start: int, stop: int) -> list[Branch]:
        """Return the branches of requests that this one begins with, or that ended as one of its prefixes does."""
        ends = list(self._ends(start, stop))
        whole = [self._layers.hashes[end] for end in ends]
        endings = [similar.ending_key(self._layers, end, self._head) for end in ends]
        return self._search(whole, endings)

    def _reminded(self, turns: list[int]) -> list[Branch]:
        """Return requests that ended in these turns with a reminder, and so at no place that this request has."""
        found = self._search(*(self._keys_without_reminder(turn) for turn in turns))
        if turns != [0]:
            return found
        # Many conversations open alike, so an opening must fit exactly.
        return [branch for branch in found if self._drops_reminder_of(branch)]

    def _keys_without_reminder(self, turn: int) -> list[bytes]:
        keys = [similar.reply_key(self._seed, self._blocks, turn)]
        if turn == 0:
            keys.append(similar.first_line_key(self._seed, self._blocks[self._head]))
        return keys

    def _search(self, *kinds: list[bytes]) -> list[Branch]:
        for keys in kinds:
            self._view.expect(ANCHORS, *keys)
        names: list[bytes] = []
        for keys in kinds:
            names += list(dict.fromkeys(similar.search(self._view, ANCHORS, keys)))[:_MOST_CANDIDATES]
        return self._store.load(names)

    def _closest(self, branches: Iterable[Branch]) -> Branch | None:
        ranked = []
        for branch in branches:
            whole = self._layers.shared_with(branch.client)
            shared = shared_messages(branch.client, self._layers)
            overlap = shared
            if shared < len(messages_of(branch.client)) and not self._drops_reminder_of(branch):
                mine = {layer.identity for layer in messages_of(self._layers)}
                theirs = {layer.identity for layer in messages_of(branch.client)}
                overlap = len(mine & theirs)
                if not shared and overlap < max(_LEAST_OVERLAP, min(len(mine), len(theirs)) / 2):
                    continue
            rank = (whole == len(branch.client), shared, overlap, whole, branch.at)
            ranked.append((rank, branch))
        if not ranked:
            return None
        return max(ranked, key=lambda entry: entry[0])[1]

    def _drops_reminder_of(self, branch: Branch) -> bool:
        return bool(similar.dropped_reminder(messages_of(branch.client), messages_of(self._layers)))

    def _was_summarised(self, branch: Branch, summary: bytes | None) -> bool:
        if summary is None or len(messages_of(self._layers)) >= len(messages_of(branch.client)):
            return False
        return all(layer.digest != summary for layer in branch.client)

    def _reopens(self, branch: Branch, traces: Traces) -> bool:
        """Return whether the same agent sends the branch's opening again under another head, while that is cached."""
        if self._exchange.request.at > branch.sent_cache.expires:
            return False
        if not same_layers(messages_of(branch.client), messages_of(self._layers)):
            return False
        system = (layer for layer in branch.client if layer.section == "system")
        theirs = "\n".join(traces.text(self._view, layer.digest) or "" for layer in system)
        mine = "\n".join(block.text for block in self._exchange.prompt.system)
        return landmarks.same_agent(_tool_names(branch.client), theirs, _tool_names(self._layers), mine)

    def _relation(self, branch: Branch) -> Relation:
        layers = self._layers
        shared = layers.shared_with(branch.client)
        if shared == len(branch.client) == len(layers):
            return Relation.RETRY
        if shared == len(branch.client):
            return Relation.EXTENDS
        if layers[-1].turn <= 0 or self._drops_reminder_of(branch):
            return Relation.DIVERGES
        completes_prefill = all(layer.role == "assistant" for layer in branch.client[shared:])
        if shared == len(layers) or layers[shared].turn == layers[-1].turn or completes_prefill:
            return Relation.FORK
        return Relation.DIVERGES


def shared_messages(earlier: Layers, later: Layers) -> int:
    """Return how many layers open the messages of both requests, whatever their heads."""
    return shared_length(messages_of(earlier), messages_of(later))


def _tool_names(layers: Layers) -> list[str]:
    return [layer.name for layer in layers if layer.kind is Kind.TOOL]
