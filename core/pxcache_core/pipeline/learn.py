"""What a reply teaches the ledger: which turn it answered, where it left the chain, and about the model."""

from typing import Any

from pxcache_core.ledger import records
from pxcache_core.ledger.records import Resumption
from pxcache_core.ledger.session import SHARED_SCOPE
from pxcache_core.ledger.thread import reply_keys
from pxcache_core.lru import Lru
from pxcache_core.models import plain_id
from pxcache_core.pipeline.job import CALIBRATIONS, Job
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.usage import Reply

_TOUCH_EVERY_S = 3600
_NOTICEABLE = 0.01  # a smaller correction is not worth studying the request again for, and waits for the next


def learn(exchange: Exchange, reply: Reply, to_store: dict[bytes, Any]) -> None:
    """For a request that the provider took. Adds to `to_store` the records that belong in the request's scope."""
    job, thread = exchange.job, exchange.job.thread
    job.session.expect(records.CONFIRMED, job.confirmation_key)
    if turn := exchange.turn:
        keys = reply_keys(thread.chain.tip, reply.idents, "".join(reply.text))
        claimed = job.session.get_many(records.REPLIES, keys)
        for key in keys:
            to_store |= records.REPLIES.record(key, thread.key if claimed.get(key, thread.key) == thread.key else b"")
        to_store |= records.ANSWERED.record(thread.key, True) | records.ANSWERED.record(thread.chain.tip, True)
        if reply.refused:
            to_store |= records.REFUSALS.record(turn.conversation, True)
        if thread.parent is None:
            to_store |= records.SIGHTINGS.record(thread.head_digest, (job.request.at, thread.chain.tip))
    if reply.id and job.route.wire.stores_responses(job.prompt.body):
        to_store |= records.RESUMPTIONS.record(reply.id.encode(), _resumption(exchange, reply))
    _confirm_model(job, reply)
    _calibrate(exchange, reply)
    _touch_scopes(exchange, job.shop.touched)


def _resumption(exchange: Exchange, reply: Reply) -> Resumption:
    thread, blocks = exchange.job.thread, exchange.job.prompt.blocks
    chain, earlier = thread.chain, thread.resumed or Resumption()
    images = [image for block in exchange.rewrite.blocks for image in block.images]
    return Resumption(
        tip=chain.tip,
        length=chain.length,
        scopes=chain.scopes,
        turn_key=thread.key if exchange.turn else thread.parent_key,
        turn=(blocks[-1].turn if blocks else earlier.turn) + 1,
        calls=reply.calls,
        said="" if reply.calls else "".join(reply.text),
        whole=earlier.whole,
        images=earlier.images + len(images),
        image_bytes=earlier.image_bytes + sum(len(image.data) for image in images),
    )


def _calibrate(exchange: Exchange, reply: Reply) -> None:
    job, scales = exchange.job, exchange.job.estimator.scales
    if reply.usage.input and not (job.thread.resumed or job.prompt.trimmed):
        blocks = [block for block in exchange.rewrite.blocks if not block.hidden]
        if calibration := job.estimator.corrected(blocks, reply.usage.input):
            job.session.put(SHARED_SCOPE, CALIBRATIONS.record(job.model.name.encode(), calibration))
            if any(abs(calibration.scales[bucket] / was - 1) > _NOTICEABLE for bucket, was in scales.items()):
                job.estimator.scales = calibration.scales


def _confirm_model(job: Job, reply: Reply) -> None:
    if reply.model and job.model.vision and not job.model.host.trusts_model_id:
        confirmed = plain_id(reply.model) == job.model.name
        if job.session.get(records.CONFIRMED, job.confirmation_key) != confirmed:
            job.session.put(SHARED_SCOPE, records.CONFIRMED.record(job.confirmation_key, confirmed))


def _touch_scopes(exchange: Exchange, touched: Lru[bytes, float]) -> None:
    """Mark every scope that this conversation reads from as in use, so that none is pruned."""
    job = exchange.job
    scopes = [SHARED_SCOPE, *(scope for _, scope in job.thread.chain.scopes)] if exchange.turn else []
    last = touched.get_many(scopes)
    for scope in scopes:
        if scope not in last or job.request.at - last[scope] > _TOUCH_EVERY_S:
            job.session.put(scope, {})
            touched.put(scope, job.request.at)
