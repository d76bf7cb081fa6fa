"""What a wire format must provide, and the reading and writing that all formats share."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import groupby
from operator import attrgetter, is_
from typing import Any, ClassVar

from pxcache_core.jsonio import Json, as_text, parse, spelled
from pxcache_core.prompt import Block, Image, Kind, Marker, Prompt, opaque
from pxcache_core.usage import Reply

_MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint")
_MESSAGE = attrgetter("message")
_NAME = re.compile(r"[\w.:/@\[\]-]{1,200}")


class Wire(ABC):
    """Reads a body into blocks, writes blocks back, and reads replies. It decides nothing."""

    name: ClassVar[str]
    messages_key: ClassVar[str] = "messages"
    parts_key: ClassVar[str] = "content"
    images_in_results: ClassVar[bool] = True
    takes_markers: ClassVar[bool] = False
    results_in_user_messages: ClassVar[bool] = False

    @abstractmethod
    def read(self, body: Json) -> Prompt:
        """May raise any of `wire.SHAPE_ERRORS` on a body of the wrong shape."""

    @abstractmethod
    def hear(self, event: Json, reply: Reply) -> None:
        """Add a whole reply, or one event of a streamed one, to `reply`."""

    @abstractmethod
    def text_part(self, text: str) -> Json: ...

    @abstractmethod
    def image_part(self, image: Image) -> Json: ...

    @abstractmethod
    def _tool_part(self, block: Block) -> Json:
        """An edited call or result."""

    @abstractmethod
    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        """Put in `body` the system blocks that no message holds."""

    @abstractmethod
    def shortest_reply(self, body: Json) -> Json:
        """`body`, asking for the least output that the provider allows, unstreamed."""

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        """The path and body that have the provider count this request's tokens, if it can."""
        return None

    def stores_responses(self, body: Json) -> bool:
        """Whether a later request may continue the reply to this one by its id."""
        return False

    def write(self, prompt: Prompt, blocks: list[Block]) -> Json:
        """The body that holds `blocks`. It shares with the client's all that did not change."""
        return self._written(prompt.body, prompt, blocks)

    def _written(self, holder: Json, prompt: Prompt, blocks: list[Block]) -> Json:
        """A copy of `holder`, which is the prompt's body less any wrapper."""
        body = dict(holder)
        loose = [block for block in blocks if block.static and block.message is None]
        tools = [block for block in loose if block.kind is Kind.TOOL]
        system = [block for block in loose if block.kind is not Kind.TOOL]
        originals = self.messages(prompt.body)
        messages = list(self._write_messages(originals, prompt, blocks))
        if len(messages) != len(originals) or not all(map(is_, messages, originals)):
            body[self.messages_key] = messages
        if any(block.edited for block in tools):
            self._write_tools(body, [self._part(block) for block in tools])
        if any(block.edited for block in system):
            self._write_system(body, system)
        return body

    def has_room_after(self, block: Block) -> bool:
        """Whether user text and images may join the message that holds `block`."""
        return block.role == "user" and (self.results_in_user_messages or not block.is_tool_part)

    def messages(self, body: Json) -> list[Any]:
        """The list itself, where the body has one."""
        messages: list[Any] = body[self.messages_key]
        return messages

    def _write_messages(self, originals: list[Any], prompt: Prompt, blocks: list[Block]) -> Iterator[Any]:
        sizes = Counter(map(_MESSAGE, prompt.blocks))
        edited = {block.message for block in blocks if block.edited}
        held = [block for block in blocks if block.message is not None or not block.static]
        for index, run in groupby(held, key=_MESSAGE):
            group = list(run)
            if index is None:
                yield {"role": "user", self.parts_key: [self._part(block) for block in group]}
            elif index not in edited and len(group) == sizes[index]:
                yield originals[index]
            else:
                yield self._write_message(originals[index], group)

    def _write_message(self, original: Json, blocks: list[Block]) -> Json:
        return original | {self.parts_key: [self._part(block) for block in blocks]}

    def _write_tools(self, body: Json, tools: list[Json]) -> None:
        body["tools"] = tools

    def _part(self, block: Block) -> Json:
        part: Json
        if not block.edited and isinstance(block.node, dict):
            return block.node
        if block.kind is Kind.TOOL:
            part = parse(block.text.encode()).value
        elif block.is_tool_part:
            return self._tool_part(block)
        elif block.fixed:
            part = block.node
        elif block.kind is Kind.IMAGE and block.images:
            part = block.node or self.image_part(block.images[0])
        elif isinstance(block.node, dict) and "text" in block.node:
            part = block.node | {"text": block.text}
        else:
            part = self.text_part(block.text)
        return with_marker(part, block.marker)

    def _content(self, block: Block, original: Any, marker: Marker | None = None) -> Any:
        """An edited result's content, with `marker` on its last part; a bare string if it came as one and can be."""
        if not isinstance(original, list):
            if not (block.images or (marker and block.text.strip())):
                return block.text if block.new_content else original
            original = [self.text_part(block.text)]
        parts = [unmarked(part) for part in original]
        # Where only a marker came or went, the parts must stay as they are, or the prefix would change with it.
        if block.new_content:
            text = next((part for part in parts if "text" in part), self.text_part("")) | {"text": block.text}
            # The client's own image parts keep their settings; only pxcache's pages state their size.
            own = (part for part in parts if "text" not in part)
            images = [self.image_part(image) if image.size else next(own) for image in block.images]
            parts = [text] * bool(block.text) + images
        return parts[:-1] + [with_marker(last, marker) for last in parts[-1:]]


