"""Hashes a request's prefixes, so that it can be compared with requests whose text is gone."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import takewhile
from typing import NamedTuple

from pxcache_core.prompt.blocks import Block, Kind, Prompt

_KEY_BYTES = 16
# How many block ends are compared, by place. The numbers bound what one request reads and stores.
_LAST_OF_HEAD, _FIRST_OF_MESSAGES, _LAST_OF_OPENING, _LAST_OF_HISTORY = 4, 8, 4, 32


class Tail(NamedTuple):
    """What follows a prefix in its request, counted so that the same place can be found in a longer request."""

    turns: int = 0  # that begin after the prefix
    blocks: int = 0  # up to the first of those
    kind: Kind | None = None  # of the first block

    @classmethod
    def after(cls, length: int, blocks: Sequence[Block]) -> "Tail":
        if not 0 < length < len(blocks):
            return cls()
        turn = blocks[length - 1].turn
        rest = sum(1 for _ in takewhile(lambda at: blocks[at].turn == turn, range(length, len(blocks))))
        return cls(blocks[-1].turn - turn, rest, blocks[length].kind)

    def start(self, blocks: Sequence[Block]) -> int:
        """Return where such a tail begins in these blocks. A turn that does not end alike is kept whole."""
        end = end_of_turn(blocks[-1].turn - self.turns, blocks)
        fits = 0 < self.blocks < end and blocks[end - self.blocks].kind is self.kind
        return end - self.blocks if fits else end


class Prefixes:
    """The prefixes of one request. A length counts `blocks`, which leaves out what no later request could read."""

    def __init__(self, seed: bytes, prompt: Prompt) -> None:
        """`seed` stands for all else that requests must have in common to share a cache."""
        blocks = [block for block in prompt.blocks if not block.hidden]
        while blocks and blocks[-1].role == "assistant":  # a prefill
            blocks.pop()
        self.blocks, self._seed, self._settings = blocks, seed, repr(prompt.settings).encode()
        self._identities = _identities(blocks)
        self.head = sum(1 for _ in takewhile(lambda block: block.static, blocks))
        self.tools = sum(block.kind is Kind.TOOL for block in blocks[: self.head])

    def hashes(self, lengths: Iterable[int]) -> dict[int, bytes]:
        """Return a hash of the messages in each of these prefixes, shortest first. The head is left out."""
        found, hashed, start = {}, sha256(self._settings), self.head
        for end in sorted({length for length in lengths if self.head < length <= len(self.blocks)}):
            hashed.update(b"".join(self._identities[start:end]))
            found[end], start = hashed.digest()[:_KEY_BYTES], end
        return found

    def keys(self, lengths: Iterable[int]) -> dict[int, bytes]:
        """Return a key for each of these prefixes, head included, shortest first."""
        wanted, head = sorted(set(lengths)), b"".join(self._identities[: self.head])
        in_head = (length for length in wanted if 0 < length <= self.head)
        keys = {length: key_of(self._seed, b"".join(self._identities[:length])) for length in in_head}
        return keys | {length: key_of(self._seed, head, hashed) for length, hashed in self.hashes(wanted).items()}

    def turn_key(self, turn: int) -> bytes:
        """Return a key for one turn that outlasts changes around it: that of its reply, or of the first message."""
        span = self._reply(turn)
        reply = [block for block in self.blocks[span] if block.kind is not Kind.THINKING]
        # Many replies are a word or two, so one without a call's id is named with the block before it.
        before = [] if any(block.ident for block in reply) else [self.blocks[max(span.start - bool(turn), 0)]]
        return key_of(self._seed, b"turn", _joined([*before, *reply]))

    def tools_key(self) -> bytes:
        """Return a key for the names of the tools, which tell one program from another whatever its prompts are."""
        return key_of(self._seed, *sorted(block.name.encode() for block in self.blocks[: self.tools]))

    def shared_ends(self) -> set[int]:
        """Return the lengths at which this request is compared with those of other conversations."""
        last_of_head = range(max(self.head - _LAST_OF_HEAD + 1, self.tools), self.head + 1)
        whole, newest = len(self.blocks), self.blocks[-1].turn
        # After an opening, it is mostly examples that other conversations share, and those end at the newest reply.
        later = {self.head + 1, self._reply(newest).stop, whole - 1, whole}
        return {self.tools, *last_of_head, *(later if newest else self._message_ends(_LAST_OF_OPENING))} - {0}

    def own_ends(self) -> set[int]:
        """Return the lengths at which the conversation's next request is compared with this one."""
        return self._message_ends(_LAST_OF_HISTORY)

    def _reply(self, turn: int) -> slice:
        """Return where the reply that begins this turn lies. That of turn 0 is empty."""
        end = start = end_of_turn(turn - 1, self.blocks)
        while end < len(self.blocks) and self.blocks[end].role == "assistant":
            end += 1
        return slice(start, end)

    def _message_ends(self, last: int) -> set[int]:
        ends = range(self.head + 1, len(self.blocks) + 1)
        doubling = (ends[2**power - 1] for power in range(len(ends).bit_length()))
        return {*ends[:_FIRST_OF_MESSAGES], *doubling, *ends[-last:]}


def end_of_turn(turn: int, blocks: Sequence[Block]) -> int:
    """Return the length of the prefix that ends with this turn. Turn -1 is the head."""
    return next((at + 1 for at in reversed(range(len(blocks))) if blocks[at].static or blocks[at].turn <= turn), 0)


def head_hash(blocks: Sequence[Block]) -> bytes:
    """Return a hash of the tools and the system prompt, with what pxcache has put in their place."""
    head = takewhile(lambda block: block.static or block.turn < 0, blocks)
    return key_of(_joined([block for block in head if not block.hidden]))


def key_of(*parts: bytes) -> bytes:
    return sha256(b"\0".join(parts)).digest()[:_KEY_BYTES]


def _joined(blocks: Sequence[Block]) -> bytes:
    return b"".join(_identities(blocks))


def _identities(blocks: Sequence[Block]) -> list[bytes]:
    return [block.digest + block.ident.encode() for block in blocks]
