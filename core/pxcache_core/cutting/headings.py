"""Finds the headings that a line stands under, such as the name of the file above a linter's messages.

A line that is kept without its heading seems to belong to the last heading that was kept, which is another one.
"""

import re
from collections.abc import Sequence

_PREFIX = re.compile(
    r"""(?:(?:[^\t]*+\t[^\t]*+\t)?\ufeff?\d{4}-\d\d-\d\dT[\d:.]++Z\ ?)?  # a CI service's job, step and time
    (?: \#\d++\ [\d.]++\ ?  # a container build's step
    | \[(?:INFO|(?!err|warn|fatal|fail|crit)[a-z][\w:-]*+)\]\ ?  # a task's name, unless it is a level that matters
    | [\w@/-]++:[a-z][\w-]*+:(?:\ |$)  # a package and its task
    | [\w.-]+-\d++\ ++\|\ ?  # a service
    )?""",
    re.VERBOSE,
)
_BANNER = re.compile(r"(?:==>|[=_*#─━-]{2,}+) *+[^\s=_*#─━-].*")
_RULE = re.compile(r"[\s=_*#─━+|-]*+")  # or a blank line
_LINE_NUMBER = re.compile(r"(?:[Ll]ine |L)?\d++(?::(?!\d\d:\d\d)|-(?!\d\d-\d\d))")  # and not a time or a date
_FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{0,9}+(?![\w(/])")
_STARTS_WITH_FILE = re.compile(r"(?:[A-Z]++:? )?(?:[A-Z]:)?[\w@./\\-]+\.[A-Za-z]\w*+[:(][:\d]")
_MESSAGE = re.compile(r"^\d|\.\w++[:(][:\d]|\b(?:error|warning|note)\b", re.IGNORECASE)
_LONGEST_HEADING = 300
_MOST_WORDS = 6  # in a line that announces a file
_MOST_LEVELS = 4
# What a line's depth differs from its indentation by. Each is less than a column.
_BANNER_DEPTH = -0.5
_NUMBERED_DEPTH = 0.25


def without_prefix(line: str) -> str:
    """Return a line without what a CI service, a container or a task runner puts ahead of each one."""
    return _PREFIX.sub("", line, count=1)


class Headings:
    """The headings of a text's lines, which must be without terminal colours.

    A line stands under the less deep lines above it. Unless it names its own file, it also stands under the last line
    that announced one.
    """

    def __init__(self, lines: Sequence[str]) -> None:
        self._above: dict[int, int] = {}  # the index of a line -> that of the nearest one that is less deep
        self._files: dict[int, int] = {}  # the index of a line -> that of the one that announced its file
        open_lines: list[tuple[float, int]] = []  # the depth and index of each line that may head the next one
        file = None
        for at, whole in enumerate(lines):
            line = without_prefix(whole[: _LONGEST_HEADING + 1])
            if _RULE.fullmatch(line):
                continue
            depth = _depth(line)
            while open_lines and open_lines[-1][0] >= depth:
                open_lines.pop()
            if open_lines and len(lines[open_lines[-1][1]]) <= _LONGEST_HEADING:
                self._above[at] = open_lines[-1][1]
            open_lines.append((depth, at))
            if len(whole) <= _LONGEST_HEADING and _announces_file(line.strip()):
                file = at
            elif file is not None and not _STARTS_WITH_FILE.match(line.strip()):
                self._files[at] = file

    def of(self, at: int) -> list[int]:
        """Return the indexes of the headings of line `at`, in order."""
        headings = {self._files[at]} if at in self._files else set()
        for _ in range(_MOST_LEVELS):
            if at not in self._above:
                break
            at = self._above[at]
            headings.add(at)
        return sorted(headings)


def _announces_file(line: str) -> bool:
    """Return whether a line names a file and says little else, as `src/a.c:` and `Checking a.c ...` do."""
    return bool(_FILE_NAME.search(line)) and len(line.split()) <= _MOST_WORDS and not _MESSAGE.search(line)


def _depth(line: str) -> float:
    """Return how deep a line stands.

    That is its indentation, except that a banner heads the lines level with it, and that a line which starts with a
    line number stands under those that do not.
    """
    bare = line.strip()
    indent = len(line) - len(line.lstrip())
    if _BANNER.fullmatch(bare):
        return indent + _BANNER_DEPTH
    if _LINE_NUMBER.match(bare):
        return _NUMBERED_DEPTH  # however far it is set in, since numbers are aligned on the right
    return indent
