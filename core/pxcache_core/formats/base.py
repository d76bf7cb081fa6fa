"""What a wire format must provide, and the reading and writing that all formats share."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from pxcache_core.formats.redaction import REDACTED, redacted
from pxcache_core.prompt.blocks import Block, Image, Kind, Marker, Prompt
from pxcache_core.prompt.jsonio import Json, as_text, dumps, parse, spelled
from pxcache_core.prompt.memo import common_length
from pxcache_core.prompt.usage import Reply

_MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint", "cachePoint")
_MESSAGE = attrgetter("message")
_NAME = re.compile(r"[\w.:/@\[\]-]{1,200}")


class Messages(NamedTuple):
    """The messages of a body as written, so that the next request need write only those that differ."""

    blocks: list[Block] = []  # noqa: RUF012 (never changed)
    starts: list[int] = []  # noqa: RUF012 (where each message begins among the blocks)
    written: list[Any] = []  # noqa: RUF012
    reused: int = 0  # how many of the blocks were not written anew

    def before(self, index: int) -> "Messages":
        """Return the messages that hold the client's blocks before `index`. The last may hold later blocks too."""
        end = bisect_left(self.blocks, index, key=attrgetter("index"))
        return Messages(self.blocks[:end], self.starts[: bisect_left(self.starts, end)], self.written)

    def newly_written(self, blocks: list[Block]) -> list[Block]:
        """Return `blocks`, which these were written from, without the turns that were not written anew."""
        return [*_loose(blocks), *self.blocks[self.reused :]] if self.reused else blocks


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
        """Return the body as a Prompt. One of the wrong shape may raise any of `formats.SHAPE_ERRORS`."""

    @abstractmethod
    def hear(self, event: Json, reply: Reply) -> None:
        """Add a whole reply, or one event of a streamed one, to `reply`."""

    @abstractmethod
    def text_part(self, text: str) -> Json: ...

    @abstractmethod
    def image_part(self, image: Image) -> Json: ...

    @abstractmethod
    def _tool_part(self, block: Block) -> Json:
        """Return the JSON for an edited call or result."""

    @abstractmethod
    def _write_system(self, body: Json, blocks: list[Block]) -> None:
        """Put in `body` the system blocks that no message holds."""

    @abstractmethod
    def shortest_reply(self, body: Json) -> Json:
        """`body`, asking for the least output that the provider allows, unstreamed."""

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        """Return the path and body that have the provider count this request's tokens, or None if it cannot."""
        return None

    def stores_responses(self, body: Json) -> bool:
        """Return whether a later request may continue the reply to this one by its id."""
        return False

    def write(self, prompt: Prompt, blocks: list[Block], messages: Messages | None = None) -> Json:
        """Return the body that holds `blocks`, sharing all that did not change. `messages` are its own, if written."""
        return self._written(prompt.body, prompt, blocks, messages)

    def _written(self, holder: Json, prompt: Prompt, blocks: list[Block], messages: Messages | None) -> Json:
        """Return an edited copy of `holder`, which is the prompt's body less any wrapper."""
        body, originals = dict(holder), self.messages(prompt.body)
        tools = [block for block in _loose(blocks) if block.kind is Kind.TOOL]
        system = [block for block in _loose(blocks) if block.kind is not Kind.TOOL]
        written = (messages or self.write_messages(prompt, blocks, Messages())).written
        if written != originals:  # members that are the same object are not compared further
            body[self.messages_key] = written
        if any(block.edited for block in tools):
            self._write_tools(body, [_with_credentials(self._part(block), block, prompt) for block in tools])
        if any(block.edited for block in system):
            self._write_system(body, system)
        return body

    def has_room_after(self, block: Block) -> bool:
        """Return whether user text and images may join the message that holds `block`."""
        return block.role == "user" and (self.results_in_user_messages or not block.is_tool_part)

    def messages(self, body: Json) -> list[Any]:
        """Return the body's messages: its own list and not a copy, where it has one."""
        messages: list[Any] = body[self.messages_key]
        return messages

    def write_messages(self, prompt: Prompt, blocks: list[Block], earlier: Messages) -> Messages:
        """Write the messages that hold `blocks`. Whole turns that `earlier` has alike are not written again."""
        static = list(takewhile(attrgetter("static"), blocks))
        held = [*(block for block in static if block.message is not None), *blocks[len(static) :]]
        kept = max(bisect_left(earlier.starts, common_length(earlier.blocks, held)) - 1, 0)
        while kept and not held[earlier.starts[kept]].role == "assistant" != held[earlier.starts[kept] - 1].role:
            kept -= 1
        at = reused = earlier.starts[kept] if kept else 0
        starts, written, originals = earlier.starts[:kept], earlier.written[:kept], self.messages(prompt.body)
        sizes = Counter(map(_MESSAGE, prompt.blocks[max(held[at - 1].index, 0) if kept else 0 :]))
        for index, run in groupby(held[at:], key=_MESSAGE):
            group = list(run)
            if index is None:
                written.append({"role": "user", self.parts_key: self._parts(group)})
            elif len(group) == sizes[index] and not any(block.edited for block in group):
                written.append(originals[index])
            else:
                written.append(self._write_message(originals[index], group))
            starts.append(at)
            at += len(group)
        return Messages(held, starts, written, reused)

    def _write_message(self, original: Json, blocks: list[Block]) -> Json:
        return original | {self.parts_key: self._parts(blocks)}

    def _parts(self, blocks: list[Block]) -> list[Json]:
        return [self._part(block) for block in blocks]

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
        """Return an edited result's content, with `marker` on its last part. A bare string stays one if it can."""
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


