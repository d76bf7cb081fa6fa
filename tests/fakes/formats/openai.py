"""What Chat Completions and Responses share: content parts, cache rules and errors."""

import re

from pxcache_addon.demo.prompt import Block, Picture, Prompt, canonical, require
from tests.fakes.formats.base import Format, opaque_block

CREATED = 1_800_000_000
MINIMUM = 1024
DEEPSEEK_MINIMUM = 64
LIFETIMES = {"30m": 1800, "12h": 43200}
_TAKES_BREAKPOINTS = re.compile(r"gpt-(5\.[6-9]|[6-9])")


class OpenAIFormat(Format):
    def prompt(self, marked_blocks):
        """The Prompt of (block, is marked) pairs. A model without breakpoints caches automatically."""
        model = self.body["model"]
        blocks = tuple(block for block, _ in marked_blocks)
        breakpoints = [index for index, (_, marked) in enumerate(marked_blocks) if marked]
        if not _TAKES_BREAKPOINTS.match(model):
            require(not breakpoints, f"prompt_cache_breakpoint is not supported with {model}")
            return Prompt(model, blocks, DEEPSEEK_MINIMUM if model.startswith("deepseek") else MINIMUM)
        options = self.body.get("prompt_cache_options") or {}
        if blocks and options.get("mode") != "explicit":
            breakpoints.append(len(blocks) - 1)
        markers = dict.fromkeys(breakpoints, LIFETIMES[options.get("ttl", "30m")])
        settings = canonical([self.body.get(name) for name in ("prompt_cache_key", "reasoning", "reasoning_effort")])
        return Prompt(model, blocks, MINIMUM, markers, settings, looks_back_by_turns=True)

    def tools(self):
        return [(opaque_block("tools", "tool", tool), False) for tool in self.body.get("tools") or []]

    def error(self, status, message):
        kind = "invalid_request_error" if status < 500 else "server_error"
        code = "previous_response_not_found" if message.startswith("Previous response") else None
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def content_blocks(role, content):
    """(block, is marked) for each part. A string means the same as one text part."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [(_part_block(role, part), "prompt_cache_breakpoint" in part) for part in parts]


def _part_block(role, part):
    if part["type"] in ("text", "input_text", "output_text"):
        return Block(role, "text", part["text"], part["text"])
    if part["type"] in ("image_url", "input_image"):
        url = part["image_url"]["url"] if part["type"] == "image_url" else part.get("image_url") or ""
        if inline := re.fullmatch(r"data:(.*?);base64,(.*)", url):
            return Block(role, "image", "", url, pictures=(Picture.decode(*inline.groups()),))
    return opaque_block(role, "other", {name: v for name, v in part.items() if name != "prompt_cache_breakpoint"})
