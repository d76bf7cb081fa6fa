"""What kind of text a result holds, and the tool's output apart from what the client added to it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import accumulate, chain, filterfalse

from pxcache_core.agents.notices import is_counter, notice_spans
from pxcache_core.prompt.jsonio import as_text, try_parse

REMINDER, REMINDER_CLOSE = "<system-reminder>", "</system-reminder>"

_SAMPLE_CHARS = 4000
_LOG_LINE = re.compile(
    r"^.{0,40}?(?:\d\d:\d\d:\d\d|\b(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR)\b)|(?:PASSED|FAILED|\.\.\. ok)\b",
    re.MULTILINE,
)
_EXIT_STATUS = re.compile(
    r"""(?:<returncode>|<exit_code>|"exit_code":\s?|^Exit [Cc]ode:? |"""
    r"""(?:[Cc]ommand|[Pp]rocess) (?:exited|completed|finished) with (?:exit )?code )"""
    r"(-?\d{1,10})\b",
    re.MULTILINE,
)
_STATUS_CHARS = 300
_WRAPPED_OUTPUT = re.compile(r'"(?:output|stdout)":\s?("[^"\\]*+(?:\\.[^"\\]*+)*+")')


class Bucket(StrEnum):
    """Kinds of text that tokenize differently."""

    STATIC = "static"
    REMINDER = "reminder"
    JSON = "json"
    LOG = "log"
    PROSE = "prose"  # and code
    HISTORY = "history"
    THINKING = "thinking"  # that is billed in full, but that the request holds only in its signature


def bucket_of(text: str) -> Bucket:
    sample = text[:_SAMPLE_CHARS].lstrip()
    if sample.startswith(REMINDER):
        return Bucket.REMINDER
    if sample.startswith(("{", "[")) and text.rstrip().endswith(("}", "]")) and '":' in sample:
        return Bucket.JSON
    lines = sample.count("\n")
    return Bucket.LOG if lines >= 5 and 3 * len(_LOG_LINE.findall(sample)) >= lines else Bucket.PROSE


def exit_status(text: str) -> int | None:
    """As agents report it, at the start or the end of a command's output."""
    found = _EXIT_STATUS.search(text[:_STATUS_CHARS]) or _EXIT_STATUS.search(text[-_STATUS_CHARS:])
    return int(found[1]) if found else None


@dataclass(frozen=True)
class Envelope:
    """What a client adds to a tool's output: a JSON record around it, and notices to the model. No step touches it."""

    record: tuple[str, str] | None = None  # the text on either side of the JSON string that holds the output
    leading: tuple[str, ...] = ()
    inside: tuple[tuple[int, str], ...] = ()  # each with its offset in `output`
    trailing: tuple[str, ...] = ()
    output: str = field(default="", repr=False)

    @property
    def before(self) -> str:
        """The text ahead of the output."""
        return (self.record[0] if self.record else "") + "".join(self.leading)

    @property
    def after(self) -> str:
        """The text that follows the output."""
        return "".join(self.trailing) + (self.record[1] if self.record else "")

    @property
    def instructions(self) -> tuple[str, ...]:
        """The notices that must stay in view: all but those that certainly are only counters."""
        beside = [text[start:end] for text in self.record or () for start, end in notice_spans(text)]
        notices = (*self.leading, *(notice for _, notice in self.inside), *self.trailing, *beside)
        return tuple(notice for notice in notices if not is_counter(notice))

    @property
    def shifts_lines(self) -> bool:
        """Whether a notice stands ahead of some of the output, whose lines then have other numbers in the result."""
        return bool(self.leading or self.inside)

    def wrap(self, output: str) -> str:
        """Return the result with `output` in it. Notices from the middle of an output that has changed follow it."""
        pieces, at, is_same = list(self.leading), 0, output == self.output
        for offset, notice in self.inside:
            stop = offset if is_same else len(output)
            pieces += [output[at:stop], notice]
            at = stop
        text = "".join([*pieces, output[at:], *self.trailing])
        return f"{self.record[0]}{as_text(text)}{self.record[1]}" if self.record else text

    def wrap_stub(self, stub: str) -> str:
        """Return the result with `stub` for its output. The record and the instructions stay; counters go."""
        return replace(
            self,
            leading=tuple(filterfalse(is_counter, self.leading)),
            inside=tuple(placed for placed in self.inside if not is_counter(placed[1])),
            trailing=tuple(filterfalse(is_counter, self.trailing)),
        ).wrap(stub)


def unwrap(text: str) -> tuple[str, Envelope]:
    """Return the output in `text`, and the envelope that gives `text` back exactly.

    A text that holds nothing but notices is returned as it is.
    """
    found = _WRAPPED_OUTPUT.search(text) if '"exit_code"' in text or '"chunk_id"' in text else None
    if found and 2 * len(found[1]) > len(text):
        output = try_parse(found[1])
        if isinstance(output, str) and as_text(output) == found[1]:
            envelope = replace(_notices_apart(output), record=(text[: found.start(1)], text[found.end(1) :]))
            return envelope.output, envelope
    envelope = _notices_apart(text)
    return envelope.output, envelope


def is_only_notices(text: str) -> bool:
    """Return whether `text` is the client's words to the model, with no output beside them."""
    spans = notice_spans(text)
    return bool(spans) and not any(piece.strip() for piece in _between(text, spans))


def _between(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """Return the text ahead of each span, and the text after the last."""
    edges = [0, *chain.from_iterable(spans), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _notices_apart(text: str) -> Envelope:
    spans = notice_spans(text)
    pieces, notices = _between(text, spans), [text[start:end] for start, end in spans]
    filled = [at for at, piece in enumerate(pieces) if piece.strip()]
    if not filled:
        return Envelope(output=text)
    first, last = filled[0], filled[-1]
    leading = [pieces[at] + notices[at] for at in range(first)]
    if leading and pieces[first].startswith("\n"):  # so that the output still starts on a line of its own
        leading[-1], pieces[first] = f"{leading[-1]}\n", pieces[first][1:]
    inside = zip(accumulate(map(len, pieces[first:last])), notices[first:last], strict=True)
    trailing = [notices[at] + pieces[at + 1] for at in range(last, len(notices))]
    return Envelope(None, tuple(leading), tuple(inside), tuple(trailing), "".join(pieces[first : last + 1]))


def tagged_spans(text: str, tag: str) -> Iterator[slice]:
    """Yield the whole blocks with this tag that start a line; one that is only mentioned in a sentence is none."""
    opening, closing, at = f"<{tag}>", f"</{tag}>", 0
    while (start := text.find(opening, at)) >= 0:
        at = start + len(opening)
        if start == 0 or text[start - 1] == "\n":
            if (close := text.find(closing, at)) < 0:
                return
            at = close + len(closing)
            yield slice(start, at)
