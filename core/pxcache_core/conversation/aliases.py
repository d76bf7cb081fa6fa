"""Lets a full resend meet the keys of its deltas, however the client spells the model's calls.

A result's key covers its call. A delta holds no call, so there it comes from the reply, in the provider's spelling. The
client parses the call and writes it anew, so a resend may have `1` for `1.0`, other spacing or another order of keys.
Each result of a delta therefore leaves an alias, by which a resend with an equivalent call finds that result's key.
"""

import json
from collections.abc import Sequence
from typing import Any

from pxcache_core.prompt.blocks import Block, Call, Kind
from pxcache_core.store.chain import Chain, digest, key_after
from pxcache_core.store.records import ALIASES, Alias
from pxcache_core.store.view import LedgerView


class Aliases:
    """The aliases of a request's results from the index `start` on. The keys before that are right already.

    Making one queues its reads, so that they take no trip to the ledger of their own.
    """

    def __init__(self, view: LedgerView, blocks: Sequence[Block], chain: Chain, start: int = 0) -> None:
        self._view = view
        self._blocks = blocks
        self._chain = chain
        self._start = start
        self._places: dict[int, bytes] = {}  # where each is stored, by index; no call's spelling changes that
        indexes = chain.indexes_from(start)
        for depth, index in enumerate(indexes, chain.length - len(indexes) + 1):
            block = blocks[index]
            if block.kind is Kind.RESULT:
                _, opening = chain.scopes[0]
                self._places[index] = digest(opening, str(depth), block.ident, block.digest)
        view.expect(ALIASES, *self._places.values())

    def new_records(self, tip: bytes) -> dict[bytes, Any]:
        """Return the aliases that are not stored yet, for a delta that was chained from `tip`."""
        new = {}
        previous = tip
        for index, key in self._chain.keys.items():
            place = self._places.get(index)
            if place and self._view.get(ALIASES, place) is None:
                call = self._blocks[index].call
                new[place] = Alias(previous, key, _meaning(call) if call else b"")
            previous = key
        return ALIASES.records(new)

    def realigned(self) -> Chain | None:
        """Return the chain that a whole request has by its aliases, or None if that is its own."""
        own = self._chain.keys
        aliases = {index: self._view.get(ALIASES, place) for index, place in self._places.items()}
        if all(alias is None or alias.key == own[index] for index, alias in aliases.items()):
            return None
        keys = {}
        previous = b""
        for index, key in own.items():
            block = self._blocks[index]
            alias = aliases.get(index)
            if index < self._start:
                keys[index] = key
            elif alias and alias.previous == previous and _is_equivalent(block.call, alias):
                keys[index] = alias.key
            else:
                keys[index] = key_after(previous, block)
            previous = keys[index]
        if keys == own:
            return None
        return Chain().extended(self._blocks, keys)


def _is_equivalent(call: Call | None, alias: Alias) -> bool:
    """Return whether a resend's call may stand for the delta's. No form relies on a call that was not known."""
    return not alias.call or (call is not None and _meaning(call) == alias.call)


def _meaning(call: Call) -> bytes:
    """Return a digest that is the same for all spellings of a call. Numbers count as JavaScript reads them."""
    try:
        arguments = json.loads(call.source, parse_int=_number, parse_float=_number)
        return digest(call.name, json.dumps(arguments, sort_keys=True))
    except (ValueError, RecursionError):
        return digest(call.name, call.source.strip())


def _number(source: str) -> float:
    return float(source) + 0.0  # the sum turns -0.0 into 0.0
