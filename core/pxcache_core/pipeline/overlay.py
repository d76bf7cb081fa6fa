"""Builds an epoch: the stubs, pages and chunks that it lays over forms already sent."""

from copy import copy
from dataclasses import dataclass, replace

from msgspec import structs

from pxcache_core.assemble import View, call_index
from pxcache_core.ledger.records import Chunk, Epoch, Form
from pxcache_core.pipeline.draft import Draft
from pxcache_core.pipeline.head import image_head
from pxcache_core.pipeline.job import Job
from pxcache_core.prompt import Block, Kind
from pxcache_core.settings import Step
from pxcache_core.steps import collapse, masking
from pxcache_core.steps.fresh import imaged
from pxcache_core.steps.imaging import Painter
from pxcache_core.steps.masking import Fate, Round
from pxcache_core.steps.words import Words


@dataclass(frozen=True)
class Survey:
    """A request as it would go without a new epoch, and what may become of its old rounds."""

    job: Job
    seen: View
    sent: list[Block]
    sizes: dict[int, int]  # tokens, by the index of the client's block
    rounds: list[Round]  # oldest first
    painter: Painter | None

    def span(self, round_: Round) -> list[Block]:
        """The blocks that pages may stand for, if any."""
        return collapse.span(self.job.prompt.blocks, round_.blocks) if round_.collapsible else []


def with_epoch(survey: Survey, draft: Draft, first: int, *, trigger: str, start: int) -> Draft:
    """A copy of `draft` with an epoch that changes no block before `first`. The rest is as in `Epoch`."""
    job, painter = survey.job, survey.painter
    draft = replace(draft, forms=copy(draft.forms), steps=set(draft.steps), originals=dict(draft.originals))
    if painter and first == 0 and not job.frozen:
        image_head(job, draft, painter)
    overlay = _Overlay(survey, draft, first)
    if painter:
        overlay.draw(painter)
    epoch = overlay.as_epoch(trigger, start)
    draft.forms.epochs, draft.new_epoch = [*draft.forms.epochs, epoch], True
    draft.forms.epochs[-1] = structs.replace(epoch, tokens_saved=_tokens_saved(survey, draft))
    draft.steps |= overlay.steps
    return draft


def _tokens_saved(survey: Survey, draft: Draft) -> int:
    def billed(blocks: list[Block]) -> int:
        return sum(survey.job.estimator.blocks([block for block in blocks if not block.hidden]))

    return billed(survey.sent) - billed(survey.job.apply(draft.forms)[1])


class _Overlay:
    """Begins with the changes that need no pages, since stubs make a chunk's text shorter. All is by block index."""

    def __init__(self, survey: Survey, draft: Draft, first: int) -> None:
        self._survey, self._job, self._draft = survey, survey.job, draft
        self._blocks, self._keys = survey.job.prompt.blocks, survey.job.thread.chain.keys
        rounds = survey.rounds
        self._fates = {index: fate for round_ in rounds for index, (fate, _) in round_.fates.items() if index >= first}
        self._spans = [span for span in map(survey.span, rounds) if span and span[0].index >= first]
        self._forms = self._stubs()
        self._inputs = self._compacted([result for round_ in rounds for result in round_.compactable], first)
        self._chunks: dict[range, Chunk] = {}

    def draw(self, painter: Painter) -> None:
        """Collapse the spans that pay, then draw the old results that are left."""
        for index in self._forms:
            if masked := self._survey.seen.forms[index].drawing:
                painter.room.release(masked.pages)
        words = self._words_that_stay()
        self._collapse(painter, words)
        for index, fate in self._fates.items():
            if fate is Fate.IMAGED and not any(index in held for held in self._chunks):
                self._image(index, painter, words)

    @property
    def steps(self) -> set[Step]:
        others = {Step.COLLAPSE: self._chunks, Step.COMPACT_INPUT: self._inputs}
        return {form.steps[-1] for form in self._forms.values()} | {step for step, made in others.items() if made}

    def as_epoch(self, trigger: str, start: int) -> Epoch:
        blocks, keys = self._blocks, self._keys
        changed = [*self._forms, *self._inputs, *(held[-1] for held in self._chunks)]
        masked = [blocks[index] for index, form in self._forms.items() if Step.MASK in form.steps]
        return Epoch(
            turn=blocks[-1].turn,
            trigger=trigger,
            start=start,
            edge=max((blocks[index].turn for index in changed), default=-1),
            forms={keys[index]: form for index, form in self._forms.items()},
            inputs={keys[index]: arguments for index, arguments in self._inputs.items()},
            chunks=tuple(self._chunks.values()),
            results_masked=sum(block.kind is Kind.RESULT for block in masked),
            images_masked=sum(len(block.images) for block in masked),
        )

    def _stubs(self) -> dict[int, Form]:
        """A pointer gets one even if that is longer, because its target may be going too."""
        due = (index for index, fate in self._fates.items() if fate is Fate.MASKED)
        stubs = {index: masking.masked(self._blocks[index], self._job.uses.get(index)) for index in due}
        return {
            index: stub
            for index, stub in stubs.items()
            if self._survey.seen.forms[index].pointers or self._tokens(stub) < self._survey.sizes[index]
        }

    def _compacted(self, results: list[Block], first: int) -> dict[int, str]:
        """The arguments of the calls that these answer, cut down."""
        blocks, keep = self._blocks, self._job.settings.compact_keep_fields
        calls = ((result, call_index(blocks, result)) for result in results)
        allowed = (result for result, at in calls if at is not None and at >= first and not blocks[at].fixed)
        return {result.index: arguments for result in allowed if (arguments := masking.compacted(result, keep))}

    def _words_that_stay(self) -> Words:
        """A fact sheet need not repeat these."""
        seen = self._survey.seen
        leaving = seen.collapsed | self._fates.keys() | {block.index for span in self._spans for block in span}
        staying = ((b, seen.forms.get(b.index) or Form()) for b in self._blocks if b.index not in leaving)
        return Words(form.drawing.caption if form.drawing else form.text or block.text for block, form in staying)

    def _collapse(self, painter: Painter, words: Words) -> None:
        forms = self._survey.seen.forms | self._forms
        sizes = self._survey.sizes | {index: self._tokens(stub) for index, stub in self._forms.items()}
        self._chunks, text = collapse.chunks(self._spans, self._job.thread.chain, forms, sizes, painter, words)
        self._draft.keep_original(text)

    def _image(self, index: int, painter: Painter, words: Words) -> None:
        block, floor = self._blocks[index], self._job.settings.image_old_results_min_chars
        form = imaged(painter, words, self._survey.seen.forms[index], block, self._job.uses[index], floor)
        if form.drawing:
            self._forms[index] = form
            self._draft.keep_original(block.text)

    def _tokens(self, stub: Form) -> int:
        return self._job.estimator.text(stub.text or "")
