"""Anthropic Messages: the simulator's, with streams, threads, token counts, and the routes of Vertex and DeepSeek.

The state maps the id of each reply in a thread to the whole request up to and including that reply.
"""

import json
import re
from dataclasses import replace

from pxcache_addon.demo import messages
from pxcache_addon.demo.prompt import Refusal, require
from tests.fakes.formats.base import Format, halves
from tests.fakes.formats.openai import DEEPSEEK_MINIMUM
from tests.fakes.script import Verbatim


class ThreadNotFound(Refusal):
    """The provider answers 404, on which a client sends its whole conversation in a new thread."""


class Anthropic(Format):
    name = "anthropic"
    paths = r"/v1/messages|:rawPredict|:streamRawPredict"
    count_paths = r"/v1/messages/count_tokens|/count-tokens:rawPredict"

    @property
    def warms_up(self):
        return self.body.get("max_tokens") == 0

    def read(self):
        require(self.counts != ("max_tokens" in self.body), "max_tokens: required for a message, refused for a count")
        if vertex := re.search(r"/publishers/anthropic/models/([^:]+):", self.path):
            return messages.read({"model": vertex[1], **self.body}, first_party=False)
        if self.path.startswith("/anthropic/"):  # DeepSeek caches by itself, whatever the markers say
            return replace(messages.read(self.body, first_party=False), markers=None, minimum=DEEPSEEK_MINIMUM)
        return messages.read(self._whole_request())

    def _whole_request(self):
        """The request with all that its thread holds. A thread keeps the tools and system prompt that it began with."""
        previous = self.body.get("thread", {}).get("previous_message_id")
        if previous is None:
            return self.body
        if previous not in self.state:
            raise ThreadNotFound("thread_not_found")
        held = self.state[previous]
        for name in ("system", "tools"):
            is_same = _without_billing(self.body.get(name)) in (None, _without_billing(held.get(name)))
            require(is_same, "thread_fingerprint_mismatch")
        return held | self.body | {"messages": held["messages"] + self.body["messages"]}

    def write(self, number, prompt, reply, usage):
        whole = messages.write(number, prompt, reply, usage)
        parts = reply.parts if isinstance(reply, Verbatim) else ()
        self._spellings = {part["id"]: part["partial_json"] for part in parts if "partial_json" in part}
        whole["content"] += [_without(part, "partial_json") for part in parts]
        if "thread" in self.body:
            request = self._whole_request()
            said = [*map(_unmarked, request["messages"]), {"role": "assistant", "content": whole["content"]}]
            self.state.pop(self.body["thread"].get("previous_message_id"), None)  # an id is continued only once
            self.state[whole["id"]] = request | {"messages": said}
        return whole

    def signature(self, whole):
        return next((block["signature"] for block in whole["content"] if block["type"] == "thinking"), None)

    def events(self, whole):
        opening = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
        yield {"type": "message_start", "message": whole | opening}
        yield {"type": "ping"}
        for index, block in enumerate(whole["content"]):
            emptied, deltas = _streamed(block, self._spellings.get(block.get("id")))
            yield {"type": "content_block_start", "index": index, "content_block": block | emptied}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": whole["stop_reason"], "stop_sequence": None},
            "usage": {name: count for name, count in whole["usage"].items() if name != "cache_creation"},
        }
        yield {"type": "message_stop"}

    def error(self, status, message):
        body = messages.error(status, message)
        if message == "thread_not_found":
            body["error"]["details"] = {"error_code": message}
        return body

    def error_event(self, message):
        return messages.error(529, message)


def _without_billing(head):
    """Claude Code's billing line differs in every request, and is no part of the prompt."""
    if not isinstance(head, list):
        return head
    return [part for part in head if not part.get("text", "").startswith("x-anthropic-billing-header:")]


def _without(part, name):
    return {key: value for key, value in part.items() if key != name}


def _unmarked(message):
    if isinstance(message["content"], str):
        return message
    return message | {"content": [_without(part, "cache_control") for part in message["content"]]}


def _streamed(block, spelling):
    """The fields that start empty, and the deltas that fill them."""
    match block["type"]:
        case "text":
            return {"text": ""}, [{"type": "text_delta", "text": piece} for piece in halves(block["text"])]
        case "thinking":
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in halves(block["thinking"])]
            signed = {"type": "signature_delta", "signature": block["signature"]}
            return {"thinking": "", "signature": ""}, [*deltas, signed]
        case "tool_use" | "server_tool_use" | "mcp_tool_use":
            pieces = halves(json.dumps(block["input"]) if spelling is None else spelling)
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    return {}, []
