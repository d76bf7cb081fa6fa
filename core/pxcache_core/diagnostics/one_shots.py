"""Explains the miss of a request that continues no conversation, but repeats much of another such request.

Applications send these: one document or one long system prompt, and many questions. The loose search finds the
other request by samples of its text.
"""

from typing import NamedTuple

from msgspec import structs

from pxcache_core.catalog.models import Model
from pxcache_core.conversation import similar
from pxcache_core.conversation.branch_store import Branch
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.cache import CacheState, Shape
from pxcache_core.costs.prefixes import key_of
from pxcache_core.diagnostics.billing import Account
from pxcache_core.diagnostics.branches import BranchSearch
from pxcache_core.diagnostics.cause_rules import find_cause
from pxcache_core.diagnostics.causes import Miss, price_miss
from pxcache_core.diagnostics.comparison import Comparison
from pxcache_core.diagnostics.diff import first_difference, split_from
from pxcache_core.diagnostics.miss_facts import MissFacts, SharedText
from pxcache_core.diagnostics.traces import LocatedChange
from pxcache_core.store.chain import digest

# Agents open alike too, and then go on. So with tools, only a run of openings that did not go on shows a pattern.
_LEAST_EARLIER_WITH_TOOLS = 2


class Overlap(NamedTuple):
    """What a request repeats of an earlier one, as shares of its tokens, by their place around the first difference."""

    branch: Branch
    change: LocatedChange
    ahead: float  # in whole blocks
    inside: float  # at the start of the block that differs
    behind: float

    @property
    def share(self) -> float:
        return self.ahead + self.inside + self.behind

    @property
    def entries(self) -> Branch:
        """The earlier request with its cache entries, but none of the sums that belong to its own conversation."""
        branch = self.branch
        return structs.replace(
            branch,
            client_cache=CacheState(branch.model, branch.client_cache.entries),
            sent_cache=CacheState(branch.model, branch.sent_cache.entries),
            reported=None,
            counted=None,
        )

    def miss(self, account: Account, model: Model) -> Miss | None:
        """Return the request's miss, or None if it read about all that it repeats."""
        sent = account.sent
        ahead = round(self.ahead * sent.shape.tokens)
        inside = round(self.inside * sent.shape.tokens)
        behind = round(self.behind * sent.shape.tokens)
        repeated = ahead + inside + behind
        # An entry that was there and went unread is not the client's doing, and nor is one that it cannot ask for.
        read = max(account.read, account.predicted)
        if not (sent.shape.needs_markers or model.cache.breakpoints):
            read = max(read, ahead + inside)
        if repeated < model.cache.minimum or repeated - read <= sent.slack(repeated):
            return None
        shared = SharedText(
            place=self.change.found,
            repeated=repeated,
            unread_ahead=ahead - read,
            unread_inside=min(inside, ahead + inside - read),
            unread_behind=behind,
            only_clock=self.change.only_clock,
        )
        verdict = find_cause(MissFacts(shared=shared))
        lost = repeated - read
        return price_miss(verdict, lost, account.billed, model, sent.now, is_reported=account.is_read_reported)


class OneShot:
    """A request that opens a conversation, beside the recent one under its credential that it repeats most of."""

    def __init__(self, search: BranchSearch, exchange: Exchange, shape: Shape) -> None:
        """`shape` is that of the client's request."""
        self._blocks = exchange.prompt.blocks
        self._shape = shape
        request = exchange.request
        layers = shape.layers
        tools = len(exchange.prompt.tools)
        seed = digest(request.host, request.credential, exchange.model.name, layers.hashes[tools])
        self.keys = [  # by which this request finds others, and they find it
            key_of(seed, layers.hashes[len(layers) - 1]),
            *similar.text_keys(seed, self._blocks),
            key_of(seed, layers.hashes[layers.head]),
        ]
        overlaps = (
            self._overlap_with(earlier)
            for earlier in search.under(self.keys)
            if earlier.branch.client[-1].turn == layers[-1].turn
            and request.at <= max(earlier.branch.at + shape.rules.seconds(), earlier.branch.sent_cache.expires)
        )
        self.overlap = max(filter(None, overlaps), key=lambda overlap: overlap.share, default=None)
        self.earlier_alike = self.overlap.branch.alike if self.overlap else 0
        if tools and self.earlier_alike < _LEAST_EARLIER_WITH_TOOLS:
            self.overlap = None

    def _overlap_with(self, earlier: Comparison) -> Overlap | None:
        branch = earlier.branch
        shape = self._shape
        split = split_from(branch.client, shape.layers)
        if split is None:
            return None
        first = split.found.layer
        change = earlier.locate(split)
        digests = {layer.digest for layer in branch.client[first:]}
        sizes = shape.sizes
        start = change.found.offset or 0  # the characters of a layer that lie ahead of the difference
        inside = start * sizes[first] / max(split.new.chars, 1)
        behind = 0.0
        for at, layer in enumerate(shape.layers[first:], first):
            if layer.digest in digests:
                behind += sizes[at]
            elif at < len(branch.client):
                old = earlier.text_of(branch.client[at])
                repeated = _repeated_chars(old[start:], self._blocks[layer.origin].text[start:])
                behind += repeated * sizes[at] / max(layer.chars, 1)
            start = 0
        total = max(shape.tokens, 1)
        return Overlap(branch, change, shape.sums[first] / total, inside / total, behind / total)


def _repeated_chars(old: str, new: str) -> int:
    """Return roughly how much of `new` is in `old`: as whole lines, or at its start and end."""
    start = first_difference(old, new)
    at_edges = start + first_difference(old[start:][::-1], new[start:][::-1])
    known = set(similar.long_lines(old))
    return max(at_edges, sum(len(line) for line in similar.long_lines(new) if line in known))
