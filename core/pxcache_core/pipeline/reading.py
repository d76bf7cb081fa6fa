"""Reads a body into linked blocks. What it repeats byte for byte of a recent one is not read again.

A stem is the start of a body, up to one of its last turns. A body that begins with a stem is read with the stem's
messages cut out, by the same readers as any other, and the stem's messages and blocks are then put back.
"""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

from pxcache_core.jsonio import Document, Unreadable, dumps, parse
from pxcache_core.ledger.chain import Chain
from pxcache_core.lru import Lru
from pxcache_core.prompt import Block, Call, Kind, Prompt
from pxcache_core.wire import Route
from pxcache_core.wire.base import Wire
from pxcache_core.wire.linking import link

_OPEN_TURNS = 2  # clients move their cache markers among the last turns, which changes their bytes
_MEMORY = 24 * 2**20  # for all stems, or for the newest alone if that takes more
_MOST_WEIGHT = 128 * 2**20
_LEAST_WEIGHT = _MEMORY // 64  # so that there are few to compare with
_WEIGHT_OF_A_BYTE, _WEIGHT_OF_A_BRACKET = 4, 300  # roughly, in bytes of memory once parsed


class Reading(NamedTuple):
    document: Document
    prompt: Prompt
    chain: Chain | None  # None for a prompt that continues a stored response, and is not linked yet


@dataclass(frozen=True)
class _Stem:
    wire: Wire
    data: bytes
    opening: int  # how many of those bytes precede the first message
    head: int  # how many blocks precede those of the messages
    weight: int = 0  # of its messages
    messages: list[Any] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)  # of the messages
    calls: dict[str, Call] = field(default_factory=dict)
    chain: Chain = field(default_factory=Chain)


class _Part(NamedTuple):
    """A body, or what is left of one without a stem's messages."""

    document: Document
    prompt: Prompt
    head: list[Block]
    messages: list[Any]
    span: range | None  # of the messages' bytes, if it can be joined to a stem


class Stems:
    def __init__(self) -> None:
        self._recent: Lru[bytes, _Stem] = Lru(_MEMORY)

    def read(self, route: Route, data: bytes) -> Reading:
        """Raises Unreadable."""
        begun = (stem for stem in self._recent.values() if stem.wire is route.wire and data.startswith(stem.data))
        stem = max(begun, key=lambda stem: len(stem.data), default=None)
        if stem and (rest := _rest_after(stem, route, data)):
            return self._join(stem, rest, data)
        whole = _read(route, data)
        if span := whole.span:
            return self._join(_Stem(route.wire, data[: span.start], span.start, len(whole.head)), whole, data)
        if whole.prompt.continues:
            return Reading(whole.document, whole.prompt, None)
        link(whole.prompt.blocks)
        return Reading(whole.document, whole.prompt, Chain().extended(whole.prompt.blocks))

    def _join(self, stem: _Stem, rest: _Part, data: bytes) -> Reading:
        """Put the stem back into `rest`, and keep a longer one in its place."""
        prompt, blocks = rest.prompt, rest.prompt.blocks[stem.head :]
        link(rest.head)
        link(blocks, stem.calls, turn=stem.blocks[-1].turn if stem.blocks else 0, start=stem.head + len(stem.blocks))
        settled = _settled(blocks)
        longer = _grown(stem, settled, rest.messages[: (settled[-1].message or 0) + 1], data) if settled else stem
        for block in blocks:  # until here they were numbered by the messages of `rest`
            block.message = len(stem.messages) + (block.message or 0)
        rest.messages[:0] = stem.messages  # the body's own list
        prompt.blocks = [*rest.head, *stem.blocks, *blocks]
        self._recent.pop(stem.chain.tip)
        if longer.blocks and longer.weight <= _MOST_WEIGHT:
            self._recent.put(longer.chain.tip, longer, max(longer.weight + longer.opening, _LEAST_WEIGHT))
        return Reading(rest.document, prompt, longer.chain.extended(blocks[len(settled) :]))


def _read(route: Route, data: bytes) -> _Part:
    document = parse(data)
    prompt = route.read(document.value)
    head = list(takewhile(lambda block: block.message is None, prompt.blocks))
    messages = route.wire.messages(prompt.body)
    is_listed = messages is route.wire.messages(prompt.body)  # a lone message gets a new list each time
    is_plain = is_listed and document.is_compact and not prompt.continues
    joins = is_plain and all(block.kind in (Kind.TOOL, Kind.SYSTEM) for block in head)
    return _Part(document, prompt, head, messages, _span(messages, data) if joins else None)


def _span(messages: list[Any], data: bytes) -> range | None:
    """Where the list's members stand in compact JSON, unless something else there reads the same."""
    written = dumps(messages)
    at = data.find(written)
    return range(at + 1, at + len(written) - 1) if at >= 0 and data.find(written, at + 1) < 0 else None


def _rest_after(stem: _Stem, route: Route, data: bytes) -> _Part | None:
    """None unless it begins with a turn, since nothing that links blocks reaches across the start of one."""
    try:
        rest = _read(route, data[: stem.opening] + data[len(stem.data) :])
    except Unreadable:  # the whole body will say where
        return None
    fits = rest.span and rest.span.start == stem.opening and len(rest.head) == stem.head
    return rest if fits and rest.prompt.blocks[stem.head].role == "assistant" else None


def _settled(blocks: list[Block]) -> list[Block]:
    """Those ahead of the open turns, if they are whole messages."""
    settled = list(takewhile(lambda block: block.turn <= blocks[-1].turn - _OPEN_TURNS, blocks))
    return settled if settled and settled[-1].message != blocks[len(settled)].message else []


def _grown(stem: _Stem, settled: list[Block], messages: list[Any], data: bytes) -> _Stem:
    longer = data[: len(stem.data) + len(dumps(messages)) - 1]  # the brackets go, and a comma comes
    brackets = sum(longer.count(bracket, len(stem.data)) for bracket in (b"{", b"["))
    return replace(
        stem,
        data=longer,
        weight=stem.weight + _WEIGHT_OF_A_BYTE * (len(longer) - len(stem.data)) + _WEIGHT_OF_A_BRACKET * brackets,
        messages=stem.messages + messages,
        blocks=stem.blocks + settled,
        calls=stem.calls | {block.ident: block.call for block in settled if block.kind is Kind.CALL and block.call},
        chain=stem.chain.extended(settled),
    )
