"""Estimates what an agent would spend on extra steps, because pxcache took text out of its view.

The recorded agent saw everything, so this rests on published runs with real models. In those, agents made more requests
in proportion to the text that was hidden from them, and nearly four times as many if they had never seen it. Each extra
request is taken to cost as much as the conversation's average one, and a part of any dropped thinking to be done again.
"""

from collections.abc import Iterable
from string import digits, punctuation

from pxcache_core.conversation.exchange import Exchange
from pxcache_core.diagnostics.analysis import analyse
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.lru import Lru
from pxcache_core.steps.fold import STEPS_PER_OLD_TOKEN

_STEPS_PER_UNSEEN_TOKEN = 1.03 / 1000
_MOST_STEPS_PER_REQUEST = 0.31
_THOUGHT_AGAIN = 0.2  # the share of dropped thinking that is done again, which is a guess
_BYTES_PER_TOKEN = 3.6
_FEWEST_LETTERS = 12  # of a line that can be told from others
_MOST_LINES = 300_000  # that are kept, which is more than fills any context window
_NOT_LETTERS = f"{digits}{punctuation} \t\r".encode()


class Lines:
    """Splits each block's text once, for all profiles."""

    def __init__(self) -> None:
        self._by_digest: Lru[bytes, dict[int, int]] = Lru(_MOST_LINES)

    def of(self, block: Block) -> dict[int, int]:
        """Return the length of each line by the hash of its letters, so that line numbers and escapes do not matter."""
        lines = self._by_digest.get(block.digest)
        if lines is None:
            text = block.text.encode()
            if b"\\" in text:
                text = text.replace(b"\\n", b"\n").replace(b"\\t", b"").replace(b"\\r", b"")
            pairs = zip(text.translate(None, _NOT_LETTERS).split(b"\n"), text.split(b"\n"), strict=True)
            lines = {hash(letters): len(line) for letters, line in pairs if len(letters) >= _FEWEST_LETTERS}
            self._by_digest.put(block.digest, lines, len(lines) + 1)
        return lines


class ExtraSteps:
    """Follows one conversation, and counts a line when it first fails to go out as text."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._in_view: set[int] = set()
        self._hidden: set[int] = set()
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

    def add(self, exchange: Exchange, usd: float, *, is_counted: bool) -> None:
        """Take in the conversation's next request, and what it cost with its reply.

        What a request hides that is not counted costs nothing, and is not counted later either.
        """
        steps, thinking_usd = self._newly_hidden(exchange)
        if not is_counted:
            return
        self._steps += steps
        self._thinking_usd += thinking_usd
        self._bill_usd += usd
        self._requests += 1
        if self._steps:
            self._requests_since_hiding += 1

    def _newly_hidden(self, exchange: Exchange) -> tuple[float, float]:
        """Return the steps for the lines that a request is the first to hide, and the cost of the thinking it drops.

        Only its new blocks are looked at, unless old ones no longer go out as they did.
        """
        analysis = analyse(exchange)
        own = analysis.client.cached.added
        sent = analysis.sent.cached.added
        thinking_usd = 0.0
        if not _digests(analysis.sent.cached.dropped) <= _digests(sent):
            own = analysis.client.cached.blocks
            sent = analysis.sent.cached.blocks
            self._in_view.clear()
            thinking_usd = self._drop_thinking(exchange)
        for block in sent:
            self._in_view.update(self._lines.of(block))
            if self._hidden:
                self._hidden.difference_update(self._lines.of(block))
        unchanged = _digests(sent)
        changed = [block for block in own if block.digest not in unchanged and block.kind is not Kind.THINKING]
        return sum(self._hide(block, exchange) for block in changed if not block.static), thinking_usd

    def _hide(self, block: Block, exchange: Exchange) -> float:
        """Note the block's lines that are out of view, and return the steps for those that were not before."""
        lines = self._lines.of(block)
        newly_hidden = set(lines) - self._in_view - self._hidden
        self._hidden |= newly_hidden
        tokens = sum(map(lines.__getitem__, newly_hidden)) * exchange.model.tokenizer / _BYTES_PER_TOKEN
        is_unseen = block.turn == exchange.prompt.blocks[-1].turn
        return tokens * (_STEPS_PER_UNSEEN_TOKEN if is_unseen else STEPS_PER_OLD_TOKEN)

    def _drop_thinking(self, exchange: Exchange) -> float:
        """Note the thinking that the request leaves out, and return the cost of what was not left out before."""
        known = self._dropped_thinking | {block.ident for block in exchange.blocks}
        thinking = [block for block in exchange.prompt.blocks if block.kind is Kind.THINKING]
        dropped = [block for block in thinking if block.ident not in known]
        self._dropped_thinking.update(block.ident for block in dropped)
        model = exchange.model
        units = sum(exchange.context.estimator.blocks(dropped)) * _THOUGHT_AGAIN * model.output
        return model.dollars(units, 0, exchange.request.at) or 0


def _digests(blocks: Iterable[Block]) -> set[bytes]:
    return {block.digest for block in blocks}
