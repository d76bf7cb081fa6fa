"""Converts a conversation that was begun under ledger version 1, when it next appears.

Version 1 left the calls' ids and the items of Responses' `shell` tool out of its chain keys. It kept no evidence for a
parent, stored tools with their credentials, and knew no tenants. The ledger does not hold the requests, so its keys
cannot be converted ahead of time. Instead, a request that finds no past of its own is looked up once more under the old
keys, and what it needs is copied under the current ones. The usual path then runs, and knows nothing of version 1.

A tenant gets the forms and epochs, which are made of text that its request holds. A head and notes may hold more, and
so take proof: an id that the provider made at random, and that no other tenant has shown first. Reply text is no proof
for a tenant, since version 1 did not note under which credential it was given.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from msgspec import Struct, structs

from pxcache_core.conversation import proof
from pxcache_core.conversation.context import Resources, confirmation_key
from pxcache_core.conversation.match import Match, Matcher, response_key
from pxcache_core.conversation.parents import Parent, ParentSearch
from pxcache_core.conversation.state import Conversation
from pxcache_core.costs.cache import CACHE_STATES
from pxcache_core.formats.parts import opaque, redacted, unmarked
from pxcache_core.formats.shell_calls import is_shell
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.jsonio import as_text, parse
from pxcache_core.steps.apply import chunk_digest
from pxcache_core.store import records
from pxcache_core.store.chain import Chain, digest, key_after, turn_key
from pxcache_core.store.records import Chunk, Epoch, Evidence, Form, Forms, Head, Note, Pointer, Resumption, Turn
from pxcache_core.store.table import Table
from pxcache_core.store.view import CachedLedger, LedgerView

_CLAIMS = Table(b"O", bytes, immutable=True)  # by the key of a proof: the prefix of the tenant who showed it first
_AS_IT_CAME = Form(reason="no step applies")


def may_apply(conversation: Conversation) -> bool:
    """Return whether version 1 may have seen more of a request's conversation than the current keys show."""
    match = conversation.match
    blocks = conversation.reading.prompt.blocks
    if match.resumed:
        return match.resumed.has_v1_keys or not (match.resumed.whole or match.resumed.length)
    if match.turn or not match.chain.keys or not blocks[-1].turn:
        return False
    parent = match.parent
    if parent is None:
        return not conversation.replaces  # or else this was asked of an earlier request
    if parent.turn.is_converted:  # it may have been converted for a fork, without the turns that follow it here
        return True
    ended = blocks[parent.end].turn
    is_plausible = ended >= blocks[-1].turn - 1 and (ended or parent.recognised)
    return not (parent.proven or is_plausible)


def convert(resources: Resources, view: LedgerView, conversation: Conversation) -> bool:
    """Copy what a request needs of a conversation under version 1 keys, and return whether there was anything.

    If the old records cannot be read, the fault is set on `view`: to begin afresh would lose their forms for good.
    """
    tenant = conversation.reading.request.tenant
    # An earlier release may have copied the old records to the tenant, under their old keys.
    for owner in dict.fromkeys([tenant, ""]):
        conversion = _Conversion(resources.ledger, view, owner, conversation)
        is_converted = conversion.of_delta() if conversation.match.resumed else conversion.of_whole_request()
        if conversion.old.fault:
            view.fault = conversion.old.fault
            view.blind = True
            return False
        if is_converted:
            return True
    return False


def _old_key_after(previous: bytes, block: Block) -> bytes:
    call = f"{block.call.name}\0{block.call.source}" if block.call else ""
    return sha256(previous + block.digest + call.encode()).digest()


class _TurnVersion(Struct):
    evidence: Any = None  # only version 1 left it out


