"""Estimates what it would cost an agent to get back what pxcache took out of its view.

The recorded agent saw everything, so this is a cautious guess: it fetches a hidden block again whenever its next action
quotes something that only this block held, and it redoes a part of the thinking that was dropped.
"""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from pxcache_core.conversation.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import as_text
from pxcache_core.prompt.usage import Reply
from pxcache_core.steps.hidden_lines import lines_of

_THOUGHT_AGAIN = 0.2  # the share of dropped thinking that is done again
_CALL_TOKENS = 100  # of the call that fetches a block
_SHORTEST_LINE = 20
_WORD = re.compile(r"\w[\w./-]{6,}\w")
_NOT_PROSE = re.compile(r"[\d_./]|[a-z][A-Z]")


class RereadEstimate:
    """Follows one conversation. Costs are in plain input tokens."""

    def __init__(self) -> None:
        self._hidden: dict[Hashable, Block] = {}  # the client's blocks that the newest request leaves out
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
        carried = sum(tokens for key, tokens in self._fetched.items() if key in self._hidden)
        cost = carried * model.cache.read + sum(estimator.blocks(dropped_thinking)) * _THOUGHT_AGAIN * model.output
        wanted = self._wanted(exchange, reply)
        if wanted:
            sizes = [size + _CALL_TOKENS for size in estimator.blocks(wanted)]
            self._fetched.update(zip(map(_key, wanted), sizes, strict=True))
            asking = (reply.usage.input or 0) * model.cache.read + len(wanted) * _CALL_TOKENS * model.output
            cost += asking + sum(sizes) * exchange.context.pricing.write
        return cost

    def _newly_hidden(self, exchange: Exchange) -> list[Block]:
        """Note which of the client's blocks this request leaves out, and return those that none did before."""
        sent = set(map(_key, exchange.blocks))
        self._hidden = {_key(block): block for block in exchange.prompt.blocks if _key(block) not in sent}
        new = [block for key, block in self._hidden.items() if key not in self._once_hidden]
        self._once_hidden.update(self._hidden)
        return new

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
            if holder is None or holder.digest in self._fetched or holder.digest not in self._hidden:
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
