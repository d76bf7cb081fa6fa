"""Which lines a log may lose, and that every other line stays under its own heading."""

import gzip
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pxcache_core.cutting.headings import Headings
from pxcache_core.cutting.lines import LogLines
from pxcache_core.cutting.logs import are_routine, without_routine
from pxcache_core.cutting.ranking import FAILURE, failing_lines

SAMPLES = Path(__file__).parents[2] / "samples" / "output"
GAP = re.compile(r"\[pxcache: lines (\d+)-(\d+) left out, which only report [a-z ]+\]")


@pytest.mark.parametrize(
    "line",
    [
        "tests/test_cart.py::test_error[a b] PASSED                    [  7%]",
        "[gw1] [ 12%] PASSED tests/test_cart.py::test_total",
        "tests/test_cart.py ..........                                 [ 40%]",
        "test cart::adds_once ... ok",
        "test_total (cart.tests.CartTest.test_total) ... ok",
        "    --- PASS: TestTotal/empty (0.00s)",
        "ok  \texample.com/cart\t0.012s",
        "PASS src/cart.test.js (1.2 s)",
        "CartTest > adds once() PASSED",
        "[       OK ] Cart.Adds (0 ms)",
        "   Compiling quick-error v2.0.1",
        "[ 45%] Building CXX object src/CMakeFiles/cart.dir/cart.cpp.o",
        "Setting up libc6:amd64 (2.36-9) ...",
        "  Downloading requests-2.32.3-py3-none-any.whl (64 kB)",
        "     ━━━━━━━━━━━━━━━━━━━━ 64.9/64.9 kB 2.1 MB/s eta 0:00:00",
        "[INFO] Downloaded from central: https://example.com/a.jar (12 kB at 80 kB/s)",
        "#7 3.141 Get:4 http://example.com/debian bookworm/main amd64 gcc [5 MB]",
        "unit\tRun tests\t2026-07-08T22:44:52.4842087Z test cart::adds_once ... ok",
    ],
)
def test_routine_lines(line):
    assert are_routine(LogLines.of([line])) == [True]


@pytest.mark.parametrize(
    "line",
    [
        "tests/test_cart.py::test_total[PASSED] FAILED                 [  7%]",
        "tests/test_cart.py::test_total SKIPPED (no database)          [  7%]",
        "tests/test_cart.py::test_total XPASS                          [  7%]",
        "tests/test_cart.py ....F.....                                 [ 40%]",
        "ok  \texample.com/cart\t0.012s\tcoverage: 71.2% of statements",
        "[ 45%] Building CXX object cart.cpp.o: No such file",
        "Downloading requests-2.32.3.whl failed: timed out",
        "Downloading failed",
        "Downloaded invoices/INV-17.pdf (12 kB)",
        "[error] Downloading https://example.com/a.jar",
        "npm warn deprecated inflight@1.0.6: This module is not supported",
        "src/cart.c:2:9: warning: unused variable 'spare'",
        "Successfully installed requests-2.32.3",
        "ORD-1042  19.99  PASSED",
        "✓ ORD-1042 shipped 19.99",
        "ok 1042 19.99",
        "12:00:01 INFO job=7 ok",
    ],
)
def test_lines_that_are_not_routine(line):
    assert are_routine(LogLines.of([line])) == [False]


def test_a_tick_is_a_pass_only_in_a_log_that_sums_up_tests():
    lines = ["  ✓ adds once (3 ms)", "ok 2 - adds twice", "ok 3 - refunds # SKIP", "Tests:       2 passed, 2 total"]
    assert are_routine(LogLines.of(lines)) == [True, True, False, False]


@pytest.mark.parametrize(
    ("tool", "routine", "share"),
    [
        ("pytest", r"\S+ PASSED .*", 0.1),
        ("go", r"=== RUN .*|--- PASS: .*", 0.1),
        ("cargo", r"test \w+ \.\.\. ok", 0.1),
        ("npm", r"# Subtest: .*|ok \d+ - .*|  ---|  \.\.\.|  duration_ms: .*", 0.1),
        ("gcc", "", 1),
        ("git", "", 1),
    ],
)
def test_a_real_tool_s_log_loses_only_its_passes(tool, routine, share):
    log = gzip.decompress((SAMPLES / f"{tool}.txt.gz").read_bytes()).decode()
    lines, restored = log.split("\n"), []
    for line in without_routine(log).split("\n"):
        gap = GAP.fullmatch(line)
        missing = lines[int(gap[1]) - 1 : int(gap[2])] if gap else []
        assert [one for one in missing if one and not re.fullmatch(routine, one)] == []
        restored += missing or [line]
    assert restored == lines
    assert len(without_routine(log)) <= share * len(log)


def test_a_message_keeps_the_passing_file_or_test_that_it_stands_under():
    files = [f"PASS src/part{n}.test.js\n" + "".join(f"  ✓ does thing {k}\n" for k in range(30)) for n in range(9)]
    files[5] += "  console.warn: the clock is off\n"
    kept = without_routine("".join(files) + "Tests: 270 passed, 270 total")
    assert re.findall(r"part\d|the clock", kept) == ["part0", "part5", "the clock", "part6", "part8"]


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("/a/one.js\n  1:1  warning  x\n\n/a/my two.js\n   9:1  warning  y\n  10:1  error  z", ["/a/my two.js"]),
        ("one.py\n3:x\n\nMakefile\n4-y\n5:z", ["one.py", "Makefile"]),
        ("==> one.log <==\nfine\n==> two.log <==\nfine\nerror: z", ["==> two.log <=="]),
        ("src/one.c:\nwarning: x\nsrc/two.c:\nerror: z", ["src/two.c:"]),
        ("FAIL a.test.js\n  Cart\n    ✓ adds\n  Refund\n    ✕ rounds", ["FAIL a.test.js", "  Refund"]),
        ("started\n12:00:01 fine\n12:00:02 error", []),
    ],
    ids=["eslint", "ripgrep", "tail", "unindented", "nested", "times"],
)
def test_the_headings_of_the_last_line(text, headings):
    lines = text.split("\n")
    assert [lines[at] for at in Headings(LogLines.of(lines)).of(len(lines) - 1)] == headings


HEADING_LINES = ["", "---", "== run ==", "  == part ==", "src/a.c:", "Checking b.c ...", "12: x", "é" * 301]
PLAIN_LINES = ["x", " x", "    x", "[INFO]   x"]
FAILING_LINES = ["a.c:1:2: error: x", "E   assert", "Error: x", '{"Failed": true}', "  not ok 3", "✗ x"]
MIXED_LINES = st.lists(st.sampled_from([*HEADING_LINES, *PLAIN_LINES, *FAILING_LINES]), max_size=60)


@given(MIXED_LINES, st.integers(0, 60))
def test_the_headings_above_a_stretch_are_those_of_its_lines(lines, start):
    stretch = range(start, len(lines))
    one_by_one = Headings(LogLines.of(lines))
    expected = {heading for at in reversed(stretch) for heading in one_by_one.of(at) if heading < start}
    assert Headings(LogLines.of(lines)).above(stretch) == expected


@given(MIXED_LINES)
def test_the_search_by_keywords_misses_no_failure(lines):
    assert failing_lines(lines) == [at for at, line in enumerate(lines) if FAILURE.search(line)]


def test_a_heading_is_found_thousands_of_lines_above():
    lines = ["== suite ==", "src/a.c:", *(f"  case {number} is fine" for number in range(5000)), "  error: z"]
    assert Headings(LogLines.of(lines)).of(len(lines) - 1) == [0, 1]
