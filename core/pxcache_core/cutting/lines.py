"""Splits text into lines, and works on many lines at once.

A log may have a hundred thousand lines. One pass of a regular expression over all of them is several times quicker
than one call for each, so these functions join the lines, make that pass and split the result.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import NamedTuple

_LINE_END = re.compile(r"(\n|\r(?:\r?\n)?)")  # a progress bar ends each of its frames with a bare CR

_CI_JOB_AND_STEP = r"(?:[^\t\n]*+\t[^\t\n]*+\t)?"
_CI_TIME = r"\ufeff?\d{4}-\d\d-\d\dT[\d:.]++Z ?"
_TASK_NAMES = (
    r"#\d++ [\d.]++ ?",  # a container build's step
    r"\[(?:INFO|(?!err|warn|fatal|fail|crit)[a-z][\w:-]*+)\] ?",  # a task's name, unless it is a level that matters
    r"[\w@/-]++:[a-z][\w-]*+:(?: |$)",  # a package and its task
)
_SERVICE_NAME = r"[\w.-]+-\d++ ++\| ?"


class LogLines(NamedTuple):
    """Lines without terminal colours, and the message in each.

    A message is a line without the prefix that a CI service, a container or a task runner puts ahead of every line.
    """

    whole: list[str]
    messages: list[str]
    is_ascii: bool  # as `is_plain_ascii` tells

    @classmethod
    def of(cls, lines: list[str]) -> "LogLines":
        text = "\n".join(["", *lines])
        is_ascii = is_plain_ascii(text)
        prefix = quickest(_prefix_pattern(has_tabs="\t" in text, has_bars="|" in text), is_ascii)
        text, prefixes = prefix.subn("\n", text)
        return cls(lines, text.split("\n")[1:] if prefixes else lines, is_ascii)


def is_plain_ascii(text: str) -> bool:
    """Return whether a pattern matches `text` alike with and without `re.ASCII`."""
    return text.isascii() and not any(separator in text for separator in "\x1c\x1d\x1e\x1f")


@cache
def quickest(pattern: re.Pattern[str], is_ascii: bool) -> re.Pattern[str]:
    """Return the pattern, compiled with `re.ASCII` if it is for plain ASCII text. That saves a third of its time."""
    if not is_ascii:
        return pattern
    return re.compile(pattern.pattern, pattern.flags & ~re.UNICODE | re.ASCII)


@lru_cache(1)  # the steps split the same result one after another
def split_at_newlines(text: str) -> list[str]:
    """Return the pieces between the newlines of `text`, in a list that must not be changed."""
    return text.split("\n")


def split_lines(text: str) -> tuple[list[str], list[str]]:
    """Return the lines of `text`, and the characters that end each of them."""
    if "\r" in text:
        pieces = _LINE_END.split(text)
        lines = pieces[::2]
        ends = pieces[1::2]
    else:
        lines = split_at_newlines(text).copy()
        ends = ["\n"] * (len(lines) - 1)
    if lines[-1]:
        ends.append("")
    else:
        lines.pop()
    return lines, ends


def edit_lines(lines: list[str], edit: Callable[[str], str]) -> list[str]:
    """Return the lines after one call of `edit`, which gets each behind a newline and must keep all newlines."""
    text = "\n".join(["", *lines])
    edited = edit(text)
    if edited == text:
        return lines
    return edited.split("\n")[1:]


def replace_in_lines(lines: list[str], pattern: re.Pattern[str], replacement: str) -> list[str]:
    """Return the lines with every match replaced. The pattern must not match a newline."""
    return edit_lines(lines, lambda text: quickest(pattern, is_plain_ascii(text)).sub(replacement, text))


def lines_with(lines: Iterable[str], keywords: Iterable[str]) -> list[int]:
    """Return the indexes of the lines that hold one of the lower-case keywords, in any case.

    A keyword that starts with a newline must stand at the start of its line.
    """
    text = "\n".join(["", *lines, ""]).casefold()
    line_ends = set()
    for keyword in keywords:
        found = text.find(keyword)
        while found >= 0:
            end = text.index("\n", found + 1)
            line_ends.add(end)
            found = text.find(keyword, end)
    indexes = []
    index = -1
    counted_to = 0
    for end in sorted(line_ends):
        index += text.count("\n", counted_to, end)
        counted_to = end
        indexes.append(index)
    return indexes


@cache
def _prefix_pattern(*, has_tabs: bool, has_bars: bool) -> re.Pattern[str]:
    """Return the pattern of a newline and a prefix. Its two slowest parts are left out where they cannot match."""
    time = _CI_TIME
    if has_tabs:
        time = _CI_JOB_AND_STEP + time
    task = "|".join(_TASK_NAMES)
    if has_bars:
        task += f"|{_SERVICE_NAME}"
    return re.compile(f"\n(?:{time}(?:{task}|)|{task})", re.MULTILINE)
