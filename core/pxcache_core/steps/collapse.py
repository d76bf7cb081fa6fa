"""At an epoch, draws old rounds as pages, which replace their blocks for good.

A *span* is the part of one round that can be drawn. Spans that adjoin are drawn together, as one *chunk*.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pxcache_core.agents.content import Bucket
from pxcache_core.costs.planner import Saving
from pxcache_core.formats.fields import dig
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import spelled
from pxcache_core.steps.apply import chunk_digest
from pxcache_core.steps.renderer import IMAGED, Renderer, Sketch
from pxcache_core.steps.review import NO_PROPOSAL, EpochCandidates, EpochOptions, Overlay, Proposal, Round
from pxcache_core.steps.step import Context, Step
from pxcache_core.steps.words import Words
from pxcache_core.store.chain import Chain
from pxcache_core.store.records import COLLAPSE, IMAGE, MASK, Chunk, Form

_SHORTEST_CHUNK = 1500
_STUB_CHARS = 180
_RUNNING = ("running", "in_progress")
_NUMBER = re.compile(r"\d[\d,.]*")
_DRAWABLE = frozenset({Kind.REPLY, Kind.THINKING, Kind.CALL, Kind.RESULT})


def run(old: EpochCandidates, options: EpochOptions, context: Context) -> Proposal:
    renderer = context.renderer
    if renderer is None:
        return NO_PROPOSAL
    blocks = context.prompt.blocks
    spans = []
    savings = []
    for round_ in old.rounds:
        span = _span(blocks, round_.blocks) if round_.collapsible else []
        if span:
            waited = blocks[-1].turn - round_.blocks[0].turn - options.mask_window
            spans.append(span)
            savings.append(Saving(span[0].index, _tokens_saved(span, round_, old, renderer), waited))

    def build(overlay: Overlay) -> None:
        overlay.spans = [span for span in spans if span[0].index >= overlay.first]
        if not overlay.spans:
            return
        sizes = old.sizes | {at: context.estimator.text(stub.text or "") for at, stub in overlay.forms.items()}
        sketched = _sketches(overlay.spans, old.applied.forms | overlay.forms, sizes, renderer)
        if sketched:
            overlay.chunks = _chunks(sketched, context.chain, renderer, overlay.words_that_stay(old, context))
            overlay.steps.add(COLLAPSE)

    return Proposal(savings, build)


def _tokens_saved(span: Sequence[Block], round_: Round, old: EpochCandidates, renderer: Renderer) -> int:
    """Return about what pages would save over the span's text, after the other steps have shortened that."""
    tokens = 0
    chars = 0
    for block in span:
        due = round_.due.get(block.index)
        tokens += due.tokens if due else old.sizes[block.index]
        is_stub = due or MASK in old.applied.forms.get(block.index, Form()).steps
        chars += _STUB_CHARS if is_stub else len(block.text)
    return tokens - renderer.rough_tokens(chars, whole_pages=False)


def _span(blocks: Sequence[Block], round_: Sequence[Block]) -> list[Block]:
    """Return the part of a round that pages can stand for: the assistant's turn and its results.

    What the user typed after them stays. A system message may only follow the user's turn and precede the
    assistant's, so the one before the round must go with it, and may only if the one after the round replaces it.
    """
    last = max((at for at, block in enumerate(round_) if block.kind is Kind.RESULT), default=-1)
    span = list(round_[: last + 1])
    if not span or span[0].role != "assistant" or any(block.kind not in _DRAWABLE for block in span):
        return []
    if span[0].index == 0 or not _is_closed(span) or any(block.for_program for block in span):
        return []
    before = blocks[span[0].index - 1]
    if any(_recounts(later, before) for later in round_[last + 1 :]):
        span.insert(0, before)
    if span[0].index == 0 or not blocks[span[0].index - 1].in_chain:  # a chunk is stored under that block's key
        return []
    return span


