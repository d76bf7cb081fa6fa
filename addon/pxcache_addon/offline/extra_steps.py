"""Estimates what an agent would spend on extra steps, because pxcache took text out of its view.

The recorded agent saw everything, so this rests on published runs with real models. In those, agents made more requests
in proportion to the text that was hidden from them, and nearly four times as many if they had never seen it. Each extra
request is taken to cost as much as the conversation's average one, and a part of any dropped thinking to be done again.
"""

from collections.abc import Iterable
from functools import lru_cache
from string import digits, punctuation

from pxcache_core.conversation.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import CachedBlocks
from pxcache_core.steps.fold import STEPS_PER_OLD_TOKEN

_STEPS_PER_UNSEEN_TOKEN = 1.03 / 1000
_MOST_STEPS_PER_REQUEST = 0.31
_THOUGHT_AGAIN = 0.2  # the share of dropped thinking that is done again, which is a guess
_BYTES_PER_TOKEN = 3.6
_FEWEST_LETTERS = 12  # of a line that can be told from others
_NOT_LETTERS = f"{digits}{punctuation} \t\r".encode()


class ExtraSteps:
    """Follows one conversation, and counts a line when it first fails to go out as text."""

    def __init__(self) -> None:
        self._client: CachedBlocks | None = None
        self._sent: CachedBlocks | None = None
        self._in_view: set[bytes] = set()
        self._hidden: set[bytes] = set()
        self._dropped_thinking: set[str] = set()  # by signature
        self._steps = 0.0
        self._requests = 0
        self._requests_since_hiding = 0
        self._bill_usd = 0.0
        self._thinking_usd = 0.0

    @property
    def usd(self) -> float:
        """The cost of the extra steps so far."""
        steps = min(self._steps, _MOST_STEPS_PER_REQUEST * self._requests_since_hiding)
        return self._thinking_usd + steps * self._bill_usd / max(self._requests, 1)

    def add(self, exchange: Exchange, usd: float) -> None:
        """Take in the conversation's next request, and what it cost with its reply."""
        if exchange.changed:
            self._note_hidden(exchange)
        self._bill_usd += usd
        self._requests += 1
        if self._steps:
            self._requests_since_hiding += 1

    def _note_hidden(self, exchange: Exchange) -> None:
        """Look at the blocks that are new. Look at all of them only if old ones no longer go out as they did."""
        is_first = self._sent is None
        client = self._client = CachedBlocks(exchange.prompt.blocks, self._client)
        sent = self._sent = CachedBlocks(exchange.blocks, self._sent)
        own_blocks = client.added
        sent_blocks = sent.added
        if is_first or not _digests(sent.dropped) <= _digests(sent.added):
            own_blocks = client.blocks
            sent_blocks = sent.blocks
            self._in_view.clear()
            self._note_dropped_thinking(exchange)
        for block in sent_blocks:
            self._in_view.update(_lines(block.text))
            self._hidden.difference_update(_lines(block.text))
        unchanged = _digests(sent_blocks)
        for block in own_blocks:
            if not (block.static or block.kind is Kind.THINKING or block.digest in unchanged):
                self._count_lines(block, exchange)

    def _count_lines(self, block: Block, exchange: Exchange) -> None:
        lines = _lines(block.text)
        newly_hidden = set(lines) - self._in_view - self._hidden
        self._hidden |= newly_hidden
        tokens = sum(lines[letters] for letters in newly_hidden) * exchange.model.tokenizer / _BYTES_PER_TOKEN
        is_unseen = block.turn == exchange.prompt.blocks[-1].turn
        self._steps += tokens * (_STEPS_PER_UNSEEN_TOKEN if is_unseen else STEPS_PER_OLD_TOKEN)

    def _note_dropped_thinking(self, exchange: Exchange) -> None:
        known = self._dropped_thinking | {block.ident for block in exchange.blocks}
        dropped = [
            block for block in exchange.prompt.blocks if block.kind is Kind.THINKING and block.ident not in known
        ]
        self._dropped_thinking.update(block.ident for block in dropped)
        model = exchange.model
        units = sum(exchange.context.estimator.blocks(dropped)) * _THOUGHT_AGAIN * model.output
        self._thinking_usd += model.dollars(units, 0, exchange.request.at) or 0


def _digests(blocks: Iterable[Block]) -> set[bytes]:
    return {block.digest for block in blocks}


@lru_cache(maxsize=16)
def _lines(text: str) -> dict[bytes, int]:
    """Return the length of each line by its letters, so that line numbers and JSON's escapes make no difference."""
    plain = text.encode().replace(b"\\n", b"\n").replace(b"\\t", b"").replace(b"\\r", b"")
    letters = plain.translate(None, _NOT_LETTERS).split(b"\n")
    lengths = map(len, plain.split(b"\n"))
    return {key: length for key, length in zip(letters, lengths, strict=True) if len(key) >= _FEWEST_LETTERS}
