"""Gemini's generateContent, bare or inside the Code Assist and countTokens wrappers."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from pxcache_core.formats import base
from pxcache_core.formats.base import dig, opaque, word
from pxcache_core.prompt.blocks import Block, Call, Image, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, as_text, parse, spelled
from pxcache_core.prompt.usage import Pass, Reply, Usage, count, tiers_of

_WRAPPERS = ("request", "generateContentRequest")
_REFUSALS = frozenset({"SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "IMAGE_SAFETY", "RECITATION"})
_FULL_RESOLUTION = re.compile(r".*(?:HIGH|UNSPECIFIED)|[03]", re.IGNORECASE)  # by name, or by number as in protobuf
_SNAKE_CASE = {
    name: re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)
    for name in (
        *("systemInstruction", "generationConfig", "functionDeclarations", "mediaResolution"),
        *("functionCall", "functionResponse", "inlineData", "mimeType", "thoughtSignature"),
    )
}


class Gemini(base.Wire):
    name = "gemini"
    messages_key = "contents"
    parts_key = "parts"

    def read(self, body: Json) -> Prompt:
        inner = _unwrapped(body)
        blocks = list(_read_tools(inner))
        if system := _get(inner, "systemInstruction"):
            blocks += self._read_parts(system["parts"], "system", None)
        for block in blocks:
            block.static = True
        for index, content in enumerate(self.messages(body)):
            role, parts = "assistant" if content.get("role") == "model" else "user", content.get("parts")
            blocks += self._read_parts(parts, role, index) if parts else [opaque(content, role, index)]
        return Prompt(
            body,
            blocks,
            model=word(body.get("model") or inner.get("model")),
            settings=base.settings_of(inner, "toolConfig", "cachedContent", "generationConfig.mediaResolution"),
            structured=dig(_get(inner, "generationConfig"), "responseMimeType") == "application/json",
            pinned=bool(inner.get("continuationToken")),
            shrinks_images=_shrinks_images(_get(inner, "generationConfig")),
        )

    def messages(self, body: Json) -> list[Any]:
        return _many(_unwrapped(body)["contents"])

    def _read_parts(self, parts: Any, role: str, message: int | None) -> Iterator[Block]:
        for part in _many(parts):
            if node := _get(part, "functionCall"):
                call = Call(base.string(node["name"]), as_text(node.get("args") or {}))
                signed = spelled(_get(part, "thoughtSignature") or "")
                yield Block(
                    Kind.CALL, role, call.source, part, message, call.name, _ident(node), call, signature=signed
                )
            elif node := _get(part, "functionResponse"):
                yield _read_result(part, node, message)
            elif part.get("thought"):
                yield Block(Kind.THINKING, role, base.string(part.get("text") or ""), part, message, fixed=True)
            elif "text" in part:
                yield base.text_block(part, role, message)
            elif image := _image(part):
                yield Block(Kind.IMAGE, role, "", part, message, images=(image,), fixed=role != "user")
            else:
                yield opaque(part, role, message, next(iter(part), ""))

    def write(self, prompt: Prompt, blocks: list[Block], messages: base.Messages | None = None) -> Json:
        return _rewrapped(prompt.body, self._written(_unwrapped(prompt.body), prompt, blocks, messages))

    def text_part(self, text: str) -> Json:
        return {"text": text}

    def image_part(self, image: Image) -> Json:
        return {"inlineData": {"mimeType": image.media_type, "data": image.data}}

    def _tool_part(self, block: Block) -> Json:
        part: Json = block.node
        if block.kind is Kind.CALL:
            key = _key(part, "functionCall")
            return part | {key: part[key] | {"args": parse(block.text.encode()).value}}
        key = _key(part, "functionResponse")
        node = {name: value for name, value in part[key].items() if name != "parts"}
        field = _main_field(node["response"])
        node["response"] = node["response"] | {field: block.text} if field else {"output": block.text}
        if block.images:
            node["parts"] = [self.image_part(image) for image in block.images]
        return part | {key: node}

    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        key = _key(body, "systemInstruction")
        body[key] = (body.get(key) or {}) | {"parts": [self._part(block) for block in blocks]}

    def _write_tools(self, body: Json, tools: list[Json]) -> None:
        functions, built_in = (tool for tool in tools if "name" in tool), (tool for tool in tools if "name" not in tool)
        groups = []
        for group in _many(body["tools"]):
            key = _key(group, "functionDeclarations")
            groups.append(group | {key: [next(functions) for _ in group[key]]} if group.get(key) else next(built_in))
        body["tools"] = groups

    def shortest_reply(self, body: Json) -> Json:
        inner = _unwrapped(body)
        key = _key(inner, "generationConfig")
        return _rewrapped(body, inner | {key: (inner.get(key) or {}) | {"maxOutputTokens": 1}})

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        resource = path.rpartition(":")[0]
        if "/models/" not in resource:  # Code Assist counts the messages alone
            return None
        if "/publishers/" not in resource:
            body = {"generateContentRequest": body | {"model": f"models/{resource.rpartition('/')[2]}"}}
        return f"{resource}:countTokens", body

    def hear(self, event: Json, reply: Reply) -> None:
        event = event["response"] if isinstance(event.get("response"), dict) else event
        reply.id = word(event.get("responseId")) or reply.id
        reply.model = word(event.get("modelVersion")) or reply.model
        reply.error = base.error_name(event) or reply.error
        for candidate in base.objects(event.get("candidates"))[:1]:
            reply.stop = word(candidate.get("finishReason")) or reply.stop
            for part in base.objects(dig(candidate, "content", "parts")):
                if isinstance(part.get("text"), str) and not part.get("thought"):
                    reply.text.append(part["text"])
                elif "functionCall" in part:
                    reply.called.add(word(dig(part, "functionCall", "name")))
                    ids = dig(part, "functionCall", "id"), part.get("thoughtSignature")
                    reply.idents += (ident for ident in ids if ident and isinstance(ident, str))
        reply.refused |= reply.stop in _REFUSALS or bool(dig(event, "promptFeedback", "blockReason"))
        if isinstance(usage := event.get("usageMetadata"), dict):
            reply.report(usage)
        if "promptTokenCount" in reply.reported:
            reply.usage = _usage(
                reply.reported, is_final=bool(reply.stop) or not (event.get("candidates") or reply.error)
            )


def _shrinks_images(config: Any) -> bool:
    resolution = _get(config, "mediaResolution") if isinstance(config, dict) else None
    return resolution is not None and not _FULL_RESOLUTION.fullmatch(spelled(resolution))


def _read_tools(body: Json) -> Iterator[Block]:
    for group in _many(body.get("tools") or []):
        declarations = base.listed(_get(group, "functionDeclarations") or [])
        yield from map(base.tool_block, declarations) if declarations else [base.tool_block(group, fixed=True)]


def _read_result(part: Json, node: Json, message: int | None) -> Block:
    response = node.get("response")
    result = Block(Kind.RESULT, "user", "", part, message, "functionResponse", _ident(node))
    if not isinstance(response, dict):
        result.text, result.fixed = as_text(node), True
        return result
    field = _main_field(response)
    result.text = response[field] if field else as_text(response)
    if field and len(response) > 1:
        result.extra = as_text({key: value for key, value in response.items() if key != field})
    result.error = bool(response.get("error"))
    attached = [_image(inner) for inner in _many(node.get("parts") or [])]
    result.images = tuple(filter(None, attached))
    result.fixed = bool(attached)  # the response may refer to an attachment by name
    return result


def _main_field(response: Json) -> str | None:
    """Return the key of the string that holds most of a tool's output, or None if no string does."""
    texts = {key: len(value) for key, value in response.items() if isinstance(value, str)}
    longest = max(texts, key=texts.__getitem__, default=None)
    if longest is None or len(response) == 1:
        return longest
    return longest if 2 * texts[longest] > len(as_text(response)) else None