def _is_closed(round_: Sequence[Block]) -> bool:
    """Return whether a round holds just the results of its calls. A late result is refused once its call is gone."""
    calls = {block.ident for block in round_ if block.kind is Kind.CALL}
    results = [block for block in round_ if block.kind is Kind.RESULT and block.is_tool_part]
    is_running = any(dig(result.node, "status") in _RUNNING for result in results)
    return calls == {result.ident for result in results} and not is_running


def _recounts(later: Block, earlier: Block) -> bool:
    """Return whether both are system messages that differ only in their numbers, as a token counter does."""
    both_system = later.kind is Kind.SYSTEM and earlier.kind is Kind.SYSTEM and not earlier.static
    return both_system and _NUMBER.sub("", later.text) == _NUMBER.sub("", earlier.text)


def transcript(blocks: Sequence[Block], forms: Mapping[int, Form]) -> str:
    """Return the text that is drawn for some blocks."""
    return "\n".join(line for block in blocks for line in _lines(block, forms.get(block.index)))


def _lines(block: Block, form: Form | None) -> Iterator[str]:
    if block.kind is Kind.REPLY:
        yield f"<turn {block.turn} assistant> {block.text}"
    elif block.kind is Kind.CALL and block.call:
        yield f"<turn {block.turn} call {block.name}>"
        for name, value in block.call.arguments.items():
            yield f"{name}: {spelled(value)}"
    elif block.kind is Kind.RESULT:
        label = "error" if block.error else "result"
        if block.is_stream:
            label += f" {block.extra}"
        text = block.text
        if form and form.text and not form.pointers:
            text = form.text
        yield f"<turn {block.turn} {label}> {text}"


class _SketchedRun(NamedTuple):
    blocks: list[Block]
    transcript: str
    sketch: Sketch


def _sketches(
    spans: Sequence[Sequence[Block]], forms: Mapping[int, Form], tokens: Mapping[int, int], renderer: Renderer
) -> list[_SketchedRun]:
    """Return the runs of spans whose pages pay and fit. `tokens` is what each block would cost otherwise."""
    sketched = []
    room = renderer.room.images
    for blocks in _adjoining(spans):
        text = transcript(blocks, forms)
        if len(text) < _SHORTEST_CHUNK or renderer.is_pinned("", text):
            continue
        counted = None if renderer.options.chars_per_token else sum(tokens[block.index] for block in blocks)
        sketch = renderer.sketch(text, "", replaces=counted, bucket=Bucket.HISTORY)
        if sketch.gate.verdict == IMAGED and len(sketch.layout.sizes) <= room:
            room -= len(sketch.layout.sizes)
            sketched.append(_SketchedRun(blocks, text, sketch))
    return sketched


def _chunks(runs: Sequence[_SketchedRun], chain: Chain, renderer: Renderer, words: Words) -> dict[range, Chunk]:
    """Draw the runs, and return their chunks by the indexes that they hold. The first has the caption for all."""
    whole = "\n".join(run.transcript for run in runs)
    what = f"earlier turns ({_first_turn(runs[0].blocks)} to {runs[-1].blocks[-1].turn}) of this conversation"
    caption = renderer.caption(what, whole, whole, words.__contains__, " Files may have changed since those turns.")
    chunks = {}
    for blocks, _, sketch in runs:
        held = range(blocks[0].index, blocks[-1].index + 1)
        chunks[held] = Chunk(
            after=chain.keys[held[0] - 1],
            last=chain.keys[held[-1]],
            digest=chunk_digest(blocks),
            drawing=renderer.draw(replace(sketch, caption=caption), whole),
            turns=blocks[-1].turn - _first_turn(blocks) + 1,
        )
        caption = ""
    return chunks


def _first_turn(run: Sequence[Block]) -> int:
    return next(block.turn for block in run if block.role == "assistant")


def _adjoining(spans: Sequence[Sequence[Block]]) -> list[list[Block]]:
    runs: list[list[Block]] = []
    for blocks in spans:
        if not runs or runs[-1][-1].index + 1 != blocks[0].index:
            runs.append([])
        runs[-1] += blocks
    return runs


STEP = Step(COLLAPSE, EpochOptions, run, needs=IMAGE)
