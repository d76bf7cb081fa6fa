"""Request bodies and reply streams in the shapes that real clients and providers use. They also seed the fuzzers."""

from typing import Any

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
MARK = {"cache_control": {"type": "ephemeral"}}
CODEX_OUTPUT = '{"chunk_id":"a1b2","wall_time_seconds":0.1,"exit_code":0,"output":"' + "x = 1\\n" * 20 + '"}'

CLAUDE_CODE: dict[str, Any] = {
    "model": "claude-fable-5",
    "future_field": {"kept": True},
    "tools": [
        {"name": "Agent", "input_schema": {"type": "object"}},
        {"name": "Later", "input_schema": {"type": "object"}, "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ],
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"},
        {"type": "text", "text": "Be careful.", "cache_control": {"type": "ephemeral", "ttl": "1h"}},
    ],
    "messages": [
        {"role": "user", "content": "Fix it"},
        {"role": "system", "content": "Tokens left: 9", "output_config": {"effort": "high"}},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "c2ln"},
                {"type": "hologram", "angle": 3},
                {"type": "tool_use", "id": "a", "name": "Agent", "input": {"prompt": "Look"}},
                {"type": "tool_use", "id": "b", "name": "ToolSearch", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "tool_reference", "tool_name": "L"}]},
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": [
                        {"type": "text", "text": "one", "future_field": 1},
                        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}},
                        {"type": "text", "text": "two"},
                    ],
                },
            ],
        },
        {"role": "system", "clear_at": "next_user_message"},
    ],
}

CHAT: dict[str, Any] = {
    "model": "anthropic/claude-sonnet-4.6",
    "provider": {"order": ["anthropic"]},
    "tools": [{"type": "function", "function": {"name": "read", "parameters": {}}}],
    "messages": [
        {"role": "system", "content": "Be careful.", **MARK},
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}", "detail": "low"}},
                {"type": "input_audio", "input_audio": {"data": "AAAA"}},
            ],
        },
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "",
            "tool_calls": [{"id": "a", "type": "function", "function": {"name": "read", "arguments": '{"n": 1}'}}],
        },
        {
            "role": "tool",
            "tool_call_id": "a",
            "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}],
        },
        {"role": "user", "content": "Go on", "name": "ada"},
    ],
}

CODEX: dict[str, Any] = {
    "type": "response.create",
    "model": "gpt-6.3-astra",
    "client_metadata": {"turn": "7"},
    "input": [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [{"type": "namespace", "name": "functions", "tools": [{"name": "exec"}, {"name": "wait"}]}],
        },
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be careful."}]},
        {"type": "message", "role": "user", "id": "m1", "content": [{"type": "input_text", "text": "Fix it"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "c2VhbGVk"},
        {"type": "custom_tool_call", "call_id": "a", "name": "exec", "input": 'tools.exec_command({cmd: "cat a.py"})'},
        {
            "type": "custom_tool_call_output",
            "call_id": "a",
            "output": [{"type": "input_text", "text": "Wall time 0.1"}, {"type": "input_text", "text": CODEX_OUTPUT}],
        },
        {"type": "agent_message", "author": "explorer"},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "late"}]},
    ],
}

GEMINI: dict[str, Any] = {
    "systemInstruction": {"role": "user", "parts": [{"text": "Be careful."}]},
    "tools": [{"functionDeclarations": [{"name": "read_file"}, {"name": "glob"}]}, {"googleSearch": {}}],
    "contents": [
        {"role": "user", "parts": [{"text": "Fix it"}, {"inlineData": {"mimeType": "image/png", "data": PIXEL}}]},
        {
            "role": "model",
            "parts": [
                {"text": "Hm", "thought": True},
                {"functionCall": {"name": "read_file", "args": {"n": 1}}, "thoughtSignature": "c2ln"},
                {"functionCall": {"name": "read_file", "args": {"n": 2}}},
                {"executableCode": {"code": "1"}},
            ],
        },
        {
            "role": "user",
            "parts": [
                {"functionResponse": {"name": "read_file", "response": {"output": "one"}}},
                {"functionResponse": {"name": "read_file", "response": {"error": "two"}}},
            ],
        },
    ],
}

_POINT = {"cachePoint": {"type": "default"}}
CONVERSE: dict[str, Any] = {
    "toolConfig": {
        "tools": [
            {"toolSpec": {"name": "Read", "inputSchema": {"json": {"type": "object"}}}},
            {"cachePoint": {"type": "default", "ttl": "1h"}},
            {"systemTool": {"name": "nova_grounding"}},
        ],
        "toolChoice": {"auto": {}},
    },
    "system": [{"text": "Be careful."}, _POINT],
    "inferenceConfig": {"temperature": 1},
    "additionalModelRequestFields": {"thinking": {"type": "enabled", "budget_tokens": 1024}},
    "messages": [
        {"role": "user", "content": [{"document": {"name": "d", "source": {"text": "Hi"}}}, {"text": "Fix it"}]},
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "c2ln"}}},
                {"toolUse": {"toolUseId": "a", "name": "Read", "input": {"file_path": "a.py"}}},
                {"toolUse": {"toolUseId": "b", "name": "Bash", "input": {}}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "toolResult": {
                        "toolUseId": "a",
                        "content": [{"json": {"n": 1}}, {"image": {"format": "png", "source": {"bytes": PIXEL}}}],
                    }
                },
                {"toolResult": {"toolUseId": "b", "content": [{"text": "No"}], "status": "error"}},
            ],
        },
        {"role": "user", "content": [_POINT, {"text": "Go on"}]},
    ],
}

