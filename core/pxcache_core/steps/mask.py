"""At an epoch, replaces old results and attachments with stubs that say what is missing and keep its exact strings."""

from pxcache_core.agents.content import unwrap
from pxcache_core.agents.tools import Use, shorten
from pxcache_core.cutting.ranking import FAILURE
from pxcache_core.formats.base import dig
from pxcache_core.prompt.blocks import SIGNATURE, Block, Image
from pxcache_core.prompt.jsonio import try_parse
from pxcache_core.rendering.facts import fact_sheet
from pxcache_core.steps.review import EpochAction, EpochCandidates, EpochOptions, Overlay, Proposal
from pxcache_core.steps.step import Context, Step
from pxcache_core.steps.words import Words
from pxcache_core.store.records import MASK, Form

_LONGEST_FAILURE = 200


def run(old: EpochCandidates, options: EpochOptions, context: Context) -> Proposal:
    def build(overlay: Overlay) -> None:
        words = overlay.words_that_stay(old, context)
        for block in reversed(old.due(EpochAction.MASK, overlay.first)):
            was, use = old.applied.forms[block.index], context.use(block)
            facts = _facts(block, use, len(was.text or block.text) * options.mask_facts_percent // 100, words)
            stub = masked(block, use, facts)
            words.add(facts)
            # A pointer gets a stub even if that is longer, because its target may be going too.
            if was.pointers or context.estimator.text(stub.text or "") < old.sizes[block.index]:
                overlay.forms[block.index] = stub
                overlay.steps.add(MASK)
                if was.drawing and context.renderer:
                    context.renderer.room.release(was.drawing.pages)

    return Proposal(old.savings(EpochAction.MASK), build)


def _facts(block: Block, use: Use | None, room: int, words: Words) -> str:
    """Return a result's failing lines, then its exact strings that the request lacks, in `room` characters."""
    output = unwrap(block.text)[0]
    lines = () if use is None or use.prints_files else filter(FAILURE.search, output.splitlines())
    kept, left = [], room
    for line in dict.fromkeys(line.strip() for line in lines):
        if len(line) <= min(left - room // 3, _LONGEST_FAILURE):
            kept.append(line)
            left -= len(line) + 1
    failures = "\n".join(kept)
    sheet = fact_sheet(output, lambda fact: fact in words or fact in failures, left)
    return "\n".join(filter(None, [failures, sheet]))


def masked(block: Block, use: Use | None, facts: str = "") -> Form:
    images = "".join(f", {_describe(image)}" for image in block.images)
    if use is None:
        stub = f"{SIGNATURE}: old attachment left out: turn {block.turn}{images}. Ask for it again if you need it.]"
        return Form((MASK,), text=stub)
    advice = "Repeat the call to see it" if use.harmless else "Do not rerun it; check the current state"
    size = f", {len(block.text):,} characters" if block.text else ""
    stub = f"{SIGNATURE}: old result left out: {use.label}, turn {block.turn}{size}{images}. {advice}."
    stub += f" Exact text from it:]\n{facts}" if facts else "]"
    return Form((MASK,), text=unwrap(block.text)[1].wrap_stub(stub))


def _describe(image: Image) -> str:
    """Return an image's name if it is given by reference, and otherwise its size."""
    if name := _reference(image):
        return f"the image {shorten(name)}"
    size = image.measure()
    return f"a {size[0]}x{size[1]} {image.media_type}" if size else "an image"


def _reference(image: Image) -> str:
    """Return an image's address or file id, or nothing for inline data."""
    if "/" in image.media_type:
        return ""
    source = try_parse(image.data) or image.data
    name = dig(source, "url") or dig(source, "file_id") or source
    return name.partition("?")[0] if isinstance(name, str) else ""


STEP = Step(MASK, EpochOptions, run)
