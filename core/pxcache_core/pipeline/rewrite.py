"""One request's forms, from the ledger's and the steps' to a checked body and the records that remember it."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from pxcache_core import check
from pxcache_core.assemble import View
from pxcache_core.cache import breakpoints
from pxcache_core.jsonio import Json
from pxcache_core.ledger import records
from pxcache_core.ledger.records import Turn
from pxcache_core.ledger.thread import unanswered
from pxcache_core.pipeline import epochs
from pxcache_core.pipeline.blocks import begin_draft, decide_blocks, leave_as_they_came
from pxcache_core.pipeline.draft import Draft
from pxcache_core.pipeline.head import decide_head
from pxcache_core.pipeline.job import Job
from pxcache_core.prompt import Block, Kind, Prompt
from pxcache_core.settings import Step
from pxcache_core.wire.anthropic import Anthropic


class CheckFailed(Exception):
    """The rewritten request has a fault that the client's does not."""


@dataclass
class Rewrite:
    draft: Draft
    seen: View
    blocks: list[Block]
    body: Json | None = None  # None where the client's own bytes go out
    beta: str = ""  # a feature that the body needs switched on in a header
    warnings: list[str] = field(default_factory=list)


def rewrite(job: Job, *, trial: bool = False) -> Rewrite:
    """With every step that the settings allow. A `trial` begins no epoch."""
    draft = begin_draft(job)
    seen, sent = job.apply(draft.forms)
    painter = job.painter(sent) if seen.shows_pages else None
    if job.thread.turn is None:
        decide_head(job, draft, painter)
    edits_context = _may_edit_context(job, draft)
    decide_blocks(job, draft, seen, painter, may_point=not (job.prompt.trimmed or edits_context), trial=trial)
    if draft.steps or draft.new_head:
        seen, sent = job.apply(draft.forms)
    else:
        seen.forms |= draft.fresh
    draft.no_epoch = "only a trial" if trial else epochs.obstacle(job, draft)
    if not draft.no_epoch:
        epochs.plan_epoch(job, draft, seen, sent)
    if draft.new_epoch:
        seen, sent = job.apply(draft.forms)
    return checked(job, _finish(job, draft, seen, sent, edits_context))


def repeat(job: Job, reason: str) -> Rewrite:
    """Old blocks as they went before and new ones as they came; the steps that make no forms follow the settings."""
    draft = begin_draft(job)
    if job.thread.turn is None:
        decide_head(job, draft, None)
    leave_as_they_came(job, draft, reason)
    draft.no_epoch = reason
    return _finish(job, draft, *job.apply(draft.forms), _may_edit_context(job, draft))


def _finish(job: Job, draft: Draft, seen: View, sent: list[Block], edits_context: bool) -> Rewrite:
    done = Rewrite(draft, seen, sent)
    if job.takes_markers and job.settings.breakpoints:
        done.blocks = breakpoints.place(
            sent, job.prompt.marker, _wishes(job, draft), text_only=not job.route.wire.takes_markers
        )
        if done.blocks is not sent:
            draft.steps.add(Step.BREAKPOINTS)
    wire = job.route.wire
    if any(block.edited for block in done.blocks):
        done.body = wire.write(job.prompt, done.blocks)
    if edits_context and isinstance(wire, Anthropic):
        body, settings = done.body or job.prompt.body, job.settings
        done.body, done.beta = wire.with_context_editing(body, settings.mask_window, settings.mask_never)
        draft.steps.add(Step.CONTEXT_EDITING)
    return done


def _may_edit_context(job: Job, draft: Draft) -> bool:
    """Not once there are pointers: the provider might clear their targets."""
    offered = job.model.binds_thinking and job.model.host.context_editing and isinstance(job.route.wire, Anthropic)
    if not (job.settings.context_editing and offered) or job.prompt.trimmed or job.thread.resumed:
        return False
    return not any(form.pointers for form in draft.forms.blocks.values())


