"""Explains the miss of a request that continues no conversation, but repeats much of another such request.

Applications send these: one document or one long system prompt, and many questions.
"""

from collections.abc import Iterator, Sequence
from heapq import nlargest, nsmallest
from typing import Any, NamedTuple
from zlib import crc32

from msgspec import Struct, structs

from pxcache_core.catalog.models import Model
from pxcache_core.costs.cache import CacheState, Shape
from pxcache_core.diagnostics.billing import Account
from pxcache_core.diagnostics.branch_store import Branch, load_branches
from pxcache_core.diagnostics.causes import Cause, Miss, Verdict, priced
from pxcache_core.diagnostics.diff import first_difference, split_from
from pxcache_core.diagnostics.traces import Change, Traces
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import static_length
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session, Table

_MOST_TEXTS, _LEAST_TEXT_CHARS = 3, 1000
_EDGE_CHARS = 200
_SAMPLED_LINES, _LEAST_LINE_CHARS = 2, 16
_MOST_CANDIDATES = 3
# Agents open alike too, and then go on. So with tools, only a run of openings that did not go on shows a pattern.
_LEAST_EARLIER_WITH_TOOLS = 2


class Opening(Struct, frozen=True, array_like=True):
    branch: bytes
    alike: int  # how many requests in a row, up to this one, repeated one another and had not gone on


OPENINGS = Table(b"y", Opening)  # by a sample of the request


class Overlap(NamedTuple):
    """What a request repeats of an earlier one, as shares of its tokens, by their place around the first difference."""

    branch: Branch
    change: Change
    ahead: float  # in whole blocks
    inside: float  # at the start of the block that differs
    behind: float

    @property
    def share(self) -> float:
        return self.ahead + self.inside + self.behind

    @property
    def entries(self) -> Branch:
        """The earlier request with its cache entries, but none of the sums that belong to its own conversation."""
        client, sent = (
            CacheState(one.model, one.entries) for one in (self.branch.client_warmth, self.branch.sent_warmth)
        )
        return structs.replace(self.branch, client_warmth=client, sent_warmth=sent, reported=None, counted=None)

    def explain(self, account: Account, model: Model) -> Miss | None:
        """Return the request's miss, or None if it read about all that it repeats."""
        sent, rules = account.sent, model.cache
        ahead, inside, behind = (round(share * sent.shape.tokens) for share in (self.ahead, self.inside, self.behind))
        repeated = ahead + inside + behind
        # An entry that was there and went unread is not the client's doing, and nor is one that it cannot ask for.
        read = max(
            account.read, account.predicted, 0 if sent.shape.needs_markers or rules.breakpoints else ahead + inside
        )
        if repeated < rules.minimum or repeated - read <= sent.slack(repeated):
            return None
        unread = {
            Cause.SHARED_UNMARKED: ahead - read,
            Cause.SHARED_IN_BLOCK: min(inside, ahead + inside - read),
            Cause.CLOCK if self.change.only_clock else Cause.SHARED_BEHIND_CHANGE: behind,
        }
        cause, detail = max(unread, key=unread.__getitem__), f"{repeated:,} tokens repeat another request"
        return priced(Verdict(cause, detail, self.change.found), repeated - read, account, model, sent.now)


class OneShot:
    """A request that opens a conversation, beside the recent one under its credential that it repeats most of."""

    def __init__(self, session: Session, traces: Traces, exchange: Exchange, shape: Shape) -> None:
        """`shape` is that of the client's request."""
        self._session, self._traces, self._blocks, self._shape = session, traces, exchange.prompt.blocks, shape
        request, tools = exchange.request, sum(layer.kind is Kind.TOOL for layer in shape.layers)
        seed = digest(request.host, request.credential, exchange.model.name, shape.prefixes[tools])
        self._keys = [digest(seed, sample)[:16] for sample in _samples(shape, self._blocks)]
        found = session.get_many(OPENINGS, self._keys)
        alike = {found[key].branch: found[key].alike for key in self._keys if key in found}
        overlaps = (
            self._overlap_with(branch)
            for branch in load_branches(session, list(alike)[:_MOST_CANDIDATES])
            if branch.client[-1].turn == shape.layers[-1].turn
            and request.at <= max(branch.at + shape.rules.seconds(), branch.sent_warmth.expires)
        )
        best = max(filter(None, overlaps), key=lambda overlap: overlap.share, default=None)
        self._earlier = alike[best.branch.key] if best else 0
        self.overlap = None if tools and self._earlier < _LEAST_EARLIER_WITH_TOOLS else best

    def records(self, branch: bytes) -> dict[bytes, Any]:
        """Return the records by which later one-shot requests find this one, which is stored as `branch`."""
        return OPENINGS.records(dict.fromkeys(self._keys, Opening(branch, self._earlier + 1)))

    def _overlap_with(self, branch: Branch) -> Overlap | None:
        shape, blocks = self._shape, self._blocks
        if (split := split_from(branch.client, shape.layers)) is None:
            return None
        at, change = split.found.layer, self._traces.locate(self._session, split, blocks[split.new.origin])
        digests, inside, behind = {layer.digest for layer in branch.client[at:]}, 0.0, 0.0
        for place, layer in enumerate(shape.layers[at:], at):
            tokens = shape.sums[place + 1] - shape.sums[place]
            start, per_char = (change.found.offset or 0) if place == at else 0, tokens / max(layer.chars, 1)
            inside += start * per_char
            if layer.digest in digests:
                behind += tokens
            elif place < len(branch.client) and (old := self._traces.text(self._session, branch.client[place].digest)):
                behind += _repeated_chars(old[start:], blocks[layer.origin].text[start:]) * per_char
        return Overlap(branch, change, *(tokens / max(shape.tokens, 1) for tokens in (shape.sums[at], inside, behind)))


def _samples(shape: Shape, blocks: Sequence[Block]) -> Iterator[bytes | str]:
    """Yield a few parts of a request, of which another that repeats much of it is likely to have one."""
    yield shape.prefixes[-2]
    texts = (block.text for block in blocks if block.kind is not Kind.TOOL and len(block.text) >= _LEAST_TEXT_CHARS)
    for text in nlargest(_MOST_TEXTS, texts, key=len):
        yield from (text[:_EDGE_CHARS], text[-_EDGE_CHARS:])
        yield from nsmallest(_SAMPLED_LINES, _lines(text), key=lambda line: crc32(line.encode()))
    yield shape.prefixes[static_length(shape.layers)]


def _repeated_chars(old: str, new: str) -> int:
    """Return roughly how much of `new` is in `old`: as whole lines, or at its start and end."""
    known, start = set(_lines(old)), first_difference(old, new)
    at_edges = start + first_difference(old[start:][::-1], new[start:][::-1])
    return max(at_edges, sum(len(line) for line in _lines(new) if line in known))


def _lines(text: str) -> list[str]:
    return [line for line in text.splitlines(keepends=True) if len(line) >= _LEAST_LINE_CHARS]
