"""A request's place in the ledger: the forms already sent, and the earlier request that it inherits from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import structs

from pxcache_core.formats.base import unmarked
from pxcache_core.formats.linking import link
from pxcache_core.formats.redaction import redacted
from pxcache_core.formats.shell_calls import as_opaque
from pxcache_core.prompt.blocks import Kind, Prompt
from pxcache_core.prompt.jsonio import as_text, parse
from pxcache_core.store import proof, records
from pxcache_core.store.chain import Chain, digest, turn_key
from pxcache_core.store.parents import Parent, ParentSearch
from pxcache_core.store.records import Form, Forms, Head, Note, Resumption, Turn
from pxcache_core.store.session import Session, Table

_OUTER_HEADS = 3  # the heads of so many first and last turns are read ahead; a head may be large
_OFF = "switched off"


@dataclass
class Lineage:
    """The fields up to `is_off` come from the request. `find_lineage` fills in the rest, apart from `owner`."""

    chain: Chain
    resumed: Resumption | None  # set for a delta: a request that holds only what follows a stored response
    tools: tuple[str, ...]
    system: tuple[str, ...]
    binds: bool  # the request is for a model that binds thinking
    credential: str
    run: bytes = b""  # tells an opening from the same one in an earlier run of the task
    is_off: bool = False  # the client has switched off the stored forms of the request's blocks
    head_digest: bytes = b""
    key: bytes = b""  # of its turn
    turn: Turn | None = None  # this same request, sent before
    parent: Parent | None = None
    sibling: Turn | None = None  # the first request that ended here, if it was another
    branches_off: bool = False  # it leaves an earlier request at a place where none ended
    epoch_keys: tuple[bytes, ...] = ()
    sent: Forms = field(default_factory=Forms)
    owner: bytes = b""  # the `Request.caller` whose conversation it is, if the inherited turn is not screened

    @property
    def borrows(self) -> bool:
        """Whether the parent's head or notes may hold text that this request does not."""
        return bool(self.parent and (self.parent.turn.borrows or self.parent.turn.head_digest != self.head_digest))

    @property
    def inherited(self) -> Turn | None:
        """The parent's turn, if the request may take over its head and notes."""
        if self.starts_afresh:
            return None
        return self.parent.turn if self.parent and (self.parent.proven or not self.borrows) else None

    @property
    def is_bound(self) -> bool:
        """Whether any request of the conversation has gone to a model that signs thinking against its prefix."""
        return self.binds or bool(self.parent and self.parent.turn.bound) or bool(self.turn and self.turn.bound)

    @property
    def starts_afresh(self) -> bool:
        """Whether the whole conversation goes as the client sent it, with no earlier head, note or epoch."""
        return self.is_off and self.resumed is None

    @property
    def plain(self) -> tuple[tuple[int, int], ...]:
        """The ranges of places in the chain where blocks go as they came, although other forms are stored for them."""
        if self.turn:
            return self.turn.plain
        earlier = self.inherited.plain if self.inherited else ()
        if not self.is_off:
            return earlier
        return (*earlier, (self.chain.length - len(self.chain.keys), self.chain.length))

    @property
    def own_scope(self) -> bytes:
        """The scope for records that concern this request and its descendants alone.

        Any number of first requests may end at one chain key, each under another head. In the chain's scope, a single
        conversation that goes on from there would keep them all from being pruned.
        """
        return self.key if self.sibling and not self.parent else self.chain.scope()

    def unanswered(self, session: Session) -> Turn | None:
        """Return the request whose new forms this one repeats without the provider having taken them yet."""
        if self.sibling:
            return None if session.get(records.ANSWERED, self.chain.tip) else self.sibling
        return self.parent.turn if self.parent and not self.parent.answered else None


class Known(NamedTuple):
    """An earlier request's turn and forms, from memory. Its blocks before `shared` are this request's too."""

    key: bytes
    turn: Turn
    forms: Forms
    first_changed: Form | None  # under `Turn.first_changed`; any retraction replaces it
    shared: int
    head: tuple[tuple[str, ...], tuple[str, ...]]  # its client's tools and system prompt

    def is_current(self, session: Session) -> bool:
        """Return whether the ledger still says the same, which it does not after another process's retraction."""
        form = session.get(records.FORMS, self.turn.first_changed) if self.turn.first_changed else None
        return session.get(records.TURNS, self.key) == self.turn and form == self.first_changed


