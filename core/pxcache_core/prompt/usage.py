"""What a reply says about its request, in the same terms for every provider."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct

from pxcache_core.prompt.blocks import Block, Call
from pxcache_core.prompt.jsonio import Json

REGIONAL = "regional"  # the tier of a request that is served within a chosen region

_TIERS = ("batch", "flex", "priority", "fast", "ultrafast", REGIONAL)
_CONVERSATION_PASSES = ("message", "fallback_message")
_CUT_OFF = ("max_tokens", "length", "max_output_tokens", "MAX_TOKENS")


class Counts(Struct, frozen=True):
    """Token counts. None means that the provider did not say. `input` is fresh, read and written together."""

    input: int | None = None
    fresh: int | None = None
    read: int | None = None
    written: int | None = None
    written_by_lifetime: dict[str, int] = {}
    output: int | None = None

    @classmethod
    def of_total(cls, total: Any, read: Any, written: Any, lifetimes: Json, output: Any) -> Self:
        """Return the counts for a provider whose input count includes the cached part."""
        total, read, written, output = count(total), count(read), count(written), count(output)
        if total == 0:  # no request is empty, so this is a gateway's placeholder
            return cls(output=output or None)
        if total and written:
            read = read or 0
            if read + written > total and read >= written:  # OpenRouter may list written tokens as read too
                read -= written
        fresh = None if total is None or read is None else max(total - read - (written or 0), 0)
        by_lifetime = {name: tokens for name, value in lifetimes.items() if (tokens := count(value))}
        return cls(total, fresh, read, written, by_lifetime, output)


class Pass(Counts, frozen=True):
    """One of several calls of a model that the provider made, and billed, for one request."""

    kind: str = "message"  # or work beside the conversation: compaction, advisor_message, tool_use
    model: str = ""  # where it may differ from the request's


class Usage(Counts, frozen=True):
    """A reply's counts, with all else that decides their price.

    With several `passes`, the output is that of all, and the input is that of the request as it was sent.
    """

    tiers: tuple[str, ...] = ()  # as the model table names them
    passes: tuple[Pass, ...] = ()  # all of them, if the provider told several apart
    summed: bool = False  # server-side tools ran, and the counts add up passes that are not told apart

    def with_passes(self, passes: Sequence[Pass]) -> "Usage":
        """Return the usage of a reply that took these passes."""
        first = next((one for one in passes if one.kind in _CONVERSATION_PASSES), passes[0])
        outputs = [one.output for one in passes if one.output is not None]
        counts = first.input, first.fresh, first.read, first.written, first.written_by_lifetime
        return Usage(*counts, sum(outputs) if outputs else None, tiers=self.tiers, passes=tuple(passes))

    @property
    def size(self) -> int | None:
        """The request's size in tokens, if the counts tell it."""
        return None if self.summed else self.input

    @property
    def compacted(self) -> bool:
        """Whether the provider replaced the history by a summary."""
        return any(one.kind == "compaction" for one in self.passes)

    @property
    def last_pass(self) -> Counts:
        """The counts of the conversation's last pass, whose input is the size of the context."""
        return next((one for one in reversed(self.passes) if one.kind in _CONVERSATION_PASSES), self)

    @property
    def hit_rate(self) -> float | None:
        return self.read / self.input if self.input and self.read is not None else None


class Quota(Struct, frozen=True):
    """How much of one of a subscription's limits is used."""

    window: str  # its length, such as 5h or 7d
    used: float  # 1 is all of it
    resets: float | None = None  # in seconds since 1970


class StreamedPart(Struct):
    """One content block of a streamed reply, which has begun and not yet ended."""

    start: Json
    pieces: defaultdict[str, list[str]]  # the text that has come since, by the field of the deltas that held it


class Reply(Struct):
    """What pxcache keeps of a reply. It is filled in event by event while the reply passes."""

    id: str = ""
    model: str = ""
    usage: Usage = Usage()
    quota: list[Quota] = []
    stop: str = ""
    refused: bool = False
    error: str = ""  # the provider's name for an error; never its message, which may quote the prompt
    diagnosis: str = ""  # the provider's own reason for a cache miss
    text: list[str] = []
    idents: list[str] = []  # call ids and reasoning signatures, by which a later request is known to hold this reply
    calls: dict[str, Call] = {}
    called: set[str] = set()  # the tools' names, in a format whose calls are not collected
    blocks: list[Block] = []  # the reply as a later request would hold it, where the format tells
    reported: Json = {}  # usage fields so far
    server_tools: list[str] = []  # the names of those that the provider ran for it
    pending: set[str] = set()  # the ids of the provider's own calls that have no result yet
    unfinished: set[str] = set()  # the ids of the calls whose streamed input has not ended as valid JSON
    streamed: dict[str, StreamedPart] = {}  # by the index that the stream gives each

    @property
    def was_cut_off(self) -> bool:
        """Whether a limit on output ended the reply."""
        return self.stop in _CUT_OFF

    @property
    def known_calls(self) -> dict[str, Call]:
        """The calls that are known exactly: their input is whole, and no other call has their id."""
        uses = Counter(self.idents)
        return {ident: call for ident, call in self.calls.items() if uses[ident] == 1 and ident not in self.unfinished}

    def report(self, usage: Json) -> Json:
        """Merge in a usage report. Counts are cumulative, so a later one wins unless it is missing or zero."""
        self.reported = _merged(self.reported, usage)
        return self.reported


def _merged(earlier: Json, later: Json) -> Json:
    merged = dict(earlier)
    for field, value in later.items():
        if isinstance(value, dict) and isinstance(known := earlier.get(field), dict):
            merged[field] = _merged(known, value)
        elif value or earlier.get(field) is None:
            merged[field] = value
    return merged


def tiers_of(*names: Any) -> tuple[str, ...]:
    """Return those of a reply's names for its tiers that can change a price."""
    return tuple({name: None for name in names if name in _TIERS})


def count(value: Any) -> int | None:
    """Return a reported token count, or None for a value that is not one."""
    return value if type(value) is int and 0 <= value < 2**53 else None
