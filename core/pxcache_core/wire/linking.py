"""Finishes a Prompt, whatever its format: numbers the turns and ties each result to the call that asked for it."""

from collections import defaultdict, deque
from collections.abc import Mapping

from pxcache_core.prompt import Block, Call, Kind
from pxcache_core.wire import inline_calls


def link(blocks: list[Block], calls: Mapping[str, Call] | None = None, said: str = "", turn: int = 0) -> None:
    """For a request that continues a stored response, `calls`, `said` and `turn` are that response's."""
    unanswered: defaultdict[str, deque[Call]] = defaultdict(deque)
    latest = dict(calls or {})  # a running tool may send several results under one id
    replies = [said] if said else []
    previous: Block | None = None
    for index, block in enumerate(blocks):
        if block.role == "assistant" and not (previous and previous.role == "assistant"):
            turn += 1
            replies = []
        block.index, block.turn = index, turn
        if block.kind is Kind.REPLY:
            replies.append(block.text)
        elif block.kind is Kind.CALL and block.call:
            unanswered[block.ident].append(block.call)
            latest[block.ident] = block.call
        elif block.kind is Kind.RESULT:
            waiting = unanswered.get(block.ident)
            block.call = waiting.popleft() if waiting else latest.get(block.ident)
            replies = []
        elif block.kind is Kind.TEXT and replies and (call := inline_calls.answered("".join(replies), previous, block)):
            block.kind, block.call = Kind.RESULT, call
            replies = []
        block.seal()
        previous = block
