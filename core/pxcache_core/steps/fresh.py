"""Decides the form of a block that has never been sent, by running the steps in order."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from pxcache_core.content import REMINDER, REMINDER_CLOSE, exit_status, unwrap
from pxcache_core.ledger.records import Form, Gate
from pxcache_core.prompt import Block, Kind
from pxcache_core.settings import Settings, Step
from pxcache_core.steps import budget, imaging, repeats, turn_meta
from pxcache_core.steps.imaging import Painter
from pxcache_core.steps.past import Past, is_unchanged_note
from pxcache_core.steps.words import Words
from pxcache_core.tools import Action, Use

_PAGE_FILL = (0.9, 0.4, 0.1)  # of dense text, and of text with ever shorter rows


@dataclass(frozen=True)
class Steps:
    settings: Settings
    past: Past
    painter: Painter | None  # None where no new pages may be drawn
    may_point: bool

    def message(self, block: Block) -> Form:
        """Text from the user's side. Only what the client itself inserted is ever changed."""
        text, settings = block.text, self.settings
        if block.kind is not Kind.TEXT or block.fixed:
            return Form(reason="not plain text")
        if (
            settings.turn_meta
            and self.may_point
            and (short := turn_meta.shorten(text, settings.turn_meta_tags, self.past.turn_meta))
        ):
            return Form((Step.TURN_META,), text=short[0], pointers=short[1])
        if any(next(turn_meta.spans(text, tag), None) for tag in settings.turn_meta_tags):
            return Form(reason="turn metadata in full")
        bare = text.strip()
        if not (bare.startswith(REMINDER) and bare.find(REMINDER_CLOSE) == len(bare) - len(REMINDER_CLOSE)):
            return Form(reason="typed text")
        if not (settings.image_reminders and self.painter):
            return Form(reason="reminder")
        return imaged(self.painter, self.past.words, Form(), block, None, settings.image_reminders_min_chars)

    def result(self, block: Block, use: Use) -> Form:
        settings = self.settings
        if settings.restore and is_unchanged_note(block, use) and (text := self.past.unseen_reads.get(use.identity)):
            return Form((Step.RESTORE,), text=text)
        if reason := self._untouchable(block, use):
            return Form(reason=reason)
        failed = block.error or bool(exit_status(block.text))
        painter = self.painter if (settings.image_reads if use.prints_files else settings.image_results) else None
        if painter is None or failed:
            return self._as_text(block, use, failed)
        floor = settings.image_results_min_chars
        # A file is better whole on pages than cut as text.
        form = self._as_text(block, use, failed, may_cut=not use.prints_files)
        form = imaged(painter, self.past.words, form, block, use, floor)
        if form.drawing or not use.prints_files:
            return form
        return structs.replace(self._as_text(block, use, failed), gate=form.gate)

    def _untouchable(self, block: Block, use: Use) -> str:
        if block.fixed:
            return "not plain text"
        if block.error and not self.settings.shorten_errors:
            return "error"
        if use.action is Action.WORDS:
            return "instructions or typed text"
        return "asked again" if self.past.asks_again(block, use) else ""

    def _as_text(self, block: Block, use: Use, failed: bool, may_cut: bool = True) -> Form:
        settings = self.settings
        output, envelope = unwrap(block.text)
        form = self._pointed(output, use, failed)
        may_cut &= settings.budget and use.name not in settings.budget_exclude
        if may_cut and len(form.text or output) > settings.budget_chars:
            limits = budget.Budget(settings.budget_chars, settings.budget_head_chars, settings.budget_tail_chars)
            if use.prints_files and not settings.budget_file_reads:
                form = form if form.steps else Form(reason="file read")
            elif cut := budget.cut(output, block, use, limits):
                form = self._pointed(cut, use, failed)
                form = Form((Step.BUDGET, *form.steps), text=form.text or cut, pointers=form.pointers)
        return structs.replace(form, text=envelope.wrap(form.text)) if form.text else form

    def _pointed(self, output: str, use: Use, failed: bool) -> Form:
        if len(output) < self.settings.repeats_min_chars:
            return Form(reason="small")
        if failed or use.changes_files:
            return Form(reason="error" if failed else "write confirmation")
        if not (self.settings.repeats and self.may_point):
            return Form(reason="no pointers")
        if short := repeats.shorten(output, self.past.lines, use.label):
            return Form((Step.REPEATS,), text=short[0], pointers=short[1])
        return Form(reason="nothing repeated")


def imaged(painter: Painter, words: Words, form: Form, block: Block, use: Use | None, floor: int) -> Form:
    """`form` with its text drawn, or with the gate's reason for leaving it."""
    text, envelope = unwrap(form.text or block.text)
    gate = Gate(imaging.BELOW_THRESHOLD, len(text))
    if len(text) >= floor and painter.is_pinned(use.name if use else "", block.text):
        gate = Gate(imaging.KEPT_SHARP, len(text))
    elif len(text) >= floor:
        most = painter.settings.max_pages
        for fitted, remark in _fitted(text, block, use, most * painter.page_chars):
            advice = " Repeat the call to get the text." if use and use.harmless and not remark else remark
            caption = painter.caption(
                "this result" if use else "a reminder", block.text, fitted, words.__contains__, advice
            )
            sketch = painter.sketch(fitted, envelope.wrap(caption))
            gate = (
                sketch.gate if len(sketch.layout.sizes) <= most else structs.replace(sketch.gate, verdict=imaging.LIMIT)
            )
            if gate.verdict == imaging.IMAGED:
                return structs.replace(
                    form, steps=(*form.steps, Step.IMAGE), reason="", drawing=painter.draw(sketch, block.text)
                )
            if len(sketch.layout.sizes) <= most:
                break
    return structs.replace(form, gate=gate)


def _fitted(text: str, block: Block, use: Use | None, room: int) -> Iterator[tuple[str, str]]:
    """The text, then ever shorter cuts of it, each with what the caption must say about that."""
    if len(text) <= room:
        yield text, ""
    for fill in _PAGE_FILL if use else ():
        size = int(room * fill)
        if use and (cut := budget.cut(text, block, use, budget.Budget(size, size * 9 // 20, size * 9 // 20))):
            yield (
                cut,
                " It is longer than the page limit, so the marked part is left out; ask for that range to see it.",
            )
