"""Lets a tenant go on with a conversation that was begun under ledger version 1, which knew no tenants.

Such a conversation has no owner. What the request needs of it is copied to the tenant, who then reads only the copies.
Forms and epochs are made of text that the request holds itself. A head and notes may hold more, and so take proof:
an id that the provider made at random, and that no other tenant has shown first. Reply text is no proof here, since
version 1 did not note under which credential it was given.
"""

from collections.abc import Iterator
from typing import Any

from pxcache_core.costs.cache import CACHE_STATES
from pxcache_core.pipeline.parsing import Parsed
from pxcache_core.pipeline.resume import Resumed, SharedCaches, confirmation_key
from pxcache_core.prompt.blocks import Prompt
from pxcache_core.store import proof, records
from pxcache_core.store.chain import Chain, digest
from pxcache_core.store.lineage import Lineage, as_legacy, find_lineage, link_delta, may_be_legacy
from pxcache_core.store.records import Head, Resumption, Turn
from pxcache_core.store.session import Session, Table

_OWNERS = Table(b"O", bytes, immutable=True)  # by the key of a proof: the prefix of the tenant who showed it first

_Copies = Iterator[tuple[Table[Any], dict[bytes, Any]]]


def adopt(caches: SharedCaches, session: Session, resumed: Resumed) -> bool:
    """Copy to a tenant what it lacks of a conversation that has no owner, and return whether there was anything."""
    parsed, own = resumed.checkpoint.parsed, resumed.checkpoint.lineage
    if not session.prefix or session.blind or not _lacks_its_past(parsed.prompt, own):
        return False
    adoption = _Adoption(Session(caches.ledger), session, parsed, own)
    older = adoption.of_delta() if own.resumed else adoption.of_whole_request()
    missing = adoption.missing(older, confirmation_key(parsed.request.host, resumed.context.model)) if older else {}
    if fault := adoption.unowned.fault:  # to begin afresh now would lose the forms for good
        session.fault, session.blind = fault, True
        return False
    if older and missing and not session.add(_scope(older.chain), missing):
        session.owe(_scope(older.chain), missing)
    return bool(missing)


def _lacks_its_past(prompt: Prompt, own: Lineage) -> bool:
    """Return whether version 1 may have seen more of the request's conversation than the tenant's records tell."""
    if own.resumed:
        return not (own.resumed.whole or own.resumed.length)
    if not own.chain.is_legacy:
        return bool(own.chain.keys) and may_be_legacy(prompt, own)
    # A part of it has been adopted, by a delta or by a fork.
    follows_a_copy = not own.turn and (own.parent is None or own.parent.turn.evidence is None)
    unrecorded = own.chain.keys.keys() - own.sent.blocks.keys()
    return follows_a_copy or any(prompt.blocks[index].turn < prompt.blocks[-1].turn for index in unrecorded)


def _scope(chain: Chain) -> bytes:
    """Return the scope of a conversation's opening, which lasts as long as any of its branches is used."""
    return chain.scope(chain.length)


