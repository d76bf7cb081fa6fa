"""Runs the head steps and the block steps, which give a form to all that the ledger has no record of."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from msgspec import structs

from pxcache_core.agents.content import exit_status, unwrap
from pxcache_core.agents.identity import is_same_user
from pxcache_core.formats import Purpose
from pxcache_core.pipeline.checkpoint import Changes, Checkpoint
from pxcache_core.pipeline.settings import Settings
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.steps import BLOCK_STEPS, HEAD_STEPS, repair
from pxcache_core.steps.step import Context, Final, HeadDraft, NewBlock, Step
from pxcache_core.steps.way_back import recovery_id
from pxcache_core.store.records import Form, Head, HeadPart, Note

Run = TypeVar("Run")

_AHEAD_OF_THINKING = Form(reason="ahead of bound thinking")
_FORGOTTEN = Form(reason="its form was lost", forgotten=True)
_NO_STEP = Form(reason="no step applies")


def enabled(steps: Sequence[Step[Run]], settings: Settings) -> Iterator[tuple[str, Run, Any]]:
    """Yield the name, the function and the options of each step that is to run."""
    return ((s.name, s.run, settings[s.options]) for s in steps if s.runs_when_off or settings.is_on(s))


def unrecorded(checkpoint: Checkpoint) -> list[int]:
    return sorted(checkpoint.lineage.chain.keys.keys() - checkpoint.forms.blocks.keys())


def forgotten(checkpoint: Checkpoint) -> dict[int, Form]:
    """Return a form for each unrecorded block ahead of a recorded one: it was sent before, and its record is lost."""
    last = max(checkpoint.forms.blocks, default=-1)
    return {index: _FORGOTTEN for index in unrecorded(checkpoint) if index < last}


def decide_head(
    checkpoint: Checkpoint, changes: Changes, context: Context, settings: Settings, *, adds_note: bool = True
) -> None:
    """Add to `changes` what goes out for the tools and the system prompt, and any note on them.

    The note waits for a later request if `adds_note` is off, or if the newest turn has no room for it.
    """
    lineage = checkpoint.lineage
    if lineage.turn:
        return
    earlier = checkpoint.forms.head
    parent = lineage.inherited
    if parent and earlier:
        changes.told = parent.told
        if lineage.resumed and not context.prompt.system and lineage.tools == earlier.tools.seen:
            changes.note_waits = parent.note_waits  # the delta says nothing of the system prompt
            return
        if parent.head_digest == lineage.head_digest and not parent.note_waits:
            return
    note_waits = not (adds_note and _has_room_for_note(checkpoint, context))
    draft = _run_head_steps(_own_head(checkpoint, changes.told, context, note_waits=note_waits), context, settings)
    if draft.head is not earlier:
        changes.head = draft.head
        changes.told = {}
        changes.drops_notes = _outdates_notes(checkpoint)
    elif not note_waits:
        changes.told = draft.told
    if draft.note and note_waits:
        changes.note_waits = True
    elif draft.note:
        previous = parent.note if parent and not changes.drops_notes else b""
        changes.note = Note(lineage.chain.tip, draft.note, previous)
    changes.steps |= draft.steps


def _run_head_steps(draft: HeadDraft, context: Context, settings: Settings) -> HeadDraft:
    for _, run, options in enabled(HEAD_STEPS, settings):
        result: HeadDraft | Final[HeadDraft] = run(draft, options, context)
        if isinstance(result, Final):
            final: HeadDraft = result.value
            return final
        draft = result
    return draft


def _has_room_for_note(checkpoint: Checkpoint, context: Context) -> bool:
    """Return whether a note may follow the newest block of the chain.

    It may not where the provider accepts only results, or where that block was sent before, as in a paused turn.
    """
    parent = checkpoint.lineage.parent
    newest = next(reversed(context.chain.keys), None)
    if newest is None or (parent and parent.end == newest):
        return False
    return not any(block.only_results for block in context.prompt.newest_turn)


def _outdates_notes(checkpoint: Checkpoint) -> bool:
    """Return whether the earlier notes must go once the client's own system prompt goes out.

    They describe the earlier one, which may have been another user's. Leaving them out costs nothing, since a changed
    system prompt loses the cache anyway. A delta cannot take them back, because the provider holds them.
    """
    lineage = checkpoint.lineage
    earlier = checkpoint.forms.head
    return earlier is not None and earlier.system.seen != lineage.system and not lineage.resumed


def _own_head(checkpoint: Checkpoint, told: dict[str, str], context: Context, *, note_waits: bool) -> HeadDraft:
    """Return the client's own head, with what it keeps of its parent's."""
    lineage, earlier, notes = checkpoint.lineage, checkpoint.forms.head, checkpoint.forms.notes
    has_room = bool(lineage.tools or lineage.system) or checkpoint.parsed.route.purpose is not Purpose.COUNT
    tools = earlier.tools if earlier and earlier.tools.seen == lineage.tools else HeadPart(lineage.tools)
    pack = ""
    if (
        earlier
        and earlier.pack
        and has_room
        and is_same_user(repair.as_told(earlier.system.seen, told), lineage.system)
    ):
        pack = earlier.pack
    parent = lineage.inherited
    has_stale_notes = bool(notes) and notes[-1].text != repair.SUPERSEDED and not _outdates_notes(checkpoint)
    return HeadDraft(
        Head(tools, HeadPart(lineage.system), pack),
        earlier,
        told,
        notes,
        was_repaired=parent is not None and repair.STEP.name in parent.accepted | parent.tried,
        is_unscreened_owner=lineage.owner == checkpoint.parsed.request.caller,
        note=repair.SUPERSEDED if has_stale_notes else "",
        note_waits=note_waits,
        opens=has_room and not (context.prompt.blocks[-1].turn or lineage.resumed),
        may_change=not (context.frozen or lineage.resumed or note_waits),
    )


def decide_blocks(checkpoint: Checkpoint, changes: Changes, context: Context, settings: Settings, start: int) -> None:
    """Give each new block a form in `changes`, and add to the context's index the lasting blocks from `start` on."""
    forms, applied, index = changes.over(checkpoint.forms), checkpoint.applied, context.index
    steps = list(enabled(BLOCK_STEPS, settings))
    hidden_at, lasting = forms.epochs[-1].turn if forms.epochs else 0, _lasting_blocks(checkpoint)
    for block in context.prompt.blocks[start:]:
        key, use = context.chain.keys.get(block.index), context.use(block)
        if key is None:
            if block.index < lasting and not (block.index in applied.collapsed or block.hidden or block.static):
                index.add_other(block)
            continue
        if use:
            index.add_call(block, key, use, applied.lost)
        if (form := applied.forms.get(block.index)) is None:
            form = changes.forms.get(block.index) or _form_of(block, steps, context)
            changes.forms[block.index] = form
            changes.steps.update(form.steps)
            if form.is_cut:
                changes.originals[recovery_id(block.text)] = block.text
        if use:
            index.add_result(block, key, use, form, applied.lost, hidden_at)
        elif block.kind is Kind.TEXT and block.index < lasting:
            index.add_message(block, key, form, applied.lost)


