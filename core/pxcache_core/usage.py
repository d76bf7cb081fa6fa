"""What a reply says about its request, in the same terms for every provider."""

from typing import Any

from msgspec import Struct

from pxcache_core.jsonio import Json
from pxcache_core.prompt import Block, Call


class Usage(Struct, frozen=True):
    """Token counts. None means that the provider did not say. `input` is fresh, read and written together."""

    input: int | None = None
    fresh: int | None = None
    read: int | None = None
    written: int | None = None
    written_by_lifetime: dict[str, int] = {}
    output: int | None = None

    @classmethod
    def of_total(cls, total: Any, read: Any, written: Any, lifetimes: Json, output: Any) -> "Usage":
        """From a provider whose input count includes the cached part."""
        total, read, written = count(total), count(read), count(written)
        fresh = None if total is None or read is None else max(total - read - (written or 0), 0)
        by_lifetime = {name: tokens for name, value in lifetimes.items() if (tokens := count(value))}
        return cls(total, fresh, read, written, by_lifetime, count(output))

    @property
    def hit_rate(self) -> float | None:
        return self.read / self.input if self.input and self.read is not None else None


class Reply(Struct):
    """Filled in event by event while a reply passes."""

    id: str = ""
    model: str = ""
    usage: Usage = Usage()
    stop: str = ""
    refused: bool = False
    error: str = ""  # the provider's name for an error; never its message, which may quote the prompt
    diagnosis: str = ""  # the provider's own reason for a cache miss
    text: list[str] = []
    idents: list[str] = []  # call ids and reasoning signatures, by which a later request is known to hold this reply
    calls: dict[str, Call] = {}
    blocks: list[Block] = []  # the reply as a later request would hold it, where the format tells
    reported: Json = {}  # usage fields so far
    unfinished_input: list[str] = []  # the pieces of the call that is being streamed

    def report(self, usage: Json) -> Json:
        """Counts are cumulative, so the later value wins; a field left out keeps the earlier one."""
        self.reported |= {field: value for field, value in usage.items() if value is not None}
        return self.reported


def count(value: Any) -> int | None:
    """A token count as reported, or None for anything that is not one."""
    return value if type(value) is int and 0 <= value < 2**53 else None
