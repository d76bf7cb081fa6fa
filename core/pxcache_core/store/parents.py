"""Finds the earlier request that a full request continues, and weighs the evidence for that."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from msgspec import structs

from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.store import proof, records
from pxcache_core.store.chain import Chain, turn_key
from pxcache_core.store.records import Evidence, Form, Turn
from pxcache_core.store.session import Session

_BATCHES = (1, 15, None)  # how many places to look up at once; the first is nearly always the one
_MOST_TURNS = 50  # whose replies are read ahead as evidence


class Parent(NamedTuple):
    key: bytes
    turn: Turn
    end: int = -1  # the index of the block at which it ended
    evidence: tuple[Evidence, ...] = ()
    proven: bool = False
    recognised: bool = False  # the request holds a reply that it is known to have got
    answered: bool = True


@dataclass(frozen=True)
class ParentSearch:
    session: Session
    blocks: Sequence[Block]
    chain: Chain
    credential: str
    head_digest: bytes
    binds: bool
    _evidence: dict[int, list[Evidence]] = field(default_factory=dict)  # by turn

    def recorded(self, forms: Mapping[int, Form]) -> Iterator[int]:
        """Yield the places where an earlier request may have ended, newest first."""
        return (index for index in islice(reversed(self.chain.keys), 1, None) if index in forms)

    def expect_usual(self) -> None:
        """Queue what `find` reads for a request that adds one turn to the last."""
        keys, newest = self.chain.keys, self.blocks[-1].turn
        if last := next((keys[index] for index in reversed(keys) if self.blocks[index].turn < newest), None):
            self.session.expect(records.FIRST_TURNS, last)
            self.session.expect(records.RIVALS, last)
            self.session.expect(records.REPLIES, *(piece.key for piece in self._held(newest)))

    def expect_evidence(self) -> None:
        """Queue the older replies that `find` weighs, where the newest is no proof by itself."""
        newest = self.blocks[-1].turn
        if proof.suffices(self._held(newest)):
            return
        turns = range(newest - 1, max(newest - _MOST_TURNS, 0), -1)
        pieces = proof.trimmed(piece for turn in turns for piece in self._held(turn))
        self.session.expect(records.REPLIES, *(piece.key for piece in pieces))

    def find(self, forms: Mapping[int, Form]) -> Parent | None:
        """Return the longest earlier request that this one extends. `forms` are those that the ledger has."""

        def is_newest(index: int) -> bool:
            return self.blocks[index].turn == self.blocks[-1].turn

        parent = self._last_ending(dropwhile(is_newest, self.recorded(forms)))
        # A request that ended inside the newest turn was interrupted, or is another run's with the same first results.
        later = self._last_ending(takewhile(is_newest, self.recorded(forms)))
        if later and (later.proven or parent is None or (not parent.proven and parent.key == later.turn.base)):
            return later._replace(answered=bool(self.session.get(records.ANSWERED, self.chain.keys[later.end])))
        return parent

    def find_paused(self) -> Parent | None:
        """Return the request whose reply this one ends with, as when the provider has paused the model's turn."""
        end = next(reversed(self.chain.keys))
        if self.blocks[end].turn == self.blocks[-1].turn:
            return None
        parent = self._last_ending(iter([end]))
        return parent if parent and parent.proven else None

    def _last_ending(self, newest_first: Iterator[int]) -> Parent | None:
        """Return the likeliest parent at the newest of these blocks where a request ended."""
        keys = self.chain.keys
        for size in _BATCHES:
            batch = list(islice(newest_first, size))
            firsts = self.session.get_many(records.FIRST_TURNS, (keys[index] for index in batch))
            if (end := next((index for index in batch if keys[index] in firsts), None)) is not None:
                return max(self._candidates(end, firsts[keys[end]]), key=lambda one: one.proven, default=None)
        return None

    def _candidates(self, end: int, first: bytes) -> Iterator[Parent]:
        """Yield the requests that ended at `end`: those whose reply comes next, those with this head, and the first."""
        tip, session = self.chain.keys[end], self.session
        reply = sorted(self._held(self.blocks[end].turn + 1), key=lambda piece: piece.weight, reverse=True)
        got = session.get_many(records.REPLIES, (piece.key for piece in reply))
        alike = (turn_key(tip, self.head_digest, binds) for binds in (self.binds, not self.binds))
        replied = filter(None, (got.get(piece.key) for piece in reply))
        for key in dict.fromkeys([*replied, *alike, first] if session.get(records.RIVALS, tip) else [first]):
            if (turn := session.get(records.TURNS, key)) is None:
                continue
            own = [piece for piece in reply if got.get(piece.key) == key]
            if turn.evidence is None and self._was_trusted(turn, end, own):
                own = [structs.replace(piece, weight=proof.PROOF) for piece in reply]
                yield Parent(key, turn, end, tuple(own), proven=True, recognised=True)
            else:
                earlier = turn.evidence or ()
                evidence = [*own, *(earlier if proof.suffices(own) else self._still_held(earlier))]
                yield Parent(key, turn, end, proof.trimmed(evidence), proof.suffices(evidence), bool(own))

    def _held(self, turn: int) -> list[Evidence]:
        if turn not in self._evidence:
            self._evidence[turn] = proof.held(self.blocks, self.chain, self.credential, turn)
        return self._evidence[turn]

    def _still_held(self, earlier: Sequence[Evidence]) -> Iterable[Evidence]:
        """Return the pieces that the request holds too, and that no other conversation has been given since."""
        own = {piece.key for turn in {piece.turn for piece in earlier} for piece in self._held(turn)}
        if any(piece.key not in own for piece in earlier):  # deltas cannot tell how a resend will number its turns
            newest = self.blocks[-1].turn
            turns = range(newest, max(newest - _MOST_TURNS, 0), -1)
            own |= {piece.key for turn in turns for piece in self._held(turn)}
        got = self.session.get_many(records.REPLIES, (piece.key for piece in earlier if piece.key in own))
        return [piece for piece in earlier if piece.key in own and got.get(piece.key) != b""]

    def _was_trusted(self, turn: Turn, end: int, reply: list[Evidence]) -> bool:
        """Return whether to continue a turn of ledger version 1, which kept no evidence.

        Its conversation must go on byte for byte, so only a chat under another head needs more than its words.
        """
        has_results = any(block.kind is Kind.RESULT for block in self.blocks[: end + 1])
        replied = any(self.blocks[end].turn or piece.weight in (0, proof.PROOF) for piece in reply)
        return turn.head_digest == self.head_digest or has_results or replied or proof.suffices(reply)
