"""What can be said of a request without its reply and without the ledger.

Each analysis is made from the one before it in the conversation, which the conversation's memo keeps. So it costs time
only for the blocks that differ, and comes out the same if the memo is empty or holds another request's.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import final

from msgspec import structs

from pxcache_core.agents.content import Bucket
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.cache import Shape
from pxcache_core.costs.measured import MeasuredLayers, TokenSums
from pxcache_core.diagnostics.event import Pages, Prefixes
from pxcache_core.diagnostics.landmarks import Landmarks
from pxcache_core.formats.fields import dig, word
from pxcache_core.formats.parts import marker_of
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.layers import BlockFingerprint, CachedBlocks, MeasureBlock, fingerprints, label


class Contents:
    """One version of a request, the client's or the one sent: its blocks, their layers, and counts over them."""

    def __init__(self, blocks: list[Block], measure: MeasureBlock, earlier: "Contents | None") -> None:
        earlier_blocks = None
        earlier_layers: list[BlockFingerprint] = []
        self._namespaces: defaultdict[str, int] = defaultdict(int)  # of the calls
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._summaries: defaultdict[int, int] = defaultdict(int)  # by block index
        if earlier:
            earlier_blocks = earlier.cached
            earlier_layers = earlier.layers
            self._namespaces = earlier._namespaces.copy()
            self._counts = earlier._counts.copy()
            self._summaries = earlier._summaries.copy()
        self.cached: CachedBlocks = CachedBlocks(blocks, earlier_blocks)
        self.layers: MeasuredLayers = MeasuredLayers(fingerprints(self.cached, measure, earlier_layers), earlier_layers)
        for block in self.cached.dropped:
            self._count(block, -1)
        for block in self.cached.added:
            self._count(block, 1)

    def _count(self, block: Block, times: int) -> None:
        counts = self._counts
        for image in block.images:
            if image.size:
                counts["pages"] += times
                counts["pixels"] += times * image.size[0] * image.size[1]
                counts["page chars"] += times * len(image.data)
            else:
                counts["guessed"] += times
        if block.attached or block.kind is Kind.OPAQUE:
            counts["guessed"] += times
        if block.kind is Kind.THINKING:
            counts["sealed chars"] += times * len(block.ident)
        elif block.kind is Kind.CALL:
            self._namespaces[namespace_of(block)] += times
        elif block.kind is Kind.OPAQUE and block.name == "compaction" and dig(block.node, "content"):
            self._summaries[block.index] += times  # one without content has failed

    @property
    def pages(self) -> Pages | None:
        """The images that pxcache drew."""
        counts = self._counts
        if not counts["pages"]:
            return None
        return Pages(counts["pages"], counts["pixels"], counts["page chars"] * 3 // 4)

    @property
    def namespaces(self) -> set[str]:
        """The namespaces of its calls."""
        return {name for name, calls in self._namespaces.items() if calls}

    @property
    def is_size_guessed(self) -> bool:
        """Whether it holds the client's images, files or other content whose tokens can only be guessed."""
        return self._counts["guessed"] > 0

    @property
    def sealed_chars(self) -> int:
        """The length of the signatures of its reasoning."""
        return self._counts["sealed chars"]

    @property
    def compacted_before(self) -> int:
        """The index of the provider's own summary, ahead of which it reads no messages; else 0."""
        return max((index for index, count in self._summaries.items() if count), default=0)

    def prefixes(self, whole: MeasuredLayers, body: bytes) -> Prefixes:
        """Return what an event says of this version. `whole` are its layers with any that the provider holds."""
        chars = sum(self.layers.chars.values()) + sum(len(block.text) for block in self.cached.hidden)
        return Prefixes(whole.hashes[whole.head].hex(), whole.hashes[len(whole)].hex(), chars, len(body))


@final
class RequestAnalysis:
    """Both versions of a request, and the parts of its opening that reports name."""

    def __init__(self, exchange: Exchange, earlier: "RequestAnalysis | None", twin: "RequestAnalysis | None") -> None:
        if earlier and earlier._model != exchange.model.name:  # each model measures in its own way
            earlier = None
        measure = exchange.context.estimator.measure
        self._model: str = exchange.model.name
        if twin and twin.client.cached.source is exchange.prompt.blocks:
            self.client: Contents = twin.client
            self.landmarks: Landmarks = twin.landmarks
        else:
            self.client = Contents(exchange.prompt.blocks, measure, earlier and earlier.client)
            core_tools = exchange.context.core_tools
            self.landmarks = Landmarks.of(self.client.cached, earlier and earlier.landmarks, core_tools)
        self.sent: Contents = self.client
        if exchange.changed:
            self.sent = Contents(exchange.blocks, measure, earlier and earlier.sent)
        # Deferred tools and the billing line are not cached, but count as the client's text. There may be hundreds.
        known = earlier._hidden if earlier else {}
        self._hidden: dict[bytes, tuple[int, int, str]] = {
            block.digest: known.get(block.digest) or measure(block) for block in self._hidden_head()
        }

    def is_of(self, exchange: Exchange) -> bool:
        """Return whether this is the analysis of that very request, as it came and as it goes out."""
        sent = exchange.blocks if exchange.changed else exchange.prompt.blocks
        return self.client.cached.source is exchange.prompt.blocks and self.sent.cached.source is sent

    def _hidden_head(self) -> list[Block]:
        return [block for block in self.client.cached.static if block.hidden]

    def text_by_bucket(self) -> dict[Bucket, tuple[int, int]]:
        """Return the characters and the unscaled tokens of each kind of text that the client sent."""
        chars = self.client.layers.chars
        tokens = self.client.layers.text_tokens
        for block in self._hidden_head():
            _, text_tokens, bucket = self._hidden[block.digest]
            chars[bucket] += len(block.text)
            tokens[Bucket(bucket)] += text_tokens
        return {bucket: (chars[bucket], count) for bucket, count in tokens.items() if chars[bucket]}

    def shape(self, exchange: Exchange, layers: MeasuredLayers, scales: Mapping[Bucket, float], *, sent: bool) -> Shape:
        """Return the client's request or the `sent` one as the cache sees it, given its layers."""
        sums = layers.sums(scales)
        if self.client.compacted_before:
            sums = _without_compacted(layers, sums, self.client.compacted_before)
        return Shape(layers, sums, exchange.model.cache, sent_prompt(exchange) if sent else exchange.prompt)


def analyse(exchange: Exchange, twin: RequestAnalysis | None = None) -> RequestAnalysis:
    """Return the analysis of a request, and keep it for the conversation's next.

    `twin` is that of the same request under other settings, and may spare the work on the client's version.
    """
    earlier: RequestAnalysis | None = exchange.memo.kept.get("analysis")
    if earlier and earlier.is_of(exchange):
        return earlier
    analysis = RequestAnalysis(exchange, earlier, twin)
    exchange.memo.kept["analysis"] = analysis
    return analysis


def sent_prompt(exchange: Exchange) -> Prompt:
    """Return the prompt with the cache settings that went out: a longer lifetime, or no automatic marker."""
    prompt = exchange.prompt
    return structs.replace(prompt, body=exchange.value, marker=prompt.marker and marker_of(exchange.value))


def namespace_of(call: Block) -> str:
    return label(word(dig(call.node, "namespace")))


def _without_compacted(layers: MeasuredLayers, sums: TokenSums, summary: int) -> TokenSums:
    """Return the sums without the messages ahead of the block with the index `summary`."""
    head = layers.head
    first = bisect_left(layers, summary, head, key=lambda layer: layer.origin)
    return TokenSums(len(layers), lambda length: sums[min(length, head)] + sums[max(length, first)] - sums[first])
