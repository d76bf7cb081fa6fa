"""Lets a conversation move between the proxies that share a ledger."""

from typing import Any

from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.resume import Resumed
from pxcache_core.store import proof, records
from pxcache_core.store.session import Session, Table

_LATEST = Table(b"L", float)  # by conversation: the time of its latest request


def latest_record(exchange: Exchange) -> dict[bytes, Any]:
    """Return the record by which other proxies learn that a conversation has gone on with this request."""
    return _LATEST.record(exchange.turn.conversation, exchange.request.at) if exchange.turn else {}


def has_gone_on(session: Session, conversation: bytes, since: float) -> bool:
    """Return whether any proxy has stored a request of the conversation after this time."""
    return (session.get(_LATEST, conversation) or since) > since


def awaited_reply(session: Session, resumed: Resumed) -> bool:
    """Wait for another proxy to store the reply that a request builds on. Return whether that has only now come.

    A client can be faster than the proxy that gave it the reply. Without its records the parent may be unproven and
    the state of the cache is unknown, so other bytes might go out.
    """
    return session.wait_for(*_missing(resumed))


def _missing(resumed: Resumed) -> tuple[Table[Any], list[bytes]]:
    """Return the records that a reply in the request would have left, if they may be on their way."""
    lineage, blocks = resumed.checkpoint.lineage, resumed.context.prompt.blocks
    if delta := lineage.resumed:
        return records.RESUMPTIONS, [] if delta.whole or delta.length else [delta.tip]
    parent = lineage.parent
    if lineage.turn or parent is None or parent.recognised:
        return records.REPLIES, []
    # Conversations that open alike share their first turn, so the reply that is stored for it may be another's.
    if resumed.cache and not (parent.key == parent.turn.conversation and lineage.borrows):
        return records.REPLIES, []
    reply = proof.held(blocks, lineage.chain, lineage.credential, blocks[parent.end].turn + 1)
    return records.REPLIES, [piece.key for piece in reply]
