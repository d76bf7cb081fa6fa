"""What a wire format must provide, and the writing of blocks back into a body, which all formats share.

Writing copies as little as it can. A block that was not edited is written as the very JSON that it was read from,
and so is a message whose blocks are all there and unedited.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from pxcache_core.formats.parts import REDACTED, parsed_tool, redacted, unmarked, with_marker
from pxcache_core.prompt.blocks import Block, Image, Kind, Marker, Prompt
from pxcache_core.prompt.jsonio import Json, dumps, parse
from pxcache_core.prompt.memo import common_length
from pxcache_core.prompt.updates import ChangeKind, Update
from pxcache_core.prompt.usage import Reply


class Messages(NamedTuple):
    """The messages of a body as written, so that the next request need write only those that differ."""

    blocks: list[Block] = []  # noqa: RUF012 (never changed)
    starts: list[int] = []  # noqa: RUF012 (where each message begins among the blocks)
    written: list[Any] = []  # noqa: RUF012 (the JSON of each message)
    reused: int = 0  # how many of the blocks were not written anew

    def before(self, index: int) -> "Messages":
        """Return the messages that hold the client's blocks before `index`. The last may hold later blocks too."""
        end = bisect_left(self.blocks, index, key=attrgetter("index"))
        return Messages(self.blocks[:end], self.starts[: bisect_left(self.starts, end)], self.written)

    def newly_written(self, blocks: list[Block]) -> list[Block]:
        """Return `blocks`, which these messages were written from, without the turns that were reused."""
        if not self.reused:
            return blocks
        return _outside_messages(blocks) + self.blocks[self.reused :]

    def shared_with(self, blocks: list[Block]) -> int:
        """Return how many of these messages can stand for the start of `blocks`: whole turns, all of them alike."""
        shared = bisect_left(self.starts, common_length(self.blocks, blocks)) - 1
        while shared > 0:
            start = self.starts[shared]
            if blocks[start].role == "assistant" and blocks[start - 1].role != "assistant":
                return shared
            shared -= 1
        return 0


