"""What OpenAI's two formats have in common: content parts, service tiers, and the settings that void the cache."""

from collections.abc import Iterator
from typing import Any

from msgspec import structs

from pxcache_core.formats import parts
from pxcache_core.formats.fields import dig, listed, string, word
from pxcache_core.prompt.blocks import Block, Image, Kind
from pxcache_core.prompt.jsonio import Json, as_text
from pxcache_core.prompt.usage import Reply, Usage, tiers_of

CACHE_SETTINGS = ("prompt_cache_key", "service_tier", "tool_choice")
LEAST_OUTPUT_TOKENS = 16  # a reasoning model refuses a cap of 1, and some gateways any below this

_TEXT_TYPES = frozenset({"text", "input_text", "output_text"})
_IN_MEMORY_LIFETIME = "5m"  # the least of the five to ten minutes that OpenAI states


def cache_lifetime(body: Json) -> str:
    """Return the name of the lifetime that a request sets for its cache entries, or "" if it sets none."""
    lifetime = word(dig(body, "prompt_cache_options", "ttl"))
    if not lifetime and body.get("prompt_cache_retention") in ("in_memory", "in-memory"):
        return _IN_MEMORY_LIFETIME
    return lifetime


def read_content(content: Any, role: str, message: int | None) -> Iterator[Block]:
    if isinstance(content, str):
        yield parts.text_block(content, role, message)
        return
    for part in listed(content):
        if part.get("type") in _TEXT_TYPES:
            yield parts.text_block(part, role, message)
        elif part.get("type") in ("image_url", "input_image"):
            yield Block(Kind.IMAGE, role, "", part, message, images=(_image(part),), marker=parts.marker_of(part))
        else:
            yield parts.unknown_block(part, role, message)


def _image(part: Json) -> Image:
    url = string(dig(part, "image_url", "url") or part.get("image_url") or as_text(part.get("file_id")))
    header, _, data = url.partition(";base64,")
    if data:
        return Image(data, header.removeprefix("data:"))
    return Image(url, "")


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def note_tier(response: Json, reply: Reply) -> None:
    """Note the service tier, which is stated beside the usage and may change until the reply ends."""
    tier = word(response.get("service_tier"))
    if tier == "fast":
        tier = "priority"
    if tier:
        reply.reported["service_tier"] = tier


def as_served(usage: Usage, reply: Reply) -> Usage:
    """Return the counts with the reply's tier, and with whether server-side tools added to them."""
    return structs.replace(usage, tiers=tiers_of(reply.reported.get("service_tier")), summed=bool(reply.server_tools))
