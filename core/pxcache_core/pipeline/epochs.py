"""Gathers what an epoch could remove, asks the planner, and builds the epoch if it says yes."""

import math
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from msgspec import structs

from pxcache_core.assemble import View, call_index
from pxcache_core.cache.breakpoints import free_slots
from pxcache_core.cache.model import LOOKBACK, Shape
from pxcache_core.cache.planner import Choice, Planner, Saving
from pxcache_core.layers import layers_of, static_length
from pxcache_core.ledger.records import Chunk, Epoch, Form
from pxcache_core.ledger.thread import Forms
from pxcache_core.pipeline.draft import Draft
from pxcache_core.pipeline.head import image_head, may_image_head
from pxcache_core.pipeline.job import Job
from pxcache_core.prompt import Block, Kind
from pxcache_core.settings import Step
from pxcache_core.steps import collapse, masking
from pxcache_core.steps.fresh import imaged
from pxcache_core.steps.imaging import Painter
from pxcache_core.steps.masking import Fate, Review, Round
from pxcache_core.steps.words import Words

_STUB_TOKENS = 60
_CAPTION_TOKENS = 80
_HEAD_SHARE_SAVED = 0.5
_TURNS_PER_SKIP, _MOST_SKIPPED = 24, 3


def obstacle(job: Job, draft: Draft) -> str:
    """Why this request may not begin an epoch, whatever it would save."""
    settings, keys = job.settings, job.thread.chain.keys
    if not (settings.mask or settings.image_old_results or settings.collapse or settings.compact_inputs):
        return "switched off"
    if job.model.price is None:
        return "unknown model"
    if job.thread.resumed:
        return "the provider holds the history"
    if job.thread.sibling or next(reversed(keys)) not in draft.fresh:
        return "not a new turn"
    if job.thread.branches_off:  # were that the client's habit, no epoch would outlast its request
        return "the client changed the end of an earlier request"
    if job.frozen and job.prompt.blocks[job.frozen - 1].turn >= job.prompt.blocks[-1].turn - 1:
        return "bound thinking follows"
    return "warm, and not due for review" if not _is_due(job.prompt.blocks[-1].turn) and _is_warm(job, draft) else ""


