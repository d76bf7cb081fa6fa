"""Finds a request's place in the ledger: the forms already sent, and the earlier request that it inherits from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from pxcache_core.ledger import records
from pxcache_core.ledger.chain import Chain, digest
from pxcache_core.ledger.records import Epoch, Form, Head, Note, Resumption, Turn
from pxcache_core.ledger.session import Session
from pxcache_core.prompt import Block, Kind, Prompt
from pxcache_core.wire.linking import link

_LIKELY_PARENTS = 16
_MOST_REPLY_PIECES = 3


@dataclass
class Forms:
    """Everything that decides how a prompt goes on the wire."""

    blocks: dict[int, Form] = field(default_factory=dict)  # by block index
    head: Head | None = None
    notes: list[Note] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)


@dataclass
class Thread:
    chain: Chain
    resumed: Resumption | None  # set for a delta: a request that holds only what follows a stored response
    tools: tuple[str, ...]
    system: tuple[str, ...]
    head_digest: bytes = b""
    turn: Turn | None = None  # this same request, sent before
    parent: Turn | None = None
    parent_key: bytes = b""
    sibling: Turn | None = None  # the first request that ended here, if it had another head
    epoch_keys: tuple[bytes, ...] = ()
    sent: Forms = field(default_factory=Forms)

    @property
    def key(self) -> bytes:
        return turn_key(self.chain.tip, self.head_digest)


def turn_key(tip: bytes, head_digest: bytes) -> bytes:
    return digest(tip, head_digest)


def reply_keys(tip: bytes, idents: Iterable[str], text: str) -> list[bytes]:
    """By these a reply is recognised in a later request."""
    pieces = [piece for piece in (*idents, text.strip()) if piece]
    return [digest(tip, piece) for piece in pieces[:_MOST_REPLY_PIECES]]


def open_thread(session: Session, prompt: Prompt) -> Thread:
    """Link the prompt's blocks and chain them, from where a stored response ended if the prompt continues one."""
    resumed = None
    if prompt.continues:
        unknown = Resumption(tip=digest(prompt.continues), whole=False)
        resumed = session.get(records.RESUMPTIONS, prompt.continues.encode()) or unknown
    if resumed is None or not resumed.tip:  # or it continues a warm-up, which held no conversation
        link(prompt.blocks)
        return Thread(Chain.of(prompt.blocks), None, *_head_texts(prompt))
    for block in prompt.blocks:
        block.static &= block.message is None
    link(prompt.blocks, resumed.calls, resumed.said, resumed.turn)
    chain = Chain.of(prompt.blocks, resumed.tip, resumed.length, resumed.scopes)
    return Thread(chain, resumed, *_head_texts(prompt))


def recall(session: Session, prompt: Prompt, thread: Thread, *, forget_turn: bool = False) -> Thread:
    """The thread with what the ledger knows. With `forget_turn`, as if this very request had not been sent."""
    thread = Thread(thread.chain, thread.resumed, thread.tools, thread.system)
    chain = thread.chain
    stored = session.get_many(records.FORMS, chain.keys.values())
    if thread.resumed:
        _resume(session, thread, thread.resumed.turn_key)
    thread.head_digest = digest(*thread.tools, "", *thread.system)
    if not thread.resumed and prompt.blocks[-1].turn:
        _find_parent(session, prompt, thread, [index for index, key in chain.keys.items() if key in stored])
    thread.turn = session.get(records.TURNS, thread.key)
    first = session.get(records.FIRST_TURNS, chain.tip)
    thread.sibling = session.get(records.TURNS, first) if first and first != thread.key else None
    if forget_turn and thread.turn:
        forgotten, thread.turn = thread.turn.changed, None
        stored = {key: form for key, form in stored.items() if key not in forgotten}
    source = thread.turn or thread.parent
    if holder := thread.turn or thread.sibling:
        thread.epoch_keys = holder.epochs
    epochs = session.get_many(records.EPOCHS, thread.epoch_keys)
    thread.sent = Forms(
        {index: stored[key] for index, key in chain.keys.items() if key in stored},
        session.get(records.HEADS, source.head) if source else None,
        _notes(session, source.note) if source else [],
        [epochs[key] for key in thread.epoch_keys if key in epochs],
    )
    return thread


def _head_texts(prompt: Prompt) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return tuple(block.text for block in prompt.tools), tuple(block.text for block in prompt.system)


def _adopt(session: Session, thread: Thread, key: bytes | None) -> None:
    if key and (parent := session.get(records.TURNS, key)):
        thread.parent, thread.parent_key, thread.epoch_keys = parent, key, parent.epochs


def _resume(session: Session, thread: Thread, parent_key: bytes) -> None:
    """A delta leaves out the head that was sent as items, which a full resend would hold."""
    _adopt(session, thread, parent_key)
    if thread.parent and (head := session.get(records.HEADS, thread.parent.head)):
        thread.tools = thread.tools or head.tools.seen
        thread.system += head.system.seen[len(thread.system) :]


def _find_parent(session: Session, prompt: Prompt, thread: Thread, recorded: list[int]) -> None:
    """The longest earlier request that this one extends."""
    keys = thread.chain.keys
    newest_first = [index for index in reversed(recorded) if keys[index] != thread.chain.tip]
    for batch in (newest_first[:1], newest_first[1:_LIKELY_PARENTS], newest_first[_LIKELY_PARENTS:]):
        firsts = session.get_many(records.FIRST_TURNS, (keys[index] for index in batch))
        if (index := next((index for index in batch if keys[index] in firsts), None)) is None:
            continue
        tip = keys[index]
        _adopt(session, thread, firsts[tip])
        if firsts[tip] != turn_key(tip, thread.head_digest) and session.get(records.RIVALS, tip):
            thread.parent, thread.parent_key = None, b""  # the epochs stay: they belong to the chain
            _adopt(session, thread, turn_key(tip, thread.head_digest))
            if not thread.parent:
                _adopt(session, thread, _turn_answered(session, tip, prompt.blocks, index))
        return


def _turn_answered(session: Session, tip: bytes, blocks: list[Block], index: int) -> bytes | None:
    """Of the requests that ended at `index`, the one whose reply comes next."""
    turn = blocks[index].turn + 1
    reply = [b for b in takewhile(lambda b: b.turn <= turn, blocks[index + 1 :]) if b.role == "assistant"]
    text = "".join(block.text for block in reply if block.kind is Kind.REPLY)
    pieces = [key for piece in (*(block.ident for block in reply), text) for key in reply_keys(tip, (), piece)]
    turns = set(session.get_many(records.REPLIES, pieces).values()) - {b""}
    return turns.pop() if len(turns) == 1 else None


def _notes(session: Session, key: bytes) -> list[Note]:
    notes = []
    while key and (note := session.get(records.NOTES, key)):
        notes.append(note)
        key = note.earlier
    return notes[::-1]
