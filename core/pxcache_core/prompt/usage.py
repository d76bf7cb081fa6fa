"""What a reply says about its request, in the same terms for every provider."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

from msgspec import Struct, field

from pxcache_core.prompt.blocks import Block, Call, pending_server_calls
from pxcache_core.prompt.jsonio import Json

REGIONAL = "regional"  # the tier of a request that is served within a chosen region

_TIERS = ("batch", "flex", "priority", "fast", "ultrafast", REGIONAL)
_CONVERSATION_PASSES = ("message", "fallback_message")
_CUT_OFF = ("max_tokens", "length", "max_output_tokens", "MAX_TOKENS")


class Counts(Struct, frozen=True):
    """Token counts. A count that the provider did not report is None."""

    input: int | None = None  # Fresh, read and written tokens together, for every provider.
    fresh: int | None = None  # Input that was neither read from the cache nor written to it.
    # Input that was read from the cache. Gemini leaves out a zero, so a finished reply that names no read has 0.
    read: int | None = None
    written: int | None = None  # Input that was written to the cache.
    written_by_lifetime: dict[str, int] = {}  # The written tokens by lifetime, such as `5m` and `1h`.
    output: int | None = None  # The output, with reasoning. In a reply's usage, it is that of all passes.

    @classmethod
    def of_total(cls, total: Any, read: Any, written: Any, lifetimes: Json, output: Any) -> Self:
        """Return the counts for a provider whose input count includes the cached part."""
        total = count(total)
        read = count(read)
        written = count(written)
        output = count(output)
        if total == 0:  # no request is empty, so this is a gateway's placeholder
            return cls(output=output or None)
        if total and written:
            read = read or 0
            if read + written > total and read >= written:  # OpenRouter may list written tokens as read too
                read -= written
        fresh = None
        if total is not None and read is not None:
            fresh = max(total - read - (written or 0), 0)
        by_lifetime = {name: tokens for name, tokens in lifetimes.items() if count(tokens)}
        return cls(total, fresh, read, written, by_lifetime, output)


class Pass(Counts, frozen=True):
    """One of several calls of a model that the provider made, and billed, for one request."""

    # `message`, the last of which has the size of the context; `compaction`; `advisor_message`; or `tool_use` for the
    # input of Gemini's own tools.
    kind: str = "message"
    model: str = ""  # The model whose price applies, if the provider named one.


class Usage(Counts, frozen=True):
    """A reply's counts, with all else that decides their price.

    With several `passes`, the output is that of all, and the input is that of the request as it was sent.
    """

    tiers: tuple[str, ...] = ()  # The service tiers that the reply named, such as `flex`, `fast` or `regional`.
    # Each pass, if the provider called a model more than once. The input counts are then those of the first `message`
    # pass, which is the request as it was sent.
    passes: tuple[Pass, ...] = ()
    # Server-side tools ran, and the counts add up passes that the provider did not tell apart. The request's size is
    # then estimated.
    summed: bool = False

    def with_passes(self, passes: Sequence[Pass]) -> "Usage":
        """Return the usage of a reply that took these passes."""
        first = next((one for one in passes if one.kind in _CONVERSATION_PASSES), passes[0])
        outputs = [one.output for one in passes if one.output is not None]
        return Usage(
            input=first.input,
            fresh=first.fresh,
            read=first.read,
            written=first.written,
            written_by_lifetime=first.written_by_lifetime,
            output=sum(outputs) if outputs else None,
            tiers=self.tiers,
            passes=tuple(passes),
        )

    @property
    def size(self) -> int | None:
        """The request's size in tokens, if the counts tell it."""
        if self.summed:
            return None
        return self.input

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
        if not self.input or self.read is None:
            return None
        return self.read / self.input


class Quota(Struct, frozen=True):
    """How much of one of a subscription's limits is used."""

    window: str  # The period that the limit covers, such as `5h` or `7d`.
    used: float  # The share that is used; 1 is all of it.
    resets: float | None = None  # When it starts again, in seconds since 1970.


class StreamedPart(Struct):
    """One content block of a streamed reply, which has begun and not yet ended."""

    start: Json
    # The text that has come since, by the field of the deltas that held it.
    pieces: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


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
    parts: list[Json] = []  # its finished content parts or output items, in a format whose replies can be continued
    read_parts: Callable[[list[Json]], list[Block]] | None = None  # that format's way to make blocks of them
    reported: Json = {}  # usage fields so far
    server_tools: list[str] = []  # the names of those that the provider ran for it
    unfinished: set[str] = set()  # the ids of the calls whose streamed input has not ended as valid JSON
    streamed: dict[Any, StreamedPart] = {}  # by the index that the stream gives each

    def add_part(self, part: Json, read_parts: Callable[[list[Json]], list[Block]]) -> None:
        self.parts.append(part)
        self.read_parts = read_parts

    @property
    def blocks(self) -> list[Block]:
        """The sealed blocks that a later request would hold for this reply, in Anthropic's format or in Responses.

        They are made anew at each use, so that the event loop need not make them, and a caller may change them.
        """
        if self.read_parts is None:
            return []
        return [block.seal() for block in self.read_parts(self.parts)]

    @property
    def pending(self) -> set[str]:
        """The ids of the provider's own calls that have no result yet."""
        if not self.server_tools:
            return set()
        return pending_server_calls(self.blocks)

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
    for name, value in later.items():
        known = earlier.get(name)
        if isinstance(value, dict) and isinstance(known, dict):
            merged[name] = _merged(known, value)
        elif value or known is None:
            merged[name] = value
    return merged


def tiers_of(*names: Any) -> tuple[str, ...]:
    """Return those of a reply's names for its tiers that can change a price."""
    return tuple({name: None for name in names if name in _TIERS})


def count(value: Any) -> int | None:
    """Return a reported token count, or None for a value that is not one."""
    if type(value) is int and 0 <= value < 2**53:
        return value
    return None
