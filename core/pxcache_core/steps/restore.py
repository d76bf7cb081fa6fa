"""Sends a file in place of the client's note that it is unchanged, if the earlier copy is no longer there as text."""

from dataclasses import dataclass

from pxcache_core.agents.content import unwrap
from pxcache_core.steps.history import is_unchanged_note
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, Final, NewBlock, Step
from pxcache_core.store.records import RESTORE, Form


@dataclass(frozen=True)
class RestoreOptions(Options):
    heading = "Old turns"

    restore: bool = described(
        True, "Give the file in place of a client's `unchanged` note whose copy is no longer text.", observe=False
    )


def run(new: NewBlock, form: Form, options: RestoreOptions, context: Context) -> Form | Final[Form]:
    if new.use is None:
        return form
    text = context.index.unseen_reads.get(new.use.identity)
    if not text or not is_unchanged_note(new.block, new.use):
        return form
    step = context.index.fetched_again(new.block, new.use, unwrap(text)[0])
    return Final(Form((RESTORE,), reread=step, text=text))


STEP = Step(RESTORE, RestoreOptions, run)