def response_key(response: str, host: str, credential: str) -> bytes:
    """Return the key of a stored response. An id that is not random names one only on its host and account."""
    return digest(response) if proof.is_random(response) else digest(response, host, credential)


def link_delta(session: Session, prompt: Prompt, host: str, credential: str) -> tuple[Chain, Resumption | None]:
    """Link a delta's blocks, and chain them from where the response that it continues ended."""
    key, legacy_key = response_key(prompt.continues, host, credential), prompt.continues.encode()
    if (held := session.peek(records.RESUMPTIONS, key)) and (turn := session.peek(records.TURNS, held.turn_key)):
        session.expect(records.TURNS, held.turn_key)
        session.expect(records.HEADS, turn.head)
    found = session.get_many(records.RESUMPTIONS, [key, legacy_key])
    resumed = found.get(key) or found.get(legacy_key) or Resumption(tip=key, whole=False, is_legacy=False)
    if not resumed.tip:  # it continues a warm-up, which held no conversation
        link(prompt.blocks)
        return Chain().extended(prompt.blocks), None
    if resumed.is_legacy:
        prompt.blocks = as_opaque(prompt.blocks)
    for block in prompt.blocks:
        block.static &= block.message is None
    link(prompt.blocks, resumed.calls, resumed.said, resumed.turn, pending=resumed.pending)
    return Chain({}, resumed.tip, resumed.length, resumed.scopes, resumed.is_legacy).extended(prompt.blocks), resumed


def find_lineage(
    session: Session,
    prompt: Prompt,
    asked: Lineage,
    known: Known | None,
    *,
    undo: bool,
    of_parent: Sequence[Table[Any]] = (),
) -> Lineage:
    """Return `asked` with what the ledger knows. With `undo`, as it stood when the provider last answered.

    The parent's records in the tables `of_parent` are read along with its turn.
    """
    found = _found(session, prompt, replace(asked), known, undo, of_parent)
    if asked.chain.is_legacy or asked.resumed or not may_be_legacy(prompt, found):
        return found
    older = as_legacy(prompt)
    legacy = _found(session, older, replace(asked, chain=Chain(is_legacy=True).extended(older.blocks)), None, undo)
    new, old = (max(one.sent.blocks, default=-1) for one in (found, legacy))
    new = len(as_opaque(prompt.blocks[: new + 1])) - 1  # as the older reading numbers the blocks
    is_proven = legacy.parent is not None and legacy.parent.proven
    # Shell items had no keys, so a conversation of nothing else left a record only of its opening.
    is_further = old > new and (older.blocks[old].turn or older is not prompt)
    return legacy if is_further or (old >= new and is_proven) else found


def as_legacy(prompt: Prompt) -> Prompt:
    """Return the prompt as ledger version 1 read it, which is the prompt itself unless it holds shell items."""
    blocks = as_opaque(prompt.blocks)
    return prompt if blocks is prompt.blocks else structs.replace(prompt, blocks=blocks)


def may_be_legacy(prompt: Prompt, found: Lineage) -> bool:
    """Return whether a request may belong to a conversation begun under ledger version 1, which has other keys."""
    parent, newest = found.parent, prompt.blocks[-1].turn
    if found.turn or not newest or (parent and parent.proven):
        return False
    ended = prompt.blocks[parent.end].turn if parent else -1
    return not (parent and ended >= newest - 1 and (ended or parent.recognised))


def _found(
    session: Session,
    prompt: Prompt,
    lineage: Lineage,
    known: Known | None,
    undo: bool,
    of_parent: Sequence[Table[Any]] = (),
) -> Lineage:
    chain = lineage.chain
    if lineage.resumed:
        _resume(session, lineage, lineage.resumed)
    lineage.head_digest = _head_digest(prompt, lineage, known)
    search = ParentSearch(session, prompt.blocks, chain, lineage.credential, lineage.head_digest, lineage.binds)
    if not lineage.resumed:  # a delta names its parent, and may hold no block at all
        search.expect_usual()
    if parent := lineage.parent:  # of a delta
        _expect_inheritance(session, lineage, parent.key, of_parent)
        session.expect(records.NOTES, parent.turn.note)
        session.expect(records.REFUSALS, parent.turn.conversation)
    session.expect(records.FIRST_TURNS, chain.tip)
    session.expect(records.TURNS, *(_key(lineage, source) for source in (lineage.run, known.key if known else b"")))
    forms, known = _forms(session, chain, known)
    if not lineage.resumed and prompt.blocks[-1].turn:
        if _expect_unseen_turns(session, lineage, known, of_parent):
            search.expect_evidence()
        parent = lineage.parent = search.find(forms)
        if parent:
            _take_epochs(prompt, lineage, parent.turn, proven=parent.proven)
        if (last := next(search.recorded(forms), None)) is not None and prompt.blocks[last].turn:
            lineage.branches_off = parent is None or parent.end != last
    _find_turn(session, lineage)
    if lineage.sibling and not (lineage.turn or lineage.resumed) and (paused := search.find_paused()):
        lineage.parent = paused
        lineage.epoch_keys = paused.turn.epochs
        _find_turn(session, lineage)
    if undo and lineage.turn:
        forms = _undo(session, prompt, lineage, lineage.turn, forms)
    elif (holder := lineage.turn or lineage.sibling) and holder.plain == lineage.plain:
        _take_epochs(prompt, lineage, holder)
    if lineage.starts_afresh:
        lineage.epoch_keys = ()
    if known and known.turn.plain != lineage.plain:
        forms, known = _forms(session, chain, None)
    _switch_off(forms, lineage)
    lineage.sent = _inherited_forms(session, lineage, forms, known)
    return lineage


