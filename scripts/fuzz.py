"""Fuzzes the body readers and the stream reader with atheris. The tests run the same checks, seeded and briefly.

    pip install . atheris
    python -m scripts.fuzz -max_total_time=240

Further arguments go to libFuzzer; give it the file of a crash to run that input again.
"""

import contextlib
import gc
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from random import Random
from types import FunctionType
from typing import Any, NamedTuple

import orjson
from msgspec.structs import asdict

from pxcache_core import formats
from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.conversation import reading
from pxcache_core.conversation.request import Request
from pxcache_core.formats import otel
from pxcache_core.formats.linking import link
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Prompt
from pxcache_core.prompt.jsonio import Document, Unreadable, dumps, parse
from pxcache_core.prompt.usage import Reply
from pxcache_core.store.chain import Chain
from tests.core.formats.samples import REQUESTS, STREAMS
from tests.fakes.conversation import compact

WIRES = (formats.ANTHROPIC, formats.CHAT, formats.RESPONSES, formats.GEMINI, formats.CONVERSE)

_INSTRUMENTED = tuple(f"pxcache_core.{name}" for name in ("prompt", "formats", "conversation.reading", "agents"))
_SHARED_BYTES = 32  # enough to tell which sample an input grew from
_TOOLS = ToolCatalog()
_ODD_VALUES: tuple[Any, ...] = (None, True, 0, -1, 1e22, 10**30, "", "\ud83d", [], {}, [None], [[]], [{}], {"": {}})


def check_body(data: bytes) -> None:
    """Only Unreadable is raised, and a body that can be read is written back as it was."""
    try:
        document = parse(data)
    except Unreadable:
        return
    assert _exactly(document.encode(document.value)) == _exactly(data)
    with contextlib.suppress(Unreadable):
        formats.guess_route(document.value)
    with contextlib.suppress(Unreadable):
        if otel.is_trace(document.value):
            link(otel.read(document.value).blocks)
    for each in WIRES:
        try:
            prompt = formats.Route(each).read(document.value)
        except Unreadable:
            continue
        link(prompt.blocks)
        assert dumps(each.write(prompt, prompt.blocks)) == dumps(document.value)
        for block in prompt.blocks:
            if block.call:
                _TOOLS.use(block.call)
            for image in block.images:
                image.measure()


class Reading(NamedTuple):
    document: Document
    prompt: Prompt
    chain: Chain | None


class Parser:
    """Reads bodies as the engine does, each starting from the earlier one that it repeats furthest."""

    def __init__(self) -> None:
        self._readings: list[reading.Reading] = []

    def read(self, path: str, data: bytes) -> Reading:
        request = Request("", path, data, 0)
        route = reading.route_of(request)
        overlap = reading.find_overlap(data, route, self._readings)
        new = reading.read(request, route, overlap)
        others = [earlier for earlier in self._readings if overlap is None or earlier is not overlap.reading]
        self._readings = [new, *others]
        return Reading(new.document, new.prompt, new.chain)


def check_sequence(parser: Parser, path: str, *bodies: bytes) -> None:
    """Each body is read after those before it just as it would be alone."""
    for data in bodies:
        assert _outcome(parser.read, path, data) == _outcome(_read_whole, path, data)


def check_stream(data: bytes, random: Random) -> None:
    """Nothing is raised, and where the chunks end makes no difference."""
    cuts = sorted(random.randint(0, len(data)) for _ in range(random.randint(1, 30)))
    chunks = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
    for each in WIRES:
        whole, split = _heard(each, [data]), _heard(each, chunks)
        assert (whole.usage, whole.text, whole.calls, whole.error) == (
            split.usage,
            split.text,
            split.calls,
            split.error,
        )


def mutated(value: Any, random: Random) -> Any:
    """A copy with a few members removed or replaced: changed bytes alone seldom get past the JSON parser."""
    value = json.loads(json.dumps(value))
    for _ in range(random.randint(1, 3)):
        if places := list(_places(value)):
            (holder, key), (other, other_key) = random.choice(places), random.choice(places)
            replacement = json.loads(json.dumps(random.choice([other[other_key], random.choice(_ODD_VALUES)])))
            if random.randrange(4):
                holder[key] = replacement
            else:
                del holder[key]
    return value


def as_events(events: list[Any], line_end: str = "\n") -> bytes:
    lines = (f"event: e{line_end}data: {json.dumps(event, ensure_ascii=False)}{line_end * 2}" for event in events)
    return "".join(lines).encode(errors="backslashreplace")


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _exactly(data: bytes) -> Any:
    """As the standard library reads it, with key order and the spelling of numbers."""
    return json.loads(data.decode("utf-8-sig"), parse_int=str, parse_float=str, object_pairs_hook=tuple)


def _read_whole(path: str, data: bytes) -> Reading:
    route = formats.route(path)
    assert route is not None
    document = parse(data)
    prompt = route.read(document.value)
    if prompt.continues:
        return Reading(document, prompt, None)
    link(prompt.blocks)
    return Reading(document, prompt, Chain().extended(prompt.blocks))


def _outcome(read: Callable[[str, bytes], Reading], path: str, data: bytes) -> object:
    """As bytes, since equality takes 1 for true and overlooks the order of keys."""
    try:
        document, prompt, chain = read(path, data)
    except Unreadable as error:
        return str(error)
    blocks = orjson.dumps(prompt, default=lambda value: value.hex() if isinstance(value, bytes) else asdict(value))
    return document.encode(document.value), blocks, chain


def _heard(each: Wire, chunks: list[bytes]) -> Reply:
    reader = ReplyReader(each)
    for chunk in chunks:
        reader.feed(chunk)
    return reader.close()


def _long_bodies() -> Iterator[tuple[str, bytes]]:
    """With enough turns that the first ones are not read again."""
    for path, sample in REQUESTS.values():
        body = json.loads(json.dumps(sample))
        if route := formats.route(path):
            messages = route.wire.messages(body)
            messages *= 3
            yield path, compact(body)


def main() -> None:
    import atheris  # type: ignore[import-untyped]

    long_bodies = list(_long_bodies())

    def check(data: bytes) -> None:
        check_body(data)
        check_stream(data, Random(data))
        for path, earlier in long_bodies:
            if data.startswith(earlier[:_SHARED_BYTES]):
                check_sequence(Parser(), path, earlier, data, data)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        random = Random(seed)
        if random.randrange(2):
            with contextlib.suppress(ValueError, RecursionError):
                return compact(mutated(json.loads(data), random))[:most]
        return bytes(atheris.Mutate(data, most))

    seeds = [json.dumps(body).encode() for _, body in REQUESTS.values()] + [data for _, data in long_bodies]
    seeds += [data for events in STREAMS.values() for data in (json.dumps(events).encode(), as_events(events, "\r\n"))]
    for function in gc.get_objects():
        if isinstance(function, FunctionType) and str(function.__module__).startswith(_INSTRUMENTED):
            atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        has_inputs = any(not argument.startswith("-") for argument in sys.argv[1:])
        atheris.Setup(sys.argv if has_inputs else [*sys.argv, corpus], check, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
