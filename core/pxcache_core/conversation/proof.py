"""Evidence that a request continues an earlier one, and does not merely use the same words.

Only a proven parent may pass on text that the request does not hold itself. The evidence is what the provider said
to that parent: an id or a signature that it made at random, or enough reply text under the same credential.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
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
_TURN = attrgetter("turn")


def is_random(ident: str) -> bool:
    """Return whether an id looks drawn at random, unlike `call_1`, a name or a time."""
    return _opens_at_random(ident[:_ID_CHARS])


@lru_cache(256)  # each id is seen in the reply, and again in the next request
def _opens_at_random(opening: str) -> bool:
    without_dashes = _UUID.sub(lambda found: found[0].replace("-", ""), opening)
    token = max(_TOKEN.findall(_PADDING.sub(r"\1", without_dashes)), key=len, default="")
    if len(set(token)) < 7 or token.isdigit():
        return False
    if len(token) >= 16:
        return True
    classes = [(char.isdigit(), char.isupper()) for char in token]
    return sum(one != other for one, other in pairwise(classes)) >= 4


def of_reply(tip: bytes, credential: str, turn: int, ids: Iterable[tuple[str, str]], text: str) -> list[Evidence]:
    """Return the evidence in the reply to a request that ended at `tip`. Each id comes with its tool's name, if any."""
    given = [(ident, name) for ident, name in ids if ident]
    found = []
    for ident, name in given[:_MOST_IDS]:
        weight = PROOF if is_random(ident.replace(name, "")) else 0
        found.append(Evidence(digest(tip, ident), turn, weight))
    text = text.strip()
    if text:
        found.append(Evidence(digest(tip, text + credential), turn, len(text)))
    return found


def in_turn(blocks: Sequence[Block], chain: Chain, credential: str, turn: int) -> list[Evidence]:
    """Return the evidence in the reply that a request holds at this turn."""
    start = bisect_left(blocks, turn, key=_TURN)
    end = bisect_left(blocks, turn + 1, start, key=_TURN)
    tip = next((chain.keys[index] for index in reversed(range(start)) if index in chain.keys), b"")
    reply = [block for block in blocks[start:end] if block.role == "assistant"]
    ids = [(ident, block.name) for block in reply for ident in (block.ident, block.signature)]
    text = "".join([block.text for block in reply if block.kind is Kind.REPLY])
    return of_reply(tip, credential, turn, ids, text)


def suffices(evidence: Iterable[Evidence]) -> bool:
    return sum([piece.weight for piece in evidence]) >= PROOF


def trimmed(evidence: Iterable[Evidence]) -> tuple[Evidence, ...]:
    """Return the first pieces, to several times what proves, since a client may later strip some of its replies."""
    kept: list[Evidence] = []
    weight = 0
    for piece in evidence:
        if len(kept) >= _MOST_KEPT or weight >= 4 * PROOF:
            break
        if piece.weight:
            kept.append(piece)
            weight += min(piece.weight, PROOF)
    return tuple(kept)
