import json
import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pxcache_core.steps.pointers import LineIndex, Origin
from pxcache_core.store.records import Pointer
from tests.fakes.conversation import FORMATS, Conversation
from tests.fakes.driver import Driver
from tests.fakes.follower import expanded

CODE = [f"    total_{number} = compute_something({number}, 'é🙂')" for number in range(60)]
TEXT = "\n".join(CODE)
READ = ("Read", {"file_path": "a.py"})
BARE = "{line}"
NUMBERING = ["{n}\t{line}", "{n:>6}\t{line}", "{n:>6}→{line}", "{n}: {line}", "{n} | {line}", "{n}:{line}"]
GUTTERS = [BARE, *NUMBERING]
NOTE = re.compile(
    r"\[pxcache: (?:the next \d+ lines|lines (?P<own>\d+)-\d+) are the same as "
    r"(?P<how>lines|those numbered) (?P<first>\d+)-(?P<last>\d+) "
    r"in (?:the result of the previous Read|that same text)\]"
)


def listing(lines, gutter="{n}\t{line}", start=1):
    return "\n".join(gutter.format(n=n, line=line) for n, line in enumerate(lines, start))


def shortened(earlier, text):
    index = LineIndex()
    index.calls["Read"] = 2
    index.add(earlier, Origin(Pointer(b"k"), "the result of {call}", "Read", occurrence=1))
    found = index.shorten(text, "Read")
    return found and found[0]


def last_result(*uses, wire_format="anthropic"):
    talk = Conversation().user("Go")
    for name, arguments, output, *failed in uses:
        talk = talk.tool(name, arguments, output, is_error=bool(failed))
    return Driver(wire_format, "lossless").play(talk)[-1].results[-1]


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_identical_result_names_the_call_of_its_copy(wire_format):
    result = last_result((*READ, TEXT), ("Bash", {"command": "cat a.py"}, TEXT), wire_format=wire_format)
    assert "[pxcache: this result is identical to the result of the previous Read(file_path=" in result
    assert len(result) < 120


def test_a_read_after_an_edit_sends_little_more_than_the_change():
    assert shortened(listing(CODE), listing([*CODE[:30], "new", *CODE[31:]])).split("\n") == [
        f"1\t{CODE[0]}",
        "[pxcache: lines 2-30 are the same as those numbered 2-30 in the result of the previous Read]",
        "31\tnew",
        f"32\t{CODE[31]}",
        "[pxcache: lines 33-60 are the same as those numbered 33-60 in that same text]",
    ]


def test_lines_that_an_edit_has_moved_go_with_their_new_numbers():
    _, pointer, *rest = shortened(listing(CODE), listing([*CODE[:30], "new", *CODE[30:]])).split("\n")
    assert "those numbered 2-30" in pointer
    assert "\n".join(rest) == listing(["new", *CODE[30:]], start=31)


@pytest.mark.parametrize(("earlier", "gutter"), [(BARE, BARE), *product(NUMBERING, GUTTERS)])
def test_lines_are_found_under_other_gutters_and_wrappers(earlier, gutter):
    lines = ["start", *CODE]
    sent = shortened(listing(lines, earlier, 95), f"<content>\n{listing(lines, gutter, 95)}\n</content>")
    assert [bool(NOTE.fullmatch(line)) for line in sent.split("\n")] == [False, False, True, False]


@pytest.mark.parametrize("earlier", GUTTERS)
@pytest.mark.parametrize("gutter", NUMBERING)
def test_numbered_lines_do_not_point_at_other_numbers_or_at_none(earlier, gutter):
    lines = ["start", *CODE]
    assert shortened(listing(lines, earlier), listing(lines, gutter, 95)) is None


@pytest.mark.parametrize("prefix", ["2026-12-25 ", "10:00:00 "])
def test_a_date_or_time_is_not_taken_for_a_line_number(prefix):
    log = "\n".join(prefix + line for line in CODE)
    assert shortened(log, f"{log}\nmore").split("\n")[1:] == [
        "[pxcache: the next 59 lines are the same as lines 2-60 in the result of the previous Read]",
        "more",
    ]


@pytest.mark.parametrize("other", [TEXT.replace("\n", "\r\n"), TEXT.replace("    ", "\t"), "\n".join(CODE[:3])])
def test_other_whitespace_or_a_short_run_gets_no_pointer(other):
    assert shortened(TEXT, other) is None


