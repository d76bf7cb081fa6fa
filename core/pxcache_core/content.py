"""What kind of text a result holds, and the text inside a result that wraps it in JSON."""

import re
from dataclasses import dataclass
from enum import StrEnum

from pxcache_core.jsonio import as_text, try_parse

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
    """What a client puts around a tool's output: a JSON record, or reminders at the end. No step touches it."""

    before: str = ""
    after: str = ""

    def wrap(self, output: str) -> str:
        return f"{self.before}{as_text(output) if self.before else output}{self.after}"


def unwrap(text: str) -> tuple[str, Envelope]:
    """The output in `text`, and the envelope that gives `text` back exactly."""
    found = _WRAPPED_OUTPUT.search(text) if '"exit_code"' in text or '"chunk_id"' in text else None
    if found and 2 * len(found[1]) > len(text):
        output = try_parse(found[1])
        if isinstance(output, str) and as_text(output) == found[1]:
            return output, Envelope(text[: found.start(1)], text[found.end(1) :])
    end = len(text)
    while (
        text[max(end - 40, 0) : end].rstrip().endswith(REMINDER_CLOSE)
        and (at := text.rfind(f"\n{REMINDER}", 0, end)) > 0
    ):
        end = at
    return text[:end], Envelope(after=text[end:])
