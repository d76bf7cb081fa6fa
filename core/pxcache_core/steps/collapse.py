"""Draws runs of old, closed rounds as frozen chunks of pages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pxcache_core.assemble import chunk_digest
from pxcache_core.content import Bucket
from pxcache_core.jsonio import spelled
from pxcache_core.ledger.chain import Chain
from pxcache_core.ledger.records import Chunk, Form
from pxcache_core.prompt import Block, Kind
from pxcache_core.steps import imaging
from pxcache_core.steps.imaging import Painter
from pxcache_core.steps.words import Words
from pxcache_core.wire.base import dig

_SHORTEST_CHUNK = 1500
_RUNNING = ("running", "in_progress")
_NUMBER = re.compile(r"\d[\d,.]*")
_DRAWABLE = frozenset({Kind.REPLY, Kind.THINKING, Kind.CALL, Kind.RESULT})


def span(blocks: Sequence[Block], round_: Sequence[Block]) -> list[Block]:
    """The part of a round that pages can stand for: the assistant's turn and its results, if that is all there is.

    What the user typed after them stays. A system message may only follow the user's turn and precede the
    assistant's, so the one before the round must go with it, and may only if the one after the round replaces it.
    """
    last = max((at for at, block in enumerate(round_) if block.kind is Kind.RESULT), default=-1)
    held = list(round_[: last + 1])
    if not held or held[0].role != "assistant" or any(block.kind not in _DRAWABLE for block in held):
        return []
    if held[0].index == 0 or not _is_closed(held):
        return []
    before = blocks[held[0].index - 1]
    if any(_recounts(later, before) for later in round_[last + 1 :]):
        held.insert(0, before)
    return held if held[0].index and blocks[held[0].index - 1].in_chain else []


def _is_closed(round_: Sequence[Block]) -> bool:
    """Whether it holds all results of its calls, and no others. A late result is refused once its call is gone."""
    calls = {block.ident for block in round_ if block.kind is Kind.CALL}
    results = [block for block in round_ if block.kind is Kind.RESULT and block.is_tool_part]
    is_running = any(dig(result.node, "status") in _RUNNING for result in results)
    return calls == {result.ident for result in results} and not is_running


def _recounts(later: Block, earlier: Block) -> bool:
    """Whether both are system messages that differ only in their numbers, as a token counter does."""
    both_system = later.kind is earlier.kind is Kind.SYSTEM and not earlier.static
    return both_system and _NUMBER.sub("", later.text) == _NUMBER.sub("", earlier.text)


def transcript(blocks: Sequence[Block], forms: Mapping[int, Form]) -> str:
    return "\n".join(line for block in blocks for line in _lines(block, forms.get(block.index)))


def _lines(block: Block, form: Form | None) -> Iterator[str]:
    if block.kind is Kind.REPLY:
        yield f"<turn {block.turn} assistant> {block.text}"
    elif block.kind is Kind.CALL and block.call:
        yield f"<turn {block.turn} call {block.name}>"
        for name, value in block.call.arguments.items():
            yield f"{name}: {spelled(value)}"
    elif block.kind is Kind.RESULT:
        text = form.text if form and form.text and not form.pointers else block.text
        yield f"<turn {block.turn} {'error' if block.error else 'result'}> {text}"


def chunks(
    spans: Sequence[Sequence[Block]],
    chain: Chain,
    forms: Mapping[int, Form],
    tokens: Mapping[int, int],
    painter: Painter,
    words: Words,
) -> tuple[dict[range, Chunk], str]:
    """Chunks for the spans that pay, by the indexes that they hold, and all of their text. They share one caption.

    `tokens` is what each block would cost otherwise, and `words` what stays as text.
    """
    kept = []
    room = painter.room.images
    for run in _adjoining(spans):
        text = transcript(run, forms)
        if len(text) >= _SHORTEST_CHUNK and not painter.is_pinned("", text):
            counted = None if painter.settings.chars_per_token else sum(tokens[block.index] for block in run)
            sketch = painter.sketch(text, "", replaces=counted, bucket=Bucket.HISTORY)
            if sketch.gate.verdict == imaging.IMAGED and len(sketch.layout.sizes) <= room:
                room -= len(sketch.layout.sizes)
                kept.append((run, text, sketch))
    if not kept:
        return {}, ""
    whole = "\n".join(text for _, text, _ in kept)
    what = f"earlier turns ({_first_turn(kept[0][0])} to {kept[-1][0][-1].turn}) of this conversation"
    caption = painter.caption(
        what, whole, whole, words.__contains__, " They are history: read a file again before editing it."
    )
    made: dict[range, Chunk] = {}
    for run, _, sketch in kept:
        drawing = painter.draw(replace(sketch, caption="" if made else caption), whole)
        held, turns = range(run[0].index, run[-1].index + 1), run[-1].turn - _first_turn(run) + 1
        made[held] = Chunk(chain.keys[held[0] - 1], chain.keys[held[-1]], chunk_digest(run), drawing, turns)
    return made, whole


def _first_turn(run: Sequence[Block]) -> int:
    return next(block.turn for block in run if block.role == "assistant")


def _adjoining(spans: Sequence[Sequence[Block]]) -> list[list[Block]]:
    runs: list[list[Block]] = []
    for blocks in spans:
        if not runs or runs[-1][-1].index + 1 != blocks[0].index:
            runs.append([])
        runs[-1] += blocks
    return runs
