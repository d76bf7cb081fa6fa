"""Gives a form to each block that the ledger has no record of."""

from pxcache_core.assemble import View
from pxcache_core.ledger.chain import digest
from pxcache_core.ledger.records import Form
from pxcache_core.pipeline.draft import Draft
from pxcache_core.pipeline.job import Job
from pxcache_core.prompt import Block, Kind
from pxcache_core.settings import Step
from pxcache_core.steps.fresh import Steps
from pxcache_core.steps.imaging import Painter
from pxcache_core.steps.past import Past

_AHEAD_OF_THINKING = Form(reason="ahead of bound thinking")
_NO_CALL = Form(reason="its call is unknown")
_FORGOTTEN = Form(reason="its form was lost", forgotten=True)


def begin_draft(job: Job) -> Draft:
    """A block without a record ahead of one that has a record was sent before, and pruned or damaged since."""
    draft = Draft.on_top_of(job.thread.sent)
    last = max(draft.forms.blocks, default=-1)
    draft.record({index: _FORGOTTEN for index in unrecorded(job, draft) if index < last})
    return draft


def unrecorded(job: Job, draft: Draft) -> list[int]:
    return [index for index in job.thread.chain.keys if index not in draft.forms.blocks]


def leave_as_they_came(job: Job, draft: Draft, reason: str) -> None:
    draft.record(dict.fromkeys(unrecorded(job, draft), Form(reason=reason)))


def decide_blocks(job: Job, draft: Draft, seen: View, painter: Painter | None, *, may_point: bool, trial: bool) -> None:
    """On a `trial`, such as a token count, nothing is kept for the next request."""
    new = unrecorded(job, draft)
    if not new:
        return
    past, start = _past_before(job, new[0], trial)
    steps = Steps(job.settings, past, painter, may_point and past.whole)
    keys, hidden_at = job.thread.chain.keys, draft.forms.epochs[-1].turn if draft.forms.epochs else 0
    head = draft.forms.head
    drawn_head = head and (head.tools.drawing or head.system.drawing)
    for block in job.prompt.blocks[start:]:
        key, use = keys.get(block.index), job.uses.get(block.index)
        if key is None:
            if not (block.index in seen.collapsed or block.hidden or (block.static and drawn_head)):
                past.add_other(block)
            continue
        if use:
            past.ask(block, key, use, seen.lost)
        if (form := seen.forms.get(block.index)) is None:
            form = _decide(job, steps, block)
            draft.record({block.index: form})
            draft.steps.update(form.steps)
            if Step.BUDGET in form.steps or form.drawing:
                draft.keep_original(block.text)
        if use:
            past.add_result(block, key, use, form, seen.lost, hidden_at)
        elif block.kind is Kind.TEXT:
            past.add_message(block, key, form, seen.lost)
    draft.past = None if trial else past


def keep_past(job: Job, draft: Draft) -> None:
    """Once the forms are stored. An epoch changes what may be pointed at, so the next request starts afresh."""
    if draft.past and not draft.new_epoch:
        job.shop.pasts.put(_past_key(job, job.thread.chain.tip), draft.past, draft.past.chars)


def drop_past(job: Job) -> None:
    """Once the forms that it was built from are withdrawn."""
    job.shop.pasts.pop(_past_key(job, job.thread.chain.tip))


def _decide(job: Job, steps: Steps, block: Block) -> Form:
    if block.index < job.frozen:
        return _AHEAD_OF_THINKING
    if use := job.uses.get(block.index):
        return steps.result(block, use)
    return _NO_CALL if block.kind is Kind.RESULT else steps.message(block)


def _past_before(job: Job, first_new: int, trial: bool) -> tuple[Past, int]:
    """What the previous request left, and the block from which to go on; or nothing, and the first block."""
    keys, resumed = job.thread.chain.keys, job.thread.resumed
    last = next((index for index in range(first_new - 1, -1, -1) if index in keys), -1)
    key = _past_key(job, keys[last] if last >= 0 else resumed.tip if resumed else b"")
    if past := job.shop.pasts.pop(key):  # no other thread may have it while it grows
        if trial:
            job.shop.pasts.put(key, past.copy(), past.chars)
        return past, last + 1
    return Past(job.settings.turn_meta_tags, whole=resumed is None or resumed.whole), 0


def _past_key(job: Job, tip: bytes) -> bytes:
    reading = "pages" if job.reader.reads_pages else "text"
    return digest(tip, reading, *job.thread.epoch_keys[-1:], *job.settings.turn_meta_tags)
