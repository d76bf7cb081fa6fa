"""The last look at a rewritten request: would the provider refuse it, or the model be misled?"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter

from pxcache_core.catalog.models import Model
from pxcache_core.costs.cache import free_slots
from pxcache_core.prompt.blocks import Block, Kind, Marker, Prompt
from pxcache_core.steps.apply import AppliedForms
from pxcache_core.store.chain import Chain

_TEXTS = frozenset({Kind.TEXT, Kind.SYSTEM, Kind.REPLY})
_INDEX = attrgetter("index")


def problems(prompt: Prompt, model: Model) -> set[str]:
    """Return what is wrong with a prompt. The client's own may have faults too, so callers compare the two."""
    return {*_pairing(prompt.blocks), *_content(prompt.blocks), *limits_passed(prompt.blocks, prompt.marker, model)}


def additions_beside_results(blocks: Sequence[Block]) -> Iterator[str]:
    """Yield a problem if pxcache has added a block where the provider accepts nothing but results."""
    for before, block in pairwise(blocks):
        if before.only_results and block.node is None and block.turn == before.turn:
            yield "other content follows results that must stand alone"


def limits_passed(blocks: Sequence[Block], request_marker: Marker | None, model: Model) -> set[str]:
    """Return the problems that only a whole request shows: those of its markers and its images."""
    marked = [block for block in blocks if block.marker or block.inner_markers]
    return {*_markers(marked, request_marker, model), *image_problems(blocks, model)}


def _pairing(blocks: Sequence[Block]) -> Iterator[str]:
    waiting: dict[str, int] = {}
    asked: set[str] = set()
    for block in blocks:
        if block.kind is Kind.CALL:
            waiting[block.ident] = waiting.get(block.ident, 0) + 1
            asked.add(block.ident)
        elif block.kind is Kind.RESULT and block.is_tool_part:
            left = waiting.pop(block.ident, 0) - 1
            if left > 0:
                waiting[block.ident] = left
            if block.ident not in asked:
                yield "a result has no call"
        elif waiting and block.role != "assistant":
            yield "other content stands between a call and its result"
            waiting.clear()
    if waiting:
        yield "a call has no result"


def _content(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        if block.kind in _TEXTS and (not block.text or block.text.isspace()):
            yield "a text block is empty"
        elif block.images and block.error:
            yield "an error result holds an image"


def _markers(marked: Sequence[Block], request_marker: Marker | None, model: Model) -> Iterator[str]:
    if model.cache.kind != "explicit":
        return
    if free_slots(marked, request_marker) < 0:
        yield "too many cache markers"
    markers = [marker for block in marked for marker in block.markers]
    if request_marker:
        markers.append(request_marker)
    lifetimes = [model.cache.seconds(marker.lifetime) for marker in markers]
    if lifetimes != sorted(lifetimes, reverse=True):
        yield "a cache marker outlives an earlier one"
    if any(block.kind is Kind.THINKING or block.hidden or block.refuses_marker for block in marked):
        yield "a cache marker is on a block that cannot take one"


def image_problems(blocks: Sequence[Block], model: Model) -> Iterator[str]:
    images = [image for block in blocks if block.images for image in block.images]
    if not images:
        return
    limits = model.vision
    if limits is None:
        yield f"{len(images)} images for a model without vision"
        return
    if len(images) > limits.max_images:
        yield f"{len(images)} images are too many"
    size = sum(len(image.data) for image in images)
    if size > limits.max_bytes:
        yield f"{size} bytes of images are too many"
    if has_oversized_image(blocks, model):
        yield f"an image is too large for a request with {len(images)}"


def has_oversized_image(blocks: Sequence[Block], model: Model) -> bool:
    images = [image for block in blocks if block.images for image in block.images]
    limits = model.vision
    if limits is None or len(images) <= limits.few_images:
        return False
    return any(max(image.measure() or [0]) > limits.max_side for image in images)


def emptied(blocks: Sequence[Block], originals: Sequence[Block]) -> Iterator[str]:
    """Yield a problem if a form has emptied a result. One that came empty is none."""
    edited = (block for block in blocks if block.edited and block.kind is Kind.RESULT)
    if any(not block.text.strip() and originals[block.index].text.strip() for block in edited):
        yield "a result has lost its text"


def pointer_problems(blocks: Sequence[Block], chain: Chain, applied: AppliedForms, start: int) -> Iterator[str]:
    """Yield a problem for each pointer from the index `start` on whose target does not go out as it did."""
    for index in chain.indexes_from(start):
        form = applied.forms.get(index)
        if form is None or index in applied.collapsed:
            continue
        for pointer in form.pointers:
            target = chain.index_of(pointer.target)
            last_allowed = index if pointer.in_call else index - 1
            if target is None or target > last_allowed or pointer in applied.lost or not _goes_out(blocks, target):
                yield "a pointer's target is not there as text"


def _goes_out(blocks: Sequence[Block], index: int) -> bool:
    """Return whether the client's block with this index is among the blocks, which are sorted by index."""
    first = bisect_left(blocks, index, key=_INDEX)
    end = bisect_right(blocks, index, first, key=_INDEX)
    return any(block.node is not None for block in blocks[first:end])
