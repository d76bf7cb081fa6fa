"""Reads a body into linked blocks. What it repeats byte for byte of an earlier one is not read again.

A body that begins with a parsed prefix is read with the prefix's messages cut out, by the same readers as any other,
and those messages and their blocks are then put back.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import orjson
from msgspec import Struct, structs

from pxcache_core import formats
from pxcache_core.formats import Route
from pxcache_core.formats.aws_counts import counted_request
from pxcache_core.formats.base import Wire
from pxcache_core.formats.linking import link
from pxcache_core.pipeline.request import Request
from pxcache_core.prompt.blocks import Block, Call, Kind, Prompt
from pxcache_core.prompt.jsonio import Document, Unreadable, dumps
from pxcache_core.prompt.jsonio import parse as parse_json
from pxcache_core.store.chain import Chain

_OPEN_TURNS = 2  # clients move their cache markers among the last turns, which changes their bytes
_SLICE_BYTES = 2**18  # other threads can run between slices
_GAP_BYTE = b"\0"  # no JSON holds it
_GAP = orjson.Fragment(_GAP_BYTE)


class ParsedPrefix(Struct, frozen=True):
    """The start of a body, up to one of its last turns."""

    wire: Wire
    data: memoryview
    opening: int  # how many of those bytes precede the first message
    head: list[Block]  # the blocks that precede those of the messages
    messages: list[Any] = []
    blocks: list[Block] = []  # of the messages
    calls: dict[str, Call] = {}
    chain: Chain = Chain()
    brackets: int = 0  # a measure of the memory that its messages take


class Parsed(Struct, frozen=True):
    request: Request
    route: Route
    document: Document
    prompt: Prompt
    chain: Chain | None  # None for a prompt that continues a stored response, and is not linked yet
    prefix: ParsedPrefix | None = None  # for the next request to begin with
    source: bytes = b""  # the key of the prefix that this one began with
    reused: int = 0  # the index of the first block after that prefix

    @property
    def brackets(self) -> int:
        """How many objects and lists the body holds, at most."""
        prefix, body = self.prefix, self.request.body
        return (
            _brackets(body, len(prefix.data), len(body)) + prefix.brackets if prefix else _brackets(body, 0, len(body))
        )


class _Part(NamedTuple):
    """A body, or what is left of one without a prefix's messages."""

    document: Document
    prompt: Prompt
    head: list[Block]
    messages: list[Any]
    span: range | None  # of the messages' bytes, if it can be joined to a prefix


def parse(request: Request, prefixes: Mapping[bytes, ParsedPrefix]) -> Parsed:
    """Read a request, reusing the longest of `prefixes` that it begins with. Raises Unreadable."""
    route, data = formats.route(request.path), request.body
    if route is None:
        raise Unreadable("the path is not that of an LLM call")
    if route.wire is formats.CONVERSE and route.purpose is formats.Purpose.COUNT:
        return _bedrock_count(request, route)
    begun = (key for key, prefix in prefixes.items() if prefix.wire is route.wire and data.startswith(prefix.data))
    key = max(begun, key=lambda key: len(prefixes[key].data), default=None)
    if key is not None and (rest := _rest_after(prefixes[key], route, data)):
        return _joined(request, route, prefixes[key], rest, key)
    whole = _read(route, data)
    if span := whole.span:
        empty = ParsedPrefix(route.wire, memoryview(data)[: span.start], span.start, whole.head)
        return _joined(request, route, empty, whole, b"")
    if whole.prompt.continues:  # its notes may quote earlier requests, and must be spelled as a full resend spells them
        return Parsed(request, route, whole.document.restoring_stand_ins(), whole.prompt, None)
    link(whole.prompt.blocks)
    return Parsed(request, route, whole.document, whole.prompt, Chain().extended(whole.prompt.blocks))


def _bedrock_count(request: Request, route: Route) -> Parsed:
    route, document = counted_request(route, request.body)
    prompt = route.read(document.value)
    link(prompt.blocks)
    return Parsed(request, route, document, prompt, Chain().extended(prompt.blocks))


