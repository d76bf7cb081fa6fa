"""OpenAI Chat Completions, also as served by DeepSeek, OpenRouter and local servers."""

from collections.abc import Iterator

from pxcache_core.formats import fields, openai, parts
from pxcache_core.formats.fields import dig, listed, objects, string, word
from pxcache_core.formats.parts import marker_of
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.blocks import Block, Call, Image, Kind, Prompt
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Reply, Usage, count

_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens")
_CACHE_SETTINGS = (*openai.CACHE_SETTINGS, "reasoning_effort", "verbosity", "response_format")

# Where servers put the tokens that were read from the cache, and those that were written to it.
_READ = (
    "prompt_cache_hit_tokens",
    "prompt_tokens_details.cached_tokens",
    "cached_tokens",
    "num_cached_tokens",
    "cache_read_input_tokens",
    "timings.cache_n",
)
_WRITTEN = (
    "prompt_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_input_tokens",
    "prompt_tokens_details.cache_creation_tokens",
    "cache_creation_input_tokens",
)


class OpenAIChat(Wire):
    name = "chat"
    images_in_results = False

    def read(self, body: Json) -> Prompt:
        blocks = parts.tool_blocks(listed(body.get("tools") or []))
        for index, message in enumerate(listed(body["messages"])):
            blocks += list(_read_message(message, index)) or [parts.opaque(message, message["role"], index)]
            blocks[-1].marker = blocks[-1].marker or marker_of(message)
        return Prompt(
            body,
            parts.mark_leading_system(blocks),
            model=word(body.get("model")),
            settings=fields.settings_of(body, *_CACHE_SETTINGS),
            marker=marker_of(body),
            lifetime=openai.cache_lifetime(body),
            structured=dig(body, "response_format", "type") in ("json_schema", "json_object"),
        )

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def image_part(self, image: Image) -> Json:
        return {"type": "image_url", "image_url": {"url": openai.data_url(image), "detail": "high"}}

    def _tool_part(self, block: Block) -> Json:
        node: Json = block.node
        if block.kind is not Kind.CALL:
            return node | {"content": self._result_content(block, node.get("content"), block.marker)}
        if block.fixed or not block.new_content:
            return node
        return node | {"function": node["function"] | {"arguments": block.text}}

    def _write_message(self, original: Json, blocks: list[Block]) -> Json:
        if marker_of(original):  # some clients mark the message, not its last part
            *others, last = blocks
            message = self._write_message(parts.unmarked(original), [*others, last.marked(None)])
            return parts.with_marker(message, last.marker)
        if original["role"] == "tool":
            return self._tool_part(blocks[0])
        message = dict(original)
        calls = [block for block in blocks if block.kind is Kind.CALL]
        if calls:
            message["tool_calls"] = self._parts(calls)
        content = _join_added_texts([block for block in blocks if block.kind not in (Kind.CALL, Kind.THINKING)])
        if len(content) == 1 and isinstance(content[0].node, str | None) and not content[0].marker:
            message["content"] = content[0].text  # some servers take only a string where the client sent one
        elif content:
            message["content"] = self._parts(content)
        return message

    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        body["messages"] = [self._write_message({"role": "system"}, blocks), *body["messages"]]

    def shortest_reply(self, body: Json) -> Json:
        limits = [name for name in _OUTPUT_LIMITS if name in body] or _OUTPUT_LIMITS[:1]
        rest = fields.without(body, "stream_options", "n")
        return rest | {"stream": False} | dict.fromkeys(limits, openai.LEAST_OUTPUT_TOKENS)

    def read_event(self, event: Json, reply: Reply) -> None:
        if event.get("id") != reply.id or event.get("model") != reply.model:  # every chunk repeats them
            reply.id = word(event.get("id")) or reply.id
            reply.model = word(event.get("model")) or reply.model
        reply.error = fields.error_name(event) or reply.error
        reports = [event.get("usage"), dig(event, "x_groq", "usage")]
        for choice in objects(event.get("choices"))[:1]:
            reports.append(choice.get("usage"))  # where Moonshot streams it
            _read_choice(choice, reply)
        if isinstance(event.get("timings"), dict):  # llama.cpp's, which it sends even without usage
            reports.append({"timings": event["timings"]})
        openai.note_tier(event, reply)
        for report in reports:
            if isinstance(report, dict):
                reply.usage = openai.as_served(_usage(reply.report(report)), reply)