# name -> path and body
REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "claude code": ("/v1/messages?beta=true", CLAUDE_CODE),
    "vertex": (
        "/v1/projects/p/locations/us/publishers/anthropic/models/claude-opus-4-5@20251101:streamRawPredict",
        {"anthropic_version": "vertex-2023-10-16", "system": "Hi", "messages": [{"role": "user", "content": ""}]},
    ),
    "chat": ("/api/v1/chat/completions", CHAT),
    "codex": ("/backend-api/codex/responses", CODEX),
    "string input": ("/v1/responses", {"instructions": "Hi", "input": "Go on", "previous_response_id": "resp_1"}),
    "no input": ("/v1/responses", {"instructions": "Hi", "generate": False}),
    "gemini": ("/v1beta/models/gemini-3.6-flash:streamGenerateContent?alt=sse", GEMINI),
    "converse": ("/model/us.anthropic.claude-fable-5/converse-stream", CONVERSE),
    "code assist": ("/v1internal:generateContent", {"model": "gemini-4-neon", "project": "p", "request": GEMINI}),
    "gemini shorthand": (
        "/v1beta/models/gemini-3.6-flash:generateContent",
        {"system_instruction": {"parts": {"text": "Hi"}}, "contents": {"parts": {"text": "Go on"}}},
    ),
}

_CLAUDE_USAGE = {
    "input_tokens": 10,
    "cache_read_input_tokens": 900,
    "cache_creation_input_tokens": 90,
    "cache_creation": {"ephemeral_5m_input_tokens": 30, "ephemeral_1h_input_tokens": 60},
    "output_tokens": 1,
}
_CACHED = {"cached_tokens": 900, "cache_write_tokens": 90}
_CALL = {"type": "function_call", "call_id": "a", "name": "read", "arguments": '{"n": 1}'}

# format -> the events of a reply that says "héllo 🙂", for 1,000 input tokens, 900 of them read, and 7 of output
STREAMS: dict[str, list[dict[str, Any]]] = {
    "anthropic": [
        {"type": "message_start", "message": {"id": "r1", "model": "m", "content": [], "usage": _CLAUDE_USAGE}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "héllo 🙂"}},
        {"type": "content_block_stop"},
        {"type": "content_block_start", "content_block": {"type": "tool_use", "id": "a", "name": "read", "input": {}}},
        {"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": '{"n"'}},
        {"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": ": 1}"}},
        {"type": "content_block_stop"},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": {"input_tokens": None, "cache_read_input_tokens": 900, "output_tokens": 7},
        },
    ],
    "chat": [
        {"id": "r1", "model": "m", "choices": [{"delta": {"content": "héllo 🙂"}}], "usage": None},
        {
            "choices": [{"delta": {"tool_calls": [{"id": "a"}]}, "finish_reason": "tool_calls"}],
            "usage": {"prompt_tokens": 1000, "prompt_tokens_details": _CACHED, "completion_tokens": 7},
        },
        {"choices": [], "usage": {}},
    ],
    "responses": [
        {"type": "response.created", "response": {"id": "r1", "model": "m", "status": "in_progress", "usage": None}},
        {
            "type": "response.output_item.done",
            "item": {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "héllo 🙂"}]},
        },
        {"type": "response.output_item.done", "item": _CALL},
        {
            "type": "response.completed",
            "response": {
                "status": "completed",
                "output": [_CALL],
                "usage": {"input_tokens": 1000, "input_tokens_details": _CACHED, "output_tokens": 7},
            },
        },
    ],
    "converse": [
        {"messageStart": {"role": "assistant"}},
        {"contentBlockDelta": {"delta": {"reasoningContent": {"text": "Hm"}}}},
        {"contentBlockDelta": {"delta": {"reasoningContent": {"signature": "c2ln"}}}},
        {"contentBlockDelta": {"delta": {"text": "héllo 🙂"}}},
        {"contentBlockStart": {"start": {"toolUse": {"toolUseId": "a", "name": "read"}}}},
        {"contentBlockDelta": {"delta": {"toolUse": {"input": "{}"}}}},
        {"messageStop": {"stopReason": "tool_use"}},
        {
            "metadata": {
                "usage": {
                    "inputTokens": 10,
                    "outputTokens": 7,
                    "cacheReadInputTokens": 900,
                    "cacheWriteInputTokens": 90,
                    "cacheDetails": [{"ttl": "5m", "inputTokens": 30}, {"ttl": "1h", "inputTokens": 60}],
                }
            }
        },
    ],
    "gemini": [
        {
            "responseId": "r1",
            "modelVersion": "m",
            "candidates": [{"content": {"parts": [{"text": "Hm", "thought": True}, {"text": "héllo 🙂"}]}}],
            "usageMetadata": {"promptTokenCount": 1000},
        },
        {
            "candidates": [{"content": {"parts": [{"functionCall": {"id": "a"}}]}, "finishReason": "STOP"}],
            "usageMetadata": {
                "promptTokenCount": 1000,
                "cachedContentTokenCount": 900,
                "candidatesTokenCount": 4,
                "thoughtsTokenCount": 3,
            },
        },
    ],
}