def marker_of(node: Json) -> Marker | None:
    for field in _MARKER_FIELDS:
        if field in node and isinstance(node[field], dict):
            return Marker(field, node[field])
    return None


def unmarked(node: Json) -> Json:
    return {key: value for key, value in node.items() if key not in _MARKER_FIELDS}


def with_marker(node: Json, marker: Marker | None) -> Json:
    return unmarked(node) | ({marker.field: marker.value} if marker else {})


def tool_block(node: Json, message: int | None = None, *, fixed: bool = False) -> Block:
    name = definition(node).get("name") or node.get("type") or next(iter(node), "")
    text, hidden = as_text(unmarked(node)), node.get("defer_loading") is True
    return Block(
        Kind.TOOL,
        "tool",
        text,
        node,
        message,
        spelled(name),
        marker=marker_of(node),
        static=True,
        fixed=fixed,
        hidden=hidden,
    )


def definition(tool: Json) -> Json:
    """The object in which a tool has its name, description and schema."""
    inner = tool.get("function")
    return inner if isinstance(inner, dict) else tool


_TEXT_KINDS = {"user": Kind.TEXT, "assistant": Kind.REPLY, "system": Kind.SYSTEM, "developer": Kind.SYSTEM}


def text_block(node: Json | str, role: str, message: int | None) -> Block:
    kind = _TEXT_KINDS.get(role, Kind.OPAQUE)
    if isinstance(node, str):
        return Block(kind, role, node, node, message)
    fixed = bool(node.get("citations") or node.get("annotations"))
    return Block(kind, role, string(node["text"]), node, message, marker=marker_of(node), fixed=fixed)


def unknown_block(node: Json, role: str, message: int | None) -> Block:
    block = opaque(unmarked(node), role, message, node.get("type"))
    block.node, block.marker = node, marker_of(node)
    return block


def merged(parts: Iterable[Block], result: Block) -> Block:
    """`result`, given the content of the parts that it is made of."""
    texts = []
    for part in parts:
        result.marker = part.marker or result.marker
        result.images += part.images
        result.fixed |= part.fixed
        if not part.images:
            texts.append(part.text)
    result.text = "\n".join(texts)
    return result


def mark_leading_system(blocks: list[Block]) -> list[Block]:
    """System messages ahead of the conversation are the system prompt; tools added after it are history."""
    leading = True
    for block in blocks:
        block.static = leading = leading and (block.static or block.kind is Kind.SYSTEM)
    return blocks


def settings_of(body: Json, *paths: str) -> dict[str, str]:
    return {path: as_text(value) for path in paths if (value := dig(body, *path.split("."))) is not None}


def dig(value: Any, *keys: str) -> Any:
    """The member at the end of `keys`, or None if the way there is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


def listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError("expected a list")
    return value


def word(value: Any) -> str:
    """An id, a model or a status from a reply. Prose is dropped: it goes into logs, and may quote the prompt."""
    return value if isinstance(value, str) and _NAME.fullmatch(value) else ""


def identifier(value: Any) -> str:
    """A stored response's id. Some gateways pack their state into long ones, which a hash stands in for."""
    return word(value) or (sha256(value.encode()).hexdigest() if value and isinstance(value, str) else "")


def error_name(holder: Json) -> str:
    """The provider's name for the error that `holder` reports; empty if it reports none."""
    error = holder.get("error")
    names = (word(dig(error, field)) for field in ("code", "type", "status"))
    return next(filter(None, names), "error" if error else "")
