"""Decides what goes out for the tools and the system prompt."""

from msgspec import structs

from pxcache_core.ledger.records import Head, HeadPart, Note
from pxcache_core.pipeline.draft import Draft
from pxcache_core.pipeline.job import Job
from pxcache_core.settings import Step
from pxcache_core.steps import repair, sheets
from pxcache_core.steps.imaging import Painter
from pxcache_core.wire import Purpose


def decide_head(job: Job, draft: Draft, painter: Painter | None) -> None:
    thread, earlier = job.thread, draft.forms.head
    if thread.parent is None or earlier is None:
        _begin(job, draft, Head(HeadPart(thread.tools), HeadPart(thread.system), _pack(job, draft)), painter)
        return
    draft.told = thread.parent.told
    if thread.parent.head_digest == thread.head_digest:
        return
    # A note follows the newest block of the chain, which must not lie ahead of thinking that is bound.
    repairs = job.settings.repair and max(thread.chain.keys, default=-1) >= job.frozen
    tools_hold = earlier.tools.seen == thread.tools or (repairs and _only_reordered(job, earlier.tools.seen))
    current = repair.drift(earlier.system.seen, thread.system) if tools_hold else None
    if current is not None and (repairs or current == draft.told):
        _tell(job, draft, repair.update(earlier.system.seen, draft.told, current))
        draft.told = current
        draft.steps.add(Step.REPAIR)
        return
    outdated = bool(draft.forms.notes) and draft.forms.notes[-1].text != repair.SUPERSEDED
    draft.told = {}
    tools = earlier.tools if tools_hold else HeadPart(thread.tools)
    pack = "" if _counts_messages_alone(job) else earlier.pack
    _begin(job, draft, Head(tools, HeadPart(thread.system), pack), painter, outdated=outdated)


def _only_reordered(job: Job, first: tuple[str, ...]) -> bool:
    """A tool that is not a plain member of the list cannot change places with one that is."""
    in_place = all(block.text == text for block, text in zip(job.prompt.tools, first, strict=False) if block.fixed)
    return in_place and repair.same_tools(first, job.thread.tools)


def _counts_messages_alone(job: Job) -> bool:
    """Such a request may have no room for a system prompt."""
    return job.route.purpose is Purpose.COUNT and not (job.thread.tools or job.thread.system)


def _begin(job: Job, draft: Draft, head: Head, painter: Painter | None, *, outdated: bool = False) -> None:
    """Start from the client's own head. `outdated` says that earlier notes would now contradict it."""
    may_change = not job.frozen and job.thread.resumed is None
    note = repair.SUPERSEDED if outdated else ""
    if may_change and job.settings.move_environment:
        texts, moved = repair.without_environment(head.system.seen)
        if moved:
            head, note = structs.replace(head, system=HeadPart(head.system.seen, texts)), moved
            draft.steps.add(Step.MOVE_ENVIRONMENT)
    _tell(job, draft, note)
    draft.forms.head, draft.new_head = head, True
    if may_change and painter:
        image_head(job, draft, painter)


def may_image_head(job: Job, head: Head | None) -> bool:
    """Only an agent's: a request without tools is seldom followed by another."""
    wanted = job.settings.image_tools or job.settings.image_system
    return wanted and head is not None and not head.weighed and bool(head.tools.seen) and not job.prompt.trimmed


def image_head(job: Job, draft: Draft, painter: Painter) -> None:
    head = draft.forms.head
    if head is None or not may_image_head(job, head):
        return
    tools, system = head.tools, head.system
    if job.settings.image_tools and not tools.drawing:
        tools, text = sheets.tool_sheet(tools, job.prompt.tools, painter)
        draft.keep_original(text)
    if job.settings.image_system:
        system, text = sheets.system_pages(system, job.prompt.system, painter)
        draft.keep_original(text)
    if (tools.drawing, system.drawing) != (head.tools.drawing, head.system.drawing):
        draft.steps.add(Step.IMAGE)
    draft.forms.head, draft.new_head = Head(tools, system, head.pack, weighed=True), True


def _pack(job: Job, draft: Draft) -> str:
    if not job.settings.context_pack or job.prompt.blocks[-1].turn or job.thread.resumed or _counts_messages_alone(job):
        return ""
    if pack := job.settings.context_pack():
        draft.steps.add(Step.CONTEXT_PACK)
    return pack


def _tell(job: Job, draft: Draft, text: str) -> None:
    if text:
        earlier = job.thread.parent.note if job.thread.parent else b""
        draft.forms.notes.append(Note(job.thread.chain.tip, text, earlier))
        draft.new_note = True
