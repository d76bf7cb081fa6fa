"""Applies forms to the client's blocks, giving the blocks that go out. It decides nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from pxcache_core.ledger.chain import Chain, digest
from pxcache_core.ledger.records import Chunk, Drawing, Form, Head, HeadPart, Pointer
from pxcache_core.ledger.thread import Forms
from pxcache_core.prompt import SIGNATURE, Block, Image, Kind, Marker, Prompt
from pxcache_core.settings import Step
from pxcache_core.wire.base import Wire

_TARGET_GONE = Form(reason="pointer target is gone")


@dataclass(frozen=True)
class Reader:
    """Who the blocks are for."""

    wire: Wire
    reads_pages: bool
    pages_in_results: bool
    has_history: bool = False  # the provider holds the earlier turns


@dataclass
class View:
    """The forms in force once the epochs lie over them, by block index."""

    forms: dict[int, Form]
    shows_pages: bool = False
    inputs: dict[int, str] = field(default_factory=dict)  # by the index of the call
    chunks: dict[int, tuple[int, Chunk]] = field(default_factory=dict)  # first index -> last index and chunk
    collapsed: set[int] = field(default_factory=set)
    lost: set[Pointer] = field(default_factory=set)  # what may no longer be pointed at


def chunk_digest(blocks: Sequence[Block]) -> bytes:
    return digest(*(block.digest for block in blocks if block.kind is not Kind.THINKING))


def call_index(blocks: Sequence[Block], result: Block) -> int | None:
    """Where the call that `result` answers stands, if it is in this request."""
    for at in range(result.index - 1, -1, -1):
        if blocks[at].turn < result.turn:
            break
        if blocks[at].kind is Kind.CALL and blocks[at].call is result.call:
            return at
    return None


def view(prompt: Prompt, chain: Chain, forms: Forms, reader: Reader) -> View:
    seen = View(dict(forms.blocks), reader.reads_pages)
    indexes = {key: index for index, key in chain.keys.items()} if forms.epochs else {}
    for epoch in forms.epochs:
        for key, form in epoch.forms.items():
            seen.lost.add(Pointer(key))
            if key in indexes:
                seen.forms[indexes[key]] = form
        for key, arguments in epoch.inputs.items():
            seen.lost.add(Pointer(key, in_call=True))
            if key in indexes and (at := call_index(prompt.blocks, prompt.blocks[indexes[key]])) is not None:
                seen.inputs[at] = arguments
        for chunk in epoch.chunks if reader.reads_pages else ():
            first, last = indexes.get(chunk.after, -1) + 1, indexes.get(chunk.last, -1)
            if first and last >= first and chunk_digest(prompt.blocks[first : last + 1]) == chunk.digest:
                seen.chunks[first] = (last, chunk)
                seen.collapsed.update(range(first, last + 1))
    for index in seen.collapsed & chain.keys.keys():
        seen.lost |= {Pointer(chain.keys[index]), Pointer(chain.keys[index], in_call=True)}
    for index, key in chain.keys.items():
        if (kept := seen.forms.get(index)) and (kept.steps or kept.forgotten):
            # Possible only after a change of model or history, or a lost form: epochs spare what is pointed at.
            orphaned = index not in seen.collapsed and not seen.lost.isdisjoint(kept.pointers)
            if orphaned:
                seen.forms[index] = _TARGET_GONE
            if orphaned or kept.drawing or kept.forgotten:
                seen.lost.add(Pointer(key))
    return seen


def assemble(prompt: Prompt, chain: Chain, forms: Forms, seen: View, reader: Reader) -> list[Block]:
    static = next((at for at, block in enumerate(prompt.blocks) if not block.static), len(prompt.blocks))
    blocks = _head(prompt.blocks[:static], forms.head, reader) if forms.head else prompt.blocks[:static]
    notes = {note.after: note.text for note in forms.notes}
    waiting: list[Block] = []  # additions that may not come between the results of one turn
    for block in prompt.blocks[static:]:
        index = block.index
        if waiting and not (block.kind is Kind.RESULT and block.is_tool_part):
            _add_to_turn(blocks, _labelled(waiting, seen), reader.wire)
            waiting = []
        if index in seen.chunks:
            last, chunk = seen.chunks[index]
            markers = [held.marker for held in prompt.blocks[index : last + 1] if held.marker]
            blocks += _drawn(chunk.drawing, prompt.blocks[last], markers[-1] if markers else None)
        if index not in seen.collapsed:
            form = seen.forms.get(index)
            if form and form.steps:
                block, pages = _shaped(block, form, reader)
                waiting += pages
            blocks.append(block.rewritten(seen.inputs[index]) if index in seen.inputs else block)
        if notes and (note := notes.get(chain.keys.get(index, b""))):
            waiting.append(_added(Kind.TEXT, block, note))
    _add_to_turn(blocks, _labelled(waiting, seen), reader.wire)
    return blocks


def _shaped(block: Block, form: Form, reader: Reader) -> tuple[Block, list[Block]]:
    """The block in its form, and any pages that must follow it."""
    if form.drawing and reader.reads_pages:
        caption, pages = form.drawing.caption, form.drawing.pages
        if block.is_tool_part and reader.pages_in_results:
            return block.rewritten(caption, block.images + pages), []
        return block.rewritten(caption), [_added(Kind.IMAGE, block, images=(page,)) for page in pages]
    if form.text is None:
        return block, []
    if block.kind is Kind.IMAGE:
        return structs.replace(block, kind=Kind.TEXT, node="").rewritten(form.text, ()), []
    return block.rewritten(form.text, () if Step.MASK in form.steps else None), []


def _labelled(additions: list[Block], seen: View) -> list[Block]:
    """Where the pages of several results stand together, each set opens with the id in its caption."""
    drawings = {block.index: seen.forms[block.index].drawing for block in additions if block.images}
    if len(drawings) < 2:
        return additions
    labelled = []
    for block in additions:
        if block.images and (drawing := drawings.pop(block.index, None)):
            label = f"{SIGNATURE} {drawing.id}: the images of the result with this id]"
            labelled.append(_added(Kind.TEXT, block, label))
        labelled.append(block)
    return labelled


def _add_to_turn(blocks: list[Block], additions: list[Block], wire: Wire) -> None:
    """Append user content, in the last message if it has room. A marker at the end moves to the new end."""
    if not additions:
        return
    last = blocks[-1]
    for addition in additions:
        addition.message = last.message if wire.has_room_after(last) else None
        addition.index = last.index
    blocks[-1] = last.marked(None)
    blocks += [*additions[:-1], additions[-1].marked(last.marker)]


def _added(kind: Kind, anchor: Block, text: str = "", images: tuple[Image, ...] = ()) -> Block:
    turn = -1 if anchor.static else anchor.turn
    return Block(kind, "user", text, images=images, edited=True, index=anchor.index, turn=turn).seal()


def _drawn(drawing: Drawing, anchor: Block, marker: Marker | None) -> list[Block]:
    blocks = [_added(Kind.TEXT, anchor, drawing.caption)] * bool(drawing.caption)
    blocks += [_added(Kind.IMAGE, anchor, images=(page,)) for page in drawing.pages]
    blocks[-1].marker = marker
    return blocks


def _head(static: list[Block], head: Head, reader: Reader) -> list[Block]:
    texts = {Kind.TOOL: _texts(head.tools, reader), Kind.SYSTEM: _texts(head.system, reader)}
    blocks = []
    for block in static:
        text = block.text if block.hidden or block.kind not in texts else next(texts[block.kind], block.text)
        blocks.append(block if text == block.text else block.rewritten(text))
    anchor = static[-1] if static else Block(Kind.SYSTEM, "system", "", index=-1, static=True)
    additions = _pack(static, anchor, head, reader) if head.pack else []
    for part in (head.tools, head.system):
        if part.drawing and reader.reads_pages and not reader.has_history:
            additions += _drawn(part.drawing, anchor, None)
    if additions and anchor.marker:
        # A marker that is shared between accounts is refused anywhere but at the front.
        local = {name: value for name, value in anchor.marker.value.items() if name != "scope"}
        blocks[-1] = blocks[-1].marked(None)
        additions[-1].marker = Marker(anchor.marker.field, local)
    return blocks + additions


def _pack(static: list[Block], anchor: Block, head: Head, reader: Reader) -> list[Block]:
    """Outside the messages if the client has system text there, so that a delta and a full request agree."""
    loose = any(block.kind is Kind.SYSTEM and block.message is None for block in static)
    if reader.has_history and head.system.seen and not loose:  # it went into a message, which the provider holds
        return []
    message = anchor.message if anchor.kind is Kind.SYSTEM and not loose else None
    return [Block(Kind.SYSTEM, "system", head.pack, None, message, static=True, edited=True, index=anchor.index).seal()]


def _texts(part: HeadPart, reader: Reader) -> Iterator[str]:
    return iter(part.stubs if part.drawing and reader.reads_pages else part.text or part.seen)
