"""Lets a full resend meet the keys of its deltas, however the client spells the model's calls.

A result's key covers its call. A delta holds no call, so there it comes from the reply, in the provider's spelling. The
client parses the call and writes it anew, so a resend may have `1` for `1.0`, other spacing or another order of keys.
Each result of a delta therefore leaves an alias, by which a resend with an equivalent call finds that result's key.
"""

import json
from collections.abc import Sequence
from typing import Any

from pxcache_core.prompt.blocks import Block, Call, Kind
from pxcache_core.store.chain import Chain, digest
from pxcache_core.store.records import ALIASES, Alias
from pxcache_core.store.session import Session


def expect_aliases(session: Session, blocks: Sequence[Block], chain: Chain, start: int) -> None:
    """Queue the aliases of the blocks from `start` on, so that reading them takes no round trip of its own."""
    session.expect(ALIASES, *_alias_keys(blocks, chain, start).values())


def alias_records(session: Session, blocks: Sequence[Block], chain: Chain, tip: bytes) -> dict[bytes, Any]:
    """Return the aliases that are not stored yet, for a delta that was chained from `tip`."""
    alias_keys = _alias_keys(blocks, chain, 0)
    new = {}
    previous = tip
    for index, key in chain.keys.items():
        block = blocks[index]
        if index in alias_keys:
            new[alias_keys[index]] = Alias(previous, key, _meaning(block.call) if block.call else b"")
        previous = key
    stored = session.get_many(ALIASES, new)
    return ALIASES.records({key: alias for key, alias in new.items() if key not in stored})


def realigned(session: Session, blocks: Sequence[Block], chain: Chain, start: int) -> dict[int, bytes] | None:
    """Return the keys that a full request has by its aliases, or None if they are those of its own `chain`.

    The keys of the blocks before `start` are right already.
    """
    results = _alias_keys(blocks, chain, start)
    stored = session.get_many(ALIASES, results.values())
    aliases = {index: stored[key] for index, key in results.items() if key in stored}
    if all(alias.key == chain.keys[index] for index, alias in aliases.items()):
        return None
    keys = {}
    previous = b""
    for index, key in chain.keys.items():
        block = blocks[index]
        alias = aliases.get(index)
        if index < start:
            keys[index] = key
        elif alias and alias.previous == previous and _is_equivalent(block.call, alias):
            keys[index] = alias.key
        else:
            keys[index] = chain.key_after(previous, block)
        previous = keys[index]
    return None if keys == chain.keys else keys


def _alias_keys(blocks: Sequence[Block], chain: Chain, start: int) -> dict[int, bytes]:
    """Return, by index, where the alias of each result from `start` on is stored. No call's spelling changes that."""
    keys = {}
    for offset, index in enumerate(reversed(chain.keys)):
        if index < start:
            break
        block = blocks[index]
        if block.kind is Kind.RESULT:
            _, opening = chain.scopes[0]
            keys[index] = digest(opening, str(chain.length - offset), block.ident, block.digest)
    return keys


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
