"""Finds the headings that a line stands under, such as the name of the file above a linter's messages.

A line that is kept without its heading would seem to belong to the last heading that was kept, which is another one.
Few lines of a long text are kept, so headings are searched for backwards from those, and no other line is examined.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable

from pxcache_core.cutting.lines import LogLines

_BANNER = re.compile(r"(?:==>|[=_*#─━-]{2,}+) *+[^\s=_*#─━-].*")
_RULE_OR_BLANK = re.compile(r"[\s=_*#─━+|-]*+")
_LINE_NUMBER = re.compile(r"(?:[Ll]ine |L)?\d++(?::(?!\d\d:\d\d)|-(?!\d\d-\d\d))")  # and not a time or a date
_FILE_NAME = re.compile(r"\.(?<=\w\.)[A-Za-z]\w{0,9}+(?![\w(/]|:[:\d])")  # its extension, with no place after it
_STARTS_WITH_PLACE = re.compile(r"(?:[A-Z]++:? )?(?:[A-Z]:)?[\w@./\\-]+\.[A-Za-z]\w*+[:(][:\d]")
_DIAGNOSTIC = re.compile(r"^\d|\.\w++[:(][:\d]|\b(?:error|warning|note)\b", re.IGNORECASE)
_LONGEST_HEADING = 300
_MOST_WORDS = 6  # in a line that announces a file
_MOST_LEVELS = 4
_BANNER_DEPTH = -0.5  # added to a banner's indentation, so that it heads the lines that are level with it
_NUMBERED_DEPTH = 0.25  # of a line that starts with a line number, however far that is indented
_FIRST_WINDOW = 16  # lines that a backward search tries first
_NONE = -1  # in place of a line's index


class Headings:
    """The headings of a text's lines.

    A line stands under the less deep lines above it. Unless it names its own file, it also stands under the last line
    that announced a file.
    """

    def __init__(self, lines: LogLines) -> None:
        self._lines = lines.whole
        self._messages = lines.messages
        self._parents: dict[int, int] = {}
        self._less_deep: dict[float, _BackwardSearch] = {}
        self._files = _BackwardSearch(self._messages, _FILE_NAME.pattern, self._announces_file)

    def of(self, at: int) -> list[int]:
        """Return the indexes of the headings of line `at`, in order."""
        if self._depth(at) == math.inf:
            return []
        headings = set(self._ancestors(at))
        if not (self._announces_file(at) or self._starts_with_place(at)):
            headings.add(self._files.last_before(at))
        return sorted(headings - {_NONE})

    def above(self, stretch: range) -> set[int]:
        """Return the indexes of the lines ahead of `stretch` that are headings of a line in it."""
        headings = set()
        least_depth = math.inf
        is_file_settled = False
        for at in stretch:
            depth = self._depth(at)
            if depth < least_depth:  # any other line has its parent in the stretch, or shares it with an earlier one
                least_depth = depth
                headings.update(self._ancestors(at))
            if is_file_settled or depth == math.inf:
                continue
            if self._announces_file(at):
                is_file_settled = True
            elif not self._starts_with_place(at):
                headings.add(self._files.last_before(at))
                is_file_settled = True
        return {heading for heading in headings if 0 <= heading < stretch.start}

    def _ancestors(self, at: int) -> list[int]:
        ancestors = []
        for _ in range(_MOST_LEVELS):
            if at not in self._parents:
                self._parents[at] = self._parent(at)
            at = self._parents[at]
            if at == _NONE or len(self._lines[at]) > _LONGEST_HEADING:
                break
            ancestors.append(at)
        return ancestors

    def _parent(self, at: int) -> int:
        """Return the index of the nearest line above that is less deep."""
        depth = self._depth(at)
        if depth == _BANNER_DEPTH:
            return _NONE
        if depth not in self._less_deep:
            hint = _less_deep_than(depth)
            self._less_deep[depth] = _BackwardSearch(self._messages, hint, lambda other: self._depth(other) < depth)
        return self._less_deep[depth].last_before(at)

    def _opening(self, at: int) -> str:
        """Return the message of a line. Of a line that is too long for a heading, only the start is examined."""
        if len(self._lines[at]) <= _LONGEST_HEADING:
            return self._messages[at]
        return LogLines.of([self._lines[at][: _LONGEST_HEADING + 1]]).messages[0]

    def _depth(self, at: int) -> float:
        """Return how deep a line stands. A rule or a blank line is infinitely deep, and so heads nothing."""
        line = self._opening(at)
        if _RULE_OR_BLANK.fullmatch(line):
            return math.inf
        bare = line.strip()
        indent = len(line) - len(line.lstrip())
        if _BANNER.fullmatch(bare):
            return indent + _BANNER_DEPTH
        if _LINE_NUMBER.match(bare):
            return _NUMBERED_DEPTH
        return indent

    def _announces_file(self, at: int) -> bool:
        """Return whether a line names a file and says little else, as `src/a.c:` and `Checking a.c ...` do."""
        line = self._messages[at].strip()
        if len(self._lines[at]) > _LONGEST_HEADING or len(line.split()) > _MOST_WORDS:
            return False
        return bool(_FILE_NAME.search(line)) and not _DIAGNOSTIC.search(line)

    def _starts_with_place(self, at: int) -> bool:
        return bool(_STARTS_WITH_PLACE.match(self._opening(at).strip()))


class _BackwardSearch:
    """Finds the last wanted line ahead of a given one. It keeps its answers, so no part of the text is searched twice.

    `hint` is a pattern that matches in every wanted line. It may start with the newline ahead of that line.
    """

    def __init__(self, lines: list[str], hint: str, is_wanted: Callable[[int], bool]) -> None:
        self._lines = lines
        self._last_hint = re.compile(f".*{hint}", re.DOTALL)
        self._is_wanted = is_wanted
        self._asked = [0]  # ascending
        self._answers = [_NONE]

    def last_before(self, at: int) -> int:
        place = bisect_left(self._asked, at)
        if place < len(self._asked) and self._answers[place] < at:
            return self._answers[place]
        answer = self._last_between(self._asked[place - 1], at)
        if answer == _NONE:
            answer = self._answers[place - 1]
        self._asked.insert(place, at)
        self._answers.insert(place, answer)
        return answer

    def _last_between(self, start: int, stop: int) -> int:
        """Search in ever larger windows, so that the work is in proportion to the distance."""
        window = _FIRST_WINDOW
        while stop > start:
            first = max(stop - window, start)
            text = "\n".join(["", *self._lines[first:stop]])
            hint = self._last_hint.match(text)
            if hint is None:
                stop = first
                window *= 4
                continue
            stop -= 1 + text.count("\n", hint.end())
            if self._is_wanted(stop):
                return stop
            window = _FIRST_WINDOW
        return _NONE


def _less_deep_than(depth: float) -> str:
    """Return a pattern that matches the newline and the start of every line that is less deep, and of few others."""
    space = r"[^\S\n]"
    openings = [rf"{space}{{0,{math.ceil(depth - _BANNER_DEPTH) - 1}}}+[=_*#─━-]{{2}}"]
    if depth > 0:
        openings.append(rf"{space}{{0,{math.ceil(depth) - 1}}}+\S")
    if depth > _NUMBERED_DEPTH:
        openings.append(f"{space}*+{_LINE_NUMBER.pattern}")
    return f"\n(?:{'|'.join(openings)})"
