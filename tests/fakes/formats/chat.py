"""OpenAI Chat Completions, with DeepSeek's usage fields for DeepSeek's models."""

import json

from pxcache_addon.demo.prompt import Block, require
from tests.fakes.formats.base import call_block, check_pairing, halves, result_block
from tests.fakes.formats.openai import CREATED, OpenAIFormat, content_blocks

_FINISH_REASONS = {"done": "stop", "length": "length", "refusal": "content_filter"}


class Chat(OpenAIFormat):
    name = "chat"
    paths = r"/chat/completions"

    def read(self):
        require(self.body["messages"], "messages: at least one message is required")
        prompt = self.prompt(self.tools() + [pair for message in self.body["messages"] for pair in _blocks(message)])
        check_pairing(prompt.blocks, adjacent=True)
        return prompt

    def write(self, number, prompt, reply, usage):
        message = {"role": "assistant", "content": reply.text or None}
        if reply.thinking is not None:
            message["reasoning_content"] = reply.thinking
        if reply.calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": json.dumps(c.arguments)}}
                for c in reply.calls
            ]
        finish = "tool_calls" if reply.calls and reply.stop == "done" else _FINISH_REASONS[reply.stop]
        if prompt.model.startswith("deepseek"):
            cached = {"prompt_cache_hit_tokens": usage.read, "prompt_cache_miss_tokens": usage.fresh}
        else:
            cached = {"prompt_tokens_details": {"cached_tokens": usage.read, "cache_write_tokens": usage.written}}
        return {
            "id": f"chatcmpl-{number:06}",
            "object": "chat.completion",
            "created": CREATED,
            "model": prompt.model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": usage.total,
                "completion_tokens": reply.tokens,
                "total_tokens": usage.total + reply.tokens,
                **cached,
            },
        }

    def events(self, whole):
        chunk = whole | {"object": "chat.completion.chunk", "usage": None}
        [choice] = whole["choices"]
        for delta in _deltas(choice["message"]):
            yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield chunk | {"choices": [], "usage": whole["usage"]}
        yield "[DONE]"


def _blocks(message):
    role = "system" if message["role"] == "developer" else message["role"]
    content = content_blocks(role, message.get("content"))
    require(
        role == "user" or not any(block.pictures for block, _ in content), "Images are only allowed for role 'user'"
    )
    if role == "tool":
        result = result_block(message["tool_call_id"], [block for block, _ in content])
        return [(result, any(marked for _, marked in content))]
    thinking = [Block(role, "thinking", message["reasoning_content"])] if message.get("reasoning_content") else []
    calls = [
        call_block(call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or []
    ]
    return [(block, False) for block in thinking] + content + [(block, False) for block in calls]


def _deltas(message):
    yield {"role": "assistant", "content": ""}
    for field in ("reasoning_content", "content"):
        yield from ({field: piece} for piece in halves(message.get(field) or ""))
    for index, call in enumerate(message.get("tool_calls", [])):
        yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
        for piece in halves(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
