"""OpenAI Chat Completions, also as served by DeepSeek, OpenRouter and local servers."""

from collections.abc import Iterator

from pxcache_core.formats import base, openai
from pxcache_core.formats.base import dig, opaque, word
from pxcache_core.prompt.blocks import Block, Call, Image, Kind, Prompt
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Reply, Usage, count

_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens")
_LEAST_OUTPUT_TOKENS = 16  # a reasoning model refuses a cap of 1, and some gateways any below this

# Where servers put the tokens that were read from the cache, and those that were written to it.
_READ = (
    *("prompt_cache_hit_tokens", "prompt_tokens_details.cached_tokens", "cached_tokens", "num_cached_tokens"),
    *("cache_read_input_tokens", "timings.cache_n"),
)
_WRITTEN = (
    *("prompt_tokens_details.cache_write_tokens", "prompt_tokens_details.cache_creation_input_tokens"),
    *("prompt_tokens_details.cache_creation_tokens", "cache_creation_input_tokens"),
)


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
            lifetime=openai.cache_lifetime(body),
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
        limits = [name for name in _OUTPUT_LIMITS if name in body] or _OUTPUT_LIMITS[:1]
        rest = base.without(body, "stream_options", "n")
        return rest | {"stream": False} | dict.fromkeys(limits, _LEAST_OUTPUT_TOKENS)

    def hear(self, event: Json, reply: Reply) -> None:
        reply.id = word(event.get("id")) or reply.id
        reply.model = word(event.get("model")) or reply.model
        reply.error = base.error_name(event) or reply.error
        reports = [event.get("usage"), dig(event, "x_groq", "usage")]
        for choice in base.objects(event.get("choices"))[:1]:
            reports.append(choice.get("usage"))  # where Moonshot streams it
            message = choice.get("message") or choice.get("delta")
            reply.stop = word(choice.get("finish_reason")) or reply.stop
            reply.refused |= reply.stop == "content_filter" or bool(dig(message, "refusal"))
            if isinstance(text := dig(message, "content"), str):
                reply.text.append(text)
            calls = list(base.objects(dig(message, "tool_calls")))
            reply.called |= {word(dig(call, "function", "name") or dig(call, "custom", "name")) for call in calls}
            reply.idents += filter(None, (word(call.get("id")) for call in calls))
        if isinstance(timings := event.get("timings"), dict):  # llama.cpp's, which it sends even without usage
            reports.append({"timings": timings})
        openai.hear_tier(event, reply)
        for report in base.objects(reports):
            reply.usage = openai.as_served(_usage(reply.report(report)), reply)


def _joined(blocks: list[Block]) -> list[Block]:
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


def _usage(usage: Json) -> Usage:
    total, read, written = _stated(usage, "prompt_tokens"), _stated(usage, *_READ), _stated(usage, *_WRITTEN)
    if not total:
        unread = _stated(usage, "prompt_cache_miss_tokens", "timings.prompt_n")
        total = total if unread is None else unread + (read or 0)
    elif read and read > total:  # a gateway passed on Anthropic's count, which is of fresh tokens alone
        total += read + (written or 0)
    elif (
        written and (read or 0) + written > total and dig(usage, "prompt_tokens_details", "cache_write_tokens") is None
    ):
        total += written  # older LiteLLM leaves writes out of it
    split = dig(usage, "prompt_tokens_details", "cache_creation_token_details") or usage.get("cache_creation")
    lifetimes = {ttl: dig(split, f"ephemeral_{ttl}_input_tokens") for ttl in ("5m", "1h")}
    return Usage.of_total(total, read, written, lifetimes, _output(usage))


def _output(usage: Json) -> int | None:
    """Return the output with its reasoning, which xAI counts apart. The total shows whether a server does."""
    output = _stated(usage, "completion_tokens", "timings.predicted_n")
    with_reasoning = (output or 0) + (_stated(usage, "completion_tokens_details.reasoning_tokens") or 0)
    is_apart = (_stated(usage, "prompt_tokens") or 0) + with_reasoning == usage.get("total_tokens")
    return with_reasoning if is_apart and with_reasoning else output


def _stated(usage: Json, *paths: str) -> int | None:
    """Return the first count above zero in these places, or else a zero if there is one."""
    counts = [count(dig(usage, *path.split("."))) for path in paths]
    return next(filter(None, counts), 0 if 0 in counts else None)
