"""The large cache entries that a request reads and writes, so that parallel requests need not all write the same."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import structs

from pxcache_core.costs.cache import declines_automatic_marker
from pxcache_core.costs.prefixes import Prefixes
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import Block
from pxcache_core.store.chain import digest

_CHARS_PER_TOKEN = 4
_LEAST_TOKENS = 1024  # fewer are not worth a wait


class Footprint(NamedTuple):
    """A request's large prefixes, by keys that hold its tenant, credential, host and model."""

    own: dict[bytes, int]  # as the client sent them, with their lengths in blocks
    readable: dict[bytes, int]  # as they go out, with their sizes in characters
    written: frozenset[bytes]  # those at which it leaves an entry
    least: int  # the size from which a prefix is large
    lifetime: int  # of its entries, in seconds

    @classmethod
    def of(cls, exchange: Exchange) -> "Footprint":
        request, prompt, rules = exchange.request, exchange.prompt, exchange.model.cache
        seed = digest(request.tenant, request.credential, request.host, exchange.model.name)
        least = _CHARS_PER_TOKEN * max(rules.minimum, _LEAST_TOKENS)
        sent_prompt = structs.replace(prompt, body=exchange.value, blocks=exchange.blocks)
        own, sent = Prefixes(seed, prompt), Prefixes(seed, sent_prompt)
        sizes = _large(sent.blocks, least)
        keys, marks = sent.keys(sizes), {at: block.marker for at, block in enumerate(sent.blocks, 1) if block.marker}
        marks_end = prompt.marker or not (rules.kind == "explicit" or declines_automatic_marker(sent_prompt))
        ends = set(keys) if rules.kind == "automatic" else {*marks, *([len(sent.blocks)] if marks_end else [])}
        last = max(ends, default=0)
        return cls(
            own={key: length for length, key in own.keys(_large(own.blocks, least)).items()},
            readable={key: sizes[length] for length, key in keys.items() if length <= last},
            written=frozenset(keys[length] for length in ends if length in keys),
            least=least,
            lifetime=rules.seconds(marks[last].lifetime if last in marks else ""),
        )


def _large(blocks: Sequence[Block], least: int) -> dict[int, int]:
    """Return the size of each prefix that has at least `least` characters, by length."""
    return {length: size for length, size in enumerate(accumulate(block.size for block in blocks), 1) if size >= least}
