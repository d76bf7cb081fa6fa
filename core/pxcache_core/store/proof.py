"""Evidence that a request continues an earlier one, and does not merely use the same words.

Only a proven parent may pass on text that the request does not hold itself. The evidence is what the provider said
to that parent: an id or a signature that it made at random, or enough reply text under the same credential.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import attrgetter

from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.store.chain import Chain, digest
from pxcache_core.store.records import Evidence

PROOF = 500  # characters of reply text; a random id weighs as much

_MOST_IDS = 8  # of one reply
_MOST_KEPT = 50
_ID_CHARS = 200
_PADDING = re.compile(r"(.)\1{3,}")
_TOKEN = re.compile(r"[A-Za-z0-9]+")
_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


def is_random(ident: str) -> bool:
    """Return whether an id looks drawn at random, unlike `call_1`, a name or a time."""
    bare = _UUID.sub(lambda found: found[0].replace("-", ""), ident[:_ID_CHARS])
    token = max(_TOKEN.findall(_PADDING.sub(r"\1", bare)), key=len, default="")
    if len(set(token)) < 7 or token.isdigit():
        return False
    classes = [(char.isdigit(), char.isupper()) for char in token]
    return len(token) >= 16 or sum(one != other for one, other in pairwise(classes)) >= 4


def of_reply(
    chain: Chain, tip: bytes, credential: str, turn: int, ids: Iterable[tuple[str, str]], text: str
) -> list[Evidence]:
    """Return the evidence in the reply to a request that ended at `tip`. Each id comes with its tool's name, if any."""
    given = [(ident, name) for ident, name in ids if ident][:_MOST_IDS]
    found = [Evidence(digest(tip, ident), turn, PROOF * is_random(ident.replace(name, ""))) for ident, name in given]
    if text := text.strip():
        found.append(Evidence(digest(tip, text + ("" if chain.is_legacy else credential)), turn, len(text)))
    return found


def held(blocks: Sequence[Block], chain: Chain, credential: str, turn: int) -> list[Evidence]:
    """Return the evidence in the reply that a request holds at this turn."""
    tip, ids, text = _reply_at(blocks, chain, turn)
    return of_reply(chain, tip, credential, turn, ids, text)


def held_ids(blocks: Sequence[Block], chain: Chain, turn: int) -> list[bytes]:
    """Return the keys of the random ids and signatures in the reply that a request holds at this turn."""
    tip, ids, _ = _reply_at(blocks, chain, turn)
    return [piece.key for piece in of_reply(chain, tip, "", turn, ids, "") if piece.weight]


def _reply_at(blocks: Sequence[Block], chain: Chain, turn: int) -> tuple[bytes, list[tuple[str, str]], str]:
    """Return where the request that got this turn's reply ended, and the reply's ids and text."""
    start, end = (bisect_left(blocks, at, key=attrgetter("turn")) for at in (turn, turn + 1))
    tip = next((chain.keys[index] for index in range(start - 1, -1, -1) if index in chain.keys), b"")
    reply = [block for block in blocks[start:end] if block.role == "assistant"]
    ids = [(ident, block.name) for block in reply for ident in (block.ident, block.signature)]
    return tip, ids, "".join(block.text for block in reply if block.kind is Kind.REPLY)


def suffices(evidence: Iterable[Evidence]) -> bool:
    return sum(piece.weight for piece in evidence) >= PROOF


def trimmed(evidence: Iterable[Evidence]) -> tuple[Evidence, ...]:
    """Return the first pieces, to several times what proves, since a client may later strip some of its replies."""
    kept: list[Evidence] = []
    for piece in evidence:
        if len(kept) >= _MOST_KEPT or sum(min(one.weight, PROOF) for one in kept) >= 4 * PROOF:
            break
        kept += [piece] if piece.weight else []
    return tuple(kept)
