"""Moves the system prompt's environment block into the conversation, so that conversations share the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from pxcache_core.agents.environment import segments
from pxcache_core.agents.readings import instructions_in
from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, HeadDraft, Step
from pxcache_core.store.records import MOVE_ENVIRONMENT, HeadPart


@dataclass(frozen=True)
class MoveOptions(Options):
    heading = "The cache"

    move_environment: bool = described(False, "Move the system prompt's environment block into the conversation.")


def run(draft: HeadDraft, options: MoveOptions, context: Context) -> HeadDraft:
    texts, note = without_environment(draft.head.system.seen)
    if not (note and draft.may_change):
        return draft
    head = structs.replace(draft.head, system=HeadPart(draft.head.system.seen, texts))
    return structs.replace(draft, head=head, note=note, steps=draft.steps | {MOVE_ENVIRONMENT})


def without_environment(system: Sequence[str]) -> tuple[tuple[str, ...], str]:
    """Return the system prompt with its environment blocks taken out, and the note that carries them instead.

    A line of a block that may be an instruction stays in the system prompt as well.
    """
    texts = []
    moved = []
    for text in system:
        lines = []
        for part in segments(text):
            if part.is_block:
                moved.append(part.text)
                lines += [f"{SIGNATURE}: given after the user's message]", *instructions_in(part.text)]
            else:
                lines.append(part.text)
        texts.append("\n".join(lines))
    if not moved:
        return tuple(texts), ""
    return tuple(texts), "\n".join([f"{SIGNATURE}: not from the user. Details of this session:]", *moved])


STEP = Step(MOVE_ENVIRONMENT, MoveOptions, run)
