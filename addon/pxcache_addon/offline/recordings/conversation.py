"""Requests from a conversation file: `system`, `tools`, Messages-format `messages`, and optionally `times`."""

from collections.abc import Iterator
from typing import Any

from pxcache_addon.offline.fields import Malformed, as_blocks, member, seconds
from pxcache_addon.offline.recordings.rebuilt import MESSAGES_PATH, mark_last, mark_newest
from pxcache_addon.offline.recordings.recorded import Recorded, encode
from pxcache_core.prompt.jsonio import Json


def is_conversation(value: Any) -> bool:
    """Tell a conversation file from a Messages request, which has `model` or `max_tokens`."""
    if not isinstance(value, dict) or "messages" not in value:
        return False
    return "times" in value or ("system" in value and not value.keys() & {"model", "max_tokens"})


def read_conversation(conversation: Json, source: str) -> Iterator[Recorded]:
    """Yield one request for each user message."""
    messages = [_message(message, number) for number, message in enumerate(member(conversation, "messages", list), 1)]
    ends = [number for number, message in enumerate(messages, 1) if message["role"] == "user"]
    times = member(conversation, "times", list, []) or [None] * len(ends)
    if len(times) != len(ends):
        raise Malformed(f'"times" needs one entry for each of the {len(ends)} user messages, but has {len(times)}')
    prefix = {
        "model": member(conversation, "model", str, ""),
        "tools": as_blocks(member(conversation, "tools", list, []), "tools"),
        "system": mark_last(as_blocks(conversation.get("system") or "", "system")),
    }
    prefix = {name: value for name, value in prefix.items() if value}
    for end, time in zip(ends, times, strict=True):
        body = encode(prefix | {"messages": mark_newest(messages[:end])})
        yield Recorded("", MESSAGES_PATH, body, seconds(time), f"{source}:message {end}")


def _message(message: Any, number: int) -> Json:
    try:
        role = member(message, "role", str)
        if role not in ("user", "assistant", "system"):
            raise Malformed(f'the role {role!r:.40} is not "user", "assistant" or "system"')
        return {"role": role, "content": as_blocks(message.get("content"))}
    except Malformed as error:
        raise Malformed(f"in message {number}, {error}") from None