def _wishes(job: Job, draft: Draft) -> breakpoints.Wishes:
    thread, blocks = job.thread, job.prompt.blocks
    goes_on = thread.parent is not None or any(block.kind is Kind.RESULT for block in blocks)
    sighting = None if goes_on else job.session.get(records.SIGHTINGS, thread.head_digest)
    reused = bool(
        sighting and sighting[1] != thread.chain.tip and job.request.at - sighting[0] <= job.model.cache.seconds()
    )
    epoch = draft.forms.epochs[-1] if draft.forms.epochs else None
    return breakpoints.Wishes(
        conversation_goes_on=goes_on and thread.resumed is None,
        head_is_reused=reused,
        epoch_start=epoch.start if epoch and epoch.turn == blocks[-1].turn else None,
        epoch_edge=epoch.edge if epoch and thread.resumed is None else None,
    )


def checked(job: Job, done: Rewrite) -> Rewrite:
    """Raises CheckFailed."""
    if done.body is None:
        return done
    found = check.problems(_as_written(job, done, done.body), job.model)
    if found:  # only what this request's new forms brought about counts
        found -= check.problems(job.prompt, job.model)
        found -= set(check.image_problems(job.apply(job.thread.sent)[1], job.model))
    found.update(check.emptied(done.blocks, job.prompt.blocks))
    if job.thread.resumed is None:
        found.update(check.pointer_problems(done.blocks, job.thread.chain, done.seen))
    if found:
        raise CheckFailed("; ".join(sorted(found)))
    return done


def _as_written(job: Job, done: Rewrite, body: Json) -> Prompt:
    """After anything new the body is read back, so that a fault in writing it is caught too."""
    parent = job.thread.parent
    routine = {Step.BREAKPOINTS} & (parent.accepted if parent else set())
    return job.route.read(body) if done.draft.steps - routine else structs.replace(job.prompt, blocks=done.blocks)


def turn_of(job: Job, draft: Draft, retracted: frozenset[Step] = frozenset()) -> Turn:
    thread, keys = job.thread, job.thread.chain.keys
    nothing = Turn(thread.key, thread.head_digest, head=thread.key)
    parent = thread.parent or nothing
    pending = nothing if retracted else unanswered(job.session, thread) or nothing
    changed = (keys[index] for index, form in draft.fresh.items() if form.steps)
    return Turn(
        conversation=parent.conversation,
        head_digest=thread.head_digest,
        head=thread.key if draft.new_head else parent.head,
        told=draft.told,
        note=thread.key if draft.new_note else parent.note,
        epochs=(*thread.epoch_keys, thread.chain.tip) if draft.new_epoch else thread.epoch_keys,
        bound=thread.is_bound,
        base=thread.parent_key if thread.parent_answered else parent.base,
        tried=pending.tried | draft.steps,
        first_changed=pending.first_changed or next(changed, b""),
        accepted=parent.accepted | parent.tried if thread.parent_answered else parent.accepted,
        retracted=retracted,
        avoided=thread.avoided,
    )


def records_of(job: Job, draft: Draft, turn: Turn) -> dict[bytes, Any]:
    """What must be stored before the request leaves."""
    thread, tip = job.thread, job.thread.chain.tip
    stored: dict[bytes, Any] = {}
    for index, form in draft.fresh.items():
        stored |= records.FORMS.record(thread.chain.keys[index], form)
    if thread.turn:
        return stored
    stored |= records.TURNS.record(thread.key, turn)
    if thread.sibling is None:
        stored |= records.FIRST_TURNS.record(tip, thread.key)
    elif not job.session.get(records.RIVALS, tip):
        stored |= records.RIVALS.record(tip, True)
    if draft.new_head and draft.forms.head:
        stored |= records.HEADS.record(thread.key, draft.forms.head)
    if draft.new_note:
        stored |= records.NOTES.record(thread.key, draft.forms.notes[-1])
    if draft.new_epoch:
        stored |= records.EPOCHS.record(tip, draft.forms.epochs[-1])
    return stored
