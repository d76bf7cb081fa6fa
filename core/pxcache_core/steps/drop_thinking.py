"""At an epoch on a model that binds thinking, leaves out all thinking so far, so that older turns may change.

The provider accepts a request without its oldest thinking, but wants that of an open tool loop. So this waits for a
typed turn, when no loop is open.
"""

from dataclasses import dataclass

from pxcache_core.costs.planner import Saving
from pxcache_core.formats import ANTHROPIC, CONVERSE
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.review import NO_PROPOSAL, EpochCandidates, Overlay, Proposal
from pxcache_core.steps.step import Context, Step
from pxcache_core.store.records import DROP_THINKING

_REDONE = 0.2  # the share of dropped thinking that is thought again, at the price of output


@dataclass(frozen=True)
class ThinkingOptions(Options):
    heading = "Old turns"

    drop_thinking: bool = described(
        False,
        "Where thinking is bound, shorten old turns at a typed turn, which drops all thinking so far.",
        balanced=True,
    )
    drop_thinking_min_tokens: int = described(
        100_000, "A shorter request keeps its thinking while its cache is warm.", max=50_000
    )


def applies(prompt: Prompt, wire: Wire, options: ThinkingOptions) -> bool:
    """Return whether an epoch on this request would drop its bound thinking."""
    is_wanted = options.drop_thinking and wire in (ANTHROPIC, CONVERSE)
    return is_wanted and _is_typed_turn(prompt) and not _strands_system_message(prompt.blocks)


def _is_typed_turn(prompt: Prompt) -> bool:
    """Return whether the model has ended its turn and text follows. Without tools, that may be a command's output."""
    last = prompt.blocks[-1]
    if last.role == "assistant" or last.kind is Kind.RESULT:
        return False
    kinds = {block.kind for block in prompt.newest_turn}
    return Kind.TEXT in kinds and kinds.isdisjoint({Kind.CALL, Kind.RESULT}) and bool(prompt.tools)


def _strands_system_message(blocks: list[Block]) -> bool:
    """Return whether a system message precedes a reply of nothing but thinking. It must precede some reply."""
    turns = {block.turn for block in blocks if block.role == "system" and block.message is not None}
    turns.discard(blocks[-1].turn)
    if not turns:
        return False
    answered = {block.turn - 1 for block in blocks if block.role == "assistant" and block.kind is not Kind.THINKING}
    return not turns <= answered


def run(old: EpochCandidates, options: ThinkingOptions, context: Context) -> Proposal:
    if not context.may_drop_thinking:
        return NO_PROPOSAL
    blocks = context.prompt.blocks
    thinking = [block for block in blocks[old.applied.thinking_from :] if block.kind is Kind.THINKING]
    if not thinking:
        return NO_PROPOSAL

    def build(overlay: Overlay) -> None:
        overlay.thinking = len(thinking)
        overlay.steps.add(DROP_THINKING)

    risk_per_token = _REDONE * context.model.output
    savings = []
    for block in thinking:
        tokens = old.sizes[block.index]
        savings.append(Saving(block.index, tokens, blocks[-1].turn - block.turn, tokens * risk_per_token))
    return Proposal(savings, build, latest=thinking[0].index, least_tokens=options.drop_thinking_min_tokens)


STEP = Step(DROP_THINKING, ThinkingOptions, run)