class _Adoption:
    """One request, looked up among the records without an owner. `own` is its lineage among the tenant's."""

    def __init__(self, unowned: Session, tenant: Session, parsed: Parsed, own: Lineage) -> None:
        self.unowned, self._tenant, self._own = unowned, tenant, own
        self._request, self._prompt = parsed.request, parsed.prompt

    def of_delta(self) -> Lineage | None:
        """Return a delta's lineage, if the tenant may have it. The id of the response before it is the proof."""
        response = self._prompt.continues
        stored = self.unowned.get(records.RESUMPTIONS, response.encode()) if proof.is_random(response) else None
        if not (stored and stored.scopes and self._claim(stored.scopes[0][1], [digest(response)])):
            return None
        return self._find(
            self._prompt, *link_delta(self.unowned, self._prompt, self._request.host, self._own.credential)
        )

    def of_whole_request(self) -> Lineage | None:
        """Return the lineage of a request that holds its whole conversation, if the tenant may have it."""
        prompt, own = as_legacy(self._prompt), self._own
        chain = Chain(is_legacy=True).extended(prompt.blocks)
        if not chain.keys or self.unowned.get(records.FORMS, chain.keys[min(chain.keys)]) is None:
            return None
        older = self._find(prompt, chain, None)
        if (source := older.turn or older.inherited) is None:
            return None
        proven = self._proven_turns(prompt, chain)
        has_had_its_text = any((turn.head, turn.note) == (source.head, source.note) for turn in proven)
        is_further = own.chain.is_legacy or len(older.sent.blocks) > len(own.sent.blocks)
        return older if has_had_its_text or (_holds_all_text(older) and (proven or is_further)) else None

    def missing(self, older: Lineage, model_key: bytes) -> dict[bytes, Any]:
        """Return the records that the tenant lacks for the request to go on as `older` does."""
        missing: dict[bytes, Any] = {}
        for table, values in self._copies(older, model_key):
            held = self._tenant.get_many(table, values)
            missing |= table.records({key: value for key, value in values.items() if key not in held})
        return missing

    def _find(self, prompt: Prompt, chain: Chain, resumed: Resumption | None) -> Lineage:
        tools, system = (tuple(block.text for block in blocks) for blocks in (prompt.tools, prompt.system))
        asked = Lineage(chain, resumed, tools, system, self._own.binds, self._own.credential)
        return find_lineage(self.unowned, prompt, asked, None, undo=False)

    def _proven_turns(self, prompt: Prompt, chain: Chain) -> list[Turn]:
        """Return the turns whose replies' random ids the request holds, unless another tenant has shown one first."""
        turns = range(1, prompt.blocks[-1].turn + 1)
        ids = (key for turn in turns for key in proof.held_ids(prompt.blocks, chain, turn))
        replied = {key: turn for key, turn in self.unowned.get_many(records.REPLIES, ids).items() if turn}
        if not (replied and self._claim(_scope(chain), list(replied))):
            return []
        return list(self.unowned.get_many(records.TURNS, replied.values()).values())

    def _claim(self, scope: bytes, proofs: list[bytes]) -> bool:
        """Make these proofs the tenant's, and return False if one is another's."""
        tenant, owners = self._tenant.prefix, self.unowned.get_many(_OWNERS, proofs)
        free = {key: tenant for key in proofs if key not in owners}
        if free and set(owners.values()) <= {tenant}:
            self.unowned.add(scope, _OWNERS.records(free))
            self.unowned.reread(_OWNERS, *free)  # another request may have been faster
        return set(self.unowned.get_many(_OWNERS, proofs).values()) == {tenant}

    def _copies(self, older: Lineage, model_key: bytes) -> _Copies:
        """Yield all that decides the request's bytes, and nothing of another request that merely ended alike."""
        chain, sent, parent, source = older.chain, older.sent, older.parent, older.turn or older.inherited
        turns = {older.key: older.turn} if older.turn else {}
        if parent and (older.turn is None or older.turn.base == parent.key):
            turns[parent.key] = parent.turn
            yield from self._ways_to(parent.key, chain.keys.get(parent.end), [one.key for one in parent.evidence])
        yield records.TURNS, turns
        yield records.FORMS, {chain.keys[index]: form for index, form in sent.blocks.items()}
        if source:
            yield records.HEADS, {source.head: sent.head} if sent.head else {}
            note_keys = [*(note.earlier for note in sent.notes[1:]), source.note]
            yield records.NOTES, dict(zip(note_keys, sent.notes, strict=False))
        as_they_are: dict[Table[Any], list[bytes]] = {
            records.EPOCHS: [key for turn in turns.values() for key in turn.epochs],
            records.REFUSALS: [turn.conversation for turn in turns.values()],
            records.ANSWERED: [*turns, chain.tip, chain.keys.get(parent.end, b"") if parent else b""],
            records.RESUMPTIONS: [self._prompt.continues.encode()] if older.resumed else [],
            records.CONFIRMED: [model_key],
            CACHE_STATES: list(turns),
        }
        for table, keys in as_they_are.items():
            yield table, self.unowned.get_many(table, keys)

    def _ways_to(self, turn: bytes, tip: bytes | None, replies: list[bytes]) -> _Copies:
        """Yield the records by which a whole request finds the turn that ended at `tip`."""
        if tip:
            yield records.FIRST_TURNS, {tip: turn}
            yield records.REPLIES, dict.fromkeys(replies, turn)
            if self._tenant.get(records.FIRST_TURNS, tip) not in (None, turn):
                yield records.RIVALS, {tip: True}


def _holds_all_text(lineage: Lineage) -> bool:
    """Return whether the request holds all that the stored head was made of, and no note was added."""
    head = lineage.sent.head or Head()
    is_own = (head.tools.seen, head.system.seen) == (lineage.tools, lineage.system)
    return is_own and not (head.pack or lineage.sent.notes)