def _is_due(turn: int) -> bool:
    """A review reads the whole conversation, so a long one gets fewer: its epochs lie dozens of turns apart."""
    return turn % (1 + min(turn // _TURNS_PER_SKIP, _MOST_SKIPPED)) == 0


def _is_warm(job: Job, draft: Draft) -> bool:
    """Gemini CLI drops signatures on a resume, which the chain does not show."""
    if draft.new_head or (warmth := job.warmth) is None or any(block.signature for block in job.prompt.blocks):
        return False
    return warmth.holds_for(job.model.name) and job.request.at <= warmth.expires


def plan_epoch(job: Job, draft: Draft, seen: View, sent: list[Block]) -> None:
    """`seen` and `sent` are the request as it would go without one."""
    tokens = job.estimator.blocks(sent)
    painter = job.painter(sent)
    review = Review(job.thread.chain, seen, job.uses, job.settings, can_image=painter is not None)
    rounds = [round_ for round_ in review.rounds(job.prompt.blocks) if round_.blocks[0].index >= job.frozen]
    sizes: Counter[int] = Counter()
    for block, size in zip(sent, tokens, strict=True):
        sizes[block.index] += size
    maker = _Maker(job, draft, seen, rounds[::-1], sizes, painter)
    savings = list(maker.savings())
    if not savings:
        draft.no_epoch = "nothing is old enough and free to go"
        return
    shape = Shape(layers_of(sent, tokens), job.model.cache)
    # A user who says how long conversations go on has taken that risk.
    cushion = math.inf if job.settings.expected_turns else job.warmth.cushion if job.warmth else 0.0
    planner = Planner(shape, _readable_entries(job, shape, sent), job.horizon, job.model.window, cushion)
    choice = planner.choose(savings)
    if not (choice and maker.begin(planner, choice)):
        draft.no_epoch = "does not pay yet"


def _readable_entries(job: Job, shape: Shape, sent: list[Block]) -> list[int]:
    if not job.thread.parent_key:
        return []
    if (
        warmth := job.warmth
    ) is None:  # the reply was never seen: take the cache to be warm, and rewritable only from the start
        return [len(shape.layers)]
    live = shape.live_entries(warmth, job.request.at) if warmth.holds_for(job.model.name) else []
    if live and shape.rules.kind == "automatic":
        return list(range(1, live[-1] + 1))
    adds_markers = job.takes_markers and job.settings.breakpoints and free_slots(sent, job.prompt.marker) > 0
    if live and shape.rules.kind == "explicit":
        ends = {at for at in live[:-1] if shape.layers[at].turn != shape.layers[at - 1].turn}
        return [at for at in live if at in shape.marks or at == live[-1] or (adds_markers and at in ends)]
    return live[-LOOKBACK:]  # OpenAI looks for no earlier request's end


@dataclass
class _Maker:
    job: Job
    draft: Draft
    seen: View
    rounds: list[Round]  # oldest first
    sizes: Counter[int]  # tokens by the index of the client's block
    painter: Painter | None

    def savings(self) -> Iterator[Saving]:
        """Rough, since this runs on every request; `begin` checks the real figure."""
        job, painter, blocks = self.job, self.painter, self.job.prompt.blocks
        newest = blocks[-1].turn
        if painter and not job.frozen and may_image_head(job, self.draft.forms.head):
            head = sum(self.sizes[block.index] for block in blocks if block.static)
            yield Saving(0, round(head * _HEAD_SHARE_SAVED), newest)
        for round_ in self.rounds:
            waited = newest - round_.blocks[0].turn - job.settings.mask_window
            left = {}
            for index, (fate, overdue) in round_.fates.items():
                chars = len(self.seen.forms[index].text or blocks[index].text)
                left[index] = (
                    painter.rough_tokens(chars) + _CAPTION_TOKENS if painter and fate is Fate.IMAGED else _STUB_TOKENS
                )
                if self.sizes[index] > left[index]:
                    yield Saving(index, self.sizes[index] - left[index], overdue)
            for result in round_.compactable:
                if (at := call_index(blocks, result)) is not None and self.sizes[at] > 2 * _STUB_TOKENS:
                    yield Saving(at, self.sizes[at] - 2 * _STUB_TOKENS, waited)
            if painter and (span := self._span(round_)):
                tokens = sum(left.get(block.index, self.sizes[block.index]) for block in span)
                chars = sum(
                    len(block.text) if block.index not in left and not self._is_masked(block) else 3 * _STUB_TOKENS
                    for block in span
                )
                yield Saving(span[0].index, max(tokens - painter.rough_tokens(chars, whole_pages=False), 0), waited)

    def begin(self, planner: Planner, choice: Choice) -> bool:
        job, draft, first = self.job, copy(self.draft), planner.first_origin(choice.start)
        draft.forms, draft.steps, draft.originals = copy(draft.forms), set(draft.steps), dict(draft.originals)
        if self.painter and first == 0 and not job.frozen:
            image_head(job, draft, self.painter)
        rounds = [round_ for round_ in self.rounds if round_.blocks[-1].index >= first]
        fates = {index: fate for round_ in rounds for index, (fate, _) in round_.fates.items() if index >= first}
        spans = [span for round_ in rounds if (span := self._span(round_)) and span[0].index >= first]
        leaving = fates.keys() | {block.index for span in spans for block in span}
        words = self._words_without(leaving)
        forms = self._masks(fates)
        chunks = self._chunks(draft, spans, forms, words)
        forms |= self._pages(draft, fates, chunks, words)
        epoch = self._epoch(planner.shape, choice, forms, self._inputs(rounds, first), chunks)
        before = Forms(draft.forms.blocks, draft.forms.head, draft.forms.notes, [*draft.forms.epochs, epoch])
        _, sent = job.apply(before)
        removed = planner.shape.tokens - sum(
            size for b, size in zip(sent, job.estimator.blocks(sent), strict=True) if not b.hidden
        )
        if removed <= 0 or (choice.trigger == "pays" and not planner.pays(choice.start, removed)):
            return False
        draft.forms.epochs = [*draft.forms.epochs, structs.replace(epoch, tokens_saved=removed)]
        draft.steps.update(step for form in forms.values() for step in form.steps[-1:])
        draft.steps.update([Step.COLLAPSE] * bool(chunks) + [Step.COMPACT_INPUT] * bool(epoch.inputs))
        draft.new_epoch = True
        vars(self.draft).update(vars(draft))
        return True

    def _span(self, round_: Round) -> list[Block]:
        return collapse.span(self.job.prompt.blocks, round_.blocks) if round_.collapsible else []

    def _is_masked(self, block: Block) -> bool:
        form = self.seen.forms.get(block.index)
        return form is not None and Step.MASK in form.steps

    def _words_without(self, leaving: set[int]) -> Words:
        staying = (b for b in self.job.prompt.blocks if b.index not in leaving and b.index not in self.seen.collapsed)
        forms = ((block, self.seen.forms.get(block.index) or Form()) for block in staying)
        return Words(form.drawing.caption if form.drawing else form.text or block.text for block, form in forms)

    def _masks(self, fates: dict[int, Fate]) -> dict[int, Form]:
        forms = {}
        for index, fate in fates.items():
            if fate is Fate.MASKED:
                form = masking.masked(self.job.prompt.blocks[index], self.job.uses.get(index))
                if self.seen.forms[index].pointers or self.job.estimator.text(form.text or "") < self.sizes[index]:
                    forms[index] = form
                    if self.painter and (drawing := self.seen.forms[index].drawing):
                        self.painter.room.release(drawing.pages)
        return forms

    def _chunks(self, draft: Draft, spans: list[list[Block]], masks: dict[int, Form], words: Words) -> list[Chunk]:
        if not (self.painter and spans):
            return []
        sizes = {**self.sizes, **{index: self.job.estimator.text(form.text or "") for index, form in masks.items()}}
        chunks, text = collapse.chunks(
            spans, self.job.thread.chain, self.seen.forms | masks, sizes, self.painter, words
        )
        draft.keep_original(text)
        return chunks

    def _pages(self, draft: Draft, fates: dict[int, Fate], chunks: list[Chunk], words: Words) -> dict[int, Form]:
        job, forms = self.job, {}
        indexes = {key: index for index, key in job.thread.chain.keys.items()}
        collapsed = {at for chunk in chunks for at in range(indexes[chunk.after] + 1, indexes[chunk.last] + 1)}
        for index, fate in fates.items():
            if self.painter and fate is Fate.IMAGED and index not in collapsed:
                block, floor = job.prompt.blocks[index], job.settings.image_old_results_min_chars
                form = imaged(self.painter, words, self.seen.forms[index], block, job.uses[index], floor)
                if form.drawing:
                    forms[index] = form
                    draft.keep_original(block.text)
        return forms

    def _inputs(self, rounds: list[Round], first: int) -> dict[int, str]:
        blocks, keep = self.job.prompt.blocks, self.job.settings.compact_keep_fields
        results = (result for round_ in rounds for result in round_.compactable)
        calls = ((result, call_index(blocks, result)) for result in results)
        allowed = (result for result, at in calls if at is not None and at >= first and not blocks[at].fixed)
        return {result.index: arguments for result in allowed if (arguments := masking.compacted(result, keep))}

    def _epoch(
        self, shape: Shape, choice: Choice, forms: dict[int, Form], inputs: dict[int, str], chunks: list[Chunk]
    ) -> Epoch:
        blocks, keys = self.job.prompt.blocks, self.job.thread.chain.keys
        ends = {chunk.last for chunk in chunks}
        changed = [*forms, *inputs, *(index for index, key in keys.items() if key in ends)]
        masked = [blocks[index] for index, form in forms.items() if Step.MASK in form.steps]
        return Epoch(
            turn=blocks[-1].turn,
            trigger=choice.trigger,
            start=shape.layers[choice.start - 1].turn if choice.start > static_length(shape.layers) else -1,
            edge=max((blocks[index].turn for index in changed), default=-1),
            forms={keys[index]: form for index, form in forms.items()},
            inputs={keys[index]: arguments for index, arguments in inputs.items()},
            chunks=tuple(chunks),
            results_masked=sum(block.kind is Kind.RESULT for block in masked),
            images_masked=sum(len(block.images) for block in masked),
        )
