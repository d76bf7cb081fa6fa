"""A request and its reply as a provider sees them, in no particular wire format, and what they cost in tokens."""

import base64
import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import Image

Json = dict[str, Any]
Kind = Literal["tool", "text", "image", "thinking", "call", "result", "other"]

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_BLOCK = 3
PATCH_PIXELS = 28


class Refusal(Exception):
    """A request that the provider answers with a 400."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextmanager
def refusing_malformed() -> Iterator[None]:
    """Turn the errors that a body of the wrong shape causes into a Refusal."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise Refusal(f"The request body is malformed: {type(error).__name__}: {error}") from error


def text_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARACTERS_PER_TOKEN)


def canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    data: bytes = field(repr=False)

    @classmethod
    def decode(cls, media_type: str, encoded: str) -> "Picture":
        try:
            data = base64.b64decode(encoded, validate=True)
            with Image.open(io.BytesIO(data)) as image:
                require(image.get_format_mimetype() == media_type, f"Image does not match media type {media_type}")
                return cls(image.width, image.height, data)
        except (ValueError, OSError, Image.DecompressionBombError) as error:
            raise Refusal("Could not process image") from error

    @property
    def tokens(self) -> int:
        return math.ceil(self.width / PATCH_PIXELS) * math.ceil(self.height / PATCH_PIXELS)


@dataclass(frozen=True)
class Block:
    """A prompt block without cache markers, compared as the provider compares them."""

    role: str
    kind: Kind
    text: str
    identity: str = field(default="", repr=False)  # canonical JSON of all that the provider reads in it
    call_id: str = ""
    pictures: tuple[Picture, ...] = ()

    @property
    def tokens(self) -> int:
        return TOKENS_PER_BLOCK + text_tokens(self.text) + sum(picture.tokens for picture in self.pictures)


@dataclass(frozen=True)
class Prompt:
    model: str
    blocks: tuple[Block, ...]
    minimum: int  # a prefix of fewer tokens is never cached
    markers: Mapping[int, int] | None = None  # block index to lifetime in seconds; None where caching is automatic
    settings: str = ""  # parameters whose change loses the cached messages, but not tools and system
    looks_back_by_turns: bool = False  # as OpenAI does; Anthropic counts blocks

    @property
    def tokens(self) -> int:
        return sum(block.tokens for block in self.blocks)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json | str  # a string for a tool that takes free text


@dataclass(frozen=True)
class Reply:
    """What the simulated model says."""

    text: str = ""
    calls: tuple[Call, ...] = ()
    thinking: str | None = None
    stop: Literal["done", "length", "refusal"] = "done"

    @property
    def tokens(self) -> int:
        calls = "".join(call.name + json.dumps(call.arguments) for call in self.calls)
        return text_tokens((self.thinking or "") + self.text + calls)
