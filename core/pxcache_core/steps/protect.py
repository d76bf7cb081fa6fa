"""Keeps the later steps away from blocks that must stay exact."""

from dataclasses import dataclass

from pxcache_core.agents.content import REMINDER, REMINDER_CLOSE
from pxcache_core.agents.tools import Action
from pxcache_core.prompt.blocks import Kind
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, Final, NewBlock, Step
from pxcache_core.store.records import Form


@dataclass(frozen=True)
class ProtectOptions(Options):
    heading = "Errors"

    shorten_errors: bool = described(False, "Cut and mask errors like other results.", max=True)


def run(new: NewBlock, form: Form, options: ProtectOptions, context: Context) -> Form | Final[Form]:
    if reason := _why_exact(new, options, context):
        return Final(Form(reason=reason))
    return form if new.use else Form(reason="reminder")


def _why_exact(new: NewBlock, options: ProtectOptions, context: Context) -> str:
    block, use = new.block, new.use
    if block.for_program:
        return "read by a program"
    if block.kind is Kind.RESULT and use is None:
        return "its call is unknown"
    if block.fixed or block.kind is Kind.IMAGE:
        return "not plain text"
    if use is None:
        bare = block.text.strip()
        is_reminder = bare.startswith(REMINDER) and bare.find(REMINDER_CLOSE) == len(bare) - len(REMINDER_CLOSE)
        return "" if is_reminder else "typed text"
    if block.error and not options.shorten_errors:
        return "error"
    if use.action is Action.WORDS:
        return "instructions or typed text"
    return "asked again" if context.index.asks_again(block, use) else ""


STEP = Step("protect", ProtectOptions, run, switches=("shorten_errors",), runs_when_off=True)
