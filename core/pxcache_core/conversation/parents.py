"""The search along the chain for the earlier request that a whole request continues, with the evidence for that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from pxcache_core.conversation import proof
from pxcache_core.prompt.blocks import Block
from pxcache_core.store import records
from pxcache_core.store.chain import Chain, turn_key
from pxcache_core.store.records import Evidence, Form, Turn
from pxcache_core.store.view import LedgerView

_BATCHES = (1, 15, None)  # how many places to look up at once; the first is nearly always the one
_MOST_TURNS = 50  # whose replies are weighed as evidence


class Parent(NamedTuple):
    """The earlier request that a request continues."""

    key: bytes
    turn: Turn
    end: int = -1  # the index of the block at which it ended
    evidence: tuple[Evidence, ...] = ()
    proven: bool = False
    recognised: bool = False  # the request holds a reply that the parent is known to have got
    answered: bool = True


@dataclass
class ParentSearch:
    """The search for one request's parent."""

    view: LedgerView
    blocks: Sequence[Block]
    chain: Chain
    credential: str
    head_digest: bytes
    binds: bool
    _evidence: dict[int, list[Evidence]] = field(default_factory=dict)  # by turn

    def recorded(self, forms: Mapping[int, Form]) -> Iterator[int]:
        """Yield the places where an earlier request may have ended, newest first."""
        earlier = islice(reversed(self.chain.keys), 1, None)
        return (index for index in earlier if index in forms)

    def expect_usual(self) -> None:
        """Queue what `find` reads for a request that adds one turn to the last."""
        newest = self.blocks[-1].turn
        for index in reversed(self.chain.keys):
            if self.blocks[index].turn < newest:
                self.view.expect(records.FIRST_TURNS, self.chain.keys[index])
                self.view.expect(records.RIVALS, self.chain.keys[index])
                self.view.expect(records.REPLIES, *[piece.key for piece in self.evidence_in(newest)])
                return

    def expect_earlier(self, evidence: Sequence[Evidence]) -> None:
        """Queue the evidence that the likely parent had, where the newest reply is no proof by itself."""
        if not proof.suffices(self.evidence_in(self.blocks[-1].turn)):
            self.view.expect(records.REPLIES, *[piece.key for piece in evidence])

    def expect_evidence(self) -> None:
        """Queue the older replies that `find` weighs, where the newest is no proof by itself."""
        newest = self.blocks[-1].turn
        if proof.suffices(self.evidence_in(newest)):
            return
        turns = range(newest - 1, max(newest - _MOST_TURNS, 0), -1)
        pieces = proof.trimmed(piece for turn in turns for piece in self.evidence_in(turn))
        self.view.expect(records.REPLIES, *[piece.key for piece in pieces])

    def find(self, forms: Mapping[int, Form], start: int = 0) -> Parent | None:
        """Return the longest earlier request that this one extends, and that ended at the index `start` or later.

        `forms` are those that the ledger has.
        """

        def is_in_newest_turn(index: int) -> bool:
            return self.blocks[index].turn == self.blocks[-1].turn

        places = takewhile(lambda index: index >= start, self.recorded(forms))
        parent = self._last_ending(dropwhile(is_in_newest_turn, places))
        # A request that ended inside the newest turn was interrupted, or is another run's with the same first results.
        later = self._last_ending(takewhile(is_in_newest_turn, self.recorded(forms)))
        if later is None:
            return parent
        if later.proven or parent is None or (not parent.proven and parent.key == later.turn.base):
            answered = self.view.get(records.ANSWERED, self.chain.keys[later.end])
            return later._replace(answered=bool(answered))
        return parent

    def find_paused(self) -> Parent | None:
        """Return the request whose reply this one ends with, as when the provider has paused the model's turn."""
        end = next(reversed(self.chain.keys))
        if self.blocks[end].turn == self.blocks[-1].turn:
            return None
        parent = self._last_ending(iter([end]))
        return parent if parent and parent.proven else None

    def evidence_in(self, turn: int) -> list[Evidence]:
        """Return the evidence in the reply that the request holds at this turn."""
        if turn not in self._evidence:
            self._evidence[turn] = proof.in_turn(self.blocks, self.chain, self.credential, turn)
        return self._evidence[turn]

    def weigh(self, key: bytes, turn: Turn, end: int, own: list[Evidence]) -> Parent:
        """Return an earlier request as a parent. `own` is the evidence that it, and no other, got the next reply."""
        earlier = turn.evidence if proof.suffices(own) else self._still_held(turn.evidence)
        evidence = [*own, *earlier]
        return Parent(key, turn, end, proof.trimmed(evidence), proof.suffices(evidence), recognised=bool(own))

    def _last_ending(self, newest_first: Iterator[int]) -> Parent | None:
        """Return the likeliest parent at the newest of these blocks where a request ended."""
        keys = self.chain.keys
        for size in _BATCHES:
            batch = list(islice(newest_first, size))
            if not batch:
                return None
            first_turns = self.view.get_many(records.FIRST_TURNS, [keys[index] for index in batch])
            for end in batch:
                if keys[end] in first_turns:
                    candidates = self._candidates(end, first_turns[keys[end]])
                    return max(candidates, key=lambda one: one.proven, default=None)
        return None

    def _candidates(self, end: int, first: bytes) -> Iterator[Parent]:
        """Yield the requests that ended at `end`: those whose reply comes next, those with this head, and the first."""
        tip = self.chain.keys[end]
        reply = sorted(self.evidence_in(self.blocks[end].turn + 1), key=lambda piece: piece.weight, reverse=True)
        receivers = self.view.get_many(records.REPLIES, [piece.key for piece in reply])
        keys = [first]
        if self.view.get(records.RIVALS, tip):
            replied_to = [receivers[piece.key] for piece in reply if receivers.get(piece.key)]
            same_head = [turn_key(tip, self.head_digest, binds) for binds in (self.binds, not self.binds)]
            keys = [*replied_to, *same_head, first]
        for key in dict.fromkeys(keys):
            turn = self.view.get(records.TURNS, key)
            if turn:
                own = [piece for piece in reply if receivers.get(piece.key) == key]
                yield self.weigh(key, turn, end, own)

    def _still_held(self, earlier: Sequence[Evidence]) -> list[Evidence]:
        """Return the pieces that the request holds too, and that no other conversation has been given since."""
        held = {piece.key for turn in {piece.turn for piece in earlier} for piece in self.evidence_in(turn)}
        if any(piece.key not in held for piece in earlier):  # deltas cannot tell how a resend will number its turns
            newest = self.blocks[-1].turn
            for turn in range(newest, max(newest - _MOST_TURNS, 0), -1):
                held.update(piece.key for piece in self.evidence_in(turn))
        pieces = [piece for piece in earlier if piece.key in held]
        receivers = self.view.get_many(records.REPLIES, [piece.key for piece in pieces])
        return [piece for piece in pieces if receivers.get(piece.key) != b""]
