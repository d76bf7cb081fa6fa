"""Asks the provider to clear old results itself, which leaves bound thinking valid."""

from dataclasses import dataclass

from msgspec import structs

from pxcache_core.formats import ANTHROPIC
from pxcache_core.prompt.jsonio import Json
from pxcache_core.steps.drop_thinking import ThinkingOptions
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.review import EpochOptions
from pxcache_core.steps.step import Context, Outgoing, Step
from pxcache_core.store.records import Forms

_BETA = "context-management-2025-06-27"


@dataclass(frozen=True)
class EditingOptions(Options):
    heading = "Old turns"

    context_editing: bool = described(False, "On models that bind thinking, have the provider clear old results.")


def applies(forms: Forms, context: Context) -> bool:
    """Return whether the request gets the edit. None with pointers does, since their targets might be cleared."""
    model, capabilities = context.model, context.capabilities
    offered = model.binds_thinking and model.host.context_editing and capabilities.wire is ANTHROPIC
    wanted = context.settings[EditingOptions].context_editing and not (
        context.prompt.trimmed or capabilities.has_history
    )
    return offered and wanted and not any(form.pointers for form in forms.blocks.values())


def run(outgoing: Outgoing, options: EditingOptions, context: Context) -> Outgoing:
    if not applies(outgoing.forms, context):
        return outgoing
    masking = context.settings[EpochOptions]
    edit: Json = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": masking.mask_window}}
    trigger = min(context.settings[ThinkingOptions].drop_thinking_min_tokens, context.model.window // 2)
    sizes = {"trigger": max(trigger, 1), "clear_at_least": max(context.pricing.least_removal(trigger), 1)}
    edit |= {name: {"type": "input_tokens", "value": tokens} for name, tokens in sizes.items()}
    edit |= {"exclude_tools": list(masking.mask_never)} if masking.mask_never else {}
    management = context.prompt.body.get("context_management") or {}
    management = management | {"edits": [*management.get("edits", []), edit]}
    return structs.replace(outgoing, fields=outgoing.fields | {"context_management": management}, beta=_BETA)


STEP = Step("context_editing", EditingOptions, run)
