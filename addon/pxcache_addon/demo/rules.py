"""The shapes of a Messages request that Anthropic refuses."""

from collections.abc import Sequence
from itertools import pairwise

from pxcache_addon.demo.prompt import Block, Json, require

MAX_MARKERS = 4
MAX_IMAGES = 600
MAX_SIDE = 8000
MANY_IMAGES = 20
MAX_SIDE_OF_MANY = 2000
MAX_IMAGE_BYTES = 7_500_000  # 10 MB in base64

Turn = tuple[str, list[Json]]  # a role and its content


def check_turns(turns: Sequence[Turn]) -> None:
    require(turns, "messages: at least one message is required")
    for role, content in turns:
        require(role in ("user", "assistant", "system"), f"messages: unexpected role {role!r}")
        require(content or role != "user", "messages: user messages must have non-empty content")
    roles = [role for role, _ in turns]
    for before, after in pairwise(["", *roles]):
        require(after != "system" or before in ("user", "system"), "messages: a system message must follow a user turn")
        require(before != "system" or after != "user", "messages: a system message must precede an assistant turn")
    _check_pairing([turn for turn in turns if turn[0] != "system"])
    _check_pending(turns)


def _check_pairing(turns: Sequence[Turn]) -> None:
    """Refuse a call whose result does not open the next user message, and a result that answers no call."""
    seen: set[str] = set()
    running: set[str] = set()  # asynchronous calls, which may be answered again later
    awaited: set[str] = set()
    for role, content in turns:
        past_results = False
        for part in content:
            if part["type"] == "tool_result":
                call_id = part["tool_use_id"]
                require(role == "user" and call_id in awaited | running, f"unexpected `tool_use_id`: {call_id}")
                require(not past_results, "`tool_result` blocks must come first in their message")
                awaited.discard(call_id)
                if part.get("status") == "running":
                    running.add(call_id)
            else:
                past_results = True
            if part["type"] == "tool_use":
                require(part["id"] not in seen, f"`tool_use` ids must be unique: {part['id']}")
                seen.add(part["id"])
                awaited.add(part["id"])
        if role == "user":
            _check_answered(awaited)
    _check_answered(awaited)


def _check_pending(turns: Sequence[Turn]) -> None:
    """Refuse anything but tool results while a call that the provider runs itself still awaits its result."""
    pending: set[str] = set()
    for role, content in turns:
        for part in content:
            if part["type"] in ("server_tool_use", "mcp_tool_use"):
                pending.add(part["id"])
            elif role == "assistant":
                pending.discard(part.get("tool_use_id", ""))
            elif role == "user" and pending:
                require(part["type"] == "tool_result", f"only `tool_result` blocks may follow {sorted(pending)}")


def _check_answered(awaited: set[str]) -> None:
    require(not awaited, f"`tool_use` ids were found without `tool_result` blocks immediately after: {sorted(awaited)}")


def check_part(role: str, part: Json) -> None:
    kind = part["type"]
    require(kind != "text" or part["text"].strip(), "text content blocks must contain non-whitespace text")
    require(kind != "image" or role == "user", f"images are not permitted in {role} content")
    require(not (kind.endswith("thinking") and part.get("cache_control")), "thinking cannot have cache_control")
    if kind != "tool_result":
        return
    kinds = {inner["type"] for inner in part["content"]}
    require(not part.get("is_error") or kinds == {"text"}, "content must be non-empty text if `is_error` is true")
    require(len(kinds) == 1 or not kinds & {"tool_reference", "search_result"}, f"content cannot mix {sorted(kinds)}")
    for inner in part["content"]:
        require(not inner.get("cache_control"), "cache_control may not be specified within `tool_result.content`")
        check_part(role, inner)


def check_cleared(clear_at: str | None, content: Sequence[Json]) -> None:
    is_marked = any(part.get("cache_control") for part in content)
    require(not (is_marked and clear_at == "next_user_message"), "a message with `clear_at` cannot have cache_control")


def check_markers(lifetimes: Sequence[int]) -> None:
    require(len(lifetimes) <= MAX_MARKERS, f"A maximum of {MAX_MARKERS} blocks with cache_control may be provided")
    require(all(a >= b for a, b in pairwise(lifetimes)), "a ttl='1h' marker must not come after a ttl='5m' marker")


def check_images(blocks: Sequence[Block]) -> None:
    pictures = [picture for block in blocks for picture in block.pictures]
    require(len(pictures) <= MAX_IMAGES, f"too many images: {len(pictures)} > {MAX_IMAGES}")
    limit = MAX_SIDE_OF_MANY if len(pictures) > MANY_IMAGES else MAX_SIDE
    for picture in pictures:
        require(
            max(picture.width, picture.height) <= limit, f"image dimensions exceed max allowed size: {limit} pixels"
        )
        require(len(picture.data) <= MAX_IMAGE_BYTES, "image exceeds 10 MB maximum")
