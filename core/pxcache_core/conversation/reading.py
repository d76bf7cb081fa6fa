"""Reads a body into blocks. What it repeats byte for byte of an earlier body is not read again.

A body has three parts: the messages that an earlier request had too, the tail of messages after them, and the shell,
which is all that stands around the list of messages. The tail and a changed shell go through the format's own reader,
each as a small body of its own, and their blocks are then joined with those that are kept.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, structs

from pxcache_core import formats
from pxcache_core.conversation.request import Request
from pxcache_core.formats import Route
from pxcache_core.formats.aws_counts import counted_request
from pxcache_core.formats.linking import link
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.jsonio import Document, Json, Unreadable, dumps, parse
from pxcache_core.store.chain import Chain

_MOST_CUTS = 3  # clients move their cache markers within the last two turns, which changes those turns' bytes
_PROBE_BYTES = 64
_PLACEHOLDER = "\0messages"
_SLICE_BYTES = 2**18  # other threads can run between slices
_COMMA = re.compile(rb"[ \t\r\n]*,")
_PRIVATE_USE = re.compile(rb"\xf4\x8f|\\u[dD][bB][fF][efEF]")  # may be a character that stands in for a lone surrogate
_SURROGATE_START = re.compile(rb"\\u[dD]")
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Cut(NamedTuple):
    """A place in a request's messages where a turn ends, counted in bytes, in messages and in blocks."""

    size: int = 0
    messages: int = 0
    blocks: int = 0  # without those of the shell


class Shell(Struct, frozen=True):
    """A body without its messages."""

    before: bytes  # up to the bracket that opens their list
    after: bytes  # from the bracket that closes it
    document: Document
    prompt: Prompt


class Reading(Struct, frozen=True):
    """A request as blocks, with what the next request needs in order to skip the bytes that it repeats."""

    request: Request
    route: Route
    document: Document
    prompt: Prompt
    chain: Chain | None  # None for a delta, which is linked once the response before it is found
    shell: Shell | None = None
    cuts: tuple[Cut, ...] = ()  # at the ends of its last turns, oldest first
    shared: int = 0  # the blocks before this index, but for the shell's, are the very objects of the earlier reading
    containers: int = 0  # roughly how many JSON objects and lists it holds, which is a measure of its memory


class Overlap(NamedTuple):
    """An earlier reading, and how far a body's messages repeat its bytes."""

    reading: Reading
    start: int  # where the first message begins in the later body
    cut: Cut

    def new_bytes(self, body: bytes) -> int:
        """Return how much of the body has to be parsed."""
        shell = _unchanged_shell(self.reading, body, self.start)
        shell_size = len(shell.before) + len(shell.after) if shell else 0
        return len(body) - self.cut.size - shell_size


class _NotSplittable(Exception):
    """The body is not a shell around a list of messages that can be read apart."""


def route_of(request: Request) -> Route:
    route = formats.route(request.path)
    if route is None:
        raise Unreadable("the path is not that of an LLM call")
    return route


def find_overlap(body: bytes, route: Route, readings: Iterable[Reading]) -> Overlap | None:
    """Return the reading whose messages the body repeats furthest. Of equals, the first wins."""
    start = _start_of_messages(body, route.wire)
    if start is None:
        return None
    best = None
    for reading in readings:
        if reading.route.wire is not route.wire:
            continue
        cut = _last_repeated_cut(reading, body, start)
        if cut and (best is None or cut.size > best.cut.size):
            best = Overlap(reading, start, cut)
    return best


def read(request: Request, route: Route, overlap: Overlap | None) -> Reading:
    """Read a request, starting from the earlier one that it overlaps. Raises Unreadable."""
    if route.wire is formats.CONVERSE and route.purpose is formats.Purpose.COUNT:
        route, document = counted_request(route, request.body)
        return _read_whole(request, route, document)
    attempts = [overlap, None] if overlap else [None]
    for attempt in attempts:
        try:
            return _read_in_parts(request, route, attempt)
        except (_NotSplittable, ValueError, msgspec.DecodeError, RecursionError, *formats.SHAPE_ERRORS):
            continue
    return _read_whole(request, route, parse(request.body))  # this also names the place of a fault


def with_messages(body: Json, wire: Wire, messages: Any) -> Json:
    """Return a copy of a body with `messages` in place of its own list, which may stand inside a wrapper."""
    own = wire.messages(body)
    key = wire.messages_key
    for name, member in body.items():
        if isinstance(member, dict) and member.get(key) is own:
            return body | {name: member | {key: messages}}
    return body | {key: messages}