def _switch_off(forms: dict[int, Form], lineage: Lineage) -> None:
    """Replace the forms in the lineage's plain ranges. A pointer that was made for such a form no longer fits."""
    if not (ranges := lineage.plain):
        return
    chain = lineage.chain
    for place, index in enumerate(chain.keys, chain.length - len(chain.keys)):
        if index in forms and forms[index].steps and any(start <= place < end for start, end in ranges):
            forms[index] = Form(reason=_OFF, forgotten=True)


def _head_digest(prompt: Prompt, lineage: Lineage, known: Known | None) -> bytes:
    """Return the key of the client's tools and system prompt. They are long, and seldom differ from the last ones."""
    if lineage.chain.is_legacy:  # its key covers the tools' credentials too
        tools = [as_text(unmarked(block.node)) for block in prompt.tools]
        return digest(*tools or lineage.tools, "", *lineage.system)
    if known and known.shared and known.head == (lineage.tools, lineage.system):
        return known.turn.head_digest
    return digest(*lineage.tools, "", *lineage.system)


def _unshared(chain: Chain, known: Known | None) -> list[int]:
    """Return the indices of the chain's blocks that come after those shared with `known`."""
    return list(takewhile(lambda index: known is None or index >= known.shared, reversed(chain.keys)))[::-1]


def _expect_unseen_turns(
    session: Session, lineage: Lineage, known: Known | None, of_parent: Sequence[Table[Any]]
) -> bool:
    """Queue all that the request may inherit from turns after `known`, and return whether there are any.

    These are the turns that other proxies served. Following their references one by one would take a round trip each.
    """
    keys = [lineage.chain.keys[index] for index in _unshared(lineage.chain, known)[:-1]]
    ended = session.get_many(records.FIRST_TURNS, keys)
    turns = [ended[key] for key in keys if key in ended]
    if known and known.key in turns:
        turns = turns[turns.index(known.key) + 1 :]
    if not turns:
        return False
    _expect_inheritance(session, lineage, turns[-1], of_parent)
    session.expect(records.HEADS, *turns[:_OUTER_HEADS], *turns[-_OUTER_HEADS:])
    session.expect(records.NOTES, *turns)
    session.expect(records.EPOCHS, *ended)
    session.expect(records.REFUSALS, turns[0])
    return True


def _expect_inheritance(session: Session, lineage: Lineage, parent: bytes, tables: Sequence[Table[Any]]) -> None:
    """Queue a likely parent's records, and the turn that the request has if it inherits text from that parent."""
    session.expect(records.TURNS, parent, _key(lineage, parent))
    for table in tables:
        session.expect(table, parent)


def _forms(session: Session, chain: Chain, known: Known | None) -> tuple[dict[int, Form], Known | None]:
    """Return the stored form of each block, and `known` if it is still current. Only what that lacks is read."""
    forms: dict[int, Form] = {}
    wanted = _unshared(chain, known)
    session.expect(records.FIRST_TURNS, *(chain.keys[index] for index in wanted))
    if known:
        session.expect(records.FORMS, known.turn.first_changed, *(chain.keys[index] for index in wanted))
        session.expect(records.TURNS, known.key)
        if not known.is_current(session):
            return _forms(session, chain, None)
        forms = dict(known.forms.blocks) if known.shared else {}
        for index in range(known.shared, max(forms, default=0) + 1):
            forms.pop(index, None)
    stored = session.get_many(records.FORMS, (chain.keys[index] for index in wanted))
    forms.update((index, stored[key]) for index in wanted if (key := chain.keys[index]) in stored)
    return forms, known


