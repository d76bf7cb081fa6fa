"""Draws runs of old, closed rounds as frozen chunks of pages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pxcache_core.agents.content import Bucket
from pxcache_core.costs.planner import Saving
from pxcache_core.formats.base import dig
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.jsonio import spelled
from pxcache_core.steps.renderer import IMAGED, Renderer
from pxcache_core.steps.review import EpochCandidates, EpochOptions, Overlay, Proposal
from pxcache_core.steps.step import Context, Step
from pxcache_core.steps.words import Words
from pxcache_core.store.assemble import chunk_digest
from pxcache_core.store.chain import Chain
from pxcache_core.store.records import COLLAPSE, IMAGE, MASK, Chunk, Form

_SHORTEST_CHUNK = 1500
_STUB_CHARS = 180
_RUNNING = ("running", "in_progress")
_NUMBER = re.compile(r"\d[\d,.]*")
_DRAWABLE = frozenset({Kind.REPLY, Kind.THINKING, Kind.CALL, Kind.RESULT})


def run(old: EpochCandidates, options: EpochOptions, context: Context) -> Proposal:
    blocks, renderer, forms = context.prompt.blocks, context.renderer, old.applied.forms
    rounds = [(round_, held) for round_ in old.rounds if round_.collapsible and (held := span(blocks, round_.blocks))]
    savings = []
    for round_, held in rounds:
        as_text = sum(round_.due[b.index].tokens if b.index in round_.due else old.sizes[b.index] for b in held)
        stubs = {b.index for b in held if b.index in round_.due or MASK in forms.get(b.index, Form()).steps}
        chars = sum(_STUB_CHARS if block.index in stubs else len(block.text) for block in held)
        as_pages = renderer.rough_tokens(chars, whole_pages=False) if renderer else as_text
        waited = blocks[-1].turn - round_.blocks[0].turn - options.mask_window
        savings.append(Saving(held[0].index, as_text - as_pages, waited))

    def build(overlay: Overlay) -> None:
        overlay.spans = [held for _, held in rounds if held[0].index >= overlay.first]
        if renderer and overlay.spans:
            sizes = old.sizes | {at: context.estimator.text(stub.text or "") for at, stub in overlay.forms.items()}
            words = overlay.words_that_stay(old, context)
            overlay.chunks = chunks(overlay.spans, context.chain, forms | overlay.forms, sizes, renderer, words)
            overlay.steps.update([STEP.name] if overlay.chunks else [])

    return Proposal(savings, build)


def span(blocks: Sequence[Block], round_: Sequence[Block]) -> list[Block]:
    """Return the part of a round that pages can stand for: the assistant's turn and its results.

    What the user typed after them stays. A system message may only follow the user's turn and precede the
    assistant's, so the one before the round must go with it, and may only if the one after the round replaces it.
    """
    last = max((at for at, block in enumerate(round_) if block.kind is Kind.RESULT), default=-1)
    held = list(round_[: last + 1])
    if not held or held[0].role != "assistant" or any(block.kind not in _DRAWABLE for block in held):
        return []
    if held[0].index == 0 or not _is_closed(held) or any(block.for_program for block in held):
        return []
    before = blocks[held[0].index - 1]
    if any(_recounts(later, before) for later in round_[last + 1 :]):
        held.insert(0, before)
    return held if held[0].index and blocks[held[0].index - 1].in_chain else []


def _is_closed(round_: Sequence[Block]) -> bool:
    """Return whether it holds just the results of its calls. A late result is refused once its call is gone."""
    calls = {block.ident for block in round_ if block.kind is Kind.CALL}
    results = [block for block in round_ if block.kind is Kind.RESULT and block.is_tool_part]
    is_running = any(dig(result.node, "status") in _RUNNING for result in results)
    return calls == {result.ident for result in results} and not is_running


def _recounts(later: Block, earlier: Block) -> bool:
    """Return whether both are system messages that differ only in their numbers, as a token counter does."""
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
        outcome = f" {block.extra}" if block.is_stream else ""
        yield f"<turn {block.turn} {'error' if block.error else 'result'}{outcome}> {text}"


def chunks(
    spans: Sequence[Sequence[Block]],
    chain: Chain,
    forms: Mapping[int, Form],
    tokens: Mapping[int, int],
    renderer: Renderer,
    words: Words,
) -> dict[range, Chunk]:
    """Return chunks for the spans that pay, by the indexes that they hold. They share one caption.

    `tokens` is what each block would cost otherwise, and `words` what stays as text.
    """
    kept = []
    room = renderer.room.images
    for run in _adjoining(spans):
        text = transcript(run, forms)
        if len(text) >= _SHORTEST_CHUNK and not renderer.is_pinned("", text):
            counted = None if renderer.options.chars_per_token else sum(tokens[block.index] for block in run)
            sketch = renderer.sketch(text, "", replaces=counted, bucket=Bucket.HISTORY)
            if sketch.gate.verdict == IMAGED and len(sketch.layout.sizes) <= room:
                room -= len(sketch.layout.sizes)
                kept.append((run, text, sketch))
    if not kept:
        return {}
    whole = "\n".join(text for _, text, _ in kept)
    what = f"earlier turns ({_first_turn(kept[0][0])} to {kept[-1][0][-1].turn}) of this conversation"
    caption = renderer.caption(what, whole, whole, words.__contains__, " Files may have changed since those turns.")
    made: dict[range, Chunk] = {}
    for run, _, sketch in kept:
        drawing = renderer.draw(replace(sketch, caption="" if made else caption), whole)
        held, turns = range(run[0].index, run[-1].index + 1), run[-1].turn - _first_turn(run) + 1
        made[held] = Chunk(chain.keys[held[0] - 1], chain.keys[held[-1]], chunk_digest(run), drawing, turns)
    return made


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
