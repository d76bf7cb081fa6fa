"""Bedrock's Converse and ConverseStream.

A cache marker is a list element of its own here, `cachePoint`. It is read as the marker of the block before it, and
any block's marker is written as such an element.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import structs

from pxcache_core.formats.anthropic import Anthropic
from pxcache_core.formats.fields import dig, error_name, listed, objects, settings_of, string, without, word
from pxcache_core.formats.parts import (
    fill_result,
    marker_of,
    opaque,
    text_block,
    tool_blocks,
    unmarked,
    with_marker,
)
from pxcache_core.formats.wire import Messages, Wire
from pxcache_core.prompt.blocks import Block, Call, Image, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, as_text, parse, spelled
from pxcache_core.prompt.usage import Reply, Usage, count, tiers_of

NATIVE_FIELDS = "additionalModelRequestFields"  # passed on to the model, in its vendor's own format

_SETTINGS = (
    "toolConfig.toolChoice",
    "outputConfig.effort",
    "promptVariables",
    f"{NATIVE_FIELDS}.tools",
    f"{NATIVE_FIELDS}.system",
    f"{NATIVE_FIELDS}.reasoning_config",
    f"{NATIVE_FIELDS}.reasoningConfig",
)
_HEAD_KINDS = {"tool": Kind.TOOL, "system": Kind.SYSTEM}
_REFUSALS = ("guardrail_intervened", "content_filtered")


class Converse(Wire):
    name = "converse"
    takes_markers = True
    results_in_user_messages = True

    def read(self, body: Json) -> Prompt:
        blocks = _read_list(dig(body, "toolConfig", "tools") or [], "tool", None, _read_tool)
        blocks += _read_list(body.get("system") or [], "system", None, _read_part)
        for block in blocks:
            block.static = True
        for index, message in enumerate(listed(body["messages"])):
            role = string(message["role"])
            blocks += _read_list(message.get("content") or [], role, index, _read_part) or [
                opaque(message, role, index)
            ]
        native = Anthropic().read(without(body.get(NATIVE_FIELDS) or {}, "tools", "system") | {"messages": []})
        native_settings = {f"{NATIVE_FIELDS}.{name}": value for name, value in native.settings.items()}
        return Prompt(
            body,
            blocks,
            model=word(body.get("modelId")),  # only where the body is the arguments of an SDK's call
            settings=native_settings | settings_of(body, *_SETTINGS),
            structured=native.structured or bool(dig(body, "outputConfig", "textFormat")),
            pinned=native.pinned,
            trimmed=native.trimmed,
            shrinks_images="guardrailConfig" in body,  # a guardrail's text filters cannot read pages either
        )

    def write(self, prompt: Prompt, blocks: list[Block], messages: Messages | None = None) -> Json:
        messages = messages or self.write_messages(prompt, blocks, Messages())
        return super().write(prompt, blocks, messages._replace(written=_alternating(messages)))

    def text_part(self, text: str) -> Json:
        return {"text": text}

    def image_part(self, image: Image) -> Json:
        return {"image": {"format": image.media_type.removeprefix("image/"), "source": {"bytes": image.data}}}

    def _part(self, block: Block) -> Json:
        return with_marker(super()._part(block), block.marker)

    def _parts(self, blocks: list[Block]) -> list[Json]:
        return list(_with_cache_points(map(self._part, blocks)))

    def _tool_part(self, block: Block) -> Json:
        part: Json = block.node
        if not block.new_content:
            return part
        if block.kind is Kind.CALL:
            return {"toolUse": part["toolUse"] | {"input": parse(block.text.encode()).value}}
        originals = [{"text": ""} if "json" in inner else inner for inner in part["toolResult"]["content"]]
        return {"toolResult": part["toolResult"] | {"content": self._result_content(block, originals)}}

    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        body["system"] = self._parts(blocks)

    def _write_tools(self, body: Json, tools: list[Json]) -> None:
        body["toolConfig"] = body["toolConfig"] | {"tools": list(_with_cache_points(tools))}

    def shortest_reply(self, body: Json) -> Json:
        budgets = (count(dig(body, NATIVE_FIELDS, name, "budget_tokens")) for name in ("thinking", "reasoning_config"))
        limit = {"maxTokens": sum(filter(None, budgets)) + 1}
        return body | {"inferenceConfig": (body.get("inferenceConfig") or {}) | limit}

    def read_event(self, event: Json, reply: Reply) -> None:
        if error_name(event) or "message" in event:  # a plain error is only a `message`
            reply.error = error_name(event) or "error"
        reply.stop = word(event.get("messageStop", event).get("stopReason")) or reply.stop
        reply.refused = reply.stop in _REFUSALS
        streamed = [dig(event, "contentBlockStart", "start"), dig(event, "contentBlockDelta", "delta")]
        for part in objects(dig(event, "output", "message", "content") or streamed):
            _note_part(part, reply)
        metadata = event.get("metadata", event)
        if isinstance(metadata.get("usage"), dict):
            tiers = tiers_of(word(dig(metadata, "serviceTier", "type")))
            reply.usage = structs.replace(_usage(metadata["usage"]), tiers=tiers)


def _read_list(
    parts: Any, role: str, message: int | None, read: Callable[[Json, str, int | None], Block]
) -> list[Block]:
    """Return the blocks of a list. A cache point that follows no unmarked block there is a hidden block itself."""
    blocks: list[Block] = []
    for part in listed(parts):
        marker = marker_of(part) if len(part) == 1 else None
        if not marker:
            blocks.append(read(part, role, message))
        elif blocks and not blocks[-1].marker:
            blocks[-1].marker = marker
        else:
            kind = _HEAD_KINDS[role] if message is None else Kind.OPAQUE
            blocks.append(Block(kind, role, "{}", part, message, marker=marker, fixed=True, hidden=True))
    return blocks


def _read_tool(tool: Json, role: str, message: int | None) -> Block:
    return tool_blocks([tool], fixed="toolSpec" not in tool)[0]


def _read_part(part: Json, role: str, message: int | None) -> Block:
    match list(part):
        case ["text"]:
            return text_block(part, role, message)
        case ["toolUse"] if "type" not in part["toolUse"]:  # with a type, the provider runs the tool
            node = part["toolUse"]
            call = Call(string(node["name"]), as_text(node["input"]))
            return Block(Kind.CALL, role, call.source, part, message, call.name, string(node["toolUseId"]), call)
        case ["toolResult"] if role == "user":
            return _read_result(part, message)
        case ["reasoningContent"]:
            text = string(dig(part, "reasoningContent", "reasoningText", "text") or "")
            return Block(Kind.THINKING, role, text, part, message, ident=_signature(part), fixed=True)
        case ["image"]:
            source = part["image"]["source"]
            media_type = f"image/{spelled(part['image'].get('format'))}"
            image = Image(string(source.get("bytes") or as_text(source)), media_type)
            return Block(Kind.IMAGE, role, "", part, message, images=(image,))
        case ["toolUse" | "toolResult" as name]:
            block = opaque(part, role, message, name)
            block.server_call = spelled(dig(part, name, "toolUseId"))
            return block
        case ["document"]:
            block = opaque(part, role, message, "document")
            block.refuses_marker = dig(part, "document", "format") != "pdf"
            return block
        case names:
            return opaque(part, role, message, next(iter(names), ""))


def _read_result(part: Json, message: int | None) -> Block:
    node = part["toolResult"]
    result = Block(Kind.RESULT, "user", "", part, message, "toolResult", string(node["toolUseId"]))
    result.error = node.get("status") == "error"
    parts = []
    for inner in listed(node["content"]):
        if "json" in inner:
            inner = {"text": as_text(inner["json"])}
        parts.append(_read_part(inner, "user", message))
    return fill_result(result, parts)


def _signature(part: Json) -> str:
    """Return what seals a part's reasoning, in a request, a whole reply or a piece of a streamed one."""
    reasoning = part["reasoningContent"]
    signature = reasoning.get("reasoningText", reasoning).get("signature")
    return string(signature or reasoning.get("redactedContent") or "")