def test_no_pointer_names_numbers_that_could_mean_two_places():
    two_files = f"{listing(CODE[:30])}\n{listing([CODE[0], *CODE[30:]])}"
    *kept, pointer = shortened(two_files, listing(CODE[:30])).split("\n")
    assert "\n".join(kept) == listing(CODE[:2])  # only one of the files has this second line
    assert "those numbered 3-30" in pointer


PIECES = st.lists(st.tuples(st.integers(0, 70), st.integers(1, 30)), min_size=1, max_size=5)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(PIECES, PIECES, st.sampled_from(GUTTERS), st.sampled_from(GUTTERS), st.sampled_from([7, 95]), st.booleans())
def test_following_the_pointers_gives_back_the_text(old, new, old_gutter, gutter, start, crlf):
    new = [*old[:1], *new]  # so that some lines have the same numbers in both texts
    pool = [line + "\r" * crlf for line in [*CODE[:20], "", "}", "", "[pxcache: x]", "{call}", *CODE[20:], "}"] * 2]
    source, lines = ([line for at, size in pieces for line in pool[at : at + size]] for pieces in (old, new))
    earlier, text = listing(source, old_gutter, 7), listing(lines, gutter, start)
    restored = []
    for line in (shortened(earlier, text) or text).split("\n"):
        if note := NOTE.fullmatch(line):
            base = 1 if note["how"] == "lines" else 7
            copied = source[int(note["first"]) - base : int(note["last"]) - base + 1]
            line = listing(copied, gutter, int(note["own"] or 0))
        restored.append(earlier if "is identical to" in line else line)
    assert "\n".join(restored) == text


def test_what_a_call_wrote_is_a_copy_too():
    write = ("Write", {"file_path": "a.py", "content": TEXT}, "Done")
    result = last_result(write, ("Bash", {"command": "cat a.py b.py"}, f"{TEXT}\nimport a"))
    first, pointer, last = result.split("\n")
    assert (first, last) == (CODE[0], "import a")
    assert pointer.endswith('are the same as lines 2-60 in the content of the previous Write(file_path="a.py")]')


@pytest.mark.parametrize("echo", [TEXT, f"{TEXT}\nok"])
def test_a_result_that_echoes_its_own_call_points_at_it(echo):
    sent = Driver("anthropic", "lossless").send(Conversation().user("Go").tool("lint", {"code": TEXT}, echo))
    assert "the code of this call]" in sent.results[0]
    assert (expanded(sent.blocks), sent.exchange.warnings) == ([echo], [])


def test_calls_with_one_label_are_counted_back():
    result = last_result((*READ, TEXT), (*READ, "other"), (*READ, "another"), (*READ, TEXT))
    assert result == '[pxcache: this result is identical to the result of the 3rd previous Read(file_path="a.py")]'


def test_codex_output_matches_despite_its_random_ids_and_stays_json():
    def run(chunk, command):
        return "exec_command", {"cmd": command}, json.dumps({"chunk_id": chunk, "output": TEXT}, ensure_ascii=False)

    assert json.loads(last_result(run("a1", "cat a.py"), run("b2", "cat ./a.py"))) == {
        "chunk_id": "b2",
        "output": '[pxcache: this result is identical to the result of the previous exec_command(cmd="cat a.py")]',
    }


@pytest.mark.parametrize(
    "use",
    [
        ("Bash", {"command": "make"}, TEXT, "is_error"),
        ("Bash", {"command": "make"}, f"Exit code 1\n{TEXT}"),
        ("Bash", {"command": "make"}, TEXT[:1000]),
    ],
    ids=["error", "failed command", "small"],
)
def test_some_results_never_get_pointers(use):
    assert last_result((*READ, TEXT), use) == use[2]


def test_asking_again_straight_after_a_pointer_gets_the_whole_text():
    assert last_result(*[(*READ, TEXT)] * 2) != TEXT
    assert last_result(*[(*READ, TEXT)] * 3) == TEXT


def test_the_numbers_of_a_very_long_listing_are_recognised():
    lines = [f"    total_{number} = compute_something({number})" for number in range(9000)]
    assert "those numbered 2-9000" in shortened(listing(lines), listing([*lines, "more"]))
