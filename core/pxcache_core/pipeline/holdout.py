"""Draws the conversations that run under `observe`, so that a report can compare the others with them."""

import hmac

from pxcache_core.pipeline.parsing import Parsed
from pxcache_core.store.lineage import Lineage

HELD_OUT, TREATED = "held_out", "treated"


def group_of(parsed: Parsed, lineage: Lineage, percent: float) -> str:
    """Return the conversation's group; empty if the holdout is off, or was when the conversation opened.

    The draw is a hash of the opening request, keyed with the credential, so every process draws alike.
    """
    if not percent:
        return ""
    if turn := lineage.turn or (lineage.parent.turn if lineage.parent else None):
        return turn.group
    if lineage.resumed or parsed.prompt.blocks[-1].turn or parsed.request.bypass:
        return ""
    drawn = int.from_bytes(hmac.digest(parsed.request.credential.encode(), lineage.key, "sha256")[:6])
    return HELD_OUT if 100 * drawn < percent * 2**48 else TREATED
