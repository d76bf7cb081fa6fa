"""Sends a repeated result, or a repeated run of lines, as a pointer to the copy that the model already has."""

from dataclasses import dataclass

from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, NewBlock, Step
from pxcache_core.store.records import REPEATS, Form


@dataclass(frozen=True)
class RepeatsOptions(Options):
    heading = "Repeats and turn metadata"

    repeats: bool = described(
        True, "Send a repeated result, or run of lines, as a pointer to the earlier copy.", observe=False
    )
    repeats_min_chars: int = described(1024, "Results shorter than this never get pointers.")


def run(new: NewBlock, form: Form, options: RepeatsOptions, context: Context, *, on_pages: bool = False) -> Form:
    if new.use is None:
        return form
    if len(new.output) < options.repeats_min_chars:
        return Form(reason="small")
    if new.failed:
        return Form(reason="error")
    if not (options.repeats and context.may_point) or new.envelope.shifts_lines:
        return Form(reason="no pointers")
    shortened = context.index.lines.shorten(new.output, new.use.label, on_pages=on_pages)
    if shortened is None:
        return Form(reason="nothing repeated")
    text, pointers = shortened
    return Form((REPEATS,), text=text, pointers=pointers)


def after_cut(step: str, text: str, new: NewBlock, form: Form, context: Context) -> Form:
    """Return the form of a result that `step` has cut down to `text`, or `form` if pointers alone made that shorter.

    A cut is made of the whole output, so that its line numbers hold. What is left may still repeat earlier text.
    """
    rest = run(new._replace(output=text), form, context.settings[RepeatsOptions], context)
    text = rest.text or text
    if form.text and len(form.text) <= len(text):
        return form
    return Form((step, *rest.steps), text=text, pointers=rest.pointers, gate=form.gate)


STEP = Step(REPEATS, RepeatsOptions, run)
