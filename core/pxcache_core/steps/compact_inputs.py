"""At an epoch, cuts the arguments of old write and edit calls down to a few fields."""

from collections.abc import Sequence

from pxcache_core.costs.planner import Saving
from pxcache_core.prompt.blocks import SIGNATURE, Block
from pxcache_core.prompt.jsonio import as_text
from pxcache_core.steps.review import EpochCandidates, EpochOptions, Overlay, Proposal
from pxcache_core.steps.step import Context, Step
from pxcache_core.steps.way_back import recovery_id, way_back
from pxcache_core.store.assemble import call_index

_COMPACTED_TOKENS = 120


def run(old: EpochCandidates, options: EpochOptions, context: Context) -> Proposal:
    blocks = context.prompt.blocks
    results = (result for round_ in old.rounds for result in round_.compactable)
    calls = [(blocks[at], result) for result in results if (at := call_index(blocks, result)) is not None]

    def build(overlay: Overlay) -> None:
        for call, result in calls:
            if (
                call.index >= overlay.first
                and not call.fixed
                and (text := compacted(call, options.compact_keep_fields, has_shell=context.has_shell))
            ):
                overlay.inputs[result.index] = text
                overlay.steps.add(STEP.name)

    due = blocks[-1].turn - options.mask_window
    return Proposal([Saving(c.index, old.sizes[c.index] - _COMPACTED_TOKENS, due - c.turn) for c, _ in calls], build)


def compacted(block: Block, keep: Sequence[str], *, has_shell: bool) -> str | None:
    """Return a call's arguments, with the long values of all fields but those in `keep` left out."""
    if block.call is None or not block.call.source.startswith("{"):
        return None
    arguments = block.call.arguments
    sentence = way_back(recovery_id(block.text), "this call's arguments", has_shell=has_shell)
    ending = f". {sentence}]" if sentence else "]"
    sizes = {name: len(as_text(value)) for name, value in arguments.items()}
    notes = {name: f"{SIGNATURE}: {size:,} characters left out{ending}" for name, size in sizes.items()}
    long = {name: note for name, note in notes.items() if name not in keep and sizes[name] > 2 * len(note)}
    return as_text(arguments | long) if long else None


STEP = Step("compact_input", EpochOptions, run, switches=("compact_inputs",))
