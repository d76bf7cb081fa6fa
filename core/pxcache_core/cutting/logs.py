"""Takes the routine lines out of a test, build or install log: passed tests, progress and downloads.

Only a line that matches a pattern here in full is routine. Looking like its neighbours is not enough, since the rows
of a table do that too. Every other line stays, with its headings.
"""

import re
from collections.abc import Iterator
from itertools import chain
from operator import indexOf

from pxcache_core.cutting.headings import Headings
from pxcache_core.cutting.lines import LogLines, edit_lines, quickest, split_lines
from pxcache_core.cutting.notes import NOTE_CHARS
from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.rendering.cells import without_colours

# The kind of a line is one character, so that the kinds of a whole log make a string that can be searched.
_PASS = "p"
_BARE_PASS = "b"  # any script may put a tick or `ok` ahead of its records, so this counts only beside a test summary
_PROGRESS = "g"
_DOWNLOAD = "d"
_BLANK = " "
_OTHER = "-"
_KIND_NAMES = {_PASS: "passed tests", _PROGRESS: "progress", _DOWNLOAD: "downloads"}
_ROUTINE_KINDS = "".join(_KIND_NAMES)

_PERCENT = r"(?: *+\[ *+\d++%\])?"
_SIZE = r"(?: \([\d.]++ ?[kKMG]?i?B[^()]*+\))?"
_PACKAGE = r"(?:whl|metadata|tar\.gz|tgz|jar|pom|gem|deb|rpm|conda|crate|nupkg)"
_PROGRESS_BAR = r"(?:Downloading|Building|Installing|Extracting) ++\[[=#>\s.-]++\] ++[\d./%]++"
_PACKAGE_OR_VERSION = rf"(?:\S+\.{_PACKAGE}|\S++ v?\d++\.\d\S*+)"
# No line matches patterns of two kinds. Patterns that start with no fixed text are the slowest to fail, and come late.
_PATTERNS = {
    _PROGRESS: (
        r"(?:Compiling|Checking|Fresh|Documenting) \S++ v\d\S*+(?: \(\S+\))?",  # Cargo
        r"\[ *+\d++(?:%|/\d++)\] (?:Building|Compiling|Linking|Built target|Generating) [^:]++",  # CMake, Ninja
        r"(?:Compiling|CC|CXX|LD|AR) ++\S+\.\w++(?: ?\.\.\.)?",
        r"> Task :\S++(?: UP-TO-DATE| NO-SOURCE| FROM-CACHE)?",  # Gradle
        r"(?:Preparing to unpack|Unpacking|Setting up|Processing triggers for) .+ \.\.\.",  # dpkg
        r"Selecting previously unselected package \S++|\(Reading database \.\.\. \d*+%?",
        r"(?:remote: |)(?:(?:Counting|Compressing|Receiving) objects|Resolving deltas): ++\d++% \(\d++/\d++\).*+",
        r"Progress: resolved \d++, reused \d++, downloaded \d++, added \d++",  # pnpm
        _PROGRESS_BAR,
        r"[━╸╺][━╸╺]*+ [\d./]++ [kMG]?B [\d.?]++(?: [kMG]?B/s)?(?: eta)? ++[\d:-]++",  # pip's bar
    ),
    _DOWNLOAD: (
        rf"(?!{_PROGRESS_BAR}$)(?:Downloading|Downloaded|Using cached|Fetching) {_PACKAGE_OR_VERSION}{_SIZE}",
        r"Collecting \S++(?: \(from .+\))?|Requirement already satisfied: \S++ in .++",  # pip
        r"(?:Get|Hit):\d++ \w++://.++",  # APT
        rf"Download(?:ing|ed) from [\w.-]++: \S++{_SIZE}",  # Maven
        r"go: downloading \S++ \S++|npm http (?:fetch GET 200|cache) .++",
        r"[0-9a-f]{12}: (?:Pulling fs layer|Waiting|Verifying Checksum|(?:Download|Pull) complete|Already exists)",
    ),
    _PASS: (
        r"test(?: \S.*|\w*+ \(\S+\)) \.\.\. ok",  # Cargo, unittest
        r"=== (?:RUN|PAUSE|CONT) ++\S++|--- PASS: \S++ \([\d.]++s\)",  # Go
        r"ok\s++\S++\s++(?:[\d.]++s|\(cached\))|\?\s++\S++\s++\[no test files\]",
        r"PASS ++(?:\S+\.\w++(?: \([\d.]++ ?m?s\))?|\[ *+[\d.]++s\] .++)",  # Jest, nextest
        r"\[ RUN ++\] \S++|\[ ++OK \] \S++ \(\d++ ms\)",  # GoogleTest
        r"Start ++\d++: \S++|\d++/\d++ Test ++#\d++: \S++ \.++ ++Passed ++[\d.]++ sec",  # CTest
        r"Passed \S.* \[(?:< )?\d++ m?s\]",  # .NET
        rf"(?:\S+::\S.*|\S*[Tt]est\S*(?: \.\.\.|)|\S++ > .+) PASSED(?: in [\d.]++m?s|){_PERCENT}",  # pytest, Gradle
        rf"{_PERCENT} ?PASSED \S+::\S++",
        rf"(?:\S+\.py \.++|\.{{10,}}+){_PERCENT}",
    ),
    _BARE_PASS: (r"[✓✔√] .++|\(pass\) .++|ok \d++[^#]*+|# Subtest: .++|---|\.\.\.|duration_ms: \S++|type: 'test'",),
}
_OF_KIND = {kind: re.compile("|".join(patterns)) for kind, patterns in _PATTERNS.items()}
_ROUTINE = re.compile("|".join(f"(?:{pattern.pattern})(?P<{kind}>)" for kind, pattern in _OF_KIND.items()))
_TEST_SUMMARY = re.compile(
    r"(?:Tests?(?: Files| Suites)?:? .*\d (?:passed|failed)|\d++ (?:passing|pass$|passed \()|[#\u2139] tests \d"
    r"|TAP version|1\.\.\d++$)"
)
_LONGEST_LINE = 500

