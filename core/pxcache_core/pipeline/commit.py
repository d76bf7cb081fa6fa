"""The records that remember a request, which are stored before it leaves."""

from collections import Counter
from typing import Any

from pxcache_core.pipeline import blame
from pxcache_core.pipeline.rewrite import Rewrite
from pxcache_core.store import records
from pxcache_core.store.aliases import alias_records
from pxcache_core.store.records import Turn
from pxcache_core.store.session import Session


def turn_of(session: Session, done: Rewrite, group: str, retracted: frozenset[str] = frozenset()) -> Turn:
    lineage, changes, head = done.checkpoint.lineage, done.changes, done.checkpoint.forms.head
    nothing = Turn(lineage.key, lineage.head_digest, head=lineage.key, screened=True)
    parent, source = lineage.parent, lineage.inherited or nothing
    earlier, answered = (parent.turn, parent.answered) if parent else (nothing, True)
    pending = nothing if retracted else lineage.unanswered(session) or nothing
    changed = (lineage.chain.keys[index] for index, form in changes.forms.items() if form.steps)
    rereads = Counter(form.reread for form in changes.forms.values() if form.reread) + Counter(earlier.rereads)
    kept_note = b"" if changes.drops_notes else source.note
    return Turn(
        conversation=earlier.conversation,
        head_digest=lineage.head_digest,
        head=lineage.key if changes.head else source.head,
        told=changes.told,
        note=lineage.key if changes.note else kept_note,
        note_waits=changes.note_waits,
        epochs=(*lineage.epoch_keys, lineage.chain.tip) if changes.epoch else lineage.epoch_keys,
        bound=lineage.is_bound,
        base=parent.key if parent and answered else earlier.base,
        tried=pending.tried | changes.steps,
        first_changed=pending.first_changed or next(changed, b""),
        accepted=earlier.accepted | earlier.tried if answered else earlier.accepted,
        retracted=retracted,
        avoided=blame.avoided(lineage),
        pauses=blame.pauses(lineage),
        plain=lineage.plain,
        screened=source.screened or bool(changes.head and not kept_note and not lineage.resumed),
        evidence=parent.evidence if parent else (),
        borrows=bool((lineage.inherited and lineage.borrows) or (head and head.pack) or lineage.plain),
        rereads=dict(rereads),
        group=group,
    )


def records_of(session: Session, done: Rewrite, turn: Turn) -> tuple[bytes, dict[bytes, Any]]:
    """Return the scope and the records that must be stored before the request leaves."""
    lineage, changes = done.checkpoint.lineage, done.changes
    key, tip, scope = lineage.key, lineage.chain.tip, lineage.chain.scope(len(changes.forms))
    stored = records.FORMS.records({lineage.chain.keys[index]: form for index, form in changes.forms.items()})
    if lineage.turn:
        return scope, stored
    if lineage.owner and not session.get(records.OWNERS, turn.conversation):
        stored |= records.OWNERS.record(turn.conversation, lineage.owner)
    if lineage.resumed:
        stored |= alias_records(session, done.checkpoint.parsed.prompt.blocks, lineage.chain, lineage.resumed.tip)
    if lineage.sibling is None:
        stored |= records.FIRST_TURNS.record(tip, key)
    elif not session.get(records.RIVALS, tip):
        stored |= records.RIVALS.record(tip, True)
    stored |= records.EPOCHS.record(tip, changes.epoch) if changes.epoch else {}
    if not stored:  # the rest is read by no other request that ends here
        scope = lineage.own_scope
    stored |= records.TURNS.record(key, turn)
    stored |= records.HEADS.record(key, changes.head) if changes.head else {}
    stored |= records.NOTES.record(key, changes.note) if changes.note else {}
    return scope, stored
