"""Gemini's generateContent, bare or inside the Code Assist wrapper."""

import base64
import json
import re
from dataclasses import replace

from pxcache_addon.demo.prompt import Block, Picture, Prompt, canonical, require
from tests.fakes.formats.base import Format, call_block, halves, opaque_block, result_block

_FINISH_REASONS = {"done": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}
_STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}


class Gemini(Format):
    name = "gemini"
    paths = r":generateContent|:streamGenerateContent"
    count_paths = r":countTokens"

    @property
    def streams(self):
        return self.path.endswith(":streamGenerateContent")

    @property
    def stream_type(self):
        return "text/event-stream" if "alt=sse" in self.query else "application/json"

    @property
    def _is_wrapped(self):
        return "/v1internal:" in self.path

    def read(self):
        if self._is_wrapped:
            request = self.body["request"]
            model = (self.body.get("model") or request["model"]).removeprefix("models/")
        else:
            request = _field(self.body, "generateContentRequest") or self.body
            model = re.search(r"/models/([^/:]+):", self.path)[1]
        blocks = [opaque_block("tools", "tool", tool) for tool in _listed(request.get("tools"))]
        blocks += _content_blocks("system", _field(request, "systemInstruction") or {})
        require(request["contents"], "contents is not specified")
        calls = []
        for content in _listed(request["contents"]):
            turn = _content_blocks("assistant" if content.get("role") == "model" else "user", content)
            require(turn, "contents.parts must not be empty")
            results = sorted(block.call_id for block in turn if block.kind == "result")
            require(results == calls, "The function response parts must match the function call parts before them")
            calls = sorted(block.call_id for block in turn if block.kind == "call")
            blocks += turn
        require(not calls, "A function call turn must be followed by a function response turn")
        return Prompt(model, tuple(blocks), minimum=2048 if "gemini-2" in model else 4096)

    def write(self, number, prompt, reply, usage):
        parts = [] if reply.thinking is None else [{"text": reply.thinking, "thought": True}]
        parts += [{"text": reply.text}] if reply.text else []
        calls = [{"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}} for call in reply.calls]
        if calls:
            calls[0]["thoughtSignature"] = base64.b64encode(f"thought{number:05}".encode()).decode()
        candidate = {"content": {"role": "model", "parts": parts + calls}, "finishReason": _FINISH_REASONS[reply.stop]}
        answer_tokens = replace(reply, thinking=None).tokens
        counts = {
            "promptTokenCount": usage.total,
            "cachedContentTokenCount": usage.read,
            "candidatesTokenCount": answer_tokens,
            "thoughtsTokenCount": reply.tokens - answer_tokens,
            "totalTokenCount": usage.total + reply.tokens,
        }
        return self._wrap(
            {
                "candidates": [candidate],
                "usageMetadata": {name: count for name, count in counts.items() if count},  # protobuf omits zeros
                "modelVersion": prompt.model,
                "responseId": f"gen{number:06}",
            }
        )

    def _wrap(self, response):
        return {"response": response} if self._is_wrapped else response

    def signature(self, whole):
        parts = whole.get("response", whole)["candidates"][0]["content"]["parts"]
        return next((part["thoughtSignature"] for part in parts if "thoughtSignature" in part), None)

    def count(self, tokens):
        return {"totalTokens": tokens}

    def events(self, whole):
        response = whole.get("response", whole)
        [candidate] = response["candidates"]
        parts = candidate["content"]["parts"]
        early_usage = {"promptTokenCount": response["usageMetadata"]["promptTokenCount"]}
        for piece in (part | {"text": text} for part in parts for text in halves(part.get("text", ""))):
            candidates = [{"content": {"role": "model", "parts": [piece]}}]
            yield self._wrap(response | {"candidates": candidates, "usageMetadata": early_usage})
        last = {"role": "model", "parts": [part for part in parts if "text" not in part] or [{"text": ""}]}
        yield self._wrap(response | {"candidates": [candidate | {"content": last}]})

    def frames(self, events):
        if "alt=sse" in self.query:
            return [f"data: {json.dumps(event)}\r\n\r\n".encode() for event in events]
        frames = [(",\r\n" if index else "[") + json.dumps(event) for index, event in enumerate(events)]
        return [frame.encode() for frame in (*frames[:-1], frames[-1] + "]")]

    def error(self, status, message):
        return {"error": {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}}


def _field(value, name):
    """The API takes a name in camelCase or snake_case."""
    return value.get(name, value.get(re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)))


def _listed(value):
    return [value] if isinstance(value, dict) else value or []


def _content_blocks(role, content):
    blocks = [_part_block(role, part) for part in _listed(content.get("parts"))]
    require(role != "system" or all(block.kind == "text" for block in blocks), "systemInstruction must be text")
    return blocks


def _part_block(role, part):
    if "text" in part:
        return Block(role, "thinking" if part.get("thought") else "text", part["text"])
    if call := _field(part, "functionCall"):
        block = call_block(call.get("id") or call["name"], call["name"], canonical(call.get("args")))
        return replace(block, identity=canonical(part))
    if answer := _field(part, "functionResponse"):
        response = answer["response"]
        require(isinstance(response, dict), "function_response.response must be an object")
        values = list(response.values())
        text = values[0] if len(values) == 1 and isinstance(values[0], str) else canonical(response)
        pieces = [Block(role, "text", text, canonical(response)), *_content_blocks(role, answer)]
        return result_block(answer.get("id") or answer["name"], pieces)
    if (inline := _field(part, "inlineData")) and _field(inline, "mimeType").startswith("image/"):
        standard = inline["data"].replace("-", "+").replace("_", "/")
        return Block(role, "image", "", standard, pictures=(Picture.decode(_field(inline, "mimeType"), standard),))
    return opaque_block(role, "other", part)
