"""What kind of text a result holds, and the tool's output apart from what the client added to it.

A client may put the output into a JSON record. It may also add notices, which are words for the model, such as a
folder's rules. Together these are the result's envelope. Steps work on the output alone, and then wrap it again.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import accumulate, chain, filterfalse

from pxcache_core.agents.shell import word_set
from pxcache_core.prompt.jsonio import as_text, try_parse

REMINDER = "<system-reminder>"
REMINDER_CLOSE = "</system-reminder>"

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

_NOTICE_TAGS = word_set("""
    system-reminder system_reminder total_tokens task-notification hook_context environment_details user_message
    feedback INSTRUCTIONS skill_content activated_skill
""")
_GEMINI_OPENING = "--- Newly Discovered Project Context ---"
_GEMINI_CLOSING = "--- End Project Context ---"
_CLOSINGS = {f"<{tag}": f"</{tag}>" for tag in _NOTICE_TAGS} | {_GEMINI_OPENING: _GEMINI_CLOSING}  # by opening mark
_CLOSING_TAG = re.compile(f"</(?:{'|'.join(_NOTICE_TAGS)})>")
_ANY_OPENING = "|".join(map(re.escape, _CLOSINGS))
# A mark counts at the edge of a line only, so that code and prose which mention it stay output.
_MARK = re.compile(
    rf"(?:\A|\n)(?P<opening>{_ANY_OPENING})(?![\w-])|(?P<attached><system-reminder)>\n"
    rf"|(?P<closing>{'|'.join(map(re.escape, _CLOSINGS.values()))})(?=[ \t\r]{{0,9}}(?:\n|\Z))"
)
_COUNTER_WORDS = word_set("""
    system reminder total token tokens usage left remaining usd budget infinite output turn session
""")
_LONGEST_COUNTER = 200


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
    """Return the kind of a result or of a user's text, as its start shows it."""
    sample = text[:_SAMPLE_CHARS].lstrip()
    if sample.startswith(REMINDER):
        return Bucket.REMINDER
    if sample.startswith(("{", "[")) and text.rstrip().endswith(("}", "]")) and '":' in sample:
        return Bucket.JSON
    lines = sample.count("\n")
    if lines >= 5 and 3 * len(_LOG_LINE.findall(sample)) >= lines:
        return Bucket.LOG
    return Bucket.PROSE


def exit_status(text: str) -> int | None:
    """Return the exit status that an agent reports at the start or the end of a command's output, if it does."""
    found = _EXIT_STATUS.search(text[:_STATUS_CHARS]) or _EXIT_STATUS.search(text[-_STATUS_CHARS:])
    if not found:
        return None
    return int(found[1])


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
        record_start, _ = self.record or ("", "")
        return record_start + "".join(self.leading)

    @property
    def after(self) -> str:
        """The text that follows the output."""
        _, record_end = self.record or ("", "")
        return "".join(self.trailing) + record_end

    @property
    def instructions(self) -> tuple[str, ...]:
        """The notices that must stay in view: all but those that certainly are only counters."""
        beside = [text[start:end] for text in self.record or () for start, end in notice_spans(text)]
        inside = [notice for _, notice in self.inside]
        return tuple(filterfalse(is_counter, chain(self.leading, inside, self.trailing, beside)))

    @property
    def shifts_lines(self) -> bool:
        """Whether a notice stands ahead of some of the output, whose lines then have other numbers in the result."""
        return bool(self.leading or self.inside)

    def wrap(self, output: str) -> str:
        """Return the result with `output` in it. Notices from the middle of an output that has changed follow it."""
        is_same = output == self.output
        pieces = list(self.leading)
        at = 0
        for offset, notice in self.inside:
            stop = offset if is_same else len(output)
            pieces += [output[at:stop], notice]
            at = stop
        text = "".join([*pieces, output[at:], *self.trailing])
        if self.record:
            return f"{self.record[0]}{as_text(text)}{self.record[1]}"
        return text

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
    envelope = _record_apart(text) or _notices_apart(text)
    return envelope.output, envelope


def _record_apart(text: str) -> Envelope | None:
    """Return the envelope of a JSON record that is mostly a command's output, or None if `text` is no such record."""
    if '"' not in text or not ('"exit_code"' in text or '"chunk_id"' in text):  # one character is far quicker to find
        return None
    found = _WRAPPED_OUTPUT.search(text)
    if not found or 2 * len(found[1]) <= len(text):
        return None
    output = try_parse(found[1])
    if not isinstance(output, str) or as_text(output) != found[1]:
        return None
    return replace(_notices_apart(output), record=(text[: found.start(1)], text[found.end(1) :]))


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
    if not spans:
        return Envelope(output=text)
    pieces = _between(text, spans)
    notices = [text[start:end] for start, end in spans]
    filled = [at for at, piece in enumerate(pieces) if piece.strip()]
    if not filled:
        return Envelope(output=text)
    first = filled[0]
    last = filled[-1]
    leading = [pieces[at] + notices[at] for at in range(first)]
    if leading and pieces[first].startswith("\n"):  # so that the output still starts on a line of its own
        leading[-1] += "\n"
        pieces[first] = pieces[first][1:]
    inside = zip(accumulate(map(len, pieces[first:last])), notices[first:last], strict=True)
    trailing = [notices[at] + pieces[at + 1] for at in range(last, len(notices))]
    return Envelope(None, tuple(leading), tuple(inside), tuple(trailing), "".join(pieces[first : last + 1]))


def notice_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each notice, with the line break ahead of it.

    Rules may quote the marks themselves, so a notice runs from its first opening mark to the last closing mark that
    comes before the next notice. One that is never closed is no notice.
    """
    has_closing = ("<" in text and _CLOSING_TAG.search(text)) or _GEMINI_CLOSING in text
    if not has_closing:  # far quicker to tell than the search for marks
        return []
    spans: list[tuple[int, int]] = []
    starts: dict[str, int] = {}  # by closing mark
    last = ""  # the mark that closed the last notice
    for mark in _MARK.finditer(text):
        closing = mark["closing"]
        if not closing:
            starts.setdefault(_CLOSINGS[mark["opening"] or mark["attached"]], mark.start())
        elif closing in starts or closing == last:
            start = starts.pop(closing) if closing in starts else spans[-1][0]
            while spans and spans[-1][1] > start:  # it holds or overlaps those
                start = min(start, spans.pop()[0])
            spans.append((start, mark.end()))
            last = closing
    return spans


def is_counter(notice: str) -> bool:
    """Return whether a notice certainly only counts tokens or money: it has no word but those of such counters."""
    return len(notice) <= _LONGEST_COUNTER and _COUNTER_WORDS.issuperset(re.findall(r"[^\W\d_]+", notice.lower()))


def tagged_spans(text: str, tag: str) -> Iterator[slice]:
    """Yield the whole blocks with this tag that start a line; one that is only mentioned in a sentence is none."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    at = 0
    while (start := text.find(opening, at)) >= 0:
        at = start + len(opening)
        if start == 0 or text[start - 1] == "\n":
            close = text.find(closing, at)
            if close < 0:
                return
            at = close + len(closing)
            yield slice(start, at)