class _OldSearch(ParentSearch):
    """The search for a parent under the old keys, by the rules under which its conversation began."""

    def weigh(self, key: bytes, turn: Turn, end: int, own: list[Evidence]) -> Parent:
        """Trust a turn that kept no evidence, since its conversation must go on byte for byte.

        Only a chat under another head needs more than its words.
        """
        version = self.view.decode_as(records.TURNS, key, _TurnVersion)
        has_results = any(block.kind is Kind.RESULT for block in self.blocks[: end + 1])
        was_replied_to = any(self.blocks[end].turn or piece.weight in (0, proof.PROOF) for piece in own)
        is_alike = turn.head_digest == self.head_digest or has_results or was_replied_to or proof.suffices(own)
        if not (version and version.evidence is None and is_alike):
            return super().weigh(key, turn, end, own)
        reply = self.evidence_in(self.blocks[end].turn + 1)
        evidence = tuple(structs.replace(piece, weight=proof.PROOF) for piece in reply)
        return Parent(key, turn, end, evidence, proven=True, recognised=True)


class _OldMatcher(Matcher):
    search_class = _OldSearch

    def head_digest(self) -> bytes:
        """Return the old key of the head, which covers the tools' credentials too."""
        tools = [as_text(unmarked(block.node)) for block in self.prompt.tools]
        return digest(*tools or self.match.tools, "", *self.match.system)

    def source_of_text(self) -> bytes:
        """Version 1 keyed a turn by its words alone."""
        version = self.view.decode_as(records.TURNS, self.match.key_with(b""), _TurnVersion)
        return b"" if version and version.evidence is None else super().source_of_text()


