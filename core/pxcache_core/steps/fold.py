"""At an epoch, replaces the closed rounds of finished tasks with a digest.

The calls leave together with their results, so no call remains with a placeholder for an argument, which a model might
copy into a file. What the user typed, the model's answers and the last rounds stay as they are.
"""

from msgspec import structs

from pxcache_core.costs.planner import Saving
from pxcache_core.costs.tokens import guess_tokens
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.steps.chunks import adjoining, empty_chunk, indexes_of
from pxcache_core.steps.digest import DigestWriter
from pxcache_core.steps.review import NO_PROPOSAL, EpochCandidates, EpochOptions, Keep, Overlay, Proposal, Round
from pxcache_core.steps.step import Context, Step
from pxcache_core.store.records import FOLD

_LINE_TOKENS = 70
# The extra requests that agents were seen to make, for each old token that was hidden.
STEPS_PER_OLD_TOKEN = 0.27 / 1000


def run(old: EpochCandidates, options: EpochOptions, context: Context) -> Proposal:
    rounds = [round_ for round_ in old.rounds if round_.folded]
    if not rounds:
        return NO_PROPOSAL
    saved = [_tokens_saved(round_, old, options, context) for round_ in rounds]
    # Each extra request reads the conversation once more, as it is after the fold.
    risk_per_token = STEPS_PER_OLD_TOKEN * (sum(old.sizes.values()) - sum(saved)) * context.pricing.read
    due = context.prompt.blocks[-1].turn - options.fold_window
    savings = [
        Saving(round_.folded[0].index, tokens, due - round_.blocks[0].turn, tokens * risk_per_token)
        for round_, tokens in zip(rounds, saved, strict=True)
    ]

    def build(overlay: Overlay) -> None:
        spans = [round_.folded for round_ in rounds if round_.folded[0].index >= overlay.first]
        if not spans:
            return
        overlay.spans += spans
        keep = {index: kept for round_ in rounds for index, kept in round_.keep.items()}
        words = overlay.words_that_stay(old, context)
        writer = DigestWriter(context, old.applied, keep, words, options.fold_facts_percent)
        runs = adjoining(spans)
        for blocks, text in zip(runs, writer.digests(runs), strict=True):
            chars = sum(len(block.text) for block in blocks)
            chunk = structs.replace(empty_chunk(blocks, context.chain), text=text, chars=chars)
            overlay.chunks[indexes_of(blocks)] = chunk
        overlay.steps.add(FOLD)

    return Proposal(savings, build)


def _tokens_saved(round_: Round, old: EpochCandidates, options: EpochOptions, context: Context) -> int:
    """Return about how many fewer tokens the round takes in a digest."""

    def left_of(block: Block) -> int:
        if block.kind is Kind.REPLY or Keep.RESULT in round_.keep.get(block.index, Keep.NOTHING):
            return old.sizes[block.index]
        strings = guess_tokens(len(block.text) * options.fold_facts_percent // 100)
        return strings + (_LINE_TOKENS if block.kind is Kind.RESULT else 0)

    # Thinking that `drop_thinking` leaves out is counted there.
    blocks = [block for block in round_.folded if not (block.kind is Kind.THINKING and context.may_drop_thinking)]
    return sum(old.sizes[block.index] - left_of(block) for block in blocks)


STEP = Step(FOLD, EpochOptions, run)