def _with_cache_points(parts: Iterable[Json]) -> Iterator[Json]:
    """Yield each part without its marker, and then that marker as a cache point."""
    for part in parts:
        marker = marker_of(part)
        content = unmarked(part)
        if content or not marker:
            yield content
        if marker:
            yield {"cachePoint": marker.value | {"type": "default"}}


def _alternating(messages: Messages) -> list[Json]:
    """Join messages of one role that pxcache has made neighbours, since Bedrock wants roles to alternate.

    That happens where it adds a message, and where it leaves one out, such as a reply of nothing but reasoning.
    """
    written: list[Json] = []
    previous: int | None = None
    for start, message in zip(messages.starts, messages.written, strict=True):
        index = messages.blocks[start].message
        were_neighbours = previous is not None and index == previous + 1
        if not were_neighbours and written and written[-1]["role"] == message["role"]:
            written[-1] = written[-1] | {"content": [*written[-1]["content"], *message["content"]]}
        else:
            written.append(message)
        previous = index
    return written


def _note_part(part: Json, reply: Reply) -> None:
    """Note the text, the call or the signature in a part of a reply, or in a piece of a streamed one."""
    call_id = word(dig(part, "toolUse", "toolUseId"))
    if isinstance(part.get("text"), str):
        reply.text.append(part["text"])
    elif call_id:
        reply.idents.append(call_id)
        reply.called.add(word(dig(part, "toolUse", "name")))
    elif "reasoningContent" in part and _signature(part):
        reply.idents.append(_signature(part))


def _usage(fields: Json) -> Usage:
    read = count(fields.get("cacheReadInputTokens"))
    written = count(fields.get("cacheWriteInputTokens"))
    total = count(fields.get("inputTokens"))  # Bedrock counts only the fresh tokens there
    if total is not None:
        total += (read or 0) + (written or 0)
    lifetimes = {word(write.get("ttl")): write.get("inputTokens") for write in objects(fields.get("cacheDetails"))}
    return Usage.of_total(total, read, written, lifetimes, fields.get("outputTokens"))
