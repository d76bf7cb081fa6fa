"""OpenAI Chat Completions, also as served by DeepSeek, OpenRouter and local servers."""

from collections.abc import Iterator

from pxcache_core.jsonio import Json
from pxcache_core.prompt import Block, Call, Image, Kind, Prompt, opaque
from pxcache_core.usage import Reply, Usage, count
from pxcache_core.wire import base, openai
from pxcache_core.wire.base import dig, word

_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens")


class OpenAIChat(base.Wire):
    name = "chat"
    images_in_results = False

    def read(self, body: Json) -> Prompt:
        blocks = [base.tool_block(tool) for tool in base.listed(body.get("tools") or [])]
        for index, message in enumerate(base.listed(body["messages"])):
            blocks += list(self._read_message(message, index)) or [opaque(message, message["role"], index)]
            blocks[-1].marker = blocks[-1].marker or base.marker_of(message)
        return Prompt(
            body,
            base.mark_leading_system(blocks),
            model=word(body.get("model")),
            settings=base.settings_of(body, *openai.CACHE_SETTINGS, "reasoning_effort", "verbosity", "response_format"),
            marker=base.marker_of(body),
            structured=dig(body, "response_format", "type") in ("json_schema", "json_object"),
        )

    def _read_message(self, message: Json, index: int) -> Iterator[Block]:
        role, content = base.string(message["role"]), message.get("content") or []
        if role == "tool":
            result = Block(Kind.RESULT, "user", "", message, index, "tool", base.string(message["tool_call_id"]))
            yield base.merged(openai.read_content(content, "user", index), result)
            return
        if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str):
            yield Block(Kind.THINKING, role, reasoning, message, index, fixed=True)
        yield from openai.read_content(content, role, index)
        for node in base.listed(message.get("tool_calls") or []):
            inner = node.get("function") or node["custom"]
            call = Call(base.string(inner["name"]), base.string(inner.get("arguments") or inner.get("input") or ""))
            ident, fixed = base.string(node["id"]), "function" not in node
            yield Block(Kind.CALL, role, call.source, node, index, call.name, ident, call, fixed=fixed)

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def image_part(self, image: Image) -> Json:
        return {"type": "image_url", "image_url": {"url": openai.data_url(image), "detail": "high"}}

    def _tool_part(self, block: Block) -> Json:
        node: Json = block.node
        if block.kind is Kind.CALL:
            unchanged = block.fixed or not block.new_content
            return node if unchanged else node | {"function": node["function"] | {"arguments": block.text}}
        return node | {"content": self._content(block, node.get("content"), block.marker)}

    def _write_message(self, original: Json, blocks: list[Block]) -> Json:
        if base.marker_of(original):  # some clients mark the message, not its last part
            *others, last = blocks
            message = self._write_message(base.unmarked(original), [*others, last.marked(None)])
            return base.with_marker(message, last.marker)
        if original["role"] == "tool":
            return self._tool_part(blocks[0])
        message = dict(original)
        content = _joined([block for block in blocks if block.kind not in (Kind.CALL, Kind.THINKING)])
        if calls := [self._part(block) for block in blocks if block.kind is Kind.CALL]:
            message["tool_calls"] = calls
        if len(content) == 1 and isinstance(content[0].node, str | None) and not content[0].marker:
            message["content"] = content[0].text  # some servers take only a string where the client sent one
        elif content:
            message["content"] = [self._part(block) for block in content]
        return message

    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        body["messages"] = [self._write_message({"role": "system"}, blocks), *body["messages"]]

    def shortest_reply(self, body: Json) -> Json:
        limits = {name: 1 for name in _OUTPUT_LIMITS if name in body} or {_OUTPUT_LIMITS[0]: 1}
        return {key: value for key, value in body.items() if key != "stream_options"} | {"stream": False} | limits

    def hear(self, event: Json, reply: Reply) -> None:
        reply.id = word(event.get("id")) or reply.id
        reply.model = word(event.get("model")) or reply.model
        reply.error = base.error_name(event) or reply.error
        usage = event.get("usage")
        for choice in base.objects(event.get("choices"))[:1]:
            usage = usage or choice.get("usage")  # where Moonshot streams it
            message = choice.get("message") or choice.get("delta")
            reply.stop = word(choice.get("finish_reason")) or reply.stop
            reply.refused |= reply.stop == "content_filter" or bool(dig(message, "refusal"))
            if isinstance(text := dig(message, "content"), str):
                reply.text.append(text)
            reply.idents += filter(None, (word(call.get("id")) for call in base.objects(dig(message, "tool_calls"))))
        if isinstance(usage, dict):
            reply.usage = _usage(reply.report(usage), event.get("timings"))


def _joined(blocks: list[Block]) -> list[Block]:
    """Added text joins the text before it.

    A client sends a string as a list of parts while it marks it, and only a single text reads the same in both.
    """
    joined = blocks[:1]
    for block in blocks[1:]:
        last = joined[-1]
        if block.node is None and block.text and last.text and not last.fixed:
            joined[-1] = last.rewritten(f"{last.text}\n\n{block.text}").marked(block.marker or last.marker)
        else:
            joined.append(block)
    return joined


def _usage(usage: Json, timings: object) -> Usage:
    details, hit = usage.get("prompt_tokens_details"), count(usage.get("prompt_cache_hit_tokens"))
    total, miss = count(usage.get("prompt_tokens")), count(usage.get("prompt_cache_miss_tokens"))
    if total is None and hit is not None and miss is not None:
        total = hit + miss
    read = _first_count(hit, dig(details, "cached_tokens"), usage.get("cached_tokens"), dig(timings, "cache_n"))
    written = _first_count(dig(details, "cache_write_tokens"), usage.get("cache_creation_input_tokens"))
    if total is not None and written and (read or 0) + written > total:  # older LiteLLM leaves writes out of it
        total += written
    return Usage.of_total(total, read, written, {}, usage.get("completion_tokens"))


def _first_count(*values: object) -> int | None:
    return next((tokens for tokens in map(count, values) if tokens is not None), None)
