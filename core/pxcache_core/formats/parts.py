"""Turns the parts that all formats have into blocks: text, tool definitions, results, and parts that are only carried.

A block's text is stored, counted and shown, so credentials and attached files are taken out of it. The request keeps
them, because a block is written from the JSON that it was read from.
"""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache
from hashlib import sha256
from typing import Any

from msgspec import structs

from pxcache_core.formats.fields import dig, objects, string, without
from pxcache_core.prompt.blocks import Block, Kind, Marker
from pxcache_core.prompt.jsonio import Json, as_text, dumps, parse, spelled
from pxcache_core.prompt.lru import Lru

REDACTED = "[pxcache: redacted]"
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")  # Anthropic's calls of the tools that it runs itself

_MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint", "cachePoint")
_TEXT_KINDS = {"user": Kind.TEXT, "assistant": Kind.REPLY, "system": Kind.SYSTEM, "developer": Kind.SYSTEM}
_BASE64 = re.compile(r"(?:data:[^,]{0,200},)?[A-Za-z0-9+/_\r\n-]{1000}")

# The sealed blocks of recent tool lists, without their nodes, by the list's JSON. Losing one changes no result.
_recent_tools: Lru[bytes, list[Block]] = Lru(2 * 2**20)


def marker_of(node: Json) -> Marker | None:
    for field in _MARKER_FIELDS:
        if field in node and isinstance(node[field], dict):
            return Marker(field, node[field])
    return None


def unmarked(node: Json) -> Json:
    return without(node, *_MARKER_FIELDS)


def with_marker(node: Json, marker: Marker | None) -> Json:
    """Return a copy of `node` that has this cache marker, or none, in place of its own."""
    copy = unmarked(node)
    if marker:
        copy[marker.field] = marker.value
    return copy


def text_block(node: Json | str, role: str, message: int | None) -> Block:
    kind = _TEXT_KINDS.get(role, Kind.OPAQUE)
    if isinstance(node, str):
        return Block(kind, role, node, node, message)
    is_cited = bool(node.get("citations") or node.get("annotations"))
    return Block(kind, role, string(node["text"]), node, message, marker=marker_of(node), fixed=is_cited)


def tool_blocks(tools: list[Json], message: int | None = None, *, fixed: bool = False) -> list[Block]:
    """Return the sealed blocks of a list of tool definitions.

    An agent sends the same list with every request, so the texts and digests of recent lists are remembered. A list
    that holds a credential is not.
    """
    if not tools:
        return []
    key = dumps(tools)
    blocks = _recent_tools.get(key)
    if blocks is None:
        blocks = [_read_tool(tool) for tool in tools]
        if not any(REDACTED in block.text for block in blocks):
            _recent_tools.put(key, blocks, len(key))
    pairs = zip(blocks, tools, strict=True)
    return [structs.replace(block, node=tool, message=message, fixed=fixed) for block, tool in pairs]


@lru_cache(maxsize=1024)
def parsed_tool(text: str) -> Json:
    """Return the definition in a tool block's text, which the caller must not change. Each request writes the same."""
    tool: Json = parse(text.encode()).value
    return tool


def forget_tools() -> None:
    """Drop the tool definitions that this module remembers, so that a purge leaves none in memory."""
    _recent_tools.drop_where(lambda _: True)
    parsed_tool.cache_clear()


def _read_tool(tool: Json) -> Block:
    name = definition(tool).get("name") or tool.get("type") or next(iter(tool), "")
    block = Block(Kind.TOOL, "tool", as_text(redacted(unmarked(tool))), name=spelled(name), static=True)
    block.marker = marker_of(tool)
    block.hidden = tool.get("defer_loading") is True
    return block.seal()


def definition(tool: Json) -> Json:
    """Return the object in which a tool has its name, description and schema."""
    inner = tool.get("function") or tool.get("toolSpec")
    if isinstance(inner, dict):
        return inner
    return tool


def has_program_caller(node: Json) -> bool:
    """Return whether a call or a result names a caller other than the model, such as code execution."""
    return dig(node, "caller", "type") not in (None, "direct")


def opaque(node: Any, role: str, message: int | None, name: Any = "") -> Block:
    """Return a block that is carried and never interpreted. Its digest covers what its text leaves out."""
    file_sizes: list[int] = []
    text = as_text(redacted(node, file_sizes))
    block = Block(Kind.OPAQUE, role, text, node, message, spelled(name or ""), fixed=True, attached=sum(file_sizes))
    if REDACTED in text:
        block.hashed = dumps(node)
    return block


