"""The provider-neutral view of a request: blocks in the order in which the provider caches them."""

import base64
import contextlib
import io
from enum import StrEnum
from hashlib import sha256
from typing import Any

from msgspec import Struct, structs

from pxcache_core.jsonio import Json, Unreadable, as_text, parse, spelled

# Every note that pxcache writes into a prompt starts with this, so that a model can tell who is speaking.
SIGNATURE = "[pxcache"

_IMAGE_HEADER_CHARS = (4096, 200_000)  # a JPEG states its size only after its metadata
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")  # all that providers take


class Kind(StrEnum):
    TOOL = "tool"
    SYSTEM = "system"
    TEXT = "text"  # from the user's side
    IMAGE = "image"
    RESULT = "result"
    REPLY = "reply"  # the assistant's text
    THINKING = "thinking"
    CALL = "call"
    OPAQUE = "opaque"  # carried, never interpreted


class Marker(Struct, frozen=True):
    """A cache breakpoint, as the field that carries it."""

    field: str
    value: Json

    @property
    def lifetime(self) -> str:
        """As named in the model table; empty for the model's default."""
        return spelled(self.value.get("ttl") or "")


class Image(Struct, frozen=True):
    """Base64 data, or a reference to a file elsewhere. Only pxcache's own pages state size and hash."""

    data: str
    media_type: str = "image/png"
    size: tuple[int, int] | None = None
    sha: str = ""

    def measure(self) -> tuple[int, int] | None:
        if self.size:
            return self.size
        import PIL.Image  # slow to load, and most conversations hold no image

        for chars in _IMAGE_HEADER_CHARS:
            with contextlib.suppress(OSError, ValueError, PIL.Image.DecompressionBombError):
                header = io.BytesIO(base64.b64decode(self.data[:chars]))
                with PIL.Image.open(header, formats=_IMAGE_FORMATS) as image:
                    return image.size
        return None


class Call(Struct, frozen=True):
    """A tool call. For an agent that writes its commands into its replies, `source` is that reply."""

    name: str
    source: str
    parsed: Json | None = None

    @property
    def arguments(self) -> Json:
        if self.parsed is not None:
            return self.parsed
        if self.source.lstrip().startswith("{"):
            with contextlib.suppress(Unreadable):
                value: Json = parse(self.source.encode()).value
                return value
        return {"input": self.source}


class Block(Struct, gc=False):
    kind: Kind
    role: str
    text: str
    node: Any = None  # the JSON that it was read from; None for a block that pxcache adds
    message: int | None = None  # index of the message that holds it, if one does
    name: str = ""  # a tool's name, or the format's type for a result or an opaque block
    ident: str = ""  # the id of a call, or the signature of reasoning
    call: Call | None = None  # of a call, and of the result that answers it
    images: tuple[Image, ...] = ()
    marker: Marker | None = None
    extra: str = ""  # content beside the text that the cache also keys on
    signature: str = ""  # of the reasoning that led to a call, where the call itself carries it
    error: bool = False
    static: bool = False  # part of the tools or the leading system prompt
    fixed: bool = False  # holds something that a rewrite would damage
    hidden: bool = False  # in the body, but not in the prompt that the provider caches
    edited: bool = False  # differs from its node, if only by its marker
    new_content: bool = False  # its text or images differ from its node's
    index: int = 0  # its place among the client's blocks; for an added block, that of the block it goes with
    turn: int = 0  # how many assistant turns have begun up to here
    digest: bytes = b""

    def seal(self) -> "Block":
        """Fill in the digest, which for plain text is the SHA-256 of that text."""
        digest = sha256(self.text.encode())
        if self.extra or self.error or self.images:
            images = (image.sha or image.data for image in self.images)
            digest.update("\0".join(["", self.extra, "error" * self.error, *images]).encode())
        self.digest = digest.digest()
        return self

    def rewritten(self, text: str, images: tuple[Image, ...] | None = None) -> "Block":
        images = self.images if images is None else images
        return structs.replace(self, text=text, images=images, edited=True, new_content=True).seal()

    def marked(self, marker: Marker | None) -> "Block":
        return self if marker == self.marker else structs.replace(self, marker=marker, edited=True)

    @property
    def in_chain(self) -> bool:
        """Whether the ledger's keys cover this block."""
        return self.kind in _CHAINED

    @property
    def is_tool_part(self) -> bool:
        """A call or result in the format's own shape, as opposed to one that is spelled out as text."""
        return bool(self.name) and self.kind in (Kind.CALL, Kind.RESULT)

    @property
    def section(self) -> str:
        return "messages" if not self.static else "tools" if self.kind is Kind.TOOL else "system"


_CHAINED = frozenset({Kind.TEXT, Kind.IMAGE, Kind.RESULT})


class Prompt(Struct):
    body: Json
    blocks: list[Block]
    model: str = ""
    settings: dict[str, str] = {}  # the parameters that void the cache when they change
    marker: Marker | None = None  # a request-wide marker, which lands on the last block
    continues: str = ""  # the stored response that this request adds to
    structured: bool = False  # asks for a reply in a fixed schema
    pinned: bool = False  # must equal an earlier request
    trimmed: bool = False  # the provider may drop old content by itself

    @property
    def tools(self) -> list[Block]:
        return [b for b in self.blocks if b.static and b.kind is Kind.TOOL and not b.hidden]

    @property
    def system(self) -> list[Block]:
        return [b for b in self.blocks if b.static and b.kind is Kind.SYSTEM and not b.hidden]


def opaque(node: Any, role: str, message: int | None, name: Any = "") -> Block:
    return Block(Kind.OPAQUE, role, as_text(node), node, message, name=spelled(name or ""), fixed=True)
