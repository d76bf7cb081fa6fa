"""Messages requests rebuilt from a history, with cache markers where a caching client sets them."""

from typing import Any

from pxcache_addon.recordings.recorded import Malformed
from pxcache_core.jsonio import Json

MESSAGES_PATH = "/v1/messages"  # a first request may hold nothing else that tells its format

_MARKER = "cache_control"


def as_blocks(content: Any, field: str = "content") -> list[Json]:
    """Return content as a list of blocks without markers, since old ones would add up to more than are allowed."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise Malformed(f'"{field}" must be a string or a list of objects')
    return [{name: value for name, value in block.items() if name != _MARKER} for block in content]


def mark_last(blocks: list[Json]) -> list[Json]:
    if not blocks or blocks[-1].get("type") in ("thinking", "redacted_thinking"):
        return blocks
    return [*blocks[:-1], blocks[-1] | {_MARKER: {"type": "ephemeral"}}]


def mark_newest(messages: list[Json]) -> list[Json]:
    return [*messages[:-1], messages[-1] | {"content": mark_last(messages[-1]["content"])}]
