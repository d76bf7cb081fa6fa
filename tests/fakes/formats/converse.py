"""Bedrock: Converse, which is translated to and from Messages as Bedrock does for Claude, and its event frames."""

import base64
import json
import re
import zlib
from itertools import pairwise
from urllib.parse import unquote

from pxcache_addon.demo import messages
from pxcache_addon.demo.prompt import require
from tests.fakes.formats.anthropic import Anthropic
from tests.fakes.formats.base import Format, halves

_FIELDS = {
    "messages",
    "system",
    "toolConfig",
    "inferenceConfig",
    "additionalModelRequestFields",
    "guardrailConfig",
    "additionalModelResponseFieldPaths",
    "outputConfig",
    "requestMetadata",
}


def frame(name, payload, kind="event"):
    """One frame of an AWS event stream."""
    fields = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + b"\7" + len(value).to_bytes(2) + value.encode()
        for key, value in fields.items()
    )
    data = json.dumps(payload).encode()
    prelude = (len(headers) + len(data) + 16).to_bytes(4) + len(headers).to_bytes(4)
    whole = prelude + zlib.crc32(prelude).to_bytes(4) + headers + data
    return whole + zlib.crc32(whole).to_bytes(4)


def chunk(event):
    """The frame in which InvokeModel wraps one of the model's own events."""
    return frame("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


class _Bedrock(Format):
    count_paths = Format.count_paths
    stream_type = "application/vnd.amazon.eventstream"

    @property
    def streams(self):
        return self.path.endswith("-stream")

    @property
    def model(self):
        return re.sub(r"^.*anthropic\.", "", unquote(self.path.split("/")[-2]))

    def error(self, status, message):
        return {"message": message}


class Invoke(_Bedrock, Anthropic):
    paths = r"^/model/[^/]+/invoke(-with-response-stream)?"

    def read(self):
        require(self.body["anthropic_version"] and not {"model", "stream"} & set(self.body), "Malformed input request")
        return messages.read({"model": self.model, **self.body}, first_party=False)

    def frames(self, events):
        return (chunk(event) for event in events if event["type"] != "ping")


class Converse(_Bedrock):
    name = "converse"
    paths = r"^/model/[^/]+/converse(-stream)?"
    count_paths = r"^/model/[^/]+/count-tokens"

    def count(self, tokens):
        return {"inputTokens": tokens}

    def read(self):
        if self.counts:
            [(api, held)] = self.body["input"].items()
            kind, body = (Converse, held) if api == "converse" else (Invoke, json.loads(base64.b64decode(held["body"])))
            return kind(self.path.replace("count-tokens", api), body, self.state).read()
        require(set(self.body) <= _FIELDS, f"Extraneous keys: {set(self.body) - _FIELDS}")
        require(self.body.get("inferenceConfig", {}).get("maxTokens", 1) >= 1, "maxTokens must be at least 1")
        roles = [message["role"] for message in self.body["messages"]]
        require(all(one != other for one, other in pairwise(roles)), "A conversation must alternate between roles")
        native = {
            "model": self.model,
            "tools": _native(self.body.get("toolConfig", {}).get("tools", [])),
            "tool_choice": self.body.get("toolConfig", {}).get("toolChoice"),
            "system": _native(self.body.get("system", [])),
            "messages": [{"role": m["role"], "content": _native(m["content"])} for m in self.body["messages"]],
        }
        return messages.read(native | self.body.get("additionalModelRequestFields", {}), first_party=False)

    def write(self, number, prompt, reply, usage):
        native = messages.write(number, prompt, reply, usage)
        written = [(ttl, usage.written_by_lifetime.get(seconds)) for ttl, seconds in messages.LIFETIMES.items()]
        return {
            "output": {"message": {"role": "assistant", "content": [_converse(part) for part in native["content"]]}},
            "stopReason": native["stop_reason"].replace("refusal", "content_filtered"),
            "usage": {
                "inputTokens": usage.fresh,
                "outputTokens": reply.tokens,
                "totalTokens": usage.total + reply.tokens,
                "cacheReadInputTokens": usage.read,
                "cacheWriteInputTokens": usage.written,
                "cacheDetails": [{"ttl": ttl, "inputTokens": tokens} for ttl, tokens in written if tokens],
            },
            "metrics": {"latencyMs": 1},
        }

    def signature(self, whole):
        reasoning = whole["output"]["message"]["content"][0].get("reasoningContent")
        return reasoning and reasoning["reasoningText"]["signature"]

    def events(self, whole):
        yield {"messageStart": {"role": "assistant"}}
        for index, part in enumerate(whole["output"]["message"]["content"]):
            place = {"contentBlockIndex": index}
            if call := part.get("toolUse"):
                start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
                yield {"contentBlockStart": place | {"start": start}}
            yield from ({"contentBlockDelta": place | {"delta": delta}} for delta in _deltas(part))
            yield {"contentBlockStop": place}
        yield {"messageStop": {"stopReason": whole["stopReason"]}}
        yield {"metadata": {"usage": whole["usage"], "metrics": whole["metrics"]}}

    def error_event(self, message):
        return {"modelStreamErrorException": {"message": message}}

    def frames(self, events):
        for event in events:
            [(name, payload)] = event.items()
            yield frame(name, payload, "exception" if name.endswith("Exception") else "event")


def _native(elements):
    """A list of Converse's as one of Anthropic's. Each element has exactly one key."""
    parts = []
    for element in elements:
        [(kind, value)] = element.items()
        if kind == "cachePoint":
            require(parts and "cache_control" not in parts[-1], "There is nothing available to cache")
            is_document = parts[-1].get("type") == "document"
            require(
                not is_document or parts[-1]["source"]["format"] == "pdf", "A cachePoint cannot follow this document"
            )
            require(value["type"] == "default" and set(value) <= {"type", "ttl"}, f"Invalid cachePoint {value}")
            parts[-1]["cache_control"] = value | {"type": "ephemeral"}
        else:
            parts.append(_native_part(kind, value))
    return parts


def _native_part(kind, value):
    match kind:
        case "text" | "json":
            return {"type": "text", "text": value if kind == "text" else json.dumps(value)}
        case "toolSpec":
            described = {"description": value["description"]} if "description" in value else {}
            return {"name": value["name"], **described, "input_schema": value["inputSchema"]["json"]}
        case "image":
            source = {"type": "base64", "media_type": f"image/{value['format']}", "data": value["source"]["bytes"]}
            return {"type": "image", "source": source}
        case "toolUse":
            kind = value.get("type", "tool_use")
            return {"type": kind, "id": value["toolUseId"], "name": value["name"], "input": value["input"]}
        case "toolResult":
            failed = {"is_error": True} if value.get("status") == "error" else {}
            content = [part for part in _native(value["content"]) if part.get("text") != ""]
            return {"type": "tool_result", "tool_use_id": value["toolUseId"], "content": content, **failed}
        case "reasoningContent":
            reasoning = value["reasoningText"]
            return {"type": "thinking", "thinking": reasoning["text"], "signature": reasoning["signature"]}
    require(kind in ("document", "guardContent"), f"Unknown content {kind}")
    return {"type": kind, "source": value}


def _converse(part):
    match part["type"]:
        case "thinking":
            return {"reasoningContent": {"reasoningText": {"text": part["thinking"], "signature": part["signature"]}}}
        case "tool_use":
            return {"toolUse": {"toolUseId": part["id"], "name": part["name"], "input": part["input"]}}
    return {"text": part["text"]}


def _deltas(part):
    if call := part.get("toolUse"):
        return [{"toolUse": {"input": piece}} for piece in halves(json.dumps(call["input"]))]
    if reasoning := part.get("reasoningContent", {}).get("reasoningText"):
        pieces = [*({"text": piece} for piece in halves(reasoning["text"])), {"signature": reasoning["signature"]}]
        return [{"reasoningContent": piece} for piece in pieces]
    return [{"text": piece} for piece in halves(part["text"])]