def _image(part: Json) -> Image | None:
    data = _get(part, "inlineData")
    media_type = spelled(_get(data, "mimeType")) if data else ""
    return Image(base.string(data["data"]), media_type) if media_type.startswith("image/") else None


def _ident(node: Json) -> str:
    """Return the id of a call or response, or else its name: without ids, they pair up by name and order."""
    return base.string(node.get("id") or node["name"])


def _usage(fields: Json, *, is_final: bool) -> Usage:
    """Return the usage so far. Gemini leaves out a read of zero, but only a stream's last chunk need state the read."""
    produced = [count(fields.get(field)) for field in ("candidatesTokenCount", "thoughtsTokenCount")]
    output = None if produced == [None, None] else sum(filter(None, produced))
    read = count(fields.get("cachedContentTokenCount")) or (0 if is_final else None)
    counts: tuple[Any, Any, Any, Json, Any] = (fields["promptTokenCount"], read, None, {}, output)
    names = (word(fields.get(field)).lower().removeprefix("on_demand_") for field in ("serviceTier", "trafficType"))
    usage = structs.replace(Usage.of_total(*counts), tiers=tiers_of(*names))
    if for_tools := count(fields.get("toolUsePromptTokenCount")):
        return usage.with_passes([Pass.of_total(*counts), Pass(for_tools, for_tools, 0, kind="tool_use")])
    return usage


def _unwrapped(body: Json) -> Json:
    return next((body[key] for key in _WRAPPERS if key in body), body)


def _rewrapped(body: Json, inner: Json) -> Json:
    return next((body | {key: inner} for key in _WRAPPERS if key in body), inner)


def _key(node: Json, name: str) -> str:
    """Return the spelling of a field that `node` uses, since the API takes both camel case and snake case."""
    return _SNAKE_CASE[name] if _SNAKE_CASE[name] in node else name


def _get(node: Json, name: str) -> Any:
    return node.get(_key(node, name))


def _many(value: Any) -> list[Any]:
    """Return `value` as a list, since the API takes a single object for a list of one."""
    return [value] if isinstance(value, dict) else base.listed(value)
