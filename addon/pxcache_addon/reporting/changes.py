"""The blocks that pxcache changed in one request, each before and after."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile

from msgspec import Struct

from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Image
from pxcache_core.store.chain import digest
from pxcache_core.store.records import Drawing

_LONGEST_TEXT = 200_000


class Edit(Struct, frozen=True, array_like=True, gc=False):
    """Where a change stands in a request."""

    key: bytes  # of the change, whose content it digests
    origin: int | None  # the index of the client's block, if it replaces one
    title: str = ""  # unless it replaces exactly one


class Change(Struct, frozen=True):
    before: str
    after: str
    chars_before: int
    chars_after: int
    pages: tuple[Image, ...]

    @classmethod
    def of(cls, before: Sequence[Block], after: str, drawing: Drawing | None = None) -> "Change":
        text = "\n\n".join(block.text for block in before)
        chars = sum(len(block.text) for block in before)
        return cls(_clipped(text), _clipped(after), chars, len(after), drawing.pages if drawing else ())

    @property
    def weight(self) -> int:
        """In bytes."""
        return sum(map(sys.getsizeof, (self.before, self.after, *(page.data for page in self.pages))))


Found = tuple[Edit, Callable[[], Change]]  # the change is made only if it is not known yet


def changes_in(exchange: Exchange, start: int, *, drawn: bool) -> Iterator[Found]:
    """From the client's block number `start` on. Unless `drawn`, the model got text in place of any pages."""
    blocks, seen = exchange.prompt.blocks, exchange.applied
    captions = set()
    for edit, before, drawing in _drawn_together(exchange) if drawn and not start else ():
        captions.add(drawing.caption)
        yield edit, partial(Change.of, before, drawing.caption, drawing)
    tail = list(takewhile(lambda block: not start or block.index >= start, reversed(exchange.blocks)))
    for sent in reversed(tail):
        if sent.node is None:
            if sent.edited and sent.text and sent.text not in captions:
                yield Edit(sent.digest, None, f"added {sent.role} text"), partial(Change.of, (), sent.text)
        elif sent.new_content:
            was, form = blocks[sent.index], seen.forms.get(sent.index)
            edit = Edit(was.digest[:16] + sent.digest[:16], sent.index)
            yield edit, partial(Change.of, (was,), sent.text, form.drawing if form and drawn else None)


def _drawn_together(exchange: Exchange) -> Iterator[tuple[Edit, Sequence[Block], Drawing]]:
    """The pages that stand for several blocks, with those that they replace."""
    head = exchange.forms.head
    for name, part in {"tool descriptions": head.tools, "system prompt": head.system}.items() if head else ():
        if sheet := part.drawing:
            key = digest(sheet.caption, *(page.sha for page in sheet.pages))
            yield Edit(key, None, f"pages of the {name}"), (), sheet
    for first, (last, chunk) in exchange.applied.chunks.items():
        edit = Edit(chunk.digest, first, f"{chunk.turns} old turns")
        yield edit, exchange.prompt.blocks[first : last + 1], chunk.drawing


def _clipped(text: str) -> str:
    if (excess := len(text) - _LONGEST_TEXT) <= 0:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n\n[{excess:,} characters are not kept for this page]\n\n{text[-half:]}"
