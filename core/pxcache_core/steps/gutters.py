"""Takes the padding out of the line numbers that a tool puts before a file's lines.

The number and its separator stay, so an edit still finds where the line begins. Only tools that are known to number
lines count, since a file's own text may look the same.
"""

import re
from dataclasses import dataclass

from msgspec import structs

from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, NewBlock, Step
from pxcache_core.store.records import GUTTERS, Form

_PADDING = re.compile(r"\n {1,9}+(?=\d{1,9}+[\t→])")
_LEAST_LINES = 10


@dataclass(frozen=True)
class GutterOptions(Options):
    heading = "Repeats and turn metadata"

    gutters: bool = described(True, "Send a file's line numbers without the spaces before them.", observe=False)


def run(new: NewBlock, form: Form, options: GutterOptions, context: Context) -> Form:
    if not (new.use and new.use.numbers_lines):
        return form
    text, lines = _PADDING.subn("\n", f"\n{form.text or new.output}")
    if lines < _LEAST_LINES:
        return form
    return structs.replace(form, steps=(*form.steps, GUTTERS), reason="", text=text.removeprefix("\n"))


STEP = Step(GUTTERS, GutterOptions, run)
