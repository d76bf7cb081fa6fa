"""One request's way from the forms that it inherits to a checked body."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import structs

from pxcache_core.pipeline import check, epochs, recalls
from pxcache_core.pipeline.checkpoint import Changes, Checkpoint, advance
from pxcache_core.pipeline.decide import decide_blocks, decide_head, enabled, forgotten, indexed_blocks, unrecorded
from pxcache_core.pipeline.resume import Resumed, SharedCaches
from pxcache_core.pipeline.settings import STEP_NAMES, Settings
from pxcache_core.prompt.jsonio import Json
from pxcache_core.steps import REQUEST_STEPS, breakpoints, context_editing, long_lifetime, recall
from pxcache_core.steps.history import HistoryIndex
from pxcache_core.steps.renderer import ImageBudget, ImageOptions, Renderer
from pxcache_core.steps.step import Context, Outgoing
from pxcache_core.steps.turn_meta import TurnMetaOptions
from pxcache_core.store.records import Form


class CheckFailed(Exception):
    """The rewritten request has a fault that the client's does not."""


class Fallback(StrEnum):
    """Why a request's new blocks went out as they came, against the settings."""

    LEDGER = "ledger fault"
    CHECK = "check failed"
    STEP = "step failed"
    REFUSED = "refused by the provider"
    OWN_FAULT = "own fault"


@dataclass
class Rewrite:
    checkpoint: Checkpoint
    changes: Changes
    outgoing: Outgoing
    body: Json | None = None  # None where the client's own bytes go out
    warnings: list[str] = field(default_factory=list)
    fallback: Fallback | None = None


def rewrite(caches: SharedCaches, parent: Resumed, *, trial: bool = False) -> Rewrite:
    """Run every step that the settings allow. A `trial` begins no epoch. Raises CheckFailed."""
    checkpoint, settings = parent.checkpoint, parent.settings
    changes = Changes(forgotten(checkpoint))
    if changes.forms:
        checkpoint = advance(checkpoint, changes.over(checkpoint.forms), parent.context)
    renderer = _renderer(caches, checkpoint, parent.context) if checkpoint.applied.capabilities.reads_pages else None
    context = structs.replace(parent.context, renderer=renderer)
    decide_head(checkpoint, changes, context, settings)
    index = None
    if unrecorded(checkpoint):
        changes.forms |= recalls.answers(parent)
        index, start = _history_index(caches, parent, changes, trial)
        may_point = index.whole and not (context.prompt.trimmed or context_editing.applies(checkpoint.forms, context))
        decide_blocks(checkpoint, changes, structs.replace(context, index=index, may_point=may_point), settings, start)
    changes.originals |= renderer.originals if renderer else {}
    checkpoint = advance(checkpoint, changes.over(parent.checkpoint.forms), context)
    changes.no_epoch = "only a trial" if trial else epochs.obstacle(parent, changes)
    if not changes.no_epoch:
        context = structs.replace(context, renderer=_renderer(caches, checkpoint, context))
        checkpoint, changes = epochs.plan_epoch(parent, checkpoint, changes, context)
    index = _index_after_epoch(checkpoint, context, settings) if changes.epoch else index
    checkpoint = structs.replace(checkpoint, index=index)
    return checked(parent, _finish(checkpoint, changes, context, settings))


def repeat(
    parent: Resumed,
    reason: str,
    keep: frozenset[str] = frozenset(),
    *,
    adds_note: bool = True,
    answers: dict[int, Form] | None = None,
) -> Rewrite:
    """Send old blocks as they went before and new ones as they came, with no steps but those in `keep`.

    Without `adds_note`, a note on the system prompt waits for the next request. `answers` are the forms of recalls.
    """
    checkpoint, settings = parent.checkpoint, parent.settings.without(STEP_NAMES - keep)
    changes = Changes(
        dict.fromkeys(unrecorded(checkpoint), Form(reason=reason)) | forgotten(checkpoint), no_epoch=reason
    )
    if answers:
        changes.forms |= answers
        changes.steps.add(recall.NAME)
    context = structs.replace(parent.context, settings=settings)
    decide_head(checkpoint, changes, context, settings, adds_note=adds_note)
    return _finish(advance(checkpoint, changes.over(checkpoint.forms), context), changes, context, settings)


def _renderer(caches: SharedCaches, checkpoint: Checkpoint, context: Context) -> Renderer | None:
    """Return a renderer with the room that the request has left for images; None where no new pages may be drawn."""
    vision, options, resumed = context.model.vision, context.settings[ImageOptions], checkpoint.lineage.resumed
    if vision is None or not context.takes_pages or not (vision.reading_published or options.image_all_models):
        return None
    try:
        style = options.style(vision)
    except ValueError:  # the user's columns do not fit on this model's pages
        return None
    images = [image for block in checkpoint.sent if block.images for image in block.images]
    room = ImageBudget.beside(images, vision, (resumed.images, resumed.image_bytes) if resumed else (0, 0))
    tenant = checkpoint.parsed.request.tenant
    return Renderer(
        vision, style, options, context.estimator, context.pricing, room, caches.pages, tenant, context.has_shell
    )


