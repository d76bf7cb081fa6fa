"""Requests from a conversation file: `system`, `tools`, Messages-format `messages`, and optionally `times`."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from pxcache_addon.offline.fields import Malformed, as_blocks, seconds
from pxcache_addon.offline.recordings.rebuilt import MESSAGES_PATH, mark_last
from pxcache_addon.offline.recordings.recorded import Recorded
from pxcache_core.prompt.jsonio import Json, as_bytes


class _FileMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _ConversationFile(Struct):
    messages: list[_FileMessage]
    model: str | None = None
    system: Any = None
    tools: list[Json] | None = None
    times: list[Any] | None = None


def is_conversation(value: Any) -> bool:
    """Tell a conversation file from a Messages request, which has `model` or `max_tokens`."""
    if not isinstance(value, dict) or "messages" not in value:
        return False
    return "times" in value or ("system" in value and not value.keys() & {"model", "max_tokens"})


def read_conversation(value: Json, source: str) -> Iterator[Recorded]:
    """Yield one request for each user message, with cache markers on the system prompt and on that message."""
    conversation = msgspec.convert(value, _ConversationFile)
    times = iter(_times(conversation))
    head = {
        "model": conversation.model,
        "tools": as_blocks(conversation.tools or [], "tools"),
        "system": mark_last(as_blocks(conversation.system or "", "system")),
    }
    head = {name: part for name, part in head.items() if part}
    earlier: list[Json] = []
    for number, message in enumerate(conversation.messages, 1):
        content = as_blocks(message.content)
        if message.role == "user":
            newest = {"role": "user", "content": mark_last(content)}
            body = as_bytes(head | {"messages": [*earlier, newest]})
            place = f"{source}:message {number}"
            yield Recorded("", MESSAGES_PATH, body, seconds(next(times)), place, model=conversation.model or "")
        earlier.append({"role": message.role, "content": content})


def _times(conversation: _ConversationFile) -> list[Any]:
    count = sum(message.role == "user" for message in conversation.messages)
    times = conversation.times or [None] * count
    if len(times) != count:
        raise Malformed(f'"times" needs one entry for each of the {count} user messages, but has {len(times)}')
    return times
