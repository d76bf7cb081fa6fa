"""Finishes a Prompt, whatever its format: numbers the turns and ties each result to the call that asked for it."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping

from pxcache_core.formats import inline_calls, shell_calls
from pxcache_core.prompt.blocks import Block, Call, Kind

_OUTPUT_WITHIN = 4  # texts after the reply; searching it for every later one would be quadratic


def link(
    blocks: list[Block],
    calls: Mapping[str, Call] | None = None,
    said: str = "",
    turn: int = 0,
    start: int = 0,
    pending: Collection[str] = (),
) -> None:
    """Number the blocks and their turns, tie each result to its call, and fill in the digests.

    The other arguments describe what precedes the blocks: a stored response, or `start` other blocks. `pending`
    are the ids of that response's server-side calls without a result.
    """
    unanswered: defaultdict[str, deque[Call]] = defaultdict(deque)
    latest = dict(calls or {})  # a running tool may send several results under one id
    replies = [said] if said else []
    previous: Block | None = None
    texts = 0
    server_calls = set(pending)
    for index, block in enumerate(blocks, start):
        if block.role == "assistant" and not (previous and previous.role == "assistant"):
            turn, replies, texts = turn + 1, [], 0
            unanswered.clear()
            server_calls.clear()
        block.index, block.turn = index, turn
        if block.server_call:
            _follow_server_call(block, server_calls)
        elif block.kind is Kind.REPLY:
            replies.append(block.text)
        elif block.kind is Kind.CALL and block.call:
            unanswered[block.ident].append(block.call)
            latest[block.ident] = block.call
        elif block.kind is Kind.RESULT:
            waiting = unanswered.get(block.ident)
            block.call = waiting.popleft() if waiting else latest.get(block.ident)
            block.for_program |= bool(block.call and block.call.by_program)
            block.only_results = block.for_program or bool(server_calls)
            if block.call and block.is_stream:
                block.call = shell_calls.call_behind(block, block.call)
            replies = []
        elif block.kind is Kind.TEXT and replies and texts < _OUTPUT_WITHIN:
            texts += 1
            if call := inline_calls.answered("".join(replies), previous, block):
                block.kind, block.call = Kind.RESULT, call
                replies = []
        previous = block if block.digest else block.seal()


def _follow_server_call(block: Block, pending: set[str]) -> None:
    """Add the block's call to those without a result, or remove the call that it answers."""
    if "result" in block.name.lower():
        pending.discard(block.server_call)
    else:
        pending.add(block.server_call)
