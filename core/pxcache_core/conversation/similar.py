"""The loose search for an earlier request, for when the exact match does not find the one to compare with.

The match follows a chain over all that the user and the tools said, so it loses a conversation whose client edits its
history, slides a window over it, or ends each request with a reminder that the next one lacks. Nor does it relate
one-shot requests that share a document. Such requests still have parts in common. An answered request leaves a record
under keys for a few of its parts, and a later one looks up the keys of the parts that it may share.

Diagnosis and markers both search in this way, each in a table of its own, since markers learn from a reply at once and
diagnosis only later. What they find is a guess, and holds only hashes and counts: it never lends a request any text.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from heapq import nlargest, nsmallest
from typing import TypeVar
from zlib import crc32

from pxcache_core.costs.prefixes import key_of, reply_span
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import Layers, identity_of, shared_length
from pxcache_core.store.table import Table
from pxcache_core.store.view import LedgerView

T = TypeVar("T")

REMINDER_KINDS = (Kind.TEXT, Kind.SYSTEM)  # of the blocks that may hold a reminder

_MOST_ADDED_TURNS = 6
_LONGEST_LINE = 1000
_MOST_TEXTS = 3
_LEAST_TEXT_CHARS = 1000
_EDGE_CHARS = 200
_SAMPLED_LINES = 2
_SAMPLED_CHARS = 100_000  # at the start of a text, from which those lines are taken
_LEAST_LINE_CHARS = 16


def search(view: LedgerView, table: Table[T], keys: Sequence[bytes]) -> list[T]:
    """Return the records under those of the keys that have one, in the order of the keys. It takes one trip."""
    found = view.get_many(table, keys)
    return [found[key] for key in keys if key in found]


def ending_key(layers: Layers, length: int, head: int, seed: bytes = b"last") -> bytes:
    """Return a key for the last two message layers of a prefix. It outlasts any change further up."""
    identities = [layer.identity for layer in layers[max(length - 2, head) : length]]
    return sha256(b"".join([seed, *identities])).digest()


def reply_key(seed: bytes, blocks: Sequence[Block], turn: int) -> bytes:
    """Return a key for a turn that outlasts changes around it: that of its reply, or of the first message.

    A request that ended in this turn had the reply too, whatever reminder it ended with.
    """
    span = reply_span(turn, blocks)
    reply = [block for block in blocks[span] if block.kind is not Kind.THINKING]
    if not any(block.ident for block in reply):  # many replies are a word or two, so they are named with what precedes
        before = max(span.start - 1, 0) if turn else span.start
        reply[:0] = blocks[before : before + 1]
    return key_of(seed, b"turn", *map(identity_of, reply))


def opening_keys(seed: bytes, first_message: Block) -> list[bytes]:
    """Return keys for a first message and for its first line, which a reminder at the message's end leaves alone."""
    first_line = first_message.text[:_LONGEST_LINE].partition("\n")[0]
    return [sha256(b"opens" + seed + part).digest() for part in (identity_of(first_message), first_line.encode())]


def earlier_turns(newest: int) -> list[int]:
    """Return the turns in which the previous request may have ended, the likeliest first.

    Most clients add one turn. Some add several of their own, as Aider does for the files that it has edited.
    """
    if newest == 1:
        return [0]
    return list(range(newest - 1, max(newest - _MOST_ADDED_TURNS, 1) - 1, -1))


def text_keys(seed: bytes, blocks: Sequence[Block]) -> Iterator[bytes]:
    """Yield keys for samples of a request's longest texts. One that repeats much of it is likely to have one."""
    texts = (block.text for block in blocks if block.kind is not Kind.TOOL and len(block.text) >= _LEAST_TEXT_CHARS)
    for text in nlargest(_MOST_TEXTS, texts, key=len):
        lines = nsmallest(_SAMPLED_LINES, long_lines(text[:_SAMPLED_CHARS]), key=lambda line: crc32(line.encode()))
        for sample in (text[:_EDGE_CHARS], text[-_EDGE_CHARS:], *lines):
            yield key_of(seed, sample.encode())


def long_lines(text: str) -> list[str]:
    """Return the lines that are long enough to tell one text from another."""
    return [line for line in text.splitlines(keepends=True) if len(line) >= _LEAST_LINE_CHARS]


def dropped_reminder(earlier: Layers, later: Layers) -> Layers:
    """Return the closing reminder of one request's messages, which a later request's lack; empty if there is none.

    A reminder is text at the very end. The later request has the model's reply in its place, or has the same block cut
    short if the reminder was the end of the user's own words.
    """
    shared = shared_length(earlier, later)
    tail = earlier[shared:]
    if not tail or shared == len(later) or later[-1].turn <= earlier[-1].turn:
        return []
    if not all(layer.kind in REMINDER_KINDS and layer.turn == earlier[-1].turn for layer in tail):
        return []
    successor = later[shared]
    is_cut = len(tail) == 1 and successor.kind is tail[0].kind and successor.chars < tail[0].chars
    is_replaced = shared > 0 and successor.role == "assistant"
    if is_cut or is_replaced:
        return tail
    return []
