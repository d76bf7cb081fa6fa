"""Cuts a long result of any kind down to a budget of characters. The model then lacks data that it asked for."""

from dataclasses import dataclass

from msgspec import structs

from pxcache_core.cutting.result import cut
from pxcache_core.cutting.selection import Budget
from pxcache_core.steps import repeats
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, NewBlock, Step
from pxcache_core.steps.way_back import recovery_id, way_back
from pxcache_core.store.records import BUDGET, Form


@dataclass(frozen=True)
class BudgetOptions(Options):
    heading = "Output budget"

    budget: bool = described(False, "Cut any long result down to its ends and its rare lines.", max=True)
    budget_chars: int = described(12_000, "Results longer than this are cut.", 1, max=10_000)
    budget_head_chars: int = described(4000, "How much of a cut result's start is kept.")
    budget_tail_chars: int = described(4000, "How much of a cut result's end is kept.")
    budget_file_reads: bool = described(False, "Cut file reads too, where they cannot be imaged.", max=True)
    budget_exclude: tuple[str, ...] = described((), "Tools whose results are never cut, logs included.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget_head_chars + self.budget_tail_chars > self.budget_chars:
            raise ValueError("budget_head_chars and budget_tail_chars must add up to at most budget_chars")


def run(new: NewBlock, form: Form, options: BudgetOptions, context: Context) -> Form:
    use = new.use
    if use is None or form.drawing or use.name in options.budget_exclude:
        return form
    if len(form.text or new.output) <= options.budget_chars:
        return form
    if use.prints_files and not options.budget_file_reads:
        return form if form.steps else structs.replace(form, reason="file read")
    limits = Budget(options.budget_chars, options.budget_head_chars, options.budget_tail_chars, context.index.words)
    text = cut_result(new.output, new, limits, context)
    if text is None:
        return form
    return repeats.after_cut(BUDGET, text, new, form, context)


def cut_result(text: str, new: NewBlock, limits: Budget, context: Context) -> str | None:
    """Return a result's `text` within `limits`; None if that gains little, or the rest would be lost for good."""
    use = new.use
    if use is None or not (context.has_shell or use.only_fetches):
        return None
    sentence = way_back(recovery_id(new.block.text), "the whole result", use, has_shell=context.has_shell)
    return cut(text, new.block, use, limits, sentence)


STEP = Step(BUDGET, BudgetOptions, run)
