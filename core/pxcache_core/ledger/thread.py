"""Finds a request's place in the ledger: the forms already sent, and the earlier request that it inherits from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from pxcache_core.ledger import records
from pxcache_core.ledger.chain import Chain, digest
from pxcache_core.ledger.records import Epoch, Form, Head, Note, Resumption, Turn
from pxcache_core.ledger.session import Session
from pxcache_core.prompt import Block, Kind, Prompt
from pxcache_core.settings import Step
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
    binds: bool  # the request is for a model that binds thinking
    head_digest: bytes = b""
    turn: Turn | None = None  # this same request, sent before
    parent: Turn | None = None
    parent_key: bytes = b""
    parent_answered: bool = True
    sibling: Turn | None = None  # the first request that ended here, if it was another
    branches_off: bool = False  # it leaves an earlier request at a place where none ended
    epoch_keys: tuple[bytes, ...] = ()
    sent: Forms = field(default_factory=Forms)

    @property
    def key(self) -> bytes:
        return turn_key(self.chain.tip, self.head_digest, self.binds)

    @property
    def is_bound(self) -> bool:
        """Whether any request of the conversation has gone to a model that signs thinking against its prefix."""
        return self.binds or any(turn.bound for turn in (self.parent, self.turn) if turn)

    @property
    def avoided(self) -> frozenset[Step]:
        """A refusal was not the steps' doing, unless the request got through without them."""
        if self.turn:
            return self.turn.avoided | self.turn.retracted
        if self.parent and self.parent_answered:
            return self.parent.avoided | self.parent.retracted
        return self.parent.avoided if self.parent else frozenset()


def turn_key(tip: bytes, head_digest: bytes, binds: bool) -> bytes:
    """The same words for a model that binds thinking are another turn, which may not change in the same ways."""
    return digest(tip, head_digest, "bound" if binds else "")


def reply_keys(tip: bytes, idents: Iterable[str], text: str) -> list[bytes]:
    """By these a reply is recognised in a later request."""
    pieces = [piece for piece in (*idents, text.strip()) if piece]
    return [digest(tip, piece) for piece in pieces[:_MOST_REPLY_PIECES]]


def open_thread(session: Session, prompt: Prompt, chain: Chain | None, binds: bool) -> Thread:
    """Without a `chain`, link the prompt's blocks and chain them from where the response that it continues ended."""
    if chain:
        return Thread(chain, None, *_head_texts(prompt), binds)
    unknown = Resumption(tip=digest(prompt.continues), whole=False)
    resumed = session.get(records.RESUMPTIONS, prompt.continues.encode()) or unknown
    if not resumed.tip:  # it continues a warm-up, which held no conversation
        link(prompt.blocks)
        return Thread(Chain().extended(prompt.blocks), None, *_head_texts(prompt), binds)
    for block in prompt.blocks:
        block.static &= block.message is None
    link(prompt.blocks, resumed.calls, resumed.said, resumed.turn)
    chain = Chain({}, resumed.tip, resumed.length, resumed.scopes).extended(prompt.blocks)
    return Thread(chain, resumed, *_head_texts(prompt), binds)


def recall(session: Session, prompt: Prompt, thread: Thread, *, forget_turn: bool = False) -> Thread:
    """The thread with what the ledger knows. With `forget_turn`, as it stood when the provider last answered."""
    thread = Thread(thread.chain, thread.resumed, thread.tools, thread.system, thread.binds)
    chain = thread.chain
    if thread.resumed:
        _resume(session, thread, thread.resumed.turn_key)
    thread.head_digest = digest(*thread.tools, "", *thread.system)
    _expect_usual(session, prompt, thread)
    stored = session.get_many(records.FORMS, chain.keys.values())
    forms = {index: stored[key] for index, key in chain.keys.items() if key in stored}
    if not thread.resumed and prompt.blocks[-1].turn:
        _find_parent(session, prompt, thread, list(forms))
    thread.turn = session.get(records.TURNS, thread.key)
    first = session.get(records.FIRST_TURNS, chain.tip)
    thread.sibling = session.get(records.TURNS, first) if first and first != thread.key else None
    if forget_turn and thread.turn:
        forms = _forget(session, prompt, thread, thread.turn, forms)
    elif holder := thread.turn or thread.sibling:
        _take_epochs(prompt, thread, holder)
    source = thread.turn or thread.parent
    epochs = session.get_many(records.EPOCHS, thread.epoch_keys)
    thread.sent = Forms(
        forms,
        session.get(records.HEADS, source.head) if source else None,
        _notes(session, source.note) if source else [],
        [epochs[key] for key in thread.epoch_keys if key in epochs],
    )
    return thread