@dataclass
class _Conversion:
    """One request, looked up among the old records of `owner`, and the current records that it gets from them."""

    ledger: CachedLedger
    view: LedgerView
    owner: str
    conversation: Conversation

    def __post_init__(self) -> None:
        self.old = LedgerView(self.ledger, self.owner)
        self._request = self.conversation.reading.request
        self._prompt: Prompt = self.conversation.reading.prompt
        self._match = self.conversation.match
        self._needs_claim = self.owner != self._request.tenant
        self._keys: dict[bytes, bytes] = {}  # old chain key -> current one
        self._old_chain = Chain()
        self._added: dict[Table[Any], dict[bytes, Any]] = {}
        self._replaced: dict[bytes, Any] = {}

    def of_delta(self) -> bool:
        """Convert the response that a delta continues. Its chain goes on from the old tip, since the rest is unseen."""
        response = self._prompt.continues
        key = response_key(response, self._request.host, self._request.credential)
        found = self.old.get_many(records.RESUMPTIONS, [key, response.encode()])
        old = found.get(key) or found.get(response.encode())
        if old is None or not old.has_v1_keys:
            return False
        if self._needs_claim and not (proof.is_random(response) and old.scopes):
            return False
        scope = old.scopes[0][1] if old.scopes else key
        if self._needs_claim and not self._claim(scope, [digest(response)]):
            return False
        converted: Resumption = structs.replace(old, has_v1_keys=False, turn_key=b"")
        turn = self.old.get(records.TURNS, old.turn_key)
        if turn:
            new_key = digest("converted", old.turn_key)
            self._convert_turn(old.turn_key, new_key, turn, with_text=True)
            converted = structs.replace(converted, turn_key=new_key)
        self._replaced |= records.RESUMPTIONS.record(key, converted)
        return self._store(scope)

    def of_whole_request(self) -> bool:
        chain = self._match.chain
        first = next(
            (self._prompt.blocks[index] for index in chain.keys if not is_shell(self._prompt.blocks[index])), None
        )
        if first is None or self.old.get(records.FORMS, _old_key_after(b"", first)) is None:
            return False
        self._old_chain = self._chain_under_old_keys()
        self._keys = {key: chain.keys[index] for index, key in self._old_chain.keys.items()}
        asked = structs.replace(self._match.as_asked(), chain=self._old_chain, credential="")
        old, forms = _OldMatcher(self.old, self._prompt, asked).find()
        if not (self._knows_more(old, forms) and self._may_have(old, forms)):
            return False

        new_forms = {chain.keys[index]: self._form(form) for index, form in forms.blocks.items()}
        shell_results = [key for index, key in chain.keys.items() if index not in self._old_chain.keys]
        self._add(records.FORMS, new_forms | dict.fromkeys(shell_results, _AS_IT_CAME))
        if old.parent and (old.turn is None or old.turn.base == old.parent.key):
            self._convert_parent(old, old.parent)
        scope = chain.scope(chain.length)  # that of the opening, which lasts as long as any branch is used
        is_converted = self._store(scope)
        same_place = old.turn or old.sibling
        if same_place:
            # Its key depends on its parent, so the parent is stored first.
            own, _ = Matcher(LedgerView(self.ledger, self._request.tenant), self._prompt, self._match.as_asked()).find()
            key = own.key if old.turn else digest("converted", self._old_chain.tip, chain.tip)
            self._convert_turn(old.key, key, same_place, own.parent, with_text=old.turn is not None)
            self._add(records.FIRST_TURNS, {chain.tip: key})
            self._copy(records.ANSWERED, self._old_chain.tip, chain.tip)
            is_converted |= self._store(scope)
        return is_converted

    def _chain_under_old_keys(self) -> Chain:
        """Return the chain as version 1 made it, as far as that goes, and then as converted deltas carried it on."""
        blocks = [self._prompt.blocks[index] for index in self._match.chain.keys]
        keys = {}
        tip = b""
        for block in blocks:
            if not is_shell(block):
                tip = keys[block.index] = _old_key_after(tip, block)
        recorded = self.old.get_many(records.FORMS, keys.values())
        last = max(index for index, key in keys.items() if key in recorded)
        carried_on = {index: key for index, key in keys.items() if index <= last}
        tip = keys[last]
        for block in blocks:
            if block.index > last:
                tip = carried_on[block.index] = key_after(tip, block)
        following = [key for index, key in carried_on.items() if index > last]
        if self.view.get_many(records.FORMS, following):
            # Those deltas were stored for the tenant, so the old records are looked up through the tenant's too.
            self.old = _Overlaid(self.ledger, self.owner, self.view)
            keys = carried_on
        return Chain().extended(blocks, keys)

    def _knows_more(self, old: Match, forms: Forms) -> bool:
        """Return whether the old keys reach further into the request than the current ones, or prove its parent."""
        blocks = self._prompt.blocks
        reached_now = max(self.conversation.forms.blocks, default=-1)
        reached_then = max(forms.blocks, default=-1)
        if reached_then >= reached_now and old.parent and old.parent.proven:
            return True
        # Shell items had no keys, so a conversation of nothing else left a record only of its opening.
        has_shell_items = len(self._old_chain.keys) < len(self._match.chain.keys)
        return reached_then > reached_now and bool(blocks[reached_then].turn or has_shell_items)

    def _may_have(self, old: Match, forms: Forms) -> bool:
        """Return whether the request's tenant may have the head and the notes that the old records would give it."""
        if not self._needs_claim:
            return True
        source = old.turn or old.inherited
        if source is None:
            return False
        if any((turn.head, turn.note) == (source.head, source.note) for turn in self._proven_turns()):
            return True
        head = _redacted(forms.head or Head())
        is_own_head = (head.tools.seen, head.system.seen) == (old.tools, old.system)
        return is_own_head and not (head.pack or forms.notes)

    def _proven_turns(self) -> Iterable[Turn]:
        """Return the turns whose replies' random ids the request holds, unless another tenant has shown one first."""
        blocks = self._prompt.blocks
        ids = []
        for turn in range(1, blocks[-1].turn + 1):
            pieces = proof.in_turn(blocks, self._old_chain, "", turn)
            # Only the key of a reply's text depends on the credential.
            other_keys = {piece.key for piece in proof.in_turn(blocks, self._old_chain, "other", turn)}
            ids += [piece.key for piece in pieces if piece.weight and piece.key in other_keys]
        receivers = {key: turn for key, turn in self.old.get_many(records.REPLIES, ids).items() if turn}
        if not (receivers and self._claim(self._old_chain.scope(self._old_chain.length), list(receivers))):
            return []
        return self.old.get_many(records.TURNS, receivers.values()).values()

    def _claim(self, scope: bytes, proofs: list[bytes]) -> bool:
        """Make these proofs the tenant's, and return False if one is another's."""
        tenant = self.view.prefix
        owners = self.old.get_many(_CLAIMS, proofs)
        free = {key: tenant for key in proofs if key not in owners}
        if free and set(owners.values()) <= {tenant}:
            self.old.add(scope, _CLAIMS.records(free))
            self.old.reread(_CLAIMS, *free)  # another request may have been faster
        return set(self.old.get_many(_CLAIMS, proofs).values()) == {tenant}

    def _convert_parent(self, old: Match, parent: Parent) -> None:
        """Convert the parent, with the records by which the usual search finds it and proves it."""
        tip = self._match.chain.keys[parent.end]
        head_digest = self._head_digest(old, parent.turn)
        key = turn_key(tip, head_digest, parent.turn.bound, digest("converted", parent.key))
        evidence = self._evidence(parent.evidence) if parent.proven else ()
        stored = self.view.get(records.TURNS, key)
        turn = self._convert_turn(parent.key, key, parent.turn, with_text=old.inherited is not None)
        # Each fork from this parent brings the evidence of its own reply.
        evidence = tuple(dict.fromkeys([*evidence, *(stored.evidence if stored else ())]))
        if stored is None or stored.evidence != evidence:
            self._added[records.TURNS].pop(key)
            self._replaced |= records.TURNS.record(
                key, structs.replace(turn, head_digest=head_digest, evidence=evidence)
            )
        self._add(records.FIRST_TURNS, {tip: key})
        self._add(records.REPLIES, {piece.key: key for piece in evidence})
        self._copy(records.ANSWERED, self._old_chain.keys[parent.end], tip)
        if self.view.get(records.FIRST_TURNS, tip) not in (None, key):
            self._add(records.RIVALS, {tip: True})

    def _head_digest(self, old: Match, turn: Turn) -> bytes:
        return self._match.head_digest if turn.head_digest == old.head_digest else turn.head_digest

    def _convert_turn(
        self, old_key: bytes, key: bytes, turn: Turn, parent: Parent | None = None, *, with_text: bool
    ) -> Turn:
        """Convert a turn and its epochs. Its head and notes come along only `with_text`."""
        forms = Matcher(self.old, self._prompt, self._match.as_asked()).with_inherited({}, turn if with_text else None)
        head_key = b""
        if forms.head:
            # Version 1 repaired any changed date or id, and the lines for which it did must go on so.
            places = tuple(sorted(turn.told))
            head_key = digest("converted", turn.head, *places)
            self._add(records.HEADS, {head_key: structs.replace(_redacted(forms.head), loose_places=places)})
        note_key = b""
        for note in forms.notes:
            converted_note = Note(self._key(note.after), note.text, note_key)
            note_key = digest("converted", note_key, converted_note.after, note.text)
            self._add(records.NOTES, {note_key: converted_note})
        epochs = self.old.get_many(records.EPOCHS, turn.epochs)
        self._add(records.EPOCHS, {self._key(tip): self._epoch(epoch) for tip, epoch in epochs.items()})
        converted = structs.replace(
            turn,
            head=head_key,
            note=note_key,
            epochs=tuple(map(self._key, epochs)),
            base=parent.key if parent else b"",
            first_changed=self._keys.get(turn.first_changed, b""),
            evidence=parent.evidence if parent else (),
            plain=tuple((self._place(start), self._place(end)) for start, end in turn.plain),
            is_converted=True,
        )
        self._add(records.TURNS, {key: converted})
        self._copy(records.ANSWERED, old_key, key)
        self._copy(CACHE_STATES, old_key, key)
        for table in (records.REFUSALS, records.OWNERS):
            self._copy(table, turn.conversation, turn.conversation)
        model_key = confirmation_key(self._request.host, self.conversation.context.model)
        self._copy(records.CONFIRMED, model_key, model_key)
        return converted

    def _evidence(self, old: Sequence[Evidence]) -> tuple[Evidence, ...]:
        """Return pieces of evidence under their current keys, with the weights that they had."""
        blocks = self._prompt.blocks
        keys: dict[bytes, bytes] = {}
        for turn in {piece.turn for piece in old}:
            then = proof.in_turn(blocks, self._old_chain, "", turn)
            now = proof.in_turn(blocks, self._match.chain, self._request.credential, turn)
            keys |= {old_piece.key: piece.key for old_piece, piece in zip(then, now, strict=True)}
        return tuple(structs.replace(piece, key=keys[piece.key]) for piece in old if piece.key in keys)

    def _key(self, old: bytes) -> bytes:
        return self._keys.get(old, old)

    def _place(self, old: int) -> int:
        """Return the current place in the chain for a place in the old one, which lacks the shell items."""
        old_indexes = list(self._old_chain.keys)
        if not 0 < old <= len(old_indexes):
            return old
        return list(self._match.chain.keys).index(old_indexes[old - 1]) + 1

    def _form(self, form: Form) -> Form:
        pointers = [Pointer(self._key(one.target), one.in_call, one.on_pages) for one in form.pointers]
        return structs.replace(form, pointers=tuple(pointers))

    def _epoch(self, epoch: Epoch) -> Epoch:
        return structs.replace(
            epoch,
            forms={self._key(key): self._form(form) for key, form in epoch.forms.items()},
            inputs={self._key(key): arguments for key, arguments in epoch.inputs.items()},
            chunks=tuple(map(self._chunk, epoch.chunks)),
            thinking_before=self._key(epoch.thinking_before),
        )

    def _chunk(self, chunk: Chunk) -> Chunk:
        """Convert collapsed turns. If they hold shell items, their digest is that of another reading of those."""
        after = self._old_chain.index_of(chunk.after)
        last = self._old_chain.index_of(chunk.last)
        content = chunk.digest
        if after is not None and last is not None:
            blocks = self._prompt.blocks[after + 1 : last + 1]
            if chunk_digest(_with_opaque_shell_items(blocks)) == chunk.digest:
                content = chunk_digest(blocks)
        return structs.replace(chunk, after=self._key(chunk.after), last=self._key(chunk.last), digest=content)

    def _add(self, table: Table[Any], values: dict[bytes, Any]) -> None:
        self._added.setdefault(table, {}).update(values)

    def _copy(self, table: Table[Any], old_key: bytes, key: bytes) -> None:
        value = self.old.get(table, old_key)
        if value is not None:
            self._add(table, {key: value})

    def _store(self, scope: bytes) -> bool:
        """Store the converted records that the ledger lacks, and return whether there were any."""
        for table, values in self._added.items():
            self.view.expect(table, *values)
        missing = dict(self._replaced)
        for table, values in self._added.items():
            missing |= table.records({key: value for key, value in values.items() if self.view.get(table, key) is None})
        self._added = {}
        self._replaced = {}
        if not missing or self.old.fault or self.view.blind:
            return False
        if not self.view.put(scope, missing):
            self.view.queue_write(scope, missing)
        return True


class _Overlaid(LedgerView):
    """An owner's old records, behind those that a tenant has stored since."""

    def __init__(self, ledger: CachedLedger, owner: str, front: LedgerView) -> None:
        super().__init__(ledger, owner)
        self._front = front

    def get(self, table: Table[Any], key: bytes) -> Any:
        value = self._front.get(table, key)
        return super().get(table, key) if value is None else value


def _redacted(head: Head) -> Head:
    """Return a head without the credentials that version 1 stored with its tools."""

    def cleaned(tools: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(as_text(redacted(parse(tool.encode()).value)) for tool in tools)

    tools = structs.replace(head.tools, seen=cleaned(head.tools.seen), stubs=cleaned(head.tools.stubs))
    return structs.replace(head, tools=tools)


def _with_opaque_shell_items(blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks as version 1 read them, with one opaque block for each shell item."""
    read: list[Block] = []
    for block in blocks:
        if not is_shell(block):
            read.append(block)
        elif not (read and read[-1].message == block.message):
            read.append(opaque(block.node, block.role, block.message, block.node["type"]).seal())
    return read