def _loose(blocks: list[Block]) -> list[Block]:
    """Return the tools and system blocks that no message holds."""
    return [block for block in takewhile(attrgetter("static"), blocks) if block.message is None]


def _with_credentials(tool: Json, block: Block, prompt: Prompt) -> Json:
    """Return the request's own copy of a tool, if `tool` was written from text that lacks its credentials."""
    if not block.edited or REDACTED not in block.text:
        return tool
    wanted = dumps(unmarked(tool), sort_keys=True)
    own = (b.node for b in (block, *prompt.tools) if dumps(redacted(unmarked(b.node)), sort_keys=True) == wanted)
    return with_marker(next(own, tool), block.marker)


def marker_of(node: Json) -> Marker | None:
    for field in _MARKER_FIELDS:
        if field in node and isinstance(node[field], dict):
            return Marker(field, node[field])
    return None


def without(node: Json, *keys: str) -> Json:
    return {key: value for key, value in node.items() if key not in keys}


def unmarked(node: Json) -> Json:
    return without(node, *_MARKER_FIELDS)


def with_marker(node: Json, marker: Marker | None) -> Json:
    return unmarked(node) | ({marker.field: marker.value} if marker else {})


def has_program_caller(node: Json) -> bool:
    """Return whether a call or a result names a caller other than the model, such as code execution."""
    return dig(node, "caller", "type") not in (None, "direct")


def tool_block(node: Json, message: int | None = None, *, fixed: bool = False) -> Block:
    name = definition(node).get("name") or node.get("type") or next(iter(node), "")
    text, hidden = as_text(redacted(unmarked(node))), node.get("defer_loading") is True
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
    """Return the object in which a tool has its name, description and schema."""
    inner = tool.get("function") or tool.get("toolSpec")
    return inner if isinstance(inner, dict) else tool


_TEXT_KINDS = {"user": Kind.TEXT, "assistant": Kind.REPLY, "system": Kind.SYSTEM, "developer": Kind.SYSTEM}


def text_block(node: Json | str, role: str, message: int | None) -> Block:
    kind = _TEXT_KINDS.get(role, Kind.OPAQUE)
    if isinstance(node, str):
        return Block(kind, role, node, node, message)
    fixed = bool(node.get("citations") or node.get("annotations"))
    return Block(kind, role, string(node["text"]), node, message, marker=marker_of(node), fixed=fixed)


def opaque(node: Any, role: str, message: int | None, name: Any = "") -> Block:
    """Return a block that is carried and never interpreted. Its text lacks credentials and attached files."""
    files: list[int] = []
    block = Block(
        Kind.OPAQUE, role, as_text(redacted(node, files)), node, message, name=spelled(name or ""), fixed=True
    )
    block.hashed, block.attached = dumps(node) if REDACTED in block.text else b"", sum(files)
    return block


def unknown_block(node: Json, role: str, message: int | None) -> Block:
    block = opaque(unmarked(node), role, message, node.get("type"))
    block.node, block.marker, block.inner_markers = node, marker_of(node), tuple(_markers_inside(node))
    return block


def _markers_inside(node: Json) -> Iterator[Marker]:
    """Yield the markers on the parts that a document, a search result or a server tool's result holds."""
    for held in (node.get("source"), node.get("content")):
        for part in objects(held if isinstance(held, list) else [held]):
            yield from _markers_inside(part)
            if marker := marker_of(part):
                yield marker


def merged(parts: Iterable[Block], result: Block) -> Block:
    """Fill `result` with the text, images and marker of its parts, and return it."""
    texts, own = [], result.markers
    for part in parts:
        result.marker = part.marker or result.marker
        result.inner_markers += part.markers
        result.images += part.images
        result.fixed |= part.fixed
        result.attached += part.attached
        if not part.images:
            texts.append(part)
    if result.marker:  # it stands for the last of them all
        result.inner_markers = (*result.inner_markers, *own)[:-1]
    result.text = "\n".join(part.text for part in texts)
    if any(part.hashed for part in texts):
        result.hashed = b"\n".join(part.hashed or part.text.encode() for part in texts)
    return result


def mark_leading_system(blocks: list[Block]) -> list[Block]:
    """Mark the system messages ahead of the conversation as static. Tools that are added later count as history."""
    leading = True
    for block in blocks:
        block.static = leading = leading and (block.static or block.kind is Kind.SYSTEM)
    return blocks


def settings_of(body: Json, *paths: str) -> dict[str, str]:
    return {path: as_text(value) for path in paths if (value := dig(body, *path.split("."))) is not None}


def dig(value: Any, *keys: str) -> Any:
    """Return the nested member that `keys` lead to, or None if one of them is missing."""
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
    """Return a reply's id, model or status, or "" for prose, which may quote the prompt and must not be logged."""
    return value if isinstance(value, str) and _NAME.fullmatch(value) else ""


def identifier(value: Any) -> str:
    """Return a stored response's id, or its hash if it is not a plain word: some gateways pack their state into it."""
    return word(value) or (sha256(value.encode()).hexdigest() if value and isinstance(value, str) else "")


def error_name(holder: Json) -> str:
    """Return the provider's name for the error that `holder` reports, or "" if it reports none."""
    error = holder.get("error")
    names = (word(dig(error, field)) for field in ("code", "type", "status"))
    return next(filter(None, names), "error" if error else "")