def _form_of(block: Block, steps: list[tuple[str, Any, Any]], context: Context) -> Form:
    if block.index < context.frozen:
        return _AHEAD_OF_THINKING
    output, envelope = unwrap(block.text)
    new = NewBlock(block, context.use(block), output, envelope, block.error or bool(exit_status(block.status_text)))
    form = _NO_STEP
    for _, run, options in steps:
        result: Form | Final[Form] = run(new, form, options, context)
        if isinstance(result, Final):
            final: Form = result.value
            return final
        form = result
    return structs.replace(form, text=envelope.wrap(form.text)) if form.text else form


def _lasting_blocks(checkpoint: Checkpoint) -> int:
    """Return how many blocks go into the index now.

    A closing message waits for the next request, because it may be a reminder that is then gone, and nothing can be
    taken out of an index. It cannot wait where the next request may hold only what is new.
    """
    prompt, wire = checkpoint.parsed.prompt, checkpoint.parsed.route.wire
    is_message = prompt.blocks[-1].kind in (Kind.TEXT, Kind.SYSTEM)
    return len(prompt.blocks) - (is_message and not (prompt.continues or wire.stores_responses(prompt.body)))


def indexed_blocks(earlier: Checkpoint, checkpoint: Checkpoint, changes: Changes) -> int | None:
    """Return how many of the request's blocks the earlier one's index covers; None if it holds what no longer is."""
    was, now = earlier.parsed.prompt.blocks[: _lasting_blocks(earlier)], checkpoint.parsed.prompt.blocks
    head, epochs = changes.head or checkpoint.forms.head, checkpoint.forms.epochs
    is_alike = earlier.applied.capabilities.reads_pages == checkpoint.applied.capabilities.reads_pages
    if not (is_alike and (head, epochs) == (earlier.forms.head, earlier.forms.epochs)):
        return None
    if checkpoint.lineage.resumed:
        return 0 if earlier.lineage.key != checkpoint.lineage.key else None
    pairs = zip(was[checkpoint.settled :], now[checkpoint.settled :], strict=False)
    old, new = earlier.lineage.chain.keys, checkpoint.lineage.chain.keys  # unlike digests, these cover call ids
    holds = all(
        (one.digest == other.digest and old.get(one.index) == new.get(other.index)) or (one.static and other.static)
        for one, other in pairs
    )
    return len(was) if holds and len(was) <= len(now) and not earlier.lineage.resumed else None