class Wire(ABC):
    """One wire format. It reads a body into blocks, writes blocks back, and reads replies. It decides nothing."""

    name: ClassVar[str]
    messages_key: ClassVar[str] = "messages"
    parts_key: ClassVar[str] = "content"
    images_in_results: ClassVar[bool] = True
    takes_markers: ClassVar[bool] = False
    results_in_user_messages: ClassVar[bool] = False
    effort_holder: ClassVar[str] = ""  # the body's object that has the field `effort`
    update_betas: ClassVar[dict[ChangeKind, tuple[str, ...]]] = {}  # any one will do, and pxcache asks for the first

    @abstractmethod
    def read(self, body: Json) -> Prompt:
        """Return the body as a Prompt. One of the wrong shape may raise any of `formats.SHAPE_ERRORS`."""

    @abstractmethod
    def read_event(self, event: Json, reply: Reply) -> None:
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
        """Return `body` asking for an unstreamed reply with the least output that the provider allows."""

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        """Return the path and body that have the provider count this request's tokens, or None if it cannot."""
        return None

    def stores_responses(self, body: Json) -> bool:
        """Return whether a later request may continue the reply to this one by its id."""
        return False

    def has_room_after(self, block: Block) -> bool:
        """Return whether user text and images may join the message that holds `block`."""
        return block.role == "user" and (self.results_in_user_messages or not block.is_tool_part)

    def update_parts(self, updates: Sequence[Update]) -> Iterator[tuple[str, Json]]:
        """Yield the role and the JSON of each part that tells these updates. A run of one role is one message."""
        raise NotImplementedError

    def _update_message(self, role: str, parts: list[Json]) -> Json:
        raise NotImplementedError

    def changed_by_messages(self, prompt: Prompt) -> set[ChangeKind]:
        """Return what the client itself changes by messages. An update of that kind would override those."""
        return set()

    def dormant_tool(self, tool: Json, *, may_be_referred_to: bool) -> Json | None:
        """Return what must be declared in place of a tool that is left out, if the provider needs anything."""
        return None

    def messages(self, body: Json) -> list[Any]:
        """Return the body's messages: its own list and not a copy, where it has one."""
        messages: list[Any] = body[self.messages_key]
        return messages

    def write(self, prompt: Prompt, blocks: list[Block], messages: Messages | None = None) -> Json:
        """Return the body that holds `blocks`. A caller that has run `write_messages` on them passes its result."""
        return self._write_into(dict(prompt.body), prompt, blocks, messages)

    def _write_into(self, body: Json, prompt: Prompt, blocks: list[Block], messages: Messages | None) -> Json:
        """Put whatever changed into `body`, which is a copy of the prompt's body less any wrapper, and return it."""
        messages = messages or self.write_messages(prompt, blocks, Messages())
        if messages.written != self.messages(prompt.body):  # quick, since unedited messages are the same objects
            body[self.messages_key] = messages.written
        head = _outside_messages(blocks)
        tools = [block for block in head if block.kind is Kind.TOOL]
        own_head = _outside_messages(prompt.blocks)
        own_tools = sum([block.kind is Kind.TOOL for block in own_head])
        if len(tools) != own_tools or any(block.edited for block in tools):
            self._write_tools(body, [_with_credentials(self._part(block), block, prompt) for block in tools])
        system = [block for block in head if block.kind is not Kind.TOOL]
        if len(system) != len(own_head) - own_tools or any(block.edited for block in system):
            self._write_system(body, system)
        return body

    def write_messages(self, prompt: Prompt, blocks: list[Block], earlier: Messages) -> Messages:
        """Write the messages that hold `blocks`. Whole turns that `earlier` has alike are not written again."""
        static = list(takewhile(attrgetter("static"), blocks))
        held = [block for block in static if block.message is not None] + blocks[len(static) :]
        shared = earlier.shared_with(held)
        reused = 0
        first_unwritten = 0  # among the client's blocks
        if shared:
            reused = earlier.starts[shared]
            first_unwritten = max(held[reused - 1].index, 0)
        original_sizes = Counter(map(attrgetter("message"), prompt.blocks[first_unwritten:]))
        originals = self.messages(prompt.body)
        starts = earlier.starts[:shared]
        written = earlier.written[:shared]
        at = reused
        for index, run in groupby(held[reused:], key=_message_or_role):
            group = list(run)
            if index == "user":
                written.append({"role": "user", self.parts_key: self._parts(group)})
            elif isinstance(index, str):
                parts = [with_marker(parse(block.text.encode()).value, block.marker) for block in group]
                written.append(self._update_message(index, parts))
            elif len(group) == original_sizes[index] and not any(block.edited for block in group):
                written.append(originals[index])
            else:
                written.append(self._write_message(originals[index], group))
            starts.append(at)
            at += len(group)
        return Messages(held, starts, written, reused)

    def _write_message(self, original: Json, blocks: list[Block]) -> Json:
        return original | {self.parts_key: self._parts(blocks)}

    def _write_tools(self, body: Json, tools: list[Json]) -> None:
        body["tools"] = tools
        if not tools:
            del body["tools"]

    def _parts(self, blocks: list[Block]) -> list[Json]:
        return [self._part(block) for block in blocks]

    def _part(self, block: Block) -> Json:
        """Return the JSON of one block, with its cache marker."""
        part: Json
        if not block.edited and isinstance(block.node, dict):
            return block.node
        if block.kind is Kind.TOOL:
            part = parsed_tool(block.text)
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

    def _result_content(self, block: Block, original: Any, marker: Marker | None = None) -> Any:
        """Return an edited result's content, with `marker` on its last part. A bare string stays one if it can."""
        if not isinstance(original, list):
            needs_parts = block.images or (marker and block.text.strip())
            if not needs_parts:
                return block.text if block.new_content else original
            original = [self.text_part(block.text)]
        parts = [unmarked(part) for part in original]
        # Where only a marker came or went, the parts must stay as they are, or the prefix would change with it.
        if block.new_content:
            parts = self._new_result_parts(block, parts)
        if parts:
            parts[-1] = with_marker(parts[-1], marker)
        return parts

    def _new_result_parts(self, block: Block, originals: list[Json]) -> list[Json]:
        """Return a result's new text as one part, and then its images. The client's own parts keep their settings."""
        parts = []
        if block.text:
            first_text = next((part for part in originals if "text" in part), self.text_part(""))
            parts.append(first_text | {"text": block.text})
        clients_images = (part for part in originals if "text" not in part)
        for image in block.images:
            if image.size:  # only pxcache's pages state their size
                parts.append(self.image_part(image))
            else:
                parts.append(next(clients_images))
        return parts


def _message_or_role(block: Block) -> int | str:
    """Return the index of the client's message that holds a block, or the role of the message that pxcache adds."""
    return block.role if block.message is None else block.message


def _outside_messages(blocks: list[Block]) -> list[Block]:
    """Return the tools and system blocks that no message holds."""
    return [block for block in takewhile(attrgetter("static"), blocks) if block.message is None]


def _with_credentials(tool: Json, block: Block, prompt: Prompt) -> Json:
    """Return the request's own copy of a tool, if `tool` was written from text that lacks its credentials."""
    if not block.edited or REDACTED not in block.text:
        return tool
    wanted = dumps(unmarked(tool), sort_keys=True)
    for own in (block, *prompt.tools):
        if own.node and dumps(redacted(unmarked(own.node)), sort_keys=True) == wanted:
            return with_marker(own.node, block.marker)
    return with_marker(tool, block.marker)
