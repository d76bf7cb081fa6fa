"""Makes the fields that no reader knows count in a comparison, since a model may read them."""

from collections.abc import Iterator
from typing import Any

from pxcache_core.formats import ANTHROPIC, CHAT, CONVERSE, GEMINI, RESPONSES
from pxcache_core.formats.converse import NATIVE_FIELDS
from pxcache_core.formats.fields import without
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Kind, Prompt
from pxcache_core.prompt.jsonio import Json, as_text
from pxcache_core.prompt.layers import label

# Fields of any format that are no part of the prompt: sampling, limits, delivery and bookkeeping.
_OUTSIDE_THE_PROMPT = """
    temperature top_p top_k seed n stop stop_sequences frequency_penalty presence_penalty logit_bias logprobs
    top_logprobs prediction max_tokens max_completion_tokens max_output_tokens max_tool_calls parallel_tool_calls stream
    stream_options stream_id type generate background include store metadata client_metadata user safety_identifier
    session_id user_prompt_id project labels diagnostics service_tier anthropic_version anthropic_beta betas
    cache_control prompt_cache_options prompt_cache_retention safetySettings safety_settings inferenceConfig
    requestMetadata performanceConfig serviceTier guardrailConfig additionalModelResponseFieldPaths projectIdentifier
"""
_READ = {
    ANTHROPIC: "model messages system tools tool_choice thinking output_config speed thread context_management",
    CHAT: "model messages tools tool_choice prompt_cache_key reasoning_effort verbosity response_format",
    RESPONSES: """model input instructions tools tool_choice prompt_cache_key reasoning text previous_response_id
        conversation truncation context_management""",
    GEMINI: """model contents systemInstruction system_instruction tools toolConfig cachedContent generationConfig
        generation_config""",
    CONVERSE: "modelId messages system outputConfig promptVariables",
}
# The fields of a body that hold further fields, and which of those are read.
_NESTED: dict[Wire, dict[str, str]] = {
    ANTHROPIC: {"output_config": "effort", "thinking": "type budget_tokens display"},
    RESPONSES: {"reasoning": "effort summary"},
    GEMINI: {"request": _READ[GEMINI], "generateContentRequest": _READ[GEMINI]},
    CONVERSE: {
        "toolConfig": "tools toolChoice",
        "outputConfig": "effort",
        NATIVE_FIELDS: f"{_READ[ANTHROPIC]} reasoning_config reasoningConfig",
    },
}
_IN_MESSAGES = {
    ANTHROPIC: "role content cache_control",
    CHAT: "role content tool_calls tool_call_id reasoning_content reasoning cache_control copilot_cache_control",
    RESPONSES: "role content type id status internal_chat_message_metadata_passthrough",
    GEMINI: "role parts",
    CONVERSE: "role content",
}
_IN_ANY_PART = """type thoughtSignature thought_signature cache_control copilot_cache_control prompt_cache_breakpoint
    internal_chat_message_metadata_passthrough"""
_IN_TEXT = "text citations annotations logprobs"
_IN_IMAGE = "data media_type url file_id format bytes mimeType mime_type"
_AROUND_IMAGE = "source image image_url inlineData inline_data"
# In any format: the fields of a block that are read or are bookkeeping, and those that hold further such fields.
_IN_PARTS = {
    Kind.SYSTEM: (_IN_TEXT, ""),
    Kind.TEXT: (_IN_TEXT, ""),
    Kind.REPLY: (_IN_TEXT, ""),
    Kind.IMAGE: (_IN_IMAGE, _AROUND_IMAGE),
    Kind.THINKING: (
        "thinking signature data text thought redactedContent encrypted_content id status",
        "reasoningContent reasoningText summary",
    ),
    Kind.CALL: (
        "id call_id toolUseId name input arguments args caller status index",
        "toolUse function custom functionCall function_call",
    ),
    Kind.RESULT: (
        f"""id call_id tool_use_id tool_call_id toolUseId role name is_error status caller json response
            {_IN_TEXT} {_IN_IMAGE}""",
        f"toolResult functionResponse function_response content output parts {_AROUND_IMAGE}",
    ),
}


def count_unknown_fields(wire: Wire, prompt: Prompt) -> None:
    """Add a body's unknown fields to the prompt's settings, and those of a message or a part to its block's `extra`.

    Call this before the blocks are sealed, so that their digests cover those fields.
    """
    for name, value in _unknown_in_body(wire, prompt.body):
        prompt.settings[f"{name} (an unknown field)"] = as_text(value)
    messages = wire.messages(prompt.body)
    first_blocks = {block.message: block for block in reversed(prompt.blocks)}
    for index, block in first_blocks.items():
        if index is None or block.kind in (Kind.OPAQUE, Kind.TOOL):
            continue
        if wire is not RESPONSES or "role" in messages[index]:  # its other items are calls, outputs and the like
            block.extra += _unknown_text(messages[index], _IN_MESSAGES[wire])
    for block in prompt.blocks:
        # Chat's reasoning is a field of its message, and a command's streams share one item.
        if block.kind in _IN_PARTS and not (block.is_stream or (wire is CHAT and block.kind is Kind.THINKING)):
            read, holders = _IN_PARTS[block.kind]
            block.extra += _unknown_in_part(block.node, read, holders)


def _unknown_in_part(node: Any, read: str, holders: str) -> str:
    """Return as text the unknown fields of a part or a list of parts, and of all that their `holders` hold."""
    if isinstance(node, list):
        return "".join(_unknown_in_part(part, read, holders) for part in node)
    if not isinstance(node, dict):
        return ""
    held = [node.get(name) for name in holders.split()]
    return _unknown_text(node, f"{_IN_ANY_PART} {read} {holders}") + _unknown_in_part(held, read, holders)


def _unknown_in_body(wire: Wire, body: Json) -> Iterator[tuple[str, Any]]:
    nested = {name: read for name, read in _NESTED.get(wire, {}).items() if isinstance(body.get(name), dict)}
    read_outside = _READ[wire]
    if wire is GEMINI and nested:  # the prompt is then read from the wrapped body alone
        read_outside = "model"
    holders = [("", without(body, *nested), read_outside)]
    holders += [(f"{name}.", body[name], read) for name, read in nested.items()]
    for prefix, holder, read in holders:
        for name, value in without(holder, *read.split(), *_OUTSIDE_THE_PROMPT.split()).items():
            if value is not None:
                yield prefix + label(name), value


def _unknown_text(holder: Json, read: str) -> str:
    unknown = {name: value for name, value in without(holder, *read.split()).items() if value not in (None, "", [], {})}
    if not unknown:
        return ""
    return as_text(unknown)
