"""The blocks that pxcache changed in one request, each before and after."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec import Struct

from pxcache_core.ledger.chain import digest
from pxcache_core.ledger.records import Drawing
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.prompt import Block, Image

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


def changes_in(exchange: Exchange, *, drawn: bool) -> Iterator[tuple[Edit, Callable[[], Change]]]:
    """Each edit, and a way to make its change. Unless `drawn`, the model got text in place of any pages."""
    blocks, seen, head = exchange.job.prompt.blocks, exchange.rewrite.seen, exchange.rewrite.draft.forms.head
    captions = set()
    sheets = {"tool descriptions": head.tools.drawing, "system prompt": head.system.drawing} if head and drawn else {}
    for part, sheet in sheets.items():
        if sheet:
            captions.add(sheet.caption)
            key = digest(sheet.caption, *(page.sha for page in sheet.pages))
            yield Edit(key, None, f"pages of the {part}"), partial(Change.of, (), sheet.caption, sheet)
    for first, (last, chunk) in seen.chunks.items():
        captions.add(caption := chunk.drawing.caption)
        edit = Edit(chunk.digest, first, f"{chunk.turns} old turns")
        yield edit, partial(Change.of, blocks[first : last + 1], caption, chunk.drawing)
    for sent in [block for block in exchange.rewrite.blocks if block.edited]:
        if sent.node is None:
            if sent.text and sent.text not in captions:
                yield Edit(sent.digest, None, f"added {sent.role} text"), partial(Change.of, (), sent.text)
        elif sent.new_content:
            was, form = blocks[sent.index], seen.forms.get(sent.index)
            edit = Edit(was.digest[:16] + sent.digest[:16], sent.index)
            yield edit, partial(Change.of, (was,), sent.text, form.drawing if form and drawn else None)


def _clipped(text: str) -> str:
    if (excess := len(text) - _LONGEST_TEXT) <= 0:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n\n[{excess:,} characters are not kept for this page]\n\n{text[-half:]}"