# A run of routine lines, or of other lines. Blank lines do not end a run.
_RUN = re.compile(
    f"[{_ROUTINE_KINDS}](?:[{_ROUTINE_KINDS}{_BLANK}]*[{_ROUTINE_KINDS}])?|{_OTHER}(?:[{_BLANK}{_OTHER}]*{_OTHER})?"
)


def without_routine(log: str) -> str:
    """Return `log` with a note in place of each long run of routine lines."""
    lines, ends = split_lines(log)
    plain = LogLines.of(edit_lines(lines, without_colours) if "\x1b" in log else lines)
    kinds = _kinds(plain)
    if not kinds.strip(_BLANK + _OTHER):
        return log

    def text_of(start: int, stop: int) -> str:
        return "".join(chain.from_iterable(zip(lines[start:stop], ends[start:stop], strict=True)))

    least_chars = 2 * NOTE_CHARS
    pieces = []
    done = 0
    for gap in _gaps(plain, kinds):
        if len(gap) > least_chars or len(text_of(gap.start, gap.stop)) > least_chars:
            pieces += [text_of(done, gap.start), _note(gap, kinds), ends[gap[-1]]]
            done = gap.stop
    pieces.append(text_of(done, len(lines)))
    return "".join(pieces)


def are_routine(lines: LogLines) -> list[bool]:
    """Return for each line whether it is routine."""
    return [kind in _KIND_NAMES for kind in _kinds(lines)]


def _kinds(lines: LogLines) -> str:
    """Return one character for each line, which gives its kind."""
    messages = list(map(str.strip, lines.messages))
    if max(map(len, lines.whole), default=0) > _LONGEST_LINE:
        for at, line in enumerate(lines.whole):
            if len(line) > _LONGEST_LINE:
                messages[at] = ""
    kinds = "".join(_runs_of_kinds(messages, lines))
    if _BARE_PASS in kinds and any(map(_TEST_SUMMARY.match, reversed(messages))):
        return kinds.replace(_BARE_PASS, _PASS)
    return kinds.replace(_BARE_PASS, _OTHER)


def _runs_of_kinds(messages: list[str], lines: LogLines) -> Iterator[str]:
    """Yield the kinds of the messages, run by run. Within a run, only the patterns of its own kind are tried."""
    routine = quickest(_ROUTINE, lines.is_ascii)
    of_kind = {kind: quickest(pattern, lines.is_ascii) for kind, pattern in _OF_KIND.items()}
    following = chain(messages, [""])  # the empty message ends the last run
    at = 0
    next(following)
    while at < len(messages):
        match = routine.fullmatch(messages[at])
        if match and match.lastgroup:
            length = 1 + indexOf(map(of_kind[match.lastgroup].fullmatch, following), None)
            yield match.lastgroup * length
            at += length
        else:
            yield _OTHER if lines.whole[at].strip() else _BLANK
            next(following)
            at += 1


def _gaps(lines: LogLines, kinds: str) -> Iterator[range]:
    """Yield the ranges of lines that may go.

    All lines that are not routine stay, and so do the two ends of each routine run, since its last line says which
    test or package the next message is from. The headings of all these stay as well.
    """
    kept: list[range] = []
    for run in _RUN.finditer(kinds):
        start, stop = run.span()
        if kinds[start] == _OTHER:
            _extend(kept, start, stop)
        else:
            _extend(kept, start, start + 1)
            _extend(kept, stop - 1, stop)
    headings = Headings(lines)
    kept += [range(heading, heading + 1) for stretch in kept for heading in headings.above(stretch)]
    done = 0
    for stretch in sorted(kept, key=lambda stretch: stretch.start):
        if stretch.start > done:
            yield range(done, stretch.start)
        done = max(done, stretch.stop)
    if done < len(kinds):
        yield range(done, len(kinds))


def _extend(stretches: list[range], start: int, stop: int) -> None:
    """Add a range of lines, joined to the last one if they touch."""
    if stretches and stretches[-1].stop >= start:
        start = stretches.pop().start
    stretches.append(range(start, stop))


def _note(gap: range, kinds: str) -> str:
    held = kinds[gap.start : gap.stop]
    present = [kind for kind in _KIND_NAMES if kind in held]
    present.sort(key=lambda kind: (-held.count(kind), held.index(kind)))
    about = " and ".join(_KIND_NAMES[kind] for kind in present) or "nothing"
    return f"{SIGNATURE}: lines {gap.start + 1}-{gap.stop} left out, which only report {about}]"