def _joined(request: Request, route: Route, prefix: ParsedPrefix, rest: _Part, source: bytes) -> Parsed:
    """Put the prefix back into `rest`, and make a longer one for the next request."""
    prompt, blocks, start = rest.prompt, rest.prompt.blocks[len(rest.head) :], len(rest.head) + len(prefix.blocks)
    for block, earlier in zip(rest.head, prefix.head, strict=True):
        block.reuse_digest(earlier)
    link(rest.head)
    prefix = structs.replace(prefix, head=rest.head)
    link(blocks, prefix.calls, turn=prefix.blocks[-1].turn if prefix.blocks else 0, start=start)
    settled = _settled(blocks)
    longer = _grown(prefix, settled, rest.messages[: (settled[-1].message or 0) + 1] if settled else [], request.body)
    for block in blocks:  # until here they were numbered by the messages of `rest`
        block.message = len(prefix.messages) + (block.message or 0)
    rest.messages[:0] = prefix.messages  # the body's own list
    prompt.blocks = [*rest.head, *prefix.blocks, *blocks]
    chain, reused = longer.chain.extended(blocks[len(settled) :]), start if prefix.blocks else 0
    return Parsed(request, route, rest.document, prompt, chain, longer if longer.blocks else None, source, reused)


def _read(route: Route, data: bytes) -> _Part:
    document = parse_json(data)
    prompt = route.read(document.value)
    head = list(takewhile(lambda block: block.message is None, prompt.blocks))
    messages = route.wire.messages(prompt.body)
    is_listed = messages is route.wire.messages(prompt.body)  # a lone message gets a new list each time
    is_plain = is_listed and document.is_compact and not prompt.continues
    joins = is_plain and all(block.kind in (Kind.TOOL, Kind.SYSTEM) for block in head)
    return _Part(document, prompt, head, messages, _span(messages, document, len(data)) if joins else None)


def _span(messages: list[Any], document: Document, size: int) -> range:
    """Return where the list's members stand in a compact document of `size` bytes, without writing them out."""
    members, messages[:] = messages[:], [_GAP]
    around = dumps(document.value)
    messages[:] = members
    at = around.index(_GAP_BYTE)
    return range(at, size - (len(around) - at - 1))


def _rest_after(prefix: ParsedPrefix, route: Route, data: bytes) -> _Part | None:
    """Return the body without the prefix's messages, if it then begins with a turn: no link reaches across that."""
    try:
        rest = _read(route, data[: prefix.opening] + data[len(prefix.data) :])
    except Unreadable:  # the whole body will say where
        return None
    fits = rest.span and rest.span.start == prefix.opening and len(rest.head) == len(prefix.head)
    return rest if fits and rest.prompt.blocks[len(rest.head)].role == "assistant" else None


def _settled(blocks: list[Block]) -> list[Block]:
    """Return the blocks ahead of the open turns, if they are whole messages."""
    settled = list(takewhile(lambda block: block.turn <= blocks[-1].turn - _OPEN_TURNS, blocks))
    return settled if settled and settled[-1].message != blocks[len(settled)].message else []


def _grown(prefix: ParsedPrefix, settled: list[Block], messages: list[Any], data: bytes) -> ParsedPrefix:
    added = len(dumps(messages)) - 1 if messages else 0  # the brackets go, and a comma comes
    return structs.replace(
        prefix,
        data=memoryview(data)[: len(prefix.data) + added],
        messages=prefix.messages + messages,
        blocks=prefix.blocks + settled,
        calls=prefix.calls | {block.ident: block.call for block in settled if block.kind is Kind.CALL and block.call},
        chain=prefix.chain.extended(settled),
        brackets=prefix.brackets + _brackets(data, len(prefix.data), len(prefix.data) + added),
    )


def _brackets(data: bytes, start: int, end: int) -> int:
    slices = ((at, min(at + _SLICE_BYTES, end)) for at in range(start, end, _SLICE_BYTES))
    return sum(data.count(b"{", *piece) + data.count(b"[", *piece) for piece in slices)
