"""Draws long results and reminders as pages, when they are first sent or at an epoch."""

from collections.abc import Iterator

from msgspec import structs

from pxcache_core.agents.content import unwrap
from pxcache_core.cutting.selection import Budget
from pxcache_core.steps import repeats
from pxcache_core.steps.budget import cut_result
from pxcache_core.steps.renderer import BELOW_THRESHOLD, IMAGED, KEPT_SHARP, LIMIT, ImageOptions
from pxcache_core.steps.review import EpochAction, EpochCandidates, Overlay, Proposal
from pxcache_core.steps.step import Context, NewBlock, Step
from pxcache_core.steps.words import Words
from pxcache_core.store.records import IMAGE, Form, ImagingDecision

_PAGE_FILL = (0.9, 0.4, 0.1)  # of dense text, and of text with ever shorter rows
_CUT_TO_FIT = " It is longer than the page limit, so the marked part is left out."


def _reads(new: NewBlock, form: Form, options: ImageOptions, context: Context) -> Form:
    """Draw a file read. Where it would be drawn anyway, it may point at pages that show the same lines."""
    if not (new.use and new.use.prints_files and context.renderer) or new.failed:
        return form
    least_chars = options.image_results_min_chars
    if len(form.text or new.output) >= least_chars and not context.renderer.is_pinned(new.use.name, new.block.text):
        shorter = repeats.run(new, form, context.settings[repeats.RepeatsOptions], context, on_pages=True)
        if any(pointer.on_pages for pointer in shorter.pointers):
            form = shorter
    return _imaged(new, form, least_chars, context)


def _results(new: NewBlock, form: Form, options: ImageOptions, context: Context) -> Form:
    if new.use is None or new.use.prints_files or new.failed:
        return form
    # What a cut keeps is what the agent will quote, and above all so for a search.
    if form.is_cut and (new.use.search_patterns or not options.image_reads):
        return form
    return _imaged(new, form, options.image_results_min_chars, context)


def _reminders(new: NewBlock, form: Form, options: ImageOptions, context: Context) -> Form:
    if new.use:
        return form
    return _imaged(new, form, options.image_reminders_min_chars, context)


def _old_results(old: EpochCandidates, options: ImageOptions, context: Context) -> Proposal:
    def build(overlay: Overlay) -> None:
        words = overlay.words_that_stay(old, context)
        for block in old.due(EpochAction.IMAGE, overlay.first):
            if any(block.index in held for held in overlay.chunks):
                continue
            was = old.applied.forms[block.index]
            output, envelope = unwrap(was.text or block.text)
            result = NewBlock(block, context.use(block), output, envelope, failed=False)
            form = _imaged(result, structs.replace(was, text=None), options.image_old_results_min_chars, context, words)
            if form.drawing:
                overlay.forms[block.index] = structs.replace(form, text=was.text)
                overlay.steps.add(IMAGE)

    return Proposal(old.savings(EpochAction.IMAGE), build)


def _imaged(new: NewBlock, form: Form, least_chars: int, context: Context, words: Words | None = None) -> Form:
    """Return `form` with its text drawn, or with the reason for leaving it as text.

    The fact sheet leaves out `words`, which by default are those that precede the block.
    """
    renderer = context.renderer
    if renderer is None:
        return form
    text = form.text or new.output
    gate = ImagingDecision(BELOW_THRESHOLD, len(text))
    if len(text) < least_chars:
        return structs.replace(form, gate=gate)
    if renderer.is_pinned(new.use.name if new.use else "", new.block.text):
        return structs.replace(form, gate=ImagingDecision(KEPT_SHARP, len(text)))
    if words is None:
        words = context.index.words
    what = "this result" if new.use else "a reminder"
    max_pages = renderer.options.max_pages
    for fitted, remark in _fitted(text, new, max_pages * renderer.page_chars, context):
        caption = renderer.caption(what, new.block.text, fitted, words.__contains__, remark)
        sketch = renderer.sketch(fitted, new.envelope.wrap(caption))
        if len(sketch.layout.sizes) > max_pages:
            gate = structs.replace(sketch.gate, verdict=LIMIT)
            continue
        if sketch.gate.verdict != IMAGED:
            return structs.replace(form, gate=sketch.gate)
        drawing = renderer.draw(sketch, new.block.text)
        drawing = structs.replace(drawing, is_exact=not (remark or drawing.missing or drawing.terse_removed))
        return structs.replace(form, steps=(*form.steps, IMAGE), reason="", drawing=drawing)
    return structs.replace(form, gate=gate)


def _fitted(text: str, new: NewBlock, room: int, context: Context) -> Iterator[tuple[str, str]]:
    """Yield the text, then ever shorter cuts of it, each with what the caption must say about that."""
    if len(text) <= room:
        yield text, ""
    for fill in _PAGE_FILL:
        size = int(room * fill)
        shorter = cut_result(text, new, Budget(size, head=size * 9 // 20, tail=size * 9 // 20), context)
        if shorter:
            yield shorter, _CUT_TO_FIT


READS = Step(IMAGE, ImageOptions, _reads, switches=("image_reads",))
RESULTS = Step(IMAGE, ImageOptions, _results, switches=("image_results",))
REMINDERS = Step(IMAGE, ImageOptions, _reminders, switches=("image_reminders",))
OLD_RESULTS = Step(IMAGE, ImageOptions, _old_results, switches=("image_old_results",))
