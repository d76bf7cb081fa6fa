"""Decides whether a request begins an epoch and from where, and has the epoch steps build it."""

import math
from copy import copy
from itertools import takewhile

from msgspec import structs

from pxcache_core.costs.cache import LOOKBACK, Shape, free_slots
from pxcache_core.costs.planner import Planner, is_nearly_full
from pxcache_core.pipeline.checkpoint import Changes, Checkpoint, advance
from pxcache_core.pipeline.decide import enabled
from pxcache_core.pipeline.resume import Resumed
from pxcache_core.pipeline.settings import GeneralOptions
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import layers_of, static_length
from pxcache_core.steps import EPOCH_STEPS, breakpoints, sheets
from pxcache_core.steps.review import EpochCandidates, EpochOptions, Overlay, Proposal, Review
from pxcache_core.steps.step import Context
from pxcache_core.store.records import MASK, Epoch

_TURNS_PER_SKIP, _MOST_SKIPPED = 8, 3
_BYTES_PER_TOKEN = 2  # a low guess


def obstacle(parent: Resumed, changes: Changes) -> str:
    """Return why this request may not begin an epoch, whatever it would save; empty if it may."""
    lineage, context = parent.checkpoint.lineage, parent.context
    blocks = context.prompt.blocks
    if not any(parent.settings.is_on(step) for step in EPOCH_STEPS if step is not sheets.EPOCH_STEP):
        return "switched off"
    if context.model.price is None:
        return "unknown model"
    if lineage.resumed:
        return "the provider holds the history"
    if lineage.sibling or next(reversed(lineage.chain.keys)) not in changes.forms:
        return "not a new turn"
    if lineage.branches_off:  # were that the client's habit, no epoch would outlast its request
        return "the client changed the end of an earlier request"
    if context.may_drop_thinking:
        return ""
    if context.frozen and blocks[context.frozen - 1].turn >= blocks[-1].turn - 1:
        return "bound thinking follows"
    if is_nearly_full(len(parent.checkpoint.parsed.request.body) // _BYTES_PER_TOKEN, context.model.window):
        return ""
    return "warm, and not due for review" if not _is_due(blocks[-1].turn) and _is_warm(parent, changes) else ""


def _is_due(turn: int) -> bool:
    """Return whether to review at this turn. A review reads the whole conversation, so a long one gets fewer."""
    return turn % (1 + min(turn // _TURNS_PER_SKIP, _MOST_SKIPPED)) == 0


def _is_warm(parent: Resumed, changes: Changes) -> bool:
    """Return whether the cache is known to be warm. False with signatures, which Gemini CLI drops on a resume."""
    cache, context = parent.cache, parent.context
    if changes.head or cache is None or any(block.signature for block in context.prompt.blocks):
        return False
    return cache.holds_for(context.model.name) and parent.checkpoint.parsed.request.at <= cache.expires


def plan_epoch(
    parent: Resumed, checkpoint: Checkpoint, changes: Changes, context: Context
) -> tuple[Checkpoint, Changes]:
    """Return the request and its changes with an epoch, or as they are with the reason for none."""
    shape = _shape(checkpoint, context, counts_newest=False)
    if _is_too_short(parent, checkpoint, shape):
        changes.no_epoch = "the conversation is too short"
        return checkpoint, changes
    frozen = 0 if context.may_drop_thinking else context.frozen
    rounds = [r for r in Review(checkpoint.applied, context).rounds() if r.blocks[0].index >= frozen]
    old = EpochCandidates(checkpoint.applied, checkpoint.forms.head, _sizes(shape, context), rounds[::-1])
    proposals = [run(old, options, context) for _, run, options in enabled(EPOCH_STEPS, parent.settings)]
    savings = [saving for proposal in proposals for saving in proposal.savings if saving.tokens > 0]
    changes.no_epoch = "does not pay yet" if savings else "nothing is old enough and free to go"
    latest, planner = min(proposal.latest for proposal in proposals), _planner(parent, checkpoint, shape)
    if planner.is_warm(latest) and not planner.is_large(max(proposal.least_tokens for proposal in proposals)):
        changes.no_epoch = "too short to give up its thinking"
        return checkpoint, changes
    # A shorter request only makes an epoch look better, so the newest turn is counted only if that might pay.
    if not (savings and planner.choose(savings, latest)):
        return checkpoint, changes
    planner = _planner(parent, checkpoint, _shape(checkpoint, context, counts_newest=True))
    if (choice := planner.choose(savings, latest)) is None:
        return checkpoint, changes
    layers = planner.shape.layers
    start = layers[choice.start - 1].turn if choice.start > static_length(layers) else -1
    begun = _with_epoch(changes, proposals, Overlay(planner.first_origin(choice.start)), context, choice.trigger, start)
    after = advance(checkpoint, begun.over(parent.checkpoint.forms), context)
    saved = planner.shape.tokens - sum(context.estimator.blocks([block for block in after.sent if not block.hidden]))
    if saved <= 0 or (choice.trigger == "pays" and not planner.pays(choice.start, saved)):
        return checkpoint, changes
    begun.epoch = structs.replace(after.forms.epochs[-1], tokens_saved=saved)
    begun.originals = changes.originals | (context.renderer.originals if context.renderer else {})
    return structs.replace(after, forms=begun.over(parent.checkpoint.forms)), begun


def _is_too_short(parent: Resumed, checkpoint: Checkpoint, shape: Shape) -> bool:
    """Return whether a request is under the least size for an epoch, which is twice as large while most of it is warm.

    In a short conversation, the steps that the agent takes to get hidden text back cost more than hiding it saves.
    """
    least = parent.settings[EpochOptions].epoch_min_tokens
    if shape.tokens >= 2 * least or is_nearly_full(shape.tokens, parent.context.model.window):
        return False
    if shape.tokens < least:
        return True
    entries = _readable_entries(parent, shape, checkpoint.sent)
    return bool(entries) and 2 * shape.sums[entries[-1]] > shape.tokens


def _shape(checkpoint: Checkpoint, context: Context, *, counts_newest: bool) -> Shape:
    """Return the request as the cache sees it. No epoch changes the newest turn, so counting that can wait."""
    sent, estimator = checkpoint.sent, context.estimator
    newest = list(takewhile(lambda block: block.turn == sent[-1].turn > 0, reversed(sent)))[::-1]
    older = sent if counts_newest else sent[: len(sent) - len(newest)]
    layers = layers_of(older, estimator.measure, checkpoint.totals, "plan", context.model.name)
    tokens = estimator.sizes(layers)
    if not counts_newest:
        if is_nearly_full(sum(tokens) + sum(map(estimator.at_most, newest)), context.model.window):
            return _shape(checkpoint, context, counts_newest=True)
        layers += layers_of(newest)
        tokens += [0] * (len(layers) - len(tokens))
    return Shape(layers, tokens, context.model.cache, memo=(checkpoint.totals, "plan"))


def _sizes(shape: Shape, context: Context) -> dict[int, int]:
    sizes = dict.fromkeys(range(-1, len(context.prompt.blocks)), 0)  # -1 is for what is added ahead of them all
    for layer, size in zip(shape.layers, shape.sizes, strict=True):
        sizes[layer.origin] += size
    return sizes


def _planner(parent: Resumed, checkpoint: Checkpoint, shape: Shape) -> Planner:
    # A user who says how long conversations go on has taken that risk. Nor does a typed turn wait for savings to cover
    # it: the conversation is long, a person has just carried it on, and the next chance may be far off.
    is_trusted = parent.settings[GeneralOptions].expected_turns or parent.context.may_drop_thinking
    cushion = math.inf if is_trusted else parent.cache.cushion if parent.cache else 0
    entries = _readable_entries(parent, shape, checkpoint.sent)
    return Planner(shape, entries, parent.context.pricing, parent.context.model.window, cushion)


def _readable_entries(parent: Resumed, shape: Shape, sent: list[Block]) -> list[int]:
    """Return the warm prefixes that a request could read, were it changed from there on."""
    cache, context, now = parent.cache, parent.context, parent.checkpoint.parsed.request.at
    if not context.has_parent:
        return []
    if cache is None:  # the reply was never seen: take the cache to be warm, and rewritable only from the start
        return [len(shape.layers)]
    live = shape.live_entries(cache, now) if cache.holds_for(context.model.name) else []
    if live and shape.rules.kind == "automatic":
        return list(range(1, live[-1] + 1))
    if live and shape.rules.kind == "explicit":
        adds_markers = context.takes_markers and parent.settings.is_on(breakpoints.STEP)
        adds_markers &= free_slots(sent, context.prompt.marker) > 0
        ends = {at for at in live[:-1] if shape.layers[at].turn != shape.layers[at - 1].turn}
        return [at for at in live if at in shape.marks or at == live[-1] or (adds_markers and at in ends)]
    return live[-LOOKBACK:]  # OpenAI looks for no earlier request's end


def _with_epoch(
    changes: Changes, proposals: list[Proposal], overlay: Overlay, context: Context, trigger: str, start: int
) -> Changes:
    """Return a copy of `changes` with the epoch that the proposals build."""
    for proposal in proposals:
        proposal.build(overlay)
    blocks, keys = context.prompt.blocks, context.chain.keys
    changed = [*overlay.forms, *overlay.inputs, *(held[-1] for held in overlay.chunks)]
    masked = [blocks[index] for index, form in overlay.forms.items() if MASK in form.steps]
    begun = copy(changes)
    begun.head, begun.steps, begun.no_epoch = overlay.head or changes.head, changes.steps | overlay.steps, ""
    begun.epoch = Epoch(
        turn=blocks[-1].turn,
        trigger=trigger,
        start=start,
        edge=max((blocks[index].turn for index in changed), default=-1),
        forms={keys[index]: form for index, form in overlay.forms.items()},
        inputs={keys[index]: arguments for index, arguments in overlay.inputs.items()},
        chunks=tuple(overlay.chunks.values()),
        results_masked=sum(block.kind is Kind.RESULT for block in masked),
        images_masked=sum(len(block.images) for block in masked),
        thinking_before=context.chain.tip if overlay.thinking else b"",
        thinking_dropped=overlay.thinking,
    )
    return begun
