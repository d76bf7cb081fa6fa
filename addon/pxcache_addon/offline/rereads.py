"""Estimates what it would cost an agent to get back what pxcache took out of its view.

The recorded agent saw everything, so this is a cautious guess: it fetches a hidden block again whenever its next action
quotes something that only this block held, and it redoes a part of the thinking that was dropped.
"""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import as_text
from pxcache_core.prompt.usage import Reply, Usage
from pxcache_core.steps.hidden_lines import lines_of

_THOUGHT_AGAIN = 0.2
_CALL_TOKENS = 100  # of the call that fetches a block
_SHORTEST_LINE = 20
_WORD = re.compile(r"\w[\w./-]{6,}\w")
_NOT_PROSE = re.compile(r"[\d_./]|[a-z][A-Z]")


class Rereads:
    """Follows one conversation. Costs are in plain input tokens."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()  # the blocks that have been hidden
        self._holders: dict[str, Block] = {}  # for each quotable string, the smallest hidden block that has it
        self._fetched: dict[Hashable, int] = {}  # with the tokens of each

    def cost(self, exchange: Exchange, usage: Usage, reply: Reply) -> float:
        """Return what re-reads add to this request: carrying the earlier ones, and making new ones."""
        model, sizes_of = exchange.model, exchange.context.estimator.blocks
        sent = set(map(_key, exchange.blocks))
        hidden = {key: block for block in exchange.prompt.blocks if (key := _key(block)) not in sent}
        new = [block for key, block in hidden.items() if key not in self._seen]
        self._seen.update(hidden)
        for block in new:
            if block.kind is not Kind.THINKING:
                self._index(block)
        carried = sum(tokens for key, tokens in self._fetched.items() if key in hidden)
        dropped = sum(sizes_of([block for block in new if block.kind is Kind.THINKING]))
        cost = carried * model.cache.read + dropped * _THOUGHT_AGAIN * model.output
        if wanted := self._wanted(exchange, reply, hidden):
            sizes = [size + _CALL_TOKENS for size in sizes_of(wanted)]
            self._fetched.update(zip(map(_key, wanted), sizes, strict=True))
            asking = (usage.input or 0) * model.cache.read + len(wanted) * _CALL_TOKENS * model.output
            cost += asking + sum(sizes) * exchange.context.pricing.write
        return cost

    def _index(self, block: Block) -> None:
        for quote in _quotable(block.call.arguments if block.kind is Kind.CALL and block.call else block.text):
            if quote not in self._holders or len(block.text) < len(self._holders[quote].text):
                self._holders[quote] = block

    def _wanted(self, exchange: Exchange, reply: Reply, hidden: dict[Hashable, Block]) -> list[Block]:
        """Return the hidden blocks that the reply quotes from, and that were not fetched before."""
        action, wanted = [call.arguments for call in reply.calls.values()] or reply.text, {}
        for quote in set(_quotable(action)) if hidden else ():
            holder = self._holders.get(quote)
            if holder and holder.digest in hidden and holder.digest not in self._fetched:
                escaped = as_text(quote)[1:-1]
                if not any(quote in block.text or escaped in block.text for block in reversed(exchange.blocks)):
                    wanted[holder.digest] = holder
        return list(wanted.values())


def _key(block: Block) -> Hashable:
    """Return what tells a block from others. Thinking may have no text, and so no digest of its own."""
    return (block.ident, block.digest) if block.kind is Kind.THINKING else block.digest


def _quotable(value: Any) -> Iterator[str]:
    """Yield what cannot be written from memory in a JSON value: long lines, paths, names in code and numbers."""
    if isinstance(value, str):
        yield from (line for line in map(str.strip, lines_of(value)) if len(line) >= _SHORTEST_LINE)
        yield from filter(_NOT_PROSE.search, set(_WORD.findall(value)))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _quotable(item)
