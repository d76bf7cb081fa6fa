"""What a reply teaches the ledger: which turn it answered, where it left the chain, and about the model."""

from collections.abc import Sequence
from typing import Any

from pxcache_core.catalog.models import plain_id
from pxcache_core.costs.tokens import CALIBRATIONS
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.resume import confirmation_key
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import BlockFingerprint
from pxcache_core.prompt.usage import Reply
from pxcache_core.steps import breakpoints
from pxcache_core.store import proof, records
from pxcache_core.store.lineage import response_key
from pxcache_core.store.records import Evidence, Resumption
from pxcache_core.store.session import SHARED_SCOPE, Session


def reply_records(session: Session, exchange: Exchange, reply: Reply, *, broke_off: bool) -> dict[bytes, Any]:
    """Return the records by which later requests find this one, which the provider took."""
    request, lineage = exchange.request, exchange.match
    tip, parent = lineage.chain.tip, lineage.parent
    number = _reply_turn(exchange)
    ids = ((ident, reply.calls[ident].name if ident in reply.calls else "") for ident in reply.idents)
    evidence = proof.of_reply(lineage.chain, tip, request.credential, number, ids, "".join(reply.text))
    stored: dict[bytes, Any] = {}
    if turn := exchange.turn:
        claimed = session.get_many(records.REPLIES, (piece.key for piece in evidence))
        for key in (piece.key for piece in evidence):
            stored |= records.REPLIES.record(key, lineage.key if claimed.get(key, lineage.key) == lineage.key else b"")
        stored |= records.ANSWERED.record(lineage.key, True)
        session.stage(lineage.chain.scope(), records.ANSWERED.record(tip, True))  # all that end here read this one
        if reply.refused:
            stored |= records.REFUSALS.record(turn.conversation, True)
        if exchange.recurrence:
            # A conversation pauses for itself what it was refused for, so only a refusal without a parent counts.
            marked = breakpoints.STEP.name in exchange.changes.steps
            refused = parent is None and turn.retracted == {breakpoints.STEP.name}
            stored |= exchange.recurrence.records(
                exchange.blocks, reply.usage, was_marked=marked, was_refused=refused, broke_off=broke_off
            )
        if parent and parent.key == turn.conversation:
            stored |= records.CONTINUED.record(parent.key, True)
    if reply.id and exchange.wire.stores_responses(exchange.prompt.body):
        key = response_key(reply.id, request.host, request.credential)
        stored |= records.RESUMPTIONS.record(key, _resumption(exchange, reply, number, evidence))
    return stored


def _continues_reply(exchange: Exchange) -> bool:
    """Return whether the request ends within the model's turn, so that a full resend holds both replies as one."""
    blocks = exchange.prompt.blocks
    if not blocks or blocks[-1].static:
        return exchange.match.resumed is not None
    return blocks[-1].role == "assistant"


def _reply_turn(exchange: Exchange) -> int:
    """Return the number of the turn in which a later request holds the reply."""
    blocks = exchange.prompt.blocks
    last = blocks[-1].turn if blocks else (exchange.match.resumed or Resumption()).turn
    return last if _continues_reply(exchange) else last + 1


def _resumption(exchange: Exchange, reply: Reply, turn: int, evidence: list[Evidence]) -> Resumption:
    lineage = exchange.match
    chain, earlier, parent = lineage.chain, lineage.resumed or Resumption(), lineage.parent
    images = [image for block in exchange.blocks for image in block.images]
    calls = reply.known_calls
    said = "".join(reply.text)
    if _continues_reply(exchange):
        held = [block.text for block in exchange.prompt.newest_turn if block.kind is Kind.REPLY]
        said = "".join(held or [earlier.said]) + said
    return Resumption(
        tip=chain.tip,
        length=chain.length,
        scopes=chain.scopes,
        turn_key=lineage.key if exchange.turn else parent.key if parent else b"",
        turn=turn,
        calls=calls,
        pending=tuple(sorted(reply.pending)),
        said="" if reply.calls else said,
        whole=earlier.whole,
        images=earlier.images + len(images),
        image_bytes=earlier.image_bytes + sum(len(image.data) for image in images),
        evidence=proof.trimmed([*evidence, *(parent.evidence if parent else ())]),
        is_legacy=chain.is_legacy,
    )


def learn_of_model(session: Session, exchange: Exchange, reply: Reply, sent: Sequence[BlockFingerprint]) -> None:
    """Stage whether the host served the model that was asked for, and how that model counts the layers `sent`."""
    model, estimator = exchange.model, exchange.context.estimator
    learnt: dict[bytes, Any] = {}
    if reply.model and model.vision and not model.host.trusts_model_id:
        key, confirmed = confirmation_key(exchange.request.host, model), plain_id(reply.model) == model.name
        if session.get(records.CONFIRMED, key) != confirmed:
            learnt |= records.CONFIRMED.record(key, confirmed)
    is_whole, size = (
        not (exchange.match.resumed or exchange.prompt.trimmed or reply.usage.compacted),
        reply.usage.size,
    )
    if is_whole and size and (better := estimator.corrected(exchange.blocks, sent, size)):
        learnt |= CALIBRATIONS.record(model.name.encode(), better)
        estimator.scales = better.scales
    if learnt:
        session.stage(SHARED_SCOPE, learnt)