def _key(lineage: Lineage, source: bytes) -> bytes:
    source = digest(source, _OFF) if lineage.is_off else source
    return turn_key(lineage.chain.tip, lineage.head_digest, lineage.binds, source)


def _find_turn(session: Session, lineage: Lineage) -> None:
    """Settle the request's key. One that inherits text differs from one with the same words that does not."""
    legacy = session.get(records.TURNS, _key(lineage, b"")) if lineage.chain.is_legacy else None
    inherits = lineage.parent.key if lineage.parent and lineage.parent.proven and lineage.borrows else lineage.run
    lineage.key = _key(lineage, b"" if legacy and legacy.evidence is None else inherits)
    lineage.turn = session.get(records.TURNS, lineage.key)
    first = session.get(records.FIRST_TURNS, lineage.chain.tip)
    lineage.sibling = session.get(records.TURNS, first) if first and first != lineage.key else None


def _inherited_forms(session: Session, lineage: Lineage, forms: dict[int, Form], known: Known | None) -> Forms:
    source, keys = lineage.turn or lineage.inherited, lineage.epoch_keys
    if source and known and (source.head, source.note, keys) == (known.turn.head, known.turn.note, known.turn.epochs):
        return structs.replace(known.forms, blocks=forms)
    epochs = session.get_many(records.EPOCHS, keys)
    head: Head | None = None
    notes: tuple[Note, ...] = ()
    if source:
        head = known.forms.head if known and source.head == known.turn.head else _head(session, lineage, source.head)
        notes = _notes(session, source.note, known)
    return Forms(forms, head, notes, tuple(epochs[key] for key in keys if key in epochs))


def _notes(session: Session, key: bytes, known: Known | None) -> tuple[Note, ...]:
    """Return the notes up to the one under `key`, oldest first."""
    notes: list[Note] = []
    while key:
        if known and key == known.turn.note:
            return (*known.forms.notes, *reversed(notes))
        if (note := session.get(records.NOTES, key)) is None:
            break
        notes.append(note)
        key = note.earlier
    return tuple(reversed(notes))


def _head(session: Session, lineage: Lineage, key: bytes) -> Head | None:
    """Return a stored head. Ledger version 1 stored tools with their credentials, which are taken out."""
    head = session.get(records.HEADS, key)
    if head is None or not lineage.chain.is_legacy:
        return head
    seen, stubs = (
        tuple(as_text(redacted(parse(tool.encode()).value)) for tool in tools)
        for tools in (head.tools.seen, head.tools.stubs)
    )
    return structs.replace(head, tools=structs.replace(head.tools, seen=seen, stubs=stubs))


def _undo(session: Session, prompt: Prompt, lineage: Lineage, turn: Turn, forms: dict[int, Form]) -> dict[int, Form]:
    """Go back to the last turn that was answered, and return the forms that stay."""
    lineage.turn = None
    if session.get(records.ANSWERED, lineage.chain.tip):  # a rival got through, and may be built upon
        _take_epochs(prompt, lineage, turn)
        return forms
    parent, base = lineage.parent, session.get(records.TURNS, turn.base)
    lineage.parent = parent._replace(key=turn.base, turn=base, answered=True) if parent and base else None
    lineage.epoch_keys = base.epochs if base else ()
    return dict(takewhile(lambda item: lineage.chain.keys[item[0]] != turn.first_changed, forms.items()))


def _take_epochs(prompt: Prompt, lineage: Lineage, holder: Turn, *, proven: bool = False) -> None:
    """Adopt a turn's epochs, unless they were planned without this request's bound thinking in mind."""
    if proven or holder.bound or not (lineage.is_bound and any(b.kind is Kind.THINKING for b in prompt.blocks)):
        lineage.epoch_keys = holder.epochs


def _resume(session: Session, lineage: Lineage, resumed: Resumption) -> None:
    """Adopt a delta's parent, and fill in the head that was sent as items, which a full resend would hold."""
    if turn := session.get(records.TURNS, resumed.turn_key):
        lineage.parent = Parent(resumed.turn_key, turn, evidence=resumed.evidence, proven=True)
        lineage.epoch_keys = turn.epochs
        if head := _head(session, lineage, turn.head):
            lineage.tools = lineage.tools or head.tools.seen
            lineage.system += head.system.seen[len(lineage.system) :]
