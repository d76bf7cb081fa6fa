import json
import re
from hashlib import sha256

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.cutting import result as budget
from pxcache_core.prompt.blocks import Block, Call, Kind
from tests.fakes.conversation import FORMATS, Conversation
from tests.fakes.driver import Driver

USE = ToolCatalog().use(Call("Bash", '{"command": "make test"}'))
LINES = [f"step {number:04} of the build went well" for number in range(1, 1001)]
LOG = "\n".join(LINES)
WAY_BACK = "The call can be repeated."


def cut(text):
    return budget.cut(text, Block(Kind.RESULT, "user", text), USE, budget.Budget(12_000, 4000, 4000), WAY_BACK)


def with_middle(*lines, around=LINES):
    return "\n".join([*around[:500], *lines, *around[500:]])


def test_routine_lines_fold_into_examples_and_a_count_under_a_header():
    text = f"Exit code 2\n{LOG}"
    assert cut(text).split("\n") == [
        "[pxcache: the user's local proxy left part of this result out of view; the source is intact. "
        f'Bash(command="make test"), exit status 2, 33,011 characters, SHA-256 {sha256(text.encode()).hexdigest()}. '
        f"{WAY_BACK} In a gap's pattern, # is a number and * is any words.]",
        "Exit code 2",
        *LINES[:2],
        "[pxcache: lines 4-998 left out: 995 like `step # of the build went well`]",
        *LINES[-3:],
    ]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_notes_account_for_every_line(line_end):
    text = with_middle("error: one 🙂", "fine", "Permission denied").replace("\n", line_end) + line_end
    original, restored = text.split(line_end), []
    for line in cut(text).partition("\n")[2].split(line_end):
        gap = re.fullmatch(r"\[pxcache: lines (\d+)-(\d+) left out: (\d+) like .*\]", line)
        assert not gap or int(gap[3]) == int(gap[2]) - int(gap[1]) + 1
        restored += original[int(gap[1]) - 1 : int(gap[2])] if gap else [line]
    assert restored == original


@pytest.mark.parametrize(
    "failure",
    [
        *("test_b FAILED", "E   1 != 2", "ValueError: bad", "error[E0308]: types", "a.ts: error TS2322", "not ok 7"),
        *("npm ERR! code 1", "test_b \x1b[31mFAILED\x1b[0m", "\x1b[1;31merror\x1b[0m: types"),
    ],
)
def test_a_failure_is_not_crowded_out_by_lines_that_only_mention_errors(failure):
    passing = [f"test_error_{number:04} PASSED" for number in range(1000)]
    text = cut(with_middle(failure, around=passing))
    assert failure in text.split("\n")
    assert len(text) < 4000


def test_a_failure_far_into_a_long_line_is_kept():
    assert "-I. a.c:7: error: no such type" in cut(with_middle(f"cc {'-I. ' * 300}a.c:7: error: no such type"))
    assert "a.c:7: error: no such type" in cut(f"{'-I. ' * 9000}a.c:7: error: no such type{' -I.' * 9000}")


def test_one_giant_line_keeps_its_ends_and_counts_the_rest():
    line = cut("🙂" * 20_000).split("\n")[1]
    head, missing, tail = re.fullmatch(r"(🙂+)\[pxcache: ([\d,]+) characters left out\](🙂+)", line).groups()
    assert len(head) + int(missing.replace(",", "")) + len(tail) == 20_000
    assert 2500 < len(head) == len(tail) <= 4000


def test_giant_lines_among_others_do_not_stretch_the_budget():
    text = cut("\n".join([*LINES[:100], "x" * 50_000, "y" * 50_000, *LINES[:100]]))
    assert ("x" * 200 in text, "y" * 200 in text, len(text) < 12_000) == (True, True, True)


def test_a_cut_that_gains_little_is_not_made():
    assert cut(LOG[:700]) is None


def test_json_keeps_its_first_last_and_failed_records():
    records = [{"id": number, "status": "passed", "error": None} for number in range(1000)]
    records[500]["status"] = "failed"
    value = json.loads(cut(json.dumps({"total": 1000, "tests": records}, indent=2)))
    assert ("SHA-256" in value["pxcache"], value["result"]["total"]) == (True, 1000)
    assert value["result"]["tests"] == [
        *records[:3],
        "[pxcache: entries 4-499 of 1000 left out: 496 like `{id:# status:passed error:null}`]",
        *records[499:502],
        "[pxcache: entries 503-997 of 1000 left out: 495 like `{id:# status:passed error:null}`]",
        *records[-3:],
    ]


def test_json_that_loses_only_its_spacing_does_not_claim_a_gap():
    records = [{"a": {"b": number}} for number in range(400)]
    value = json.loads(cut(json.dumps(records, indent=4)))
    assert value["result"] == records
    assert "every value is here" in value["pxcache"]
    assert "out of view" in json.loads(cut(json.dumps(records * 9)))["pxcache"]


def test_output_inside_json_is_cut_by_lines():
    stdout = json.loads(cut(json.dumps({"stdout": with_middle("fatal: no")})))["result"]["stdout"]
    assert {LINES[0], "fatal: no", LINES[-1]} < set(stdout.split("\n"))


def test_what_is_kept_of_json_is_exact():
    kept = r'"pxcache":1,"id":123456789012345678901234567890,"price":1.10,"half":"\ud83d"'
    assert kept in cut(f"\ufeff{{{kept},{json.dumps(dict.fromkeys(LINES, 0))[1:]}")


def test_json_that_cannot_be_written_back_is_left_whole():
    assert cut(f'{{"a": 1, "a": {json.dumps(LINES, indent=1)}}}') is None


LEAVES = st.sampled_from([None, 1.5, "", "error", LOG, '"\\🙂' * 5000, LINES, dict.fromkeys(LINES, 1)])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=9)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(VALUES, st.sampled_from([None, 1]))
def test_any_long_json_stays_valid_and_comes_near_the_budget(value, indent):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    if len(text) > 20_000:
        assert json.loads(cut(text)).keys() == {"pxcache", "result"}
        assert len(cut(text)) < 16_000


@pytest.mark.parametrize("wire_format", FORMATS)
@pytest.mark.parametrize(
    ("name", "arguments", "text", "options", "is_cut"),
    [
        ("Bash", {"command": "make"}, LOG[:12_001], {}, True),
        ("Bash", {"command": "make"}, LOG[:12_000], {}, False),
        ("Bash", {"command": "make"}, LOG, {"budget_exclude": ("Bash",)}, False),
        ("Bash", {"command": "wc -l a.py && sed -n 1,60p a.py"}, LOG, {}, False),
        ("view", {"path": "a.py"}, LOG, {}, False),
        ("Read", {"file_path": "a.py"}, LOG, {"budget_file_reads": True}, True),
        ("Skill", {"skill": "pdf"}, LOG, {"budget_file_reads": True}, False),
    ],
    ids=["over", "at the limit", "excluded", "shell read", "unknown reader", "reads on request", "instructions"],
)
def test_which_results_are_cut(wire_format, name, arguments, text, options, is_cut):
    talk = Conversation().user("Go").tool(name, arguments, text)
    [result] = Driver(wire_format, "lossless", budget=True, **options).send(talk).results
    assert ("left out:" in result) is is_cut
