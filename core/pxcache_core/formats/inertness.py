"""Tells whether the provider does nothing with a request but read it and answer.

pxcache sends a request of its own only if that is so. Everything here is a list of what is known to be harmless, so a
field, a tool or a block that a provider adds later counts as a possible action until it is listed.
"""

from collections.abc import Iterator
from typing import Any

from pxcache_core.formats import ANTHROPIC, CHAT, CONVERSE, GEMINI, RESPONSES
from pxcache_core.formats.converse import NATIVE_FIELDS
from pxcache_core.formats.fields import dig, objects, word
from pxcache_core.formats.shell_calls import is_hosted
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Block, Kind, Prompt, pending_server_calls
from pxcache_core.prompt.jsonio import Json, spelled


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON_FIELDS = _names("model stream temperature top_p top_k metadata service_tier tools tool_choice cache_control")
_OPENAI_FIELDS = _COMMON_FIELDS | _names("""
    stream_options store user safety_identifier moderation parallel_tool_calls top_logprobs reasoning prompt_cache_key
    prompt_cache_options prompt_cache_retention provider session_id usage
""")
_ANTHROPIC_FIELDS = _COMMON_FIELDS | _names("""
    messages system max_tokens stop_sequences thinking output_config output_format speed inference_geo diagnostics
    context_management safeguards fallbacks billing_policy server_timeout_minutes resumption anthropic_version
    anthropic_beta provider session_id
""")
_FIELDS = {
    ANTHROPIC: _ANTHROPIC_FIELDS,
    CHAT: _OPENAI_FIELDS
    | _names("""
        messages max_tokens max_completion_tokens n stop seed frequency_penalty presence_penalty repetition_penalty
        min_p logit_bias logprobs functions function_call response_format reasoning_effort verbosity thinking
        enable_thinking include_reasoning chat_template_kwargs tool_stream cache_prompt priority
    """),
    RESPONSES: _OPENAI_FIELDS
    | _names("""
        input instructions max_output_tokens max_tool_calls text include truncation image background
        background_options access_programs client_metadata
    """),
    GEMINI: _names("""
        model project user_prompt_id session_id labels request contents systemInstruction system_instruction tools
        toolConfig tool_config generationConfig generation_config safetySettings safety_settings serviceTier
        cacheControl
    """),
    CONVERSE: _names(f"""
        modelId messages system toolConfig inferenceConfig outputConfig performanceConfig serviceTier requestMetadata
        additionalModelResponseFieldPaths {NATIVE_FIELDS}
    """),
}
_CONVERSE_NATIVE_FIELDS = (_ANTHROPIC_FIELDS - {"tools"}) | {"reasoning_config", "reasoningConfig"}

# The types of tools. Anthropic ends a type with a date, which is left out here.
_CLIENT_TOOLS = _names("""
    function custom namespace local_shell apply_patch computer computer_use_preview bash text_editor memory wait
    computer_toolset browser_toolset tool_reference function_reference custom_reference toolSpec cachePoint
    functionDeclarations function_declarations
""")
# The provider runs these, but only when the model calls one, and it sets up nothing for them beforehand.
_LOOKUP_TOOLS = _names("""
    web_search web_search_preview web_fetch file_search tool_search tool_search_tool_regex tool_search_tool_bm25 clock
    advisor
""")
_TOOL_CHOICES = _CLIENT_TOOLS | _names("auto any none tool allowed_tools")

# The blocks that pxcache carries unread: attachments, notices, and records of lookups and of the client's own work.
_BLOCKS = _names("""
    document search_result file input_file input_audio audio video video_url refusal fileData file_data inlineData
    inline_data citationsContent searchResult guardContent cachePoint compaction fallback tool_reference tool_addition
    tool_removal toolRemoval configuration_update current_time_reminder reasoning_deadline agent_message
    local_shell_call local_shell_call_output shell_call shell_call_output apply_patch_call apply_patch_call_output
    computer_call computer_call_output tool_search_call tool_search_output web_search_call file_search_call clock_call
    clock_call_output server_tool_use web_search_tool_result web_fetch_tool_result tool_search_tool_result
    advisor_tool_result
""")
_ROLES = _names("system developer user assistant model function")
_UNFINISHED = ("in_progress", "searching", "incomplete")
_SEARCHING_MODELS = ("search", ":online", "sonar", "compound")


def possible_action(wire: Wire, prompt: Prompt, *, generates: bool) -> str | None:
    """Return what in a request might make the provider act, or None if the request is known to be inert.

    `generates` is false only if the provider is certain to produce no output, so that the model can call no tool.
    """
    field = next(_unlisted_fields(wire, prompt.body), None)
    if field is not None:
        return f"the field {_shown(field)}"
    if any(mark in prompt.model for mark in _SEARCHING_MODELS):
        return "a model that searches by itself"
    return possible_action_in_prompt(wire, prompt, generates=generates)


