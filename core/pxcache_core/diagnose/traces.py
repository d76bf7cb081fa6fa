"""Finds the character at which a layer changed, after the earlier request is gone.

Recent text is held in memory. The ledger keeps only checksums of a message's pieces, which place a change to
within one piece; for the tools and the system prompt, which it holds anyway, it keeps the text.
"""

from collections.abc import Iterable
from typing import Any
from zlib import crc32

from msgspec import Struct, structs

from pxcache_core.diagnose.diff import Break, Excerpt, excerpt_at, first_difference
from pxcache_core.environment import steady
from pxcache_core.ledger.session import Session, Table
from pxcache_core.lru import Lru
from pxcache_core.prompt import Block, Kind
from pxcache_core.steps.repair import drift

_PIECE_CHARS = 64
_TEXTS_IN_MEMORY = 8_000_000  # characters
_LONGEST_DATED = 50_000


class Trace(Struct, frozen=True, omit_defaults=True):
    text: str | None = None
    pieces: bytes = b""
    steady: int = 0  # a checksum of the text without its dates, times and ids


TRACES = Table(b"p", Trace, mutable=True)  # by layer digest


class Traces:
    def __init__(self) -> None:
        self._texts: Lru[bytes, str] = Lru(_TEXTS_IN_MEMORY)

    def remember(self, blocks: Iterable[Block]) -> dict[bytes, Any]:
        """Keep the blocks' text in memory, and return the records to store."""
        stored: dict[bytes, Any] = {}
        for block in blocks:
            self._texts.put(block.digest, block.text, len(block.text) + _PIECE_CHARS)
            trace = Trace(block.text) if block.static else Trace(None, _pieces(block.text), _steady(block))
            stored |= TRACES.record(block.digest, trace)
        return stored

    def locate(
        self, session: Session, found: Break, earlier: bytes, block: Block
    ) -> tuple[Break, Excerpt | None, bool]:
        """The break with its offset, the text around it, and whether only a date, time or id changed."""
        trace = session.get(TRACES, earlier) or Trace()
        text = self._texts.get(earlier) or trace.text
        if text is not None:
            offset = first_difference(text, block.text)
            only_clock = text != block.text and drift([text], [block.text]) is not None
            return structs.replace(found, offset=offset), excerpt_at(text, block.text, offset), only_clock
        if not trace.pieces:
            return found, None, False
        same = first_difference(trace.pieces.decode("latin-1"), _pieces(block.text).decode("latin-1")) // 4
        offset = min(same * _PIECE_CHARS, len(block.text))
        return structs.replace(found, offset=offset, exact=False), None, 0 != trace.steady == _steady(block)


def _pieces(text: str) -> bytes:
    return b"".join(
        crc32(text[at : at + _PIECE_CHARS].encode()).to_bytes(4) for at in range(0, len(text), _PIECE_CHARS)
    )


def _steady(block: Block) -> int:
    """Clients regenerate the dates in their own text, never in a tool's output."""
    dated = block.kind in (Kind.TEXT, Kind.SYSTEM) and len(block.text) <= _LONGEST_DATED
    return crc32(steady(block.text).encode()) if dated else 0
