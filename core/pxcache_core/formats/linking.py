"""Finishes a Prompt, whatever its format: numbers the turns and ties each result to the call that asked for it."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence

from pxcache_core.formats import inline_calls, shell_calls
from pxcache_core.prompt.blocks import Block, Call, Kind, follow_server_call

_OUTPUT_WITHIN = 4  # texts after the reply; searching it for every later one would be quadratic


def link(
    blocks: list[Block],
    calls: Mapping[str, Call] | None = None,
    said: str = "",
    turn: int = 0,
    start: int = 0,
    pending: Collection[str] = (),
    earlier: Sequence[Block] = (),
) -> None:
    """Number the blocks and their turns, tie each result to its call, and fill in the digests.

    The other arguments describe what precedes the blocks. That is a stored response, with its `calls`, what it `said`
    and the ids of its `pending` server-side calls; or `start` other blocks, of which `earlier` hold the messages.
    """
    known = _Calls(calls or {}, earlier)
    replies = [said] if said else []
    previous: Block | None = None
    texts = 0
    server_calls = set(pending)
    for index, block in enumerate(blocks, start):
        if block.role == "assistant" and not (previous and previous.role == "assistant"):
            turn += 1
            replies = []
            texts = 0
            known.unanswered.clear()
            server_calls.clear()
        block.index = index
        block.turn = turn
        if block.server_call:
            follow_server_call(block, server_calls)
        elif block.kind is Kind.REPLY:
            replies.append(block.text)
        elif block.kind is Kind.CALL and block.call:
            known.add(block.ident, block.call)
        elif block.kind is Kind.RESULT:
            block.call = known.answered_by(block.ident)
            block.for_program |= bool(block.call and block.call.by_program)
            block.only_results = block.for_program or bool(server_calls)
            if block.call and block.is_stream:
                block.call = shell_calls.call_behind(block, block.call)
            replies = []
        elif block.kind is Kind.TEXT and replies and texts < _OUTPUT_WITHIN:
            texts += 1
            call = inline_calls.answered("".join(replies), previous, block)
            if call:
                block.kind = Kind.RESULT
                block.call = call
                replies = []
        if not block.digest:
            block.seal()
        previous = block


class _Calls:
    """The calls that a result may answer, by id."""

    def __init__(self, calls: Mapping[str, Call], earlier: Sequence[Block]) -> None:
        self.unanswered: defaultdict[str, deque[Call]] = defaultdict(deque)  # of the current turn
        self._latest = dict(calls)  # a running tool may send several results under one id
        self._earlier = earlier

    def add(self, ident: str, call: Call) -> None:
        self.unanswered[ident].append(call)
        self._latest[ident] = call

    def answered_by(self, ident: str) -> Call | None:
        waiting = self.unanswered.get(ident)
        if waiting:
            return waiting.popleft()
        if ident not in self._latest and self._earlier:  # a result seldom comes turns after its call
            earlier = {block.ident: block.call for block in self._earlier if block.kind is Kind.CALL and block.call}
            self._latest = earlier | self._latest
            self._earlier = ()
        return self._latest.get(ident)
