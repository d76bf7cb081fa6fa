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
    reason = _reason_to_stay_exact(new, options, context)
    if reason is not None:
        return Final(Form(reason=reason))
    if new.use is None:
        return Form(reason="reminder")
    return form


def _reason_to_stay_exact(new: NewBlock, options: ProtectOptions, context: Context) -> str | None:
    block = new.block
    if block.for_program:
        return "read by a program"
    if block.kind is Kind.RESULT and new.use is None:
        return "its call is unknown"
    if block.fixed or block.kind is Kind.IMAGE:
        return "not plain text"
    if new.use is None:
        return None if _is_one_reminder(block.text) else "typed text"
    if block.error and not options.shorten_errors:
        return "error"
    if new.use.action is Action.WORDS:
        return "instructions or typed text"
    if context.index.asks_again(block, new.use):
        return "asked again"
    return None


def _is_one_reminder(text: str) -> bool:
    text = text.strip()
    return text.startswith(REMINDER) and text.find(REMINDER_CLOSE) == len(text) - len(REMINDER_CLOSE)


STEP = Step("protect", ProtectOptions, run, switches=("shorten_errors",), runs_when_off=True)
