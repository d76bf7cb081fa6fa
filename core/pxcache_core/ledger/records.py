"""What the ledger holds about rewriting.

These shapes are stored, and with them `Call`, `Image` and the values of `Step`: add fields with defaults, and never
rename one.
"""

from msgspec import Struct

from pxcache_core.ledger.session import Table
from pxcache_core.prompt import Call, Image
from pxcache_core.settings import Step


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Pointer(Record, frozen=True):
    """Text that stands for a copy in the block with this chain key, or in the call that asked for that block."""

    target: bytes
    in_call: bool = False


class Gate(Record, frozen=True):
    """Both sides of a decision to image. Costs are in plain input tokens, over `turns` further turns."""

    verdict: str
    chars: int = 0
    text_tokens: int = 0
    image_tokens: int = 0
    text_cost: int = 0
    image_cost: int = 0
    turns: int = 0


class Drawing(Record, frozen=True):
    """Pages, and the text that goes ahead of them: a caption and a fact sheet."""

    caption: str
    pages: tuple[Image, ...]
    gate: Gate
    id: str = ""  # of the original text, for recovery
    missing: dict[str, int] = {}  # the commonest code points that have no glyph
    terse_removed: int = 0


class Form(Record, frozen=True):
    """How one block goes on the wire. With no steps it goes as it came, for `reason`."""

    steps: tuple[Step, ...] = ()
    reason: str = ""
    text: str | None = None  # also what a model that cannot read the drawing gets
    pointers: tuple[Pointer, ...] = ()
    drawing: Drawing | None = None
    gate: Gate | None = None  # where imaging was weighed and declined
    forgotten: bool = False  # it went in some form that the ledger lost, so later pointers may not fit it


class HeadPart(Record, frozen=True):
    """The tools, or the system prompt: one text a block."""

    seen: tuple[str, ...] = ()  # as the client first sent it
    text: tuple[str, ...] | None = None  # if that is not what goes out
    stubs: tuple[str, ...] = ()  # what is left in place beside the drawing
    drawing: Drawing | None = None
    gate: Gate | None = None  # where imaging was weighed and declined


class Head(Record, frozen=True):
    tools: HeadPart = HeadPart()
    system: HeadPart = HeadPart()
    pack: str = ""
    weighed: bool = False  # for imaging


class Note(Record, frozen=True):
    """Text added at the end of the turn that holds the block with chain key `after`."""

    after: bytes
    text: str
    earlier: bytes = b""  # the key of the conversation's previous note


class Chunk(Record, frozen=True):
    """Pages in place of the blocks between two chain keys, as long as those still hash to `digest`."""

    after: bytes
    last: bytes
    digest: bytes
    drawing: Drawing
    turns: int


class Epoch(Record, frozen=True):
    """An overlay on forms already sent. Turn numbers name the end of that turn; -1 is the end of the system prompt."""

    turn: int
    trigger: str
    start: int  # the cache entry that it leaves intact
    edge: int  # the last turn that it changed
    forms: dict[bytes, Form] = {}
    inputs: dict[bytes, str] = {}  # compacted arguments, by the key of the call's result
    chunks: tuple[Chunk, ...] = ()
    results_masked: int = 0
    images_masked: int = 0
    tokens_saved: int = 0


class Turn(Record, frozen=True):
    """One request, with all that later requests inherit from it."""

    conversation: bytes
    head_digest: bytes  # of the client's own tools and system prompt
    head: bytes = b""
    told: dict[str, str] = {}  # the parts of the system prompt whose current value the model has from a note
    note: bytes = b""
    epochs: tuple[bytes, ...] = ()
    bound: bool = False
    base: bytes = b""  # the last turn before this one that the provider answered
    tried: frozenset[Step] = frozenset()  # steps taken since then
    first_changed: bytes = b""  # the chain key of the first form that they made
    accepted: frozenset[Step] = frozenset()  # steps of earlier requests, which the provider answered
    retracted: frozenset[Step] = frozenset()  # steps for which this request was refused
    avoided: frozenset[Step] = frozenset()  # steps for which an earlier one was, which then got through without them


class Resumption(Record, frozen=True):
    """Where the chain stood when a response ended, for requests that send only what came after."""

    tip: bytes = b""
    length: int = 0
    scopes: tuple[tuple[int, bytes], ...] = ()
    turn_key: bytes = b""
    turn: int = 0
    calls: dict[str, Call] = {}
    said: str = ""
    whole: bool = True  # every request back to the first was seen
    images: int = 0
    image_bytes: int = 0


FORMS = Table(b"f", Form)  # by chain key
HEADS = Table(b"h", Head)
NOTES = Table(b"n", Note)
EPOCHS = Table(b"e", Epoch)  # by the newest chain key of the request that began it
TURNS = Table(b"t", Turn)  # by `thread.turn_key`
FIRST_TURNS = Table(b"1", bytes)  # newest chain key -> the first turn that ended there
RIVALS = Table(b"2", bool)  # newest chain keys at which several turns ended
ANSWERED = Table(b"3", bool)  # the turns that the provider took, and their newest chain keys
REPLIES = Table(b"r", bytes, mutable=True)  # newest chain key and a piece of the reply -> its turn, if only one's
RESUMPTIONS = Table(b"i", Resumption, mutable=True)  # by response id
REFUSALS = Table(b"x", bool, mutable=True)  # by conversation
CONFIRMED = Table(b"m", bool, mutable=True)  # by host and model: did the last reply name that model?
SIGHTINGS = Table(b"s", tuple[float, bytes], mutable=True)  # head -> when it was last sent, and with which chain
ORIGINALS = Table(b"o", str, mutable=True)  # by recovery id
