"""Recognises source code and patches by their content, whichever tool or command printed them."""

import re
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum, auto

from pxcache_core.rendering.cells import without_colours

_HUNK = re.compile(r"@@+ -\d+(?:,\d+)? (?:-\S+ )*+\+\d+(?:,\d+)? @@|\*\*\* (?:Update|Add) File: ")
_PATCH_HEADER = re.compile(r"diff -|index [0-9a-f]|commit [0-9a-f]{7}|Author: |Date: |@@| {4}")
_GUTTER = re.compile(r"\s*+L?\d{1,7}(?:\t|→| ?[|│:] ?|$| )")
_LINE_CHARS = 200  # that are read of a line's start
_FEWEST_LINES = 5
_LONGEST_READ_WHOLE = 200_000  # characters; a longer text is judged by samples
_SAMPLES = 8
_SAMPLE_CHARS = 16_000
_OUTPUT_SHARE = 25  # one line of output among this many lines of code makes a text a report with excerpts

_OUTPUT = re.compile(
    r"""\[?(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d|[A-Z][a-z]{2}\ +\d+\ \d\d:)  # a timestamp
    | \[?(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|FATAL|PASS|FAIL|FAILED)[]:\ ](?!\ *[=:])
    | (?:[A-Z]:)?[\w./\\@-]+\.\w+(?::\d+|\(\d+,\d+\)|-\d+-)  # a place in a file
    | \s*+(?:at\ .*:\d+\)?$|File\ ".*",\ line\ \d|-->\ \S+:\d|[✓✔✗✕✘●]\ )  # a frame, or a test's verdict
    | [\s\d]*+[|│]?\s*+~*+\^[\^~]*+(?:\ |$)  # a mark under an excerpt
    | E\ {3}|(?:error|warning)(?:\[\w+\])?:\ |(?:not\ )?ok\ \d|===\ RUN|---\ (?:PASS|FAIL)|npm\ (?:warn|error|ERR)
    | \S+\ (?:PASSED|FAILED)\b|.*\ \.\.\.\ (?:ok|FAILED)$""",
    re.VERBOSE,
)
_KEYWORD = re.compile(
    r"""(?:def|defp|defmodule|class|import|package|use|using|return|raise|yield|throw|assert|await|async|if|elif|elsif
        |else|for|while|case|when|switch|match|try|except|catch|func|fn|fun|function|let|var|val|const|local|pub|public
        |private|protected|static|export|module|require|struct|enum|interface|impl|type|data|where|echo|set|alias
        |SELECT|FROM|WHERE|JOIN|CREATE\ (?:TABLE|INDEX|VIEW)|INSERT\ INTO|ALTER\ TABLE)[\ (:]
    | (?:end|fi|done|esac|else|then|do|pass|break|continue|return)$""",
    re.VERBOSE,
)
_CODE_START = re.compile(
    r"""from\ [\w.]+\ import\ | \#(?:include|define|if|endif|pragma|\[|!) | @[A-Za-z] | \|>\ | [})\]]
    | [\w.$\[\]"'*-]++(?:,\ [\w.]++)*+(?::\ [^=]{1,60}?)?\ (?:[-+*/|&:?]?=|::|<-)\ \S | \w++="?\$  # an assignment
    | [\w.:$>!-]++\((?:.*[),]|)$  # a call
    | </?[A-Za-z][^<>]*+(?:>$|$|>.*>$) | \((?:def|let|if|when|cond|ns|setq)""",
    re.VERBOSE,
)
_CODE_END = re.compile(r"(?:[;{(\[]|\):|\bdo|\bthen|=>|->)$")
_COMMENT = re.compile(r"//|/\*|\*(?: |/|$)|#(?: |$)|-- |;;")
_DATA = re.compile(r"""["'{\[]|[}\]],?$""")  # as much at home in JSON as in code


class _Line(IntEnum):
    CODE = auto()
    OUTPUT = auto()  # of a compiler, a test runner or a logger
    NEUTRAL = auto()  # blank, a comment or a literal
    TEXT = auto()
    INDENTED_TEXT = auto()  # such as an argument or a field on a line of its own


