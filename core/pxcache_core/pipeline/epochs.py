"""Decides whether a request begins an epoch, and from where. `overlay` builds it."""

import math
from collections.abc import Iterator
from itertools import takewhile

from pxcache_core.assemble import View, call_index
from pxcache_core.cache.breakpoints import free_slots
from pxcache_core.cache.model import LOOKBACK, Shape
from pxcache_core.cache.planner import Choice, Planner, Saving, is_nearly_full
from pxcache_core.layers import layers_of, static_length
from pxcache_core.pipeline.draft import Draft
from pxcache_core.pipeline.head import may_image_head
from pxcache_core.pipeline.job import Job
from pxcache_core.pipeline.overlay import Survey, with_epoch
from pxcache_core.prompt import Block
from pxcache_core.settings import Step
from pxcache_core.steps.masking import Fate, Review, Round

_STUB_TOKENS = 60
_STUB_CHARS = 180
_COMPACTED_CALL_TOKENS = 120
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
    """Adds an epoch to `draft`, or the reason for none. `seen` and `sent` are the request as it would go without."""
    tokens = _least_tokens(job, sent)
    survey = _survey(job, seen, sent, tokens)
    savings = list(_savings(survey, draft))
    if not savings:
        draft.no_epoch = "nothing is old enough and free to go"
        return
    draft.no_epoch = "does not pay yet"
    if _planner(job, sent, tokens).choose(savings):  # a shorter request only makes an epoch look better
        planner = _planner(job, sent, job.estimator.blocks(sent))
        if (choice := planner.choose(savings)) and (begun := _tried(survey, draft, planner, choice)):
            vars(draft).update(vars(begun), no_epoch="")


def _least_tokens(job: Job, sent: list[Block]) -> list[int]:
    """None for the newest turn, unless it might fill the window. No epoch changes it, so counting it can wait."""
    newest = list(takewhile(lambda block: block.turn == sent[-1].turn > 0, reversed(sent)))
    older = job.estimator.blocks(sent[: len(sent) - len(newest)])
    if is_nearly_full(sum(older) + sum(map(job.estimator.at_most, newest)), job.model.window):
        return older + job.estimator.blocks(newest)
    return older + [0] * len(newest)


def _survey(job: Job, seen: View, sent: list[Block], tokens: list[int]) -> Survey:
    painter = job.painter(sent)
    review = Review(job.thread.chain, seen, job.uses, job.settings, can_image=painter is not None)
    rounds = [round_ for round_ in review.rounds(job.prompt.blocks) if round_.blocks[0].index >= job.frozen]
    sizes = dict.fromkeys(range(-1, len(job.prompt.blocks)), 0)  # -1 is for what is added ahead of them all
    for block, size in zip(sent, tokens, strict=True):
        sizes[block.index] += size
    return Survey(job, seen, sent, sizes, rounds[::-1], painter)


def _savings(survey: Survey, draft: Draft) -> Iterator[Saving]:
    """Rough, since this runs on most requests."""
    job, blocks = survey.job, survey.job.prompt.blocks
    if survey.painter and not job.frozen and may_image_head(job, draft.forms.head):
        head = sum(survey.sizes[block.index] for block in blocks if block.static)
        yield Saving(0, round(head * _HEAD_SHARE_SAVED), blocks[-1].turn)
    for round_ in survey.rounds:
        yield from _savings_in(survey, round_)


def _savings_in(survey: Survey, round_: Round) -> Iterator[Saving]:
    blocks, sizes = survey.job.prompt.blocks, survey.sizes
    waited = blocks[-1].turn - round_.blocks[0].turn - survey.job.settings.mask_window
    left = {}
    for index, (fate, overdue) in round_.fates.items():
        left[index] = _tokens_left(survey, blocks[index], fate)
        if sizes[index] > left[index]:
            yield Saving(index, sizes[index] - left[index], overdue)
    for result in round_.compactable:
        if (at := call_index(blocks, result)) is not None and sizes[at] > _COMPACTED_CALL_TOKENS:
            yield Saving(at, sizes[at] - _COMPACTED_CALL_TOKENS, waited)
    if survey.painter and (span := survey.span(round_)):
        as_text = sum(left.get(block.index, sizes[block.index]) for block in span)
        chars = sum(_STUB_CHARS if b.index in left or _is_masked(survey.seen, b) else len(b.text) for b in span)
        yield Saving(span[0].index, max(as_text - survey.painter.rough_tokens(chars, whole_pages=False), 0), waited)


def _tokens_left(survey: Survey, block: Block, fate: Fate) -> int:
    if survey.painter and fate is Fate.IMAGED:
        return survey.painter.rough_tokens(len(survey.seen.forms[block.index].text or block.text)) + _CAPTION_TOKENS
    return _STUB_TOKENS


def _is_masked(seen: View, block: Block) -> bool:
    form = seen.forms.get(block.index)
    return form is not None and Step.MASK in form.steps


def _planner(job: Job, sent: list[Block], tokens: list[int]) -> Planner:
    shape = Shape(layers_of(sent, tokens), job.model.cache)
    # A user who says how long conversations go on has taken that risk.
    cushion = math.inf if job.settings.expected_turns else job.warmth.cushion if job.warmth else 0.0
    return Planner(shape, _readable_entries(job, shape, sent), job.horizon, job.model.window, cushion)


def _readable_entries(job: Job, shape: Shape, sent: list[Block]) -> list[int]:
    """The warm prefixes that a request could read, were it changed from there on."""
    if not job.thread.parent_key:
        return []
    if job.warmth is None:  # the reply was never seen: take the cache to be warm, and rewritable only from the start
        return [len(shape.layers)]
    live = shape.live_entries(job.warmth, job.request.at) if job.warmth.holds_for(job.model.name) else []
    if live and shape.rules.kind == "automatic":
        return list(range(1, live[-1] + 1))
    if live and shape.rules.kind == "explicit":
        adds_markers = job.takes_markers and job.settings.breakpoints and free_slots(sent, job.prompt.marker) > 0
        ends = {at for at in live[:-1] if shape.layers[at].turn != shape.layers[at - 1].turn}
        return [at for at in live if at in shape.marks or at == live[-1] or (adds_markers and at in ends)]
    return live[-LOOKBACK:]  # OpenAI looks for no earlier request's end


def _tried(survey: Survey, draft: Draft, planner: Planner, choice: Choice) -> Draft | None:
    """`draft` with the chosen epoch, unless that saves too little once it is built."""
    layers = planner.shape.layers
    start = layers[choice.start - 1].turn if choice.start > static_length(layers) else -1
    begun = with_epoch(survey, draft, planner.first_origin(choice.start), trigger=choice.trigger, start=start)
    saved = begun.forms.epochs[-1].tokens_saved
    return begun if saved > 0 and (choice.trigger != "pays" or planner.pays(choice.start, saved)) else None
