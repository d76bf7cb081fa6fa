"""At an epoch, replaces old results and attachments with stubs that say what is missing and how it can be had."""

import re
from collections.abc import Sequence

from pxcache_core.agents.content import exit_status, unwrap
from pxcache_core.agents.tools import Use
from pxcache_core.cutting.headings import Headings
from pxcache_core.cutting.ranking import FAILURE
from pxcache_core.cutting.routine import routine_kinds
from pxcache_core.prompt.blocks import SIGNATURE, Block, Image
from pxcache_core.steps.review import EpochAction, EpochCandidates, EpochOptions, Overlay, Proposal
from pxcache_core.steps.step import Context, Step
from pxcache_core.steps.way_back import block_id, way_back
from pxcache_core.steps.words import Words
from pxcache_core.store.records import MASK, Form
from pxcache_core.typeset.cells import without_colours
from pxcache_core.typeset.facts import fact_sheet

_LONGEST_FAILURE = 200
_SMALL_NUMBER = re.compile(r"-?[\d.]{1,4}[a-zA-Z]{0,2}")  # which says nothing without the words around it


def run(old: EpochCandidates, options: EpochOptions, context: Context) -> Proposal:
    def build(overlay: Overlay) -> None:
        words = overlay.words_that_stay(old, context)
        for block in reversed(old.due(EpochAction.MASK, overlay.first)):
            was = old.applied.forms[block.index]
            room = len(was.text or block.text) * options.mask_facts_percent // 100
            stub = _stub(block, context.use(block), room, words, context)
            words.add(stub)
            # A pointer gets a stub even if that is longer, because its target may be going too.
            if was.pointers or context.estimator.text(stub) < old.sizes[block.index]:
                overlay.forms[block.index] = Form((MASK,), text=stub)
                overlay.steps.add(MASK)
                if was.drawing and context.renderer:
                    context.renderer.room.release(was.drawing.pages)

    return Proposal(old.savings(EpochAction.MASK), build)


def _stub(block: Block, use: Use | None, room: int, words: Words, context: Context) -> str:
    """Return the text that stands for a block, with up to `room` characters of its failures and its names.

    The names are those that `words` lacks. They stand inside the note, so that nobody takes them for a quotation.
    """
    facts = [f"turn {block.turn}", *map(_describe, block.images)]
    sentence = way_back(block_id(block), "the original", use, has_shell=context.has_shell)
    if use is None:
        return f"{SIGNATURE}: old attachment left out: {', '.join(facts)}. {sentence}]"
    if block.text:
        facts.append(f"{len(block.text):,} characters")
    status = exit_status(block.status_text) if use.command or use.polled else None
    if status is not None:
        facts.append(f"exit status {status}")
    output, envelope = unwrap(block.text)
    failures = ""
    if not use.prints_files:
        lines = without_colours(output).splitlines()
        kinds = routine_kinds(lines)
        failures = _failures(lines, kinds, room - room // 3)
        output = "\n".join(line for line, kind in zip(lines, kinds, strict=True) if not kind)

    def is_needless(name: str) -> bool:
        return name in words or name in failures or bool(_SMALL_NUMBER.fullmatch(name))

    names = fact_sheet(output, is_needless, room - len(failures))
    stub = f"{SIGNATURE}: old result left out: {use.label}, {', '.join(facts)}. {sentence}"
    stub += f" Only some of its strings follow, unordered and unpaired: {names}]" if names else "]"
    return envelope.wrap_stub(f"{stub}\n{failures}" if failures else stub)


def _failures(lines: Sequence[str], routine: Sequence[str], room: int) -> str:
    """Return the lines that report a failure and fit in `room` characters, each under its headings, after a note."""
    failing = [at for at, line in enumerate(lines) if not routine[at] and FAILURE.search(line)]
    if not failing:
        return ""
    headings = Headings(lines)
    kept: set[int] = set()
    for at in failing:
        added = {*headings.of(at), at} - kept
        size = sum(len(lines[other]) + 1 for other in added)
        if size <= room and len(lines[at]) <= _LONGEST_FAILURE:
            kept |= added
            room -= size
    if not kept:
        return ""
    note = f"{SIGNATURE}: some of its lines that name an error or a failure, with any headings:]"
    return "\n".join([note, *(lines[at] for at in sorted(kept))])


def _describe(image: Image) -> str:
    size = image.measure()
    return f"a {size[0]}x{size[1]} {image.media_type}" if size else "an image"


STEP = Step(MASK, EpochOptions, run)
