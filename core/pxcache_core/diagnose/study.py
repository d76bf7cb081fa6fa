"""What can be said of a request without its reply, and so can be worked out while the provider is busy."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from pxcache_core.cache.model import Shape
from pxcache_core.content import Bucket
from pxcache_core.diagnose import landmarks
from pxcache_core.diagnose.branches import Anchors
from pxcache_core.diagnose.describe import describe, prefixes
from pxcache_core.diagnose.ending import begin_event
from pxcache_core.diagnose.event import Event, Prefixes
from pxcache_core.layers import Layer, RecentHashes, layers_as_sent, layers_of
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.prompt import Block


@dataclass(frozen=True)
class Outline:
    """The client's request and the one sent, as the provider's cache sees them."""

    client: Shape
    sent: Shape
    anchors: Anchors
    prefixes: tuple[Prefixes, Prefixes]


@dataclass(frozen=True)
class Study:
    event: Event  # with nothing in it that takes the reply or an earlier request
    layers: tuple[list[Layer], list[Layer]]  # of the client's request and of the one sent
    outline: Outline | None  # None for a delta, whose history is filled in once the reply has come
    opening: list[Block]
    tags: dict[str, bytes]
    summary: bytes | None
    scales: dict[Bucket, float]  # of its token estimates


class Studies:
    def __init__(self) -> None:
        self._ahead: WeakKeyDictionary[Exchange, Study] = WeakKeyDictionary()
        self._hashes = RecentHashes()

    def make_ahead(self, exchange: Exchange) -> None:
        self._ahead[exchange] = self._make(exchange)

    def take(self, exchange: Exchange) -> Study:
        """The one made ahead, unless the reply has since corrected its estimates."""
        study = self._ahead.pop(exchange, None)
        return study if study and study.scales == exchange.job.estimator.scales else self._make(exchange)

    def outline(self, exchange: Exchange, own: Sequence[Layer], out: Sequence[Layer]) -> Outline:
        job = exchange.job
        line = exchange.turn.conversation if exchange.turn else b""
        client, sent = Shape(own, job.model.cache, job.prompt), Shape(out, job.model.cache, job.prompt)
        client.prefixes = self._hashes.of(own, b"client" + line)
        sent.prefixes = client.prefixes if out is own else self._hashes.of(out, b"sent" + line)
        reported = (
            prefixes(client, job.prompt.blocks, len(job.request.body)),
            prefixes(sent, exchange.rewrite.blocks, len(exchange.body)),
        )
        return Outline(client, sent, Anchors(own), reported)

    def _make(self, exchange: Exchange) -> Study:
        job, blocks = exchange.job, exchange.job.prompt.blocks
        own = out = layers_of(blocks, job.estimator.blocks(blocks))
        if exchange.changed:
            out = layers_as_sent(exchange.rewrite.blocks, own, job.estimator.blocks)
        opening, tags = landmarks.opening(blocks), landmarks.tagged_blocks(job.prompt.system)
        event = begin_event(exchange, exchange.role)
        describe(event, exchange, own)
        event.turn = blocks[-1].turn + 1 if blocks else 0
        event.instructions_sha256 = landmarks.instructions_hash(opening)
        event.first_message_sha256 = landmarks.first_message_hash(opening)
        event.unknown_tags = landmarks.unknown_tags(tags)
        outline = self.outline(exchange, own, out) if job.thread.resumed is None else None
        return Study(event, (own, out), outline, opening, tags, landmarks.summary_hash(opening), job.estimator.scales)