def unknown_block(part: Json, role: str, message: int | None) -> Block:
    """Return the opaque block of a content part whose type no reader knows. It may still hold cache markers."""
    block = opaque(unmarked(part), role, message, part.get("type"))
    block.node = part
    block.marker = marker_of(part)
    block.inner_markers = tuple(_markers_inside(part))
    block.server_call = server_call_id(part)
    return block


def server_call_id(part: Json) -> str:
    """Return the id of the provider's own call that a part makes or answers, or "" if it does neither."""
    ident = part.get("tool_use_id")
    if part.get("type") in SERVER_CALLS:
        ident = part.get("id")
    return ident if isinstance(ident, str) else ""


def _markers_inside(node: Json) -> Iterator[Marker]:
    """Yield the markers on the parts that a document, a search result or a server tool's result holds."""
    for held in (node.get("source"), node.get("content")):
        for part in objects(held) or objects([held]):
            yield from _markers_inside(part)
            marker = marker_of(part)
            if marker:
                yield marker


def fill_result(result: Block, parts: Iterable[Block]) -> Block:
    """Fill a tool result with the text, images and cache markers of the parts that it holds, and return it."""
    own_markers = result.markers
    texts = []
    for part in parts:
        result.marker = part.marker or result.marker
        result.inner_markers += part.markers
        result.images += part.images
        result.fixed |= part.fixed
        result.attached += part.attached
        if not part.images:
            texts.append(part)
    if result.marker:  # `marker` stands for the last marker in or on the result
        result.inner_markers = (result.inner_markers + own_markers)[:-1]
    result.text = "\n".join(part.text for part in texts)
    if any(part.hashed for part in texts):
        result.hashed = b"\n".join(part.hashed or part.text.encode() for part in texts)
    return result


def mark_leading_system(blocks: list[Block]) -> list[Block]:
    """Mark the system messages ahead of the conversation as static. Tools that are added later count as history."""
    is_leading = True
    for block in blocks:
        is_leading = is_leading and (block.static or block.kind is Kind.SYSTEM)
        block.static = is_leading
    return blocks


class _Holds(Enum):
    """What a field holds, as far as its name tells."""

    SECRET = auto()
    SCHEMA = auto()  # the names and shapes of a tool's arguments, which the model reads
    ADDRESS = auto()  # a URL, which may hold a key anywhere
    ENCRYPTED = auto()  # base64 of text, which is billed as that text
    OTHER = auto()


_FIELD_NAMES = {
    _Holds.SECRET: re.compile(r"auth(?!or(?!iz))|secret|password|credential|api_?key|headers$|token$", re.IGNORECASE),
    _Holds.SCHEMA: re.compile(r"parameters|schema$|examples$|^response$|^format$", re.IGNORECASE),
    _Holds.ADDRESS: re.compile(r"(?:url|uri|endpoint)$", re.IGNORECASE),
    _Holds.ENCRYPTED: re.compile(r"encrypted"),
}


def redacted(value: Any, file_sizes: list[int] | None = None) -> Any:
    """Return `value` without credentials. Given `file_sizes`, take out attached files too, and add their sizes."""
    if isinstance(value, list):
        return [redacted(item, file_sizes) for item in value]
    if isinstance(value, dict):
        return {name: _redacted_field(name, member, file_sizes) for name, member in value.items()}
    if file_sizes is not None and isinstance(value, str) and _BASE64.match(value):
        file_sizes.append(len(value))
        return REDACTED
    return value


def _redacted_field(name: str, value: Any, file_sizes: list[int] | None) -> Any:
    holds = _what_field_holds(name)
    if holds is _Holds.SECRET and value:
        return REDACTED
    if holds is _Holds.ADDRESS and isinstance(value, str) and "://" in value[:12]:
        return f"{REDACTED} {sha256(value.encode()).hexdigest()[:16]}"
    if holds is _Holds.ENCRYPTED or (holds is _Holds.SCHEMA and file_sizes is None):
        return value
    return redacted(value, file_sizes)


@lru_cache(1024)
def _what_field_holds(name: str) -> _Holds:
    for holds, pattern in _FIELD_NAMES.items():
        if pattern.search(name):
            return holds
    return _Holds.OTHER
