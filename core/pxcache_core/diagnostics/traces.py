"""Finds the character at which a layer changed, after the earlier request is gone.

Recent text is held in memory. The ledger keeps only checksums of a message's pieces, which place a change to
within one piece; for the tools and the system prompt, which it holds anyway, it keeps the text.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple
from zlib import crc32

from msgspec import Struct, structs

from pxcache_core.agents.environment import steady
from pxcache_core.diagnostics.diff import Break, Excerpt, Split, excerpt_at, first_difference
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.lru import Lru
from pxcache_core.steps.repair import drift
from pxcache_core.store.session import Session, Table

PIECE_CHARS = 64
_TEXTS_IN_MEMORY = 8_000_000  # characters
_LONGEST_DATED = 50_000


class Trace(Struct, frozen=True, omit_defaults=True):
    text: str | None = None
    pieces: bytes = b""
    steady: int = 0  # a checksum of the text without its dates, times and ids


class Change(NamedTuple):
    found: Break
    excerpt: Excerpt | None = None
    only_clock: bool = False  # nothing but a date, time or id changed in that layer


TRACES = Table(b"p", Trace)  # by layer digest


class Traces:
    def __init__(self) -> None:
        self._texts: Lru[bytes, str] = Lru(_TEXTS_IN_MEMORY)

    def remember(self, session: Session, blocks: Iterable[Block]) -> dict[bytes, Any]:
        """Keep the blocks' text in memory, and return the records to store."""
        stored: dict[bytes, Any] = {}
        for block in blocks:
            self._texts.put(session.prefix + block.digest, block.text, len(block.text) + PIECE_CHARS)
            trace = Trace(block.text) if block.static else Trace(None, _pieces(block.text), _steady(block))
            stored |= TRACES.record(block.digest, trace)
        return stored

    def forget(self, prefix: bytes) -> None:
        self._texts.drop_where(lambda key: key.startswith(prefix))

    def text(self, session: Session, digest: bytes) -> str | None:
        text = self._texts.get(session.prefix + digest)
        return (session.get(TRACES, digest) or Trace()).text if text is None else text

    def locate(self, session: Session, split: Split, block: Block) -> Change:
        """Return where the layer changed. `block` is the one that the later request has at the split."""
        found, earlier = split.found, split.old.digest
        text = self.text(session, earlier) if split.old.section == split.new.section else None
        if found.offset is not None:
            return Change(found, None if text is None else excerpt_at(text, block.text, found.offset))
        if text is not None:
            offset = first_difference(text, block.text)
            only_clock = _may_be_dated(block) and text != block.text and drift([text], [block.text]) is not None
            return Change(structs.replace(found, offset=offset), excerpt_at(text, block.text, offset), only_clock)
        if (trace := session.get(TRACES, earlier)) is None:
            return Change(found)
        same = first_difference(trace.pieces.decode("latin-1"), _pieces(block.text).decode("latin-1")) // 4
        offset = min(same * PIECE_CHARS, len(block.text))
        return Change(structs.replace(found, offset=offset, exact=False), None, 0 != trace.steady == _steady(block))


def _pieces(text: str) -> bytes:
    return b"".join(crc32(text[at : at + PIECE_CHARS].encode()).to_bytes(4) for at in range(0, len(text), PIECE_CHARS))


def _may_be_dated(block: Block) -> bool:
    """Return whether a date in it may be a clock, which clients put in their own text and never in a result."""
    return block.kind in (Kind.TEXT, Kind.SYSTEM)


def _steady(block: Block) -> int:
    return crc32(steady(block.text).encode()) if _may_be_dated(block) and len(block.text) <= _LONGEST_DATED else 0