def is_source(text: str) -> bool:
    """Return whether `text` is mostly source code or a patch, with or without line numbers.

    An agent edits such text by quoting it, so it must stay exact. Logs, JSON, prose and reports that quote a few
    lines of code do not count.
    """
    if len(text) <= _LONGEST_READ_WHOLE:
        lines = _lines(text)
        return (_may_be_patch(text) and _is_patch(lines)) or _is_code(lines)
    if _may_be_patch(text) and _is_patch(_lines(text)):  # a sample could lack the header of its hunk
        return True
    starts = (len(text) * number // _SAMPLES for number in range(_SAMPLES))
    samples = (text[start : start + _SAMPLE_CHARS].partition("\n")[2] for start in starts)
    return 2 * sum(_is_code(_lines(sample)) for sample in samples) >= _SAMPLES


def _lines(text: str) -> list[str]:
    """Return a text's lines without colours and, if most of them have a line number, without those."""
    lines = without_colours(text).splitlines()
    gutters = list(map(_GUTTER.match, lines))
    numbers = [gutter[0] for gutter in gutters if gutter]
    if 4 * len(numbers) < 3 * sum(map(bool, lines)):
        return lines
    # The hour of a log's timestamp looks like a line number, but is the same on many lines.
    if 2 * len(set(numbers)) < len(numbers) // 4:
        return lines
    return [line[gutter.end() :] if gutter else line for line, gutter in zip(lines, gutters, strict=True)]


def _may_be_patch(text: str) -> bool:
    return ("@" in text and "@@" in text) or " File: " in text


def _is_patch(lines: list[str]) -> bool:
    """Return whether more of the lines are in hunks than are neither in one nor a patch's headers."""
    in_hunk = False
    hunk_lines = 0
    other_lines = 0
    for line in filter(None, lines):
        in_hunk = bool(_HUNK.match(line)) or (in_hunk and line.startswith((" ", "+", "-", "\\", "@@")))
        if in_hunk:
            hunk_lines += 1
        elif not _PATCH_HEADER.match(line):
            other_lines += 1
    return hunk_lines > other_lines


def _is_code(lines: list[str]) -> bool:
    if len(lines) < _FEWEST_LINES:
        return False
    outweighs_any_code: dict[_Line | str, int] = {
        _Line.OUTPUT: len(lines) // _OUTPUT_SHARE,
        _Line.TEXT: len(lines) // 2,
    }
    kinds: Counter[_Line | str] = Counter()
    for kind in map(_kind, _outside_long_strings(lines)):
        kinds[kind] += 1
        if kinds[kind] > outweighs_any_code.get(kind, len(lines)):
            return False
    code = kinds[_Line.CODE]
    # A log may begin each of its lines with a word such as `import`; a program uses more than one.
    keywords = [count for kind, count in kinds.items() if isinstance(kind, str)]
    if len(keywords) > 1 or code >= _FEWEST_LINES:
        code += sum(keywords)
    doubtful = kinds[_Line.TEXT] + kinds[_Line.INDENTED_TEXT] // 4
    return code >= max(_FEWEST_LINES, doubtful, _OUTPUT_SHARE * kinds[_Line.OUTPUT], len(lines) // 10)


def _kind(line: str) -> _Line | str:
    """Return the kind of a line, or the keyword that it starts with if nothing else shows it to be code."""
    bare = line.strip()
    if _OUTPUT.match(line[:_LINE_CHARS]):
        return _Line.OUTPUT
    if not bare or _COMMENT.match(bare) or _DATA.match(bare):
        return _Line.NEUTRAL
    if _CODE_START.match(bare[:_LINE_CHARS]) or _CODE_END.search(bare[-_LINE_CHARS:]):
        return _Line.CODE
    keyword = _KEYWORD.match(bare)
    if keyword:
        return keyword[0]
    if line[0].isspace():
        return _Line.INDENTED_TEXT
    return _Line.TEXT


def _outside_long_strings(lines: list[str]) -> Iterator[str]:
    """Yield the lines that are not inside triple quotes, where a program may hold any text."""
    inside = False
    for line in lines:
        if not inside:
            yield line
        if line.count('"""') % 2:
            # A read may begin inside a docstring, so quotes at the end of a sentence never open one.
            inside = not inside and not line.rstrip().endswith('."""')
