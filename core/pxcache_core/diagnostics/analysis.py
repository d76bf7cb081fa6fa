"""What can be said of a request without its reply, and so can be worked out while the provider is busy."""

from dataclasses import dataclass

from pxcache_core.diagnostics import landmarks
from pxcache_core.diagnostics.describe import describe
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import begin_event
from pxcache_core.diagnostics.sent_text import add_form_keys
from pxcache_core.formats.base import dig
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.layers import BlockFingerprint, layers_of


@dataclass(frozen=True)
class RequestAnalysis:
    event: Event  # with nothing in it that takes the reply or an earlier request
    client: list[BlockFingerprint]
    sent: list[BlockFingerprint]
    opening: list[Block]
    tags: dict[str, bytes]
    summary: bytes | None  # the digest of the message that stands for a compacted history
    compacted_before: int  # the index of the provider's own summary, ahead of which it reads no messages; else 0


def analyse(exchange: Exchange) -> RequestAnalysis:
    blocks, measure, totals = exchange.prompt.blocks, exchange.context.estimator.measure, exchange.memo
    client = sent = layers_of(blocks, measure, totals, "client", exchange.model.name)
    if exchange.changed:
        sent = layers_of(exchange.blocks, measure, totals, "sent", exchange.model.name)
    opening, tags = landmarks.opening(blocks), landmarks.tagged_blocks(exchange.prompt.system)
    event = begin_event(exchange, exchange.role)
    describe(event, exchange, client)
    if exchange.changed:
        add_form_keys(event, exchange, client)
    event.turn = blocks[-1].turn + 1 if blocks else 0
    event.instructions_sha256 = landmarks.instructions_hash(opening)
    event.first_message_sha256 = landmarks.first_message_hash(opening)
    event.unknown_tags = landmarks.unknown_tags(tags)
    return RequestAnalysis(
        event, client, sent, opening, tags, landmarks.summary_hash(opening), _compacted_before(exchange.prompt)
    )


def _compacted_before(prompt: Prompt) -> int:
    summaries = (block for block in reversed(prompt.blocks) if block.name == "compaction" and block.kind is Kind.OPAQUE)
    return next((block.index for block in summaries if dig(block.node, "content")), 0)  # one without content failed