def _read_whole(request: Request, route: Route, document: Document) -> Reading:
    prompt = route.read(document.value)
    containers = _count_containers(request.body)
    if prompt.continues:
        return _delta(request, route, document, prompt, containers)
    link(prompt.blocks)
    return Reading(request, route, document, prompt, Chain().extended(prompt.blocks), containers=containers)


def _delta(request: Request, route: Route, document: Document, prompt: Prompt, containers: int) -> Reading:
    """Return a delta's reading. Its notes may quote earlier requests, and must be spelled as a resend spells them."""
    if not _PRIVATE_USE.search(request.body):
        document = Document(document.value, has_stand_ins=True)
    return Reading(request, route, document, prompt, None, containers=containers)


def _read_in_parts(request: Request, route: Route, overlap: Overlap | None) -> Reading:
    """Read the shell and the tail, and join them with what is kept of the earlier reading."""
    shell, tail_start = _read_shell(request.body, route, overlap)
    tail_bytes = request.body[tail_start : len(request.body) - len(shell.after)]
    tail_document, tail_messages, tail = _read_tail(tail_bytes, route)
    has_stand_ins = shell.document.has_stand_ins or tail_document.has_stand_ins

    head = shell.prompt.blocks
    cut = Cut()
    kept: list[Block] = []
    messages = tail_messages
    if overlap:
        earlier = overlap.reading
        if shell.prompt.continues or len(head) != len(_head_of(earlier)) or tail[0].role != "assistant":
            raise _NotSplittable
        cut = overlap.cut
        kept = earlier.prompt.blocks[len(head) : len(head) + cut.blocks]
        messages = route.wire.messages(earlier.prompt.body)[: cut.messages] + tail_messages
        has_stand_ins |= earlier.document.has_stand_ins
    if has_stand_ins and _PRIVATE_USE.search(request.body):
        raise _NotSplittable

    body = with_messages(shell.prompt.body, route.wire, messages)
    document = Document(body, has_stand_ins)
    prompt = structs.replace(shell.prompt, body=body, blocks=[*head, *kept, *tail])
    if prompt.continues:
        return _delta(request, route, document, prompt, _count_containers(tail_bytes))

    start = len(head) + len(kept)
    link(tail, turn=kept[-1].turn if kept else 0, start=start, earlier=kept)
    scanned = _without_surrogates(tail_bytes) if tail_document.has_stand_ins else tail_bytes
    cuts = _cuts_in(scanned, tail, tail_start - len(shell.before), cut)
    for block in tail:
        block.message = cut.messages + (block.message or 0)
    if overlap is None:
        chain = Chain().extended(tail)
        return Reading(request, route, document, prompt, chain, shell, cuts, 0, _count_containers(request.body))
    assert earlier.chain is not None
    chain = earlier.chain.extended(tail, start=start)
    cuts = (*earlier.cuts[: earlier.cuts.index(cut) + 1], *cuts)[-_MOST_CUTS:]
    # The turn that was read again is in both counts, so the newer takes only the share that the body has grown by.
    growth = max(len(request.body) - len(earlier.request.body), 0)
    containers = earlier.containers + _count_containers(tail_bytes[max(len(tail_bytes) - growth, 0) :])
    return Reading(request, route, document, prompt, chain, shell, cuts, start, containers)


def _read_shell(body: bytes, route: Route, overlap: Overlap | None) -> tuple[Shell, int]:
    """Return the body's shell, and the place at which its tail begins."""
    if overlap is None:
        start = _start_of_messages(body, route.wire)
        if start is None:
            raise _NotSplittable
        return _new_shell(body, start, route), start
    comma = _COMMA.match(body, overlap.start + overlap.cut.size)
    assert comma is not None
    shell = _unchanged_shell(overlap.reading, body, overlap.start)
    if shell is None or route != overlap.reading.route:
        without_repeated = body[: overlap.start] + body[comma.end() :]
        shell = _new_shell(without_repeated, overlap.start, route, _head_of(overlap.reading))
    return shell, comma.end()


def _unchanged_shell(earlier: Reading, body: bytes, start: int) -> Shell | None:
    shell = earlier.shell
    if shell and start == len(shell.before) and body.startswith(shell.before) and body.endswith(shell.after):
        return shell
    return None


