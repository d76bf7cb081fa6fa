"""OpenAI Responses, over HTTP and as WebSocket frames."""

from collections.abc import Iterator
from typing import Any

from pxcache_core.formats import base, openai, shell_calls
from pxcache_core.formats.base import dig, opaque, word
from pxcache_core.prompt.blocks import SHELL_OUTPUT, Block, Call, Image, Kind, Prompt
from pxcache_core.prompt.jsonio import Json, spelled
from pxcache_core.prompt.usage import Reply, Usage

_CALL_ARGUMENTS = {"function_call": "arguments", "custom_tool_call": "input"}
_OUTPUTS = frozenset({"function_call_output", "custom_tool_call_output"})
_SERVER_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")
_COUNTED_FIELDS = ("model", "input", "instructions", "tools", "tool_choice", "reasoning", "text")
_LEAST_OUTPUT_TOKENS = 16


class OpenAIResponses(base.Wire):
    name = "responses"
    messages_key = "input"

    def read(self, body: Json) -> Prompt:
        blocks = [base.tool_block(tool) for tool in base.listed(body.get("tools") or [])]
        if instructions := body.get("instructions"):
            blocks.append(base.text_block(base.string(instructions), "system", None))
        hosted = shell_calls.hosted_calls(self.messages(body))
        for index, item in enumerate(self.messages(body)):
            streams = shell_calls.read_output(item, index, hosted) if item.get("type") == SHELL_OUTPUT else []
            blocks += streams or list(self._read_item(item, index)) or [opaque(item, spelled(item.get("role")), index)]
        conversation = dig(body, "conversation", "id") or body.get("conversation")
        return Prompt(
            body,
            base.mark_leading_system(blocks),
            model=word(body.get("model")),
            settings=base.settings_of(body, *openai.CACHE_SETTINGS, "reasoning.effort", "text"),
            lifetime=openai.cache_lifetime(body),
            continues=base.identifier(body.get("previous_response_id") or conversation),
            structured=dig(body, "text", "format", "type") in ("json_schema", "json_object"),
            trimmed=body.get("truncation") == "auto" or bool(body.get("context_management")),
        )

    def messages(self, body: Json) -> list[Any]:
        items = body.get("input") or []
        return [{"role": "user", "content": items}] if isinstance(items, str) else base.listed(items)

    def _read_item(self, item: Json, index: int) -> Iterator[Block]:
        kind = base.string(item.get("type") or ("message" if "role" in item else "item_reference"))
        if kind == "message":
            yield from openai.read_content(item.get("content") or [], base.string(item["role"]), index)
        elif kind in _CALL_ARGUMENTS:
            source = base.string(item.get(_CALL_ARGUMENTS[kind]) or "")
            call = Call(base.string(item["name"]), source, by_program=base.has_program_caller(item))
            ident = base.string(item.get("call_id") or "")
            yield Block(Kind.CALL, "assistant", call.source, item, index, call.name, ident, call)
        elif kind in _OUTPUTS:
            result = Block(Kind.RESULT, "user", "", item, index, kind, base.string(item.get("call_id") or ""))
            result.for_program = base.has_program_caller(item)
            yield base.merged(openai.read_content(item.get("output") or [], "user", index), result)
        elif kind == shell_calls.SHELL_CALL and (read := shell_calls.read_call(item, index)):
            yield from read
        elif kind == "reasoning":
            text = "\n".join(spelled(part.get("text")) for part in base.objects(item.get("summary")))
            ident = base.string(item.get("encrypted_content") or item.get("id") or "")
            yield Block(Kind.THINKING, "assistant", text, item, index, ident=ident, fixed=True)
        elif kind == "additional_tools":
            for tool in base.listed(item["tools"]):
                members = base.objects(tool.get("tools"))  # of a namespace
                yield base.tool_block({k: v for k, v in tool.items() if k != "tools"}, index, fixed=True)
                yield from (base.tool_block(member, index, fixed=True) for member in members)
        else:
            yield opaque(item, "assistant" if kind.endswith("_call") else "user", index, kind)

    def text_part(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def image_part(self, image: Image) -> Json:
        return {"type": "input_image", "image_url": openai.data_url(image), "detail": "high"}

    def _tool_part(self, block: Block) -> Json:
        node: Json = block.node
        if block.kind is Kind.CALL:
            return node | {_CALL_ARGUMENTS[node["type"]]: block.text}
        return node | {"output": self._content(block, node.get("output"), block.marker)}

    def _write_message(self, original: Json, blocks: list[Block]) -> Json:
        if shell_calls.is_shell(blocks[0]):
            return shell_calls.written(original, blocks) if blocks[0].is_stream else original
        if blocks[0].is_tool_part:
            return self._tool_part(blocks[0])
        # The tools of an `additional_tools` item belong to its namespaces, and cannot change places.
        return original if blocks[0].kind is Kind.TOOL else super()._write_message(original, blocks)

    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        body["instructions"] = "\n\n".join(block.text for block in blocks)

    def shortest_reply(self, body: Json) -> Json:
        rest = base.without(body, "stream_options", "background")  # they need `stream` and `store`
        return rest | {"stream": False, "store": False, "max_output_tokens": _LEAST_OUTPUT_TOKENS}

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        return f"{path}/input_tokens", {field: body[field] for field in _COUNTED_FIELDS if field in body}

    def stores_responses(self, body: Json) -> bool:
        return True  # on a WebSocket, even with `store` off

    def hear(self, event: Json, reply: Reply) -> None:
        response = event["response"] if isinstance(event.get("response"), dict) else event
        reply.id = base.identifier(response.get("id")) or reply.id
        reply.model = word(response.get("model")) or reply.model
        reply.error = base.error_name(response) or reply.error
        if event.get("type") == "error":
            reply.error = reply.error or word(event.get("code")) or "error"
        if response.get("status") in ("completed", "incomplete", "failed"):
            reply.stop = word(dig(response, "incomplete_details", "reason")) or response["status"]
            reply.refused |= reply.stop == "content_filter"
        reply.diagnosis = word(dig(response, "prompt_cache_diagnostics", "reason")) or reply.diagnosis
        openai.hear_tier(response, reply)
        if isinstance(usage := response.get("usage"), dict):
            reply.usage = openai.as_served(_usage(reply.report(usage)), reply)
        # Some backends leave the items out of the last event, others repeat them there.
        if event.get("type") == "response.output_item.done":
            self._hear_item(event["item"], reply)
        elif reply.stop and not reply.blocks:
            for item in base.objects(response.get("output")):
                self._hear_item(item, reply)

    def _hear_item(self, item: Json, reply: Reply) -> None:
        if (kind := word(item.get("type"))) in _SERVER_CALLS:
            reply.server_tools.append(kind.removesuffix("_call"))
            reply.usage = openai.as_served(reply.usage, reply)
        position = (reply.blocks[-1].message or 0) + 1 if reply.blocks else 0
        for block in self._read_item(item, position):
            reply.blocks.append(block.seal())
            reply.refused |= block.kind is Kind.OPAQUE and block.name == "refusal"
            if block.kind is Kind.REPLY:
                reply.text.append(block.text)
            elif block.ident:
                reply.idents.append(block.ident)
            if block.call:
                reply.calls[block.ident] = block.call


def _usage(usage: Json) -> Usage:
    details = usage.get("input_tokens_details")
    lifetimes = {ttl: dig(details, "cache_write_tokens_details", f"ttl_{ttl}_tokens") for ttl in ("30m", "12h")}
    read = dig(details, "cache_read_input_tokens") or dig(details, "cached_tokens")  # the first is Perplexity's
    written = dig(details, "cache_write_tokens")
    return Usage.of_total(usage.get("input_tokens"), read, written, lifetimes, usage.get("output_tokens"))
