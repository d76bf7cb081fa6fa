"""Estimates what it would cost an agent to get back what pxcache took out of its view.

The recorded agent saw everything, so this is a cautious guess: it fetches a hidden block again whenever its next action
quotes something that only this block held, and it redoes a part of the thinking that was dropped.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from pxcache_core.conversation.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import as_text
from pxcache_core.prompt.memo import common_length
from pxcache_core.prompt.usage import Reply
from pxcache_core.steps.hidden_lines import lines_of

_THOUGHT_AGAIN = 0.2  # the share of dropped thinking that is done again
_CALL_TOKENS = 100  # of the call that fetches a block
_SHORTEST_LINE = 20
_WORD = re.compile(r"\w[\w./-]{6,}\w")
_NOT_PROSE = re.compile(r"[\d_./]|[a-z][A-Z]")


class _BlockCounts:
    """Counts the blocks of a conversation's newest request. An update costs time only for the blocks that differ."""

    def __init__(self) -> None:
        self.counts: Counter[Hashable] = Counter()
        self._blocks: Sequence[Block] = []

    def update(self, blocks: Sequence[Block]) -> dict[Hashable, Block]:
        """Take the next request's blocks, and return those that came or went, by key."""
        kept = common_length(self._blocks, blocks)
        changed = [*self._blocks[kept:], *blocks[kept:]]
        self.counts.subtract(map(_key, self._blocks[kept:]))
        self.counts.update(map(_key, blocks[kept:]))
        self._blocks = blocks
        return {_key(block): block for block in changed}


class RereadEstimate:
    """Follows one conversation. Costs are in plain input tokens."""

    def __init__(self) -> None:
        self._client = _BlockCounts()
        self._sent = _BlockCounts()
        self._once_hidden: set[Hashable] = set()
        self._holders: dict[str, Block] = {}  # for each quotable string, the smallest hidden block that has it
        self._fetched: dict[Hashable, int] = {}  # with the tokens of each

    def cost(self, exchange: Exchange, reply: Reply) -> float:
        """Return what re-reads add to this request: carrying the earlier ones, and making new ones."""
        model = exchange.model
        estimator = exchange.context.estimator
        dropped_thinking = []
        for block in self._newly_hidden(exchange):
            if block.kind is Kind.THINKING:
                dropped_thinking.append(block)
            else:
                self._index(block)
        carried = sum(tokens for key, tokens in self._fetched.items() if self._is_hidden(key))
        cost = carried * model.cache.read + sum(estimator.blocks(dropped_thinking)) * _THOUGHT_AGAIN * model.output
        wanted = self._wanted(exchange, reply)
        if wanted:
            sizes = [size + _CALL_TOKENS for size in estimator.blocks(wanted)]
            self._fetched.update(zip(map(_key, wanted), sizes, strict=True))
            asking = (reply.usage.input or 0) * model.cache.read + len(wanted) * _CALL_TOKENS * model.output
            cost += asking + sum(sizes) * exchange.context.pricing.write
        return cost

    def _is_hidden(self, key: Hashable) -> bool:
        return self._client.counts[key] > 0 and self._sent.counts[key] == 0

    def _newly_hidden(self, exchange: Exchange) -> list[Block]:
        """Return the client's blocks that this request is the first to leave out."""
        changed = self._sent.update(exchange.blocks) | self._client.update(exchange.prompt.blocks)
        new = {key: block for key, block in changed.items() if self._is_hidden(key) and key not in self._once_hidden}
        self._once_hidden.update(new)
        return sorted(new.values(), key=lambda block: block.index)

    def _index(self, block: Block) -> None:
        value = block.call.arguments if block.kind is Kind.CALL and block.call else block.text
        for quote in _quotable(value):
            if quote not in self._holders or len(block.text) < len(self._holders[quote].text):
                self._holders[quote] = block

    def _wanted(self, exchange: Exchange, reply: Reply) -> list[Block]:
        """Return the hidden blocks that the reply quotes from, and that were not fetched before."""
        if not self._holders:
            return []
        action = [call.arguments for call in reply.calls.values()] or reply.text
        wanted = {}
        for quote in set(_quotable(action)):
            holder = self._holders.get(quote)
            if holder is None or holder.digest in self._fetched or not self._is_hidden(holder.digest):
                continue
            escaped = as_text(quote)[1:-1]
            if not any(quote in block.text or escaped in block.text for block in reversed(exchange.blocks)):
                wanted[holder.digest] = holder
        return list(wanted.values())


def _key(block: Block) -> Hashable:
    """Return what tells a block from others. Thinking may have no text, and so no digest of its own."""
    if block.kind is Kind.THINKING:
        return block.ident, block.digest
    return block.digest


def _quotable(value: Any) -> Iterator[str]:
    """Yield what cannot be written from memory in a JSON value: long lines, paths, names in code and numbers."""
    if isinstance(value, str):
        yield from (line for line in map(str.strip, lines_of(value)) if len(line) >= _SHORTEST_LINE)
        yield from filter(_NOT_PROSE.search, set(_WORD.findall(value)))
    elif isinstance(value, dict):
        yield from _quotable(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _quotable(item)
