"""The provider's prompt cache: which tokens of a request are read, written or fresh."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from pxcache_addon.demo.prompt import Block, Prompt

LOOK_BACK = 20
AUTOMATIC_LIFETIME = 3600


@dataclass(frozen=True)
class Usage:
    fresh: int
    read: int = 0
    written_by_lifetime: Mapping[int, int] = field(default_factory=dict)

    @property
    def written(self) -> int:
        return sum(self.written_by_lifetime.values())

    @property
    def total(self) -> int:
        return self.fresh + self.read + self.written


@dataclass(frozen=True)
class _Entry:
    last_used: float
    lifetime: int


class PromptCache:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: dict[bytes, _Entry] = {}

    def bill(self, prompt: Prompt) -> Usage:
        """Read the longest stored prefix within reach, and store the prefixes that this request leaves behind."""
        now = self._clock()
        self._entries = {key: entry for key, entry in self._entries.items() if now - entry.last_used < entry.lifetime}
        keys = _prefix_keys(prompt)
        sizes = list(accumulate(block.tokens for block in prompt.blocks))
        hit = max((index for index in _within_reach(prompt) if keys[index] in self._entries), default=None)
        read = 0
        if hit is not None:
            read = sizes[hit]
            self._use(keys[hit], now, lifetime=0)

        ends = prompt.markers
        if ends is None:
            ends = dict.fromkeys(range(len(keys)), AUTOMATIC_LIFETIME)
        covered = read
        written: Counter[int] = Counter()
        for index, lifetime in sorted(ends.items()):
            if sizes[index] < prompt.minimum:
                continue
            self._use(keys[index], now, lifetime)
            if prompt.markers and sizes[index] > covered:  # an automatic cache charges nothing for writing
                written[lifetime] += sizes[index] - covered
                covered = sizes[index]
        return Usage(prompt.tokens - covered, read, dict(written))

    def _use(self, key: bytes, now: float, lifetime: int) -> None:
        """Store or renew an entry. A renewed one keeps the lifetime that was paid for."""
        stored = self._entries.get(key)
        self._entries[key] = _Entry(now, stored.lifetime if stored else lifetime)


def _prefix_keys(prompt: Prompt) -> list[bytes]:
    """Return a hash of the prompt up to the end of each block. Settings count only from the first message on."""
    digest = hashlib.sha256(prompt.model.encode())
    keys = []
    for block in prompt.blocks:
        settings = "" if block.role in ("tools", "system") else prompt.settings
        digest.update(ascii((block.role, block.text, block.identity, settings)).encode())
        keys.append(digest.digest())
    return keys


def _within_reach(prompt: Prompt) -> Sequence[int]:
    """Return the indices of the blocks at whose end the provider looks for an entry."""
    if prompt.markers is None:
        return range(len(prompt.blocks))
    if prompt.looks_back_by_turns:
        positions = _turns(prompt.blocks)
        reach = LOOK_BACK + 1
    else:
        positions = _positions(prompt.blocks)
        reach = LOOK_BACK
    return [
        index
        for marker in prompt.markers
        for index in range(marker + 1)
        if positions[marker] - positions[index] < reach
    ]


def _turns(blocks: Sequence[Block]) -> list[int]:
    """Count the assistant turns begun up to each block."""
    speaks = [block.role == "assistant" for block in blocks]
    return list(accumulate(int(now and not before) for before, now in pairwise([False, *speaks])))


def _positions(blocks: Sequence[Block]) -> list[int]:
    """Number the blocks, counting a run of calls or of results as one."""
    continues_run = (
        index > 0 and block.kind in ("call", "result") and block.kind == blocks[index - 1].kind
        for index, block in enumerate(blocks)
    )
    return list(accumulate(int(not continues) for continues in continues_run))