def _read_message(message: Json, index: int) -> Iterator[Block]:
    role = string(message["role"])
    content = message.get("content") or []
    if role == "tool":
        result = Block(Kind.RESULT, "user", "", message, index, "tool", string(message["tool_call_id"]))
        yield parts.fill_result(result, openai.read_content(content, "user", index))
        return
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(reasoning, str):
        yield Block(Kind.THINKING, role, reasoning, message, index, fixed=True)
    yield from openai.read_content(content, role, index)
    for node in listed(message.get("tool_calls") or []):
        inner = node.get("function") or node["custom"]
        call = Call(string(inner["name"]), string(inner.get("arguments") or inner.get("input") or ""))
        is_custom = "function" not in node
        yield Block(Kind.CALL, role, call.source, node, index, call.name, string(node["id"]), call, fixed=is_custom)


def _join_added_texts(blocks: list[Block]) -> list[Block]:
    """Return the blocks with each text that pxcache added joined to the text before it.

    A client turns a string into a list of parts while it marks it, and only a single text reads the same in both.
    """
    joined = blocks[:1]
    for block in blocks[1:]:
        last = joined[-1]
        if block.node is None and block.text and last.text and not last.fixed:
            joined[-1] = last.rewritten(f"{last.text}\n\n{block.text}").marked(block.marker or last.marker)
        else:
            joined.append(block)
    return joined


def _read_choice(choice: Json, reply: Reply) -> None:
    reply.stop = word(choice.get("finish_reason")) or reply.stop
    reply.refused |= reply.stop == "content_filter"
    message = choice.get("message") or choice.get("delta")
    if not isinstance(message, dict):
        return
    reply.refused |= bool(message.get("refusal"))
    if isinstance(message.get("content"), str):
        reply.text.append(message["content"])
    for call in objects(message.get("tool_calls")):
        reply.called.add(word(dig(call, "function", "name") or dig(call, "custom", "name")))
        if word(call.get("id")):
            reply.idents.append(call["id"])


def _usage(usage: Json) -> Usage:
    read = _stated(usage, *_READ)
    written = _stated(usage, *_WRITTEN)
    split = dig(usage, "prompt_tokens_details", "cache_creation_token_details") or usage.get("cache_creation")
    lifetimes = {ttl: dig(split, f"ephemeral_{ttl}_input_tokens") for ttl in ("5m", "1h")}
    return Usage.of_total(_input(usage, read or 0, written or 0), read, written, lifetimes, _output(usage))


def _input(usage: Json, read: int, written: int) -> int | None:
    """Return the input with its cached part. Servers differ in what they count as `prompt_tokens`."""
    total = _stated(usage, "prompt_tokens")
    if not total:
        unread = _stated(usage, "prompt_cache_miss_tokens", "timings.prompt_n")
        if unread is None:
            return total
        return unread + read
    if read > total:  # a gateway passed on Anthropic's count, which is of fresh tokens alone
        return total + read + written
    if read + written > total and dig(usage, "prompt_tokens_details", "cache_write_tokens") is None:
        return total + written  # older LiteLLM leaves writes out of it
    return total


def _output(usage: Json) -> int | None:
    """Return the output with its reasoning, which xAI counts apart. The total shows whether a server does."""
    output = _stated(usage, "completion_tokens", "timings.predicted_n")
    with_reasoning = (output or 0) + (_stated(usage, "completion_tokens_details.reasoning_tokens") or 0)
    if with_reasoning and (_stated(usage, "prompt_tokens") or 0) + with_reasoning == usage.get("total_tokens"):
        return with_reasoning
    return output


def _stated(usage: Json, *paths: str) -> int | None:
    """Return the first count above zero in these places, or else a zero if there is one."""
    found = None
    for path in paths:
        tokens = count(dig(usage, *path.split(".")))
        if tokens:
            return tokens
        if tokens == 0:
            found = 0
    return found