def possible_action_in_prompt(wire: Wire, prompt: Prompt, *, generates: bool) -> str | None:
    """Return what among a request's tools and messages might make the provider act, or None if nothing might."""
    allowed = _CLIENT_TOOLS
    if not generates:
        allowed |= _LOOKUP_TOOLS
    for kind in _tool_types(wire, prompt):
        if kind not in allowed:
            return f"a tool of the type {_shown(kind)}"
    choice = dig(prompt.body, "tool_choice", "type")
    if choice is not None and spelled(choice) not in _TOOL_CHOICES:
        return f"a forced tool of the type {_shown(spelled(choice))}"
    carried = [block for block in prompt.blocks if block.kind is Kind.OPAQUE]
    for block in carried:
        if not _is_listed(block):
            return f"a block of the type {_shown(block.name)}"
    # The provider runs a call of its own that has no result yet when the request arrives.
    is_pending = pending_server_calls(carried) or any(map(_is_unfinished, carried))
    if is_pending or any(block.for_program for block in prompt.newest_turn):
        return "a call that the provider has yet to finish"
    return None


def _unlisted_fields(wire: Wire, body: Json) -> Iterator[str]:
    """Yield the name of each field that is set, and is not known to be harmless with its value."""
    holders: list[tuple[Any, frozenset[str]]] = [(body, _FIELDS[wire])]
    if wire is GEMINI:
        holders.append((body.get("request"), _FIELDS[wire]))
    if wire is CONVERSE:
        holders.append((body.get(NATIVE_FIELDS), _CONVERSE_NATIVE_FIELDS))
    for holder, known in holders:
        if isinstance(holder, dict):
            yield from (name for name, value in holder.items() if not _is_harmless(name, value, known))


def _is_harmless(name: str, value: Any, known: frozenset[str]) -> bool:
    if value is None or value == []:
        return True
    if name == "modalities":
        return bool(value == ["text"])
    if name not in known:
        return False
    if name == "context_management":  # clearing is free, whereas a compaction runs the model
        kinds = (spelled(edit.get("type")) for edit in objects(dig(value, "edits")))
        return isinstance(value, dict) and all(kind.startswith("clear_") for kind in kinds)
    if name == "resumption":
        return not dig(value, "token")
    if name in ("generationConfig", "generation_config"):
        return (dig(value, "responseModalities") or dig(value, "response_modalities")) in (None, ["TEXT"])
    return True


def _tool_types(wire: Wire, prompt: Prompt) -> Iterator[str]:
    """Yield the type of each tool, whether the request lists it or one of its messages adds it."""
    body = prompt.body
    if wire is GEMINI:
        groups = dig(body, "request", "tools") or body.get("tools")
        yield from (kind for group in objects(groups) or objects([groups]) for kind in group)
    elif wire is CONVERSE:
        yield from (kind for tool in objects(dig(body, "toolConfig", "tools")) for kind in tool)
    else:
        yield from _types_of(body.get("tools"))
        for message in objects(wire.messages(body)):
            tools = message.get("tools")
            for added in (tools, dig(tools, "add"), dig(tools, "replace")):
                yield from _types_of(added)
        additions = (block for block in prompt.blocks if block.kind is Kind.OPAQUE and block.name == "tool_addition")
        for block in additions:
            yield from _types_of([dig(block.node, "tool", "definition") or dig(block.node, "tool")])


def _types_of(tools: Any) -> Iterator[str]:
    """Yield the type of each of Anthropic's or OpenAI's tools. Some run on either side, as their settings say."""
    for tool in objects(tools):
        kind = spelled(tool.get("type") or "custom").rstrip("_0123456789")
        is_local_shell = kind == "shell" and not is_hosted(tool)
        is_own_search = kind == "tool_search" and tool.get("execution") == "client"
        if not (is_local_shell or is_own_search):
            yield kind
        yield from _types_of(tool.get("tools"))  # of a namespace


def _is_listed(block: Block) -> bool:
    """Return whether an unread block is harmless. One without a name is an empty message, or has a rare role."""
    if block.name:
        return block.name in _BLOCKS
    return block.hidden or (block.role in _ROLES and dig(block.node, "type") in (None, "message", "text"))


def _is_unfinished(block: Block) -> bool:
    """Return whether a block is a call in Responses whose status says that it is still running."""
    return block.name.endswith("_call") and dig(block.node, "status") in _UNFINISHED


def _shown(name: str) -> str:
    """Return a name for a message, unless it is prose, which may be prompt text."""
    return f"`{word(name) or '?'}`"
