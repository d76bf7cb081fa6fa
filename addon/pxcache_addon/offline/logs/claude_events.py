"""Recognises what a user or Claude Code itself did between two requests, which helps to explain a cache miss."""

import re
from typing import Any

from msgspec import Raw, Struct

from pxcache_core.diagnostics.miss_facts import Occurred, Occurrence

RESUME = Occurred(Occurrence.RESUME)

_START = 400  # bytes of an entry's content that are looked at, so that long content is never decoded
_COMMAND = re.compile(
    rb'(?:\[[^<]{0,40})?"(?:<command-message>[^<]*</command-message>[^<]{0,20})?<command-name>/?([\w:.-]+)<'
)
_LOADED_TOOL = re.compile(rb'"tool_name": ?"([\w.-]+)"')


class Attachment(Struct, rename="camel", gc=False):
    """Context that the client adds to a turn."""

    type: Any = None
    added_names: Any = None
    removed_names: Any = None
    hook_name: Any = None


def in_content(content: Raw) -> tuple[bool, list[Occurred]]:
    """Return whether a user's entry is a prompt and not a tool's result, and the command or loaded tools in it."""
    start = bytes(memoryview(content)[:_START])
    if b'"tool_reference"' in start:  # In text, the quotes would be escaped.
        return False, [Occurred(Occurrence.TOOL_LOADED, name.decode()) for name in _LOADED_TOOL.findall(start)]
    if b'"tool_result"' in start or b'"tool_use_id"' in start:
        return False, []
    command = _COMMAND.match(start)
    return True, [Occurred(Occurrence.COMMAND, command[1].decode())] if command else []


def in_attachment(attachment: Attachment) -> list[Occurred]:
    if attachment.hook_name == "SessionStart:resume":
        return [RESUME]
    if attachment.type == "thinking_stripped":
        return [Occurred(Occurrence.THINKING_DROPPED)]
    if attachment.type not in ("deferred_tools_delta", "mcp_instructions_delta"):
        return []
    connected = [Occurred(Occurrence.SERVER_CONNECTED, name) for name in _servers(attachment, attachment.added_names)]
    left = [Occurred(Occurrence.SERVER_LEFT, name) for name in _servers(attachment, attachment.removed_names)]
    return connected + left


def _servers(attachment: Attachment, listed: Any) -> list[str]:
    """Return the MCP servers in an attachment's list of servers, or of tools such as `mcp__server__tool`."""
    names = list(map(str, listed)) if isinstance(listed, list) else []
    if attachment.type == "mcp_instructions_delta":
        return names
    return [name.split("__")[1] for name in names if name.startswith("mcp__")]
