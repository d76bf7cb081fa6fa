"""Cuts a long result down to a budget of characters."""

from dataclasses import dataclass

from msgspec import structs

from pxcache_core.cutting.result import cut
from pxcache_core.cutting.selection import Budget
from pxcache_core.steps import repeats
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, NewBlock, Step
from pxcache_core.store.records import BUDGET, Form


@dataclass(frozen=True)
class BudgetOptions(Options):
    heading = "Output budget"

    budget: bool = described(False, "Cut long results down to their ends and their rare lines.", balanced=True)
    budget_chars: int = described(12_000, "Results longer than this are cut.", 1, max=10_000)
    budget_head_chars: int = described(4000, "How much of a cut result's start is kept.")
    budget_tail_chars: int = described(4000, "How much of a cut result's end is kept.")
    budget_file_reads: bool = described(False, "Cut file reads too, where they cannot be imaged.", max=True)
    budget_exclude: tuple[str, ...] = described((), "Tools whose results are never cut.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget_head_chars + self.budget_tail_chars > self.budget_chars:
            raise ValueError("budget_head_chars and budget_tail_chars must add up to at most budget_chars")


def run(new: NewBlock, form: Form, options: BudgetOptions, context: Context) -> Form:
    use, words = new.use, context.index.words
    limits = Budget(options.budget_chars, options.budget_head_chars, options.budget_tail_chars, words)
    if (
        use is None
        or form.drawing
        or use.name in options.budget_exclude
        or len(form.text or new.output) <= limits.total
    ):
        return form
    if use.prints_files and not options.budget_file_reads:
        return form if form.steps else structs.replace(form, reason="file read")
    if (text := cut(new.output, new.block, use, limits)) is None:
        return form
    # The cut is of the whole output, so that its line numbers hold. What is left may still repeat earlier text.
    rest = repeats.run(new._replace(output=text), form, context.settings[repeats.RepeatsOptions], context)
    return Form((BUDGET, *rest.steps), text=rest.text or text, pointers=rest.pointers, gate=form.gate)


STEP = Step(BUDGET, BudgetOptions, run)
