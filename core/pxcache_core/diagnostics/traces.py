"""Finds the character at which a layer changed, after the earlier request is gone.

Recent text is held in memory. The ledger keeps only checksums of a message's pieces, which place a change to
within one piece; for the tools and the system prompt, which it holds anyway, it keeps the text.
"""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple
from zlib import crc32

from msgspec import Struct, structs

from pxcache_core.agents.environment import steady
from pxcache_core.diagnostics.diff import Break, Excerpt, Split, excerpt_at, first_difference
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.lru import Lru
from pxcache_core.prompt.memo import common_length
from pxcache_core.steps.repair import drift
from pxcache_core.store.table import Table
from pxcache_core.store.view import LedgerView

PIECE_CHARS = 64

_CHECKSUM_BYTES = 4
_CHECKSUMMED_CHARS = 2**19  # at the start of a message; more would fill most context windows
_TEXTS_IN_MEMORY = 8_000_000  # characters
_TEXT_OVERHEAD = 400  # what Python needs to hold even the shortest text in the cache
_LONGEST_DATED = 50_000


class Trace(Struct, frozen=True, omit_defaults=True):
    """What the ledger keeps of a block's text."""

    text: str | None = None
    pieces: bytes = b""  # a checksum of each
    steady: int = 0  # a checksum of the text without its dates, times and ids


class LocatedChange(NamedTuple):
    found: Break
    excerpt: Excerpt | None = None
    only_clock: bool = False  # nothing but a date, time or id changed in that layer


TRACES = Table(b"p", Trace)  # by layer digest


class Traces:
    """The text of recent blocks, of all tenants."""

    def __init__(self, *, stores: bool = True) -> None:
        """Without `stores`, a change to a message is located only while its text is in memory."""
        self._stores = stores
        self._texts: Lru[bytes, str] = Lru(_TEXTS_IN_MEMORY)

    def remember(self, view: LedgerView, blocks: Iterable[Block]) -> dict[bytes, Any]:
        """Keep the blocks' text in memory, and return the records to store."""
        traces = {}
        for block in blocks:
            self._texts.put(view.prefix + block.digest, block.text, len(block.text) + _TEXT_OVERHEAD)
            if block.static:
                traces[block.digest] = Trace(block.text)
            elif self._stores:
                traces[block.digest] = Trace(None, _pieces(block.text), _steady(block))
        return TRACES.records(traces)

    def forget(self, prefix: bytes) -> None:
        self._texts.drop_where(lambda key: key.startswith(prefix))

    def text(self, view: LedgerView, digest: bytes) -> str | None:
        """Return the text of an earlier block, if it is still known."""
        text = self._texts.get(view.prefix + digest)
        if text is None:
            return (view.get(TRACES, digest) or Trace()).text
        return text

    def locate(self, view: LedgerView, split: Split, block: Block) -> LocatedChange:
        """Return where the layer changed. `block` is the one that the later request has at the split."""
        found = split.found
        if split.old.section != split.new.section:
            return LocatedChange(found)
        text = self.text(view, split.old.digest)
        if text is not None and found.offset is not None:
            return LocatedChange(found, excerpt_at(*split.texts(text, block.text), found.offset))
        if text is not None:
            offset = first_difference(text, block.text)
            only_clock = _may_be_dated(block) and text != block.text and drift([text], [block.text]) is not None
            excerpt = excerpt_at(text, block.text, offset)
            return LocatedChange(structs.replace(found, offset=offset), excerpt, only_clock)
        trace = view.get(TRACES, split.old.digest)
        if trace is None or found.offset is not None:
            return LocatedChange(found)
        same_pieces = common_length(trace.pieces, _pieces(block.text)) // _CHECKSUM_BYTES
        offset = min(same_pieces * PIECE_CHARS, len(block.text))
        if offset >= _CHECKSUMMED_CHARS:
            return LocatedChange(found)
        only_clock = trace.steady != 0 and trace.steady == _steady(block)
        return LocatedChange(structs.replace(found, offset=offset, exact=False), None, only_clock)


def _pieces(text: str) -> bytes:
    starts = range(0, min(len(text), _CHECKSUMMED_CHARS), PIECE_CHARS)
    checksums = [crc32(text[at : at + PIECE_CHARS].encode()) for at in starts]
    return struct.pack(f">{len(checksums)}I", *checksums)


def _may_be_dated(block: Block) -> bool:
    """Return whether a date in it may be a clock, which clients put in their own text and never in a result."""
    return block.kind in (Kind.TEXT, Kind.SYSTEM)


def _steady(block: Block) -> int:
    if _may_be_dated(block) and len(block.text) <= _LONGEST_DATED:
        return crc32(steady(block.text).encode())
    return 0
