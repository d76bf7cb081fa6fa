"""Leaves the routine lines out of a long test, build or install log. No other output loses anything to this step."""

from dataclasses import dataclass

from pxcache_core.cutting.result import shortened_log
from pxcache_core.steps import repeats
from pxcache_core.steps.budget import BudgetOptions
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, NewBlock, Step
from pxcache_core.steps.way_back import recovery_id, way_back
from pxcache_core.store.records import LOGS, Form


@dataclass(frozen=True)
class LogOptions(Options):
    heading = "Logs"

    logs: bool = described(False, "Leave passes, progress and downloads out of long logs.", balanced=True)
    logs_min_chars: int = described(12_000, "Logs up to this length go whole.", max=10_000)


def run(new: NewBlock, form: Form, options: LogOptions, context: Context) -> Form:
    use = new.use
    if use is None or form.drawing or len(form.text or new.output) <= options.logs_min_chars:
        return form
    if use.name in context.settings[BudgetOptions].budget_exclude or not (context.has_shell and use.returns_log):
        return form
    text = shortened_log(new.output, way_back(recovery_id(new.block.text), "the whole log", has_shell=True))
    return repeats.after_cut(LOGS, text, new, form, context) if text else form


STEP = Step(LOGS, LogOptions, run)