def unanswered(session: Session, thread: Thread) -> Turn | None:
    """The request whose new forms this one repeats without the provider having taken them yet."""
    if thread.sibling:
        return None if session.get(records.ANSWERED, thread.chain.tip) else thread.sibling
    return None if thread.parent_answered else thread.parent


def _expect_usual(session: Session, prompt: Prompt, thread: Thread) -> None:
    """What `recall` asks for when a request adds one turn to the last."""
    keys, blocks = thread.chain.keys, prompt.blocks
    session.expect(records.TURNS, thread.key)
    session.expect(records.FIRST_TURNS, thread.chain.tip)
    if last := next((keys[index] for index in reversed(keys) if blocks[index].turn < blocks[-1].turn), None):
        session.expect(records.RIVALS, last)


def _forget(session: Session, prompt: Prompt, thread: Thread, turn: Turn, forms: dict[int, Form]) -> dict[int, Form]:
    """Go back to the turn's base, and return the forms that stay."""
    thread.turn = None
    if session.get(records.ANSWERED, thread.chain.tip):  # a rival got through, and may be built upon
        _take_epochs(prompt, thread, turn)
        return forms
    thread.parent, thread.parent_key, thread.parent_answered, thread.epoch_keys = None, b"", True, ()
    _adopt(session, thread, turn.base)
    return dict(takewhile(lambda item: thread.chain.keys[item[0]] != turn.first_changed, forms.items()))


def _take_epochs(prompt: Prompt, thread: Thread, holder: Turn) -> None:
    """Epochs belong to the chain, but one that was planned without bound thinking in mind would void it."""
    if holder.bound or not (thread.is_bound and any(block.kind is Kind.THINKING for block in prompt.blocks)):
        thread.epoch_keys = holder.epochs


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
    keys, blocks = thread.chain.keys, prompt.blocks
    newest_first = [index for index in reversed(recorded) if keys[index] != thread.chain.tip]
    index, key = _last_ending(session, keys, newest_first)
    if key and session.get(records.RIVALS, keys[index]):
        if first := session.get(records.TURNS, key):
            _take_epochs(prompt, thread, first)
        key = _turn_answered(session, keys[index], blocks, index) or _turn_alike(session, keys[index], thread)
    _adopt(session, thread, key)
    if thread.parent and blocks[index].turn == blocks[-1].turn:  # no reply follows
        thread.parent_answered = bool(session.get(records.ANSWERED, keys[index]))
    if newest_first and blocks[newest_first[0]].turn:
        thread.branches_off = thread.parent is None or index != newest_first[0]


def _last_ending(session: Session, keys: dict[int, bytes], newest_first: list[int]) -> tuple[int, bytes | None]:
    """The newest of these blocks at which a request ended, and the first turn that did."""
    for batch in (newest_first[:1], newest_first[1:_LIKELY_PARENTS], newest_first[_LIKELY_PARENTS:]):
        firsts = session.get_many(records.FIRST_TURNS, (keys[index] for index in batch))
        if (index := next((index for index in batch if keys[index] in firsts), None)) is not None:
            return index, firsts[keys[index]]
    return -1, None


def _turn_alike(session: Session, tip: bytes, thread: Thread) -> bytes | None:
    """Of the requests that ended at `tip`, one with the same tools and system prompt."""
    keys = (turn_key(tip, thread.head_digest, binds) for binds in (thread.binds, not thread.binds))
    return next((key for key in keys if session.get(records.TURNS, key)), None)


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
