"""Knows the routine lines of test, build and install logs: passes, progress and downloads.

Only lines that match a pattern here in full are routine. Looking like its neighbours is not enough, since the rows
of a table do that too.
"""

import re
from collections.abc import Sequence

from pxcache_core.cutting.headings import without_prefix

PASSES = "passed tests"
PROGRESS = "progress"
DOWNLOADS = "downloads"

_PERCENT = r"(?: *+\[ *+\d++%\])?"
_SIZE = r"(?: \([\d.]++ ?[kKMG]?i?B[^()]*+\))?"
_PACKAGE = r"(?:whl|metadata|tar\.gz|tgz|jar|pom|gem|deb|rpm|conda|crate|nupkg)"
_PATTERNS = {
    PASSES: (
        rf"(?:\S+::\S.*?|\S*[Tt]est\S*|\S+ > .+?) (?:\.\.\. )?PASSED(?: in [\d.]++m?s)?{_PERCENT}",  # pytest, Gradle
        rf"{_PERCENT} ?PASSED \S+::\S++",
        rf"(?:\S+\.py \.++|\.{{10,}}+){_PERCENT}",
        r"test(?: \S.*|\w*+ \(\S+\)) \.\.\. ok",  # Cargo, unittest
        r"=== (?:RUN|PAUSE|CONT) ++\S++|--- PASS: \S++ \([\d.]++s\)",  # Go
        r"ok\s++\S++\s++(?:[\d.]++s|\(cached\))|\?\s++\S++\s++\[no test files\]",
        r"PASS ++(?:\S+\.\w++(?: \([\d.]++ ?m?s\))?|\[ *+[\d.]++s\] .++)",  # Jest, nextest
        r"\[ RUN ++\] \S++|\[ ++OK \] \S++ \(\d++ ms\)",  # GoogleTest
        r"Start ++\d++: \S++|\d++/\d++ Test ++#\d++: \S++ \.++ ++Passed ++[\d.]++ sec",  # CTest
        r"Passed \S.* \[(?:< )?\d++ m?s\]",  # .NET
    ),
    PROGRESS: (
        r"(?:Compiling|Checking|Fresh|Documenting) \S++ v\d\S*+(?: \(\S+\))?",  # Cargo
        r"(?:\[ *+\d++(?:%|/\d++)\] )(?:Building|Compiling|Linking|Built target|Generating) [^:]++",  # CMake, Ninja
        r"(?:Compiling|CC|CXX|LD|AR) ++\S+\.\w++(?: ?\.\.\.)?",
        r"> Task :\S++(?: UP-TO-DATE| NO-SOURCE| FROM-CACHE)?",  # Gradle
        r"(?:Preparing to unpack|Unpacking|Setting up|Processing triggers for) .+ \.\.\.",  # dpkg
        r"Selecting previously unselected package \S++|\(Reading database \.\.\. \d*+%?",
        r"(?:remote: )?(?:(?:Counting|Compressing|Receiving) objects|Resolving deltas): ++\d++% \(\d++/\d++\).*+",
        r"Progress: resolved \d++, reused \d++, downloaded \d++, added \d++",  # pnpm
        r"(?:Downloading|Building|Installing|Extracting) ++\[[=#>\s.-]++\] ++[\d./%]++",
        r"[━╸╺]++ [\d./]++ [kMG]?B [\d.?]++(?: [kMG]?B/s)?(?: eta)? ++[\d:-]++",  # pip's bar
    ),
    DOWNLOADS: (
        rf"(?:Downloading|Downloaded|Using cached|Fetching) (?:\S+\.{_PACKAGE}|\S++ v?\d++\.\d\S*+){_SIZE}",
        r"Collecting \S++(?: \(from .+\))?|Requirement already satisfied: \S++ in .++",  # pip
        r"(?:Get|Hit):\d++ \w++://.++",  # APT
        rf"Download(?:ing|ed) from [\w.-]++: \S++{_SIZE}",  # Maven
        r"go: downloading \S++ \S++|npm http (?:fetch GET 200|cache) .++",
        r"[0-9a-f]{12}: (?:Pulling fs layer|Waiting|Verifying Checksum|(?:Download|Pull) complete|Already exists)",
    ),
}
# Any script may put a tick or `ok` ahead of its records, so these count only in a log that sums up tests.
_BARE_PASS = re.compile(
    r"[✓✔√] .++|\(pass\) .++|ok \d++[^#]*+|# Subtest: .++|---|\.\.\.|duration_ms: \S++|type: 'test'"
)
_TEST_SUMMARY = re.compile(
    r"(?:Tests?(?: Files| Suites)?:? .*\d (?:passed|failed)|\d++ (?:passing|pass$|passed \()|[#\u2139] tests \d"
    r"|TAP version|1\.\.\d++$)"
)
_ROUTINE = {kind: re.compile("|".join(patterns)) for kind, patterns in _PATTERNS.items()}
_LONGEST_LINE = 500


def routine_kinds(lines: Sequence[str]) -> list[str]:
    """Return for each line the kind of routine that it is, or "". The lines must be without terminal colours."""
    messages = [without_prefix(line).strip() if len(line) <= _LONGEST_LINE else "" for line in lines]
    sums_up_tests = any(map(_TEST_SUMMARY.match, messages))
    return [_kind(message, sums_up_tests) for message in messages]


def _kind(message: str, sums_up_tests: bool) -> str:
    if sums_up_tests and _BARE_PASS.fullmatch(message):
        return PASSES
    return next((kind for kind, pattern in _ROUTINE.items() if pattern.fullmatch(message)), "")
