"""Adds a summary of the user's workspace to the system prompt of a new conversation."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from pxcache_core.steps.options import Options
from pxcache_core.steps.step import Context, HeadDraft, Step


@dataclass(frozen=True)
class PackOptions(Options):
    context_pack: Callable[[], str] | None = None


def run(draft: HeadDraft, options: PackOptions, context: Context) -> HeadDraft:
    if draft.opens and options.context_pack and (pack := options.context_pack()):
        return structs.replace(draft, head=structs.replace(draft.head, pack=pack), steps=draft.steps | {STEP.name})
    return draft


STEP = Step("context_pack", PackOptions, run)