def _new_shell(body: bytes, start: int, route: Route, earlier_head: Iterable[Block] = ()) -> Shell:
    """Read the shell of a body whose messages begin at `start`."""
    scanned = _without_surrogates(body)
    listed = _listed_messages(scanned, route.wire.messages_key)[1:-1]
    if not (listed and scanned.startswith(listed, start)):
        raise _NotSplittable
    before = body[:start]
    after = body[start + len(listed) :]
    document = parse(before + dumps(_PLACEHOLDER) + after)
    messages = route.wire.messages(document.value)
    if messages != [_PLACEHOLDER]:  # the list that was taken out was another one
        raise _NotSplittable
    messages.clear()
    prompt = route.read(document.value)
    if not all(block.message is None and block.kind in (Kind.TOOL, Kind.SYSTEM) for block in prompt.blocks):
        raise _NotSplittable
    for block, earlier in zip(prompt.blocks, earlier_head, strict=False):
        block.reuse_digest(earlier)
    if not prompt.continues:
        link(prompt.blocks)
    return Shell(before, after, document, prompt)


def _listed_messages(body: bytes, key: str) -> memoryview:
    """Return the bytes of the list of messages, by scanning the body without building its values."""
    members = _decode_members(body)
    if key in members:
        return memoryview(members[key])
    for member in members.values():
        is_object = memoryview(member)[0] == ord("{")
        inner = _decode_members(member) if is_object else {}
        if key in inner:
            return memoryview(inner[key])
    raise _NotSplittable


def _without_surrogates(data: bytes) -> bytes:
    """Return JSON of the same shape and length that the scanner takes. It refuses half of a cut emoji."""
    return _SURROGATE_START.sub(rb"\\u0", data)


def _read_tail(data: bytes, route: Route) -> tuple[Document, list[Any], list[Block]]:
    """Read some messages as a body that holds nothing else. Return it, with its messages and their blocks."""
    document = parse(b'{"%b":[%b]}' % (route.wire.messages_key.encode(), data))
    blocks = route.read(document.value).blocks
    if len(document.value) != 1 or not blocks:
        raise _NotSplittable
    return document, route.wire.messages(document.value), blocks


def _cuts_in(data: bytes, blocks: list[Block], offset: int, before: Cut) -> tuple[Cut, ...]:
    """Return the ends of the last turns in a tail, whose bytes begin `offset` bytes after the first message does.

    A turn ends ahead of the model's next message. No link between blocks reaches across that place.
    """
    items = _decode_items(b"[%b]" % data)
    cuts: list[Cut] = []
    end = len(data)
    located = len(items)  # the messages from this one on begin at `end` or later
    for at in range(len(blocks), 0, -1):
        block = blocks[at - 1]
        following = blocks[at] if at < len(blocks) else None
        if block.role == "assistant" or block.static or block.message is None:
            continue
        if following and (following.role != "assistant" or following.message == block.message):
            continue
        while located > block.message:
            located -= 1
            item = memoryview(items[located])
            end = data.rindex(item[-1], 0, end) + 1 - len(item)  # only white space and a comma follow its last byte
        size = offset + end + len(items[located])
        cuts.append(Cut(size, before.messages + block.message + 1, before.blocks + at))
        if len(cuts) == _MOST_CUTS:
            break
    return tuple(reversed(cuts))


def _last_repeated_cut(earlier: Reading, body: bytes, start: int) -> Cut | None:
    """Return the last cut up to which the body's messages are the earlier request's, and after which more follow."""
    if earlier.shell is None or not earlier.cuts:
        return None
    messages = memoryview(earlier.request.body)[len(earlier.shell.before) :]
    # Conversations may open alike, so the bytes just before the cut tell them apart soonest.
    first = earlier.cuts[0].size
    probed = max(first - _PROBE_BYTES, 0)
    if not body.startswith(messages[probed:first], start + probed):
        return None
    found = None
    compared = 0
    for cut in earlier.cuts:
        if not body.startswith(messages[compared : cut.size], start + compared):
            break
        compared = cut.size
        if _COMMA.match(body, start + cut.size):
            found = cut
    return found


def _head_of(reading: Reading) -> list[Block]:
    return reading.shell.prompt.blocks if reading.shell else []


def _start_of_messages(body: bytes, wire: Wire) -> int | None:
    """Return the place after the bracket that seems to open the messages. Reading the shell confirms it."""
    found = _list_opening(wire.messages_key).search(body)
    return found.end() if found else None


@cache
def _list_opening(key: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%b"[ \t\r\n]*:[ \t\r\n]*\[' % key.encode())


def _count_containers(data: bytes) -> int:
    count = 0
    for start in range(0, len(data), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        count += data.count(b"{", start, end) + data.count(b"[", start, end)
    return count
