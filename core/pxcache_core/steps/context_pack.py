"""Adds a summary of the user's workspace to the system prompt of a new conversation."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from pxcache_core.steps.options import Options
from pxcache_core.steps.step import Context, HeadDraft, Step
from pxcache_core.store.records import CONTEXT_PACK


@dataclass(frozen=True)
class PackOptions(Options):
    context_pack: Callable[[], str] | None = None


def run(draft: HeadDraft, options: PackOptions, context: Context) -> HeadDraft:
    if not draft.opens or options.context_pack is None:
        return draft
    pack = options.context_pack()
    if not pack:
        return draft
    return structs.replace(draft, head=structs.replace(draft.head, pack=pack), steps=draft.steps | {CONTEXT_PACK})


STEP = Step(CONTEXT_PACK, PackOptions, run)
