"""Tells which details of a system prompt may identify a user, and so must never pass to another request.

People share transcripts and applications cache replies, so a request that continues a conversation may be somebody
else's. The details that identify nobody are listed here: clocks, counters and the model's name. The state of the work,
such as a branch or the open files, belongs to whoever has the working directory. Any other detail counts as personal.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pxcache_core.agents.environment import DATE, ENVIRONMENT_TAGS, GIT_LINE, TIME, Segment, segments
from pxcache_core.agents.readings import without_readings

_BULLET = r"\s*+(?:[-*] |\d\d?\. )?<?"
_TAG = re.compile(rf"</?(?:{'|'.join(ENVIRONMENT_TAGS)})>")
_ID = re.compile(r"(?:id|nonce)(?: is)?\W{0,9}(?=[\w-]{0,99}\d)([\w-]{1,100})", re.IGNORECASE)
_IMPERSONAL = re.compile(
    rf"\s*$|{_BULLET}(?:{DATE}|{TIME}|(?i:you are powered by the model|(?:assistant )?knowledge cutoff))"
)
_GIT_FACT = re.compile(
    rf"{_BULLET}(?:is (?:directory )?a git repo|(?:current |git |main )?branch|(?:git )?(?:commit|head)"
    r"|modified|deleted|new file)",
    re.IGNORECASE,
)
_OPEN_FILES = re.compile(r"# .{0,20}(?:visible files|open tabs)\s*$", re.IGNORECASE)
_FILE = re.compile(r"[^:<>#]*(?::[\\/][^:<>]*)?$")
_WORKING_DIRECTORY = re.compile(r"(?:working directory|workspace root|cwd)\b.{0,20}?[/~\\]", re.IGNORECASE)


class Details(NamedTuple):
    """What a part of a system prompt says, apart from all that identifies nobody."""

    ids: list[str]  # such as that of the session
    personal: list[str]  # lines, such as the working directory, the user and the host
    work: list[str]  # lines of git state and open files


def details_of(parts: Iterable[Segment]) -> Details:
    details = Details([], [], [])
    for part in parts:
        for line, is_work in _lines(part):
            steady = without_readings(line)
            if steady != line:
                details.ids.extend(_ID.findall(line))
            is_environment = part.is_block and not _IMPERSONAL.match(line)
            if is_work:
                details.work.append(steady)
            elif is_environment or _WORKING_DIRECTORY.search(line):
                details.personal.append(steady)
    return details


def _lines(part: Segment) -> Iterator[tuple[str, bool]]:
    """Yield each line of a segment, and whether it describes the state of the work."""
    if not part.is_block:
        yield part.text, False
        return
    is_git = part.text.lstrip().startswith(("gitStatus:", "<git_status>"))
    lists_files = False
    for line in _TAG.sub("", part.text).splitlines():
        is_open_file = lists_files and bool(_FILE.match(line))
        lists_files = is_open_file or bool(_OPEN_FILES.search(line))
        is_status = is_git and bool(GIT_LINE.match(line)) and not line.startswith("Git user")
        yield line, is_open_file or is_status or bool(_GIT_FACT.match(line))


def is_same_user(one: Iterable[str], other: Iterable[str]) -> bool:
    """Return whether two system prompts agree in their ids and personal details. Their instructions may differ."""
    first = details_of(part for text in one for part in segments(text))
    second = details_of(part for text in other for part in segments(text))
    return first.ids == second.ids and first.personal == second.personal


def names_working_directory(system: Iterable[str]) -> bool:
    return any(_WORKING_DIRECTORY.search(text) for text in system)
