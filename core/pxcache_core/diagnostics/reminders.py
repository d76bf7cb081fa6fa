"""Recognises a client that ends each request with text which its next request lacks."""

from collections.abc import Sequence

from msgspec import structs

from pxcache_core.diagnostics.diff import Break, Split
from pxcache_core.diagnostics.traces import PIECE_CHARS
from pxcache_core.prompt.blocks import Kind, Prompt
from pxcache_core.prompt.layers import BlockFingerprint, shared_length

Layers = Sequence[BlockFingerprint]

KINDS = (Kind.TEXT, Kind.SYSTEM)  # of the blocks that may hold a reminder

_LONGEST_LINE = 1000


def lost_tail(earlier: Layers, later: Layers) -> Layers:
    """Return the last messages of `earlier`, if `later` goes on from it without them or with their one text cut."""
    shared = shared_length(earlier, later)
    tail = earlier[shared:]
    if not tail or shared == len(later) or later[-1].turn <= earlier[-1].turn:
        return []
    is_text = all(layer.kind in KINDS and layer.turn == earlier[-1].turn for layer in tail)
    is_cut = len(tail) == 1 and later[shared].kind is tail[0].kind and later[shared].chars < tail[0].chars
    return tail if is_text and (is_cut or (shared and later[shared].role == "assistant")) else []


def is_reminder(earlier: Layers, later: Layers, found: Break) -> bool:
    """Return whether `found`, the break between these messages, is where a reminder began."""
    if not (tail := lost_tail(earlier, later)):
        return False
    now = later[len(earlier) - len(tail)]
    return now.role == "assistant" or (found.offset or 0) + (0 if found.exact else PIECE_CHARS) >= now.chars


def at_reminder(split: Split) -> Split:
    """Return a split that names the reminder, where the later request has the model's reply in its place."""
    old = split.old
    return split._replace(found=structs.replace(split.found, index=old.index, role=old.role, name=old.name))


def first_line(prompt: Prompt) -> str:
    """Return the start of the first message, which a reminder at that message's end leaves alone."""
    text = next((block.text for block in prompt.blocks if not block.static), "")
    return text[:_LONGEST_LINE].partition("\n")[0]
