"""At an epoch, cuts the arguments of old write and edit calls down to a few fields."""

from collections.abc import Sequence

from pxcache_core.costs.planner import Saving
from pxcache_core.prompt.blocks import SIGNATURE, Block
from pxcache_core.prompt.jsonio import as_text
from pxcache_core.steps.apply import call_index
from pxcache_core.steps.review import EpochCandidates, EpochOptions, Overlay, Proposal
from pxcache_core.steps.step import Context, Step
from pxcache_core.steps.way_back import recovery_id, way_back
from pxcache_core.store.records import COMPACT_INPUT

_COMPACTED_TOKENS = 120


def run(old: EpochCandidates, options: EpochOptions, context: Context) -> Proposal:
    blocks = context.prompt.blocks
    calls = {}  # by the index of the result
    for round_ in old.rounds:
        for result in round_.compactable:
            at = call_index(blocks, result)
            if at is not None:
                calls[result.index] = blocks[at]

    def build(overlay: Overlay) -> None:
        for result_index, call in calls.items():
            if call.index < overlay.first or call.fixed:
                continue
            arguments = _compacted(call, options.compact_keep_fields, has_shell=context.has_shell)
            if arguments is not None:
                overlay.inputs[result_index] = arguments
                overlay.steps.add(COMPACT_INPUT)

    due = blocks[-1].turn - options.mask_window
    savings = [
        Saving(call.index, old.sizes[call.index] - _COMPACTED_TOKENS, due - call.turn) for call in calls.values()
    ]
    return Proposal(savings, build)


def _compacted(block: Block, keep: Sequence[str], *, has_shell: bool) -> str | None:
    """Return a call's arguments with a note for each long value outside `keep`, or None if there is no such value."""
    if block.call is None or not block.call.source.startswith("{"):
        return None
    arguments = block.call.arguments
    sentence = way_back(recovery_id(block.text), "this call's arguments", has_shell=has_shell)
    ending = f". {sentence}]" if sentence else "]"
    notes = {}
    for name, value in arguments.items():
        chars = len(as_text(value))
        note = f"{SIGNATURE}: {chars:,} characters left out{ending}"
        if name not in keep and chars > 2 * len(note):
            notes[name] = note
    if not notes:
        return None
    return as_text(arguments | notes)


STEP = Step(COMPACT_INPUT, EpochOptions, run, switches=("compact_inputs",))