def _history_index(caches: SharedCaches, parent: Resumed, changes: Changes, trial: bool) -> tuple[HistoryIndex, int]:
    """Return the index that the last request left and the first block that it lacks, or a new index and zero."""
    earlier, checkpoint, tags = parent.earlier, parent.checkpoint, parent.settings[TurnMetaOptions].turn_meta_tags
    start = indexed_blocks(earlier, checkpoint, changes) if earlier else None
    if start is not None and start > unrecorded(checkpoint)[0]:
        start = None  # a twin of this request was stored after the forms were read, and its index is ahead of them
    if earlier and earlier.index and earlier.index.tags == tags and start is not None:
        taken = caches.checkpoints.take(checkpoint.parsed.request.tenant, earlier.lineage.key)
        if taken and trial:
            caches.checkpoints.publish(structs.replace(taken, index=taken.index and taken.index.copy()))
        if taken is earlier:
            return earlier.index, start
    resumed, head = checkpoint.lineage.resumed, changes.head or checkpoint.forms.head
    index = HistoryIndex(tags, whole=resumed is None or resumed.whole)
    if head:
        index.add_head(head)
    return index, 0


def _index_after_epoch(checkpoint: Checkpoint, context: Context, settings: Settings) -> HistoryIndex | None:
    """Return a new index, since an epoch changes what may be pointed at; None if the next request can build it.

    A request that continues a stored response cannot, because it lacks the earlier turns.
    """
    if not context.capabilities.wire.stores_responses(context.prompt.body):
        return None
    index = HistoryIndex(settings[TurnMetaOptions].turn_meta_tags)
    if checkpoint.forms.head:
        index.add_head(checkpoint.forms.head)
    decide_blocks(checkpoint, Changes(), structs.replace(context, index=index), settings, 0)  # every block has a form
    return index


def _finish(checkpoint: Checkpoint, changes: Changes, context: Context, settings: Settings) -> Rewrite:
    """Run the request steps, and write the body if anything differs from the client's."""
    outgoing, prompt, wire = Outgoing(checkpoint.sent, checkpoint.forms), context.prompt, context.capabilities.wire
    for name, run, options in enabled(REQUEST_STEPS, settings):
        before, outgoing = outgoing, run(outgoing, options, context)
        changes.steps.update([] if outgoing is before else [name])
    earlier = checkpoint.messages.before(checkpoint.settled)
    is_edited = checkpoint.applied.thinking_from or any([b.edited for b in outgoing.blocks])  # noqa: C419 (faster)
    if not is_edited:
        body = prompt.body | outgoing.fields if outgoing.fields else None
        return Rewrite(structs.replace(checkpoint, messages=earlier), changes, outgoing, body)
    messages = wire.write_messages(prompt, outgoing.blocks, earlier)
    body = wire.write(prompt, outgoing.blocks, messages) | outgoing.fields
    return Rewrite(structs.replace(checkpoint, messages=messages), changes, outgoing, body)


def checked(parent: Resumed, done: Rewrite) -> Rewrite:
    """Return `done`, or raise CheckFailed. Turns that go out as they did last time are not checked again."""
    if done.body is None:
        return done
    context, checkpoint, blocks = parent.context, done.checkpoint, done.outgoing.blocks
    prompt, model, lineage = context.prompt, context.model, checkpoint.lineage
    recent = checkpoint.messages.newly_written(blocks)
    written = structs.replace(prompt, blocks=recent)
    markers = {breakpoints.STEP.name, long_lifetime.STEP.name}
    routine = markers & (lineage.parent.turn.accepted if lineage.parent else frozenset())
    if done.changes.steps - routine:  # the body is read back, so that a fault in writing it is caught too
        written = checkpoint.parsed.route.read(context.capabilities.wire.write(prompt, recent))
    found = check.problems(written, model) | check.limits_passed(blocks, prompt.marker, model)
    if found:  # only what this request's new forms brought about counts
        first = next((block.index for block in recent if not block.static), 0)
        own = [block for block in prompt.blocks if block.static or block.index >= first]
        found -= check.problems(prompt, model) | check.problems(structs.replace(prompt, blocks=own), model)
        found -= set(check.image_problems(parent.checkpoint.sent, model))
    found.update(check.emptied(recent, prompt.blocks))
    found.update(check.additions_beside_results(recent))
    if lineage.resumed is None:
        found.update(check.pointer_problems(blocks, lineage.chain, checkpoint.applied, checkpoint.settled))
    if found:
        raise CheckFailed("; ".join(sorted(found)))
    return done
