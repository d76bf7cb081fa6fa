import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pxcache_core.agents.content import bucket_of, exit_status, unwrap
from tests.core.formats.samples import CODEX_OUTPUT

REMINDER = "\n<system-reminder>\nTokens left: 9\n</system-reminder>"


@pytest.mark.parametrize(
    ("text", "bucket"),
    [
        (' [{"a": 1}]\n', "json"),
        ("[1/3] Building [x]", "prose"),
        ("2026-12-25 10:00:01 started\n" * 6, "log"),
        ("test_a PASSED\n" * 6, "log"),
        ("def f():\n    return 1\n" * 6, "prose"),
        (REMINDER, "reminder"),
        ("", "prose"),
    ],
)
def test_the_kind_of_a_text(text, bucket):
    assert bucket_of(text) == bucket


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("<returncode>-9</returncode>", -9),
        ("Exit code 2\nboom", 2),
        ("x" * 999 + "\nExit Code: 3221225477", 3221225477),
        ("Process exited with code 1", 1),
        ("web-1 exited with code 1", None),
        ("[Command finished with exit code 0]", 0),
        (CODEX_OUTPUT, 0),
        ("x" * 400 + " Process exited with code 1 " + "x" * 400, None),
    ],
)
def test_the_exit_status_is_read_from_either_end(text, status):
    assert exit_status(text) == status


@pytest.mark.parametrize(
    ("text", "output"),
    [
        (f"Wall time 0.1\n{CODEX_OUTPUT}", "x = 1\n" * 20),
        (f"x = 1{REMINDER}{REMINDER}\n", "x = 1"),
        (f"x = 1{REMINDER}\nmore", "x = 1\nmore"),
        (f"{REMINDER}\nx = 1", "x = 1"),
        (REMINDER, None),
        ('tag = "<system-reminder>"\nend = "</system-reminder>"', None),
        ("1\t<system-reminder>x\n2\t</system-reminder>", None),
        ("x = 1\n<system-reminder>\nnever closed", None),
        (CODEX_OUTPUT.replace("x = 1", "\\u00e9"), None),  # would be written back in another spelling
        (CODEX_OUTPUT[:-9], None),
        ('{"output": "a record of some other kind"}', None),
    ],
)
def test_output_is_taken_out_of_its_envelope_only_if_it_can_be_put_back_exactly(text, output):
    found, envelope = unwrap(text)
    assert (found, envelope.wrap(found)) == (output or text, text)


RULES = "Instructions from: pkg/AGENTS.md\nNever edit generated files."
NOTICES = [
    f"<system-reminder>\n{RULES}\n</system-reminder>",
    f"<system-reminder>{RULES}</system-reminder>",
    f"<system-reminder>\nQuote a\n<system-reminder>\nas </system-reminder>\n{RULES}\n</system-reminder>",
    f"--- Newly Discovered Project Context ---\n{RULES}\n--- End Project Context ---",
    f'<skill_content name="pdf">\n{RULES}\n</skill_content>',
    "<system-reminder>\n9 tokens left. Stop now.\n</system-reminder>",
]
BODY = "first line\n" * 40


@pytest.mark.parametrize("notice", NOTICES)
@pytest.mark.parametrize("layout", ["{notice}\n\n{body}", "{body}\n{notice}\n", "{body}\n{notice}\n{body}"])
@pytest.mark.parametrize("in_record", [False, True])
def test_instructions_anywhere_in_a_result_outlast_its_output(notice, layout, in_record):
    text = layout.format(notice=notice, body=BODY) + REMINDER
    text = json.dumps({"exit_code": 0, "output": text}) if in_record else text
    output, envelope = unwrap(text)
    stub, cut = envelope.wrap_stub("STUB"), envelope.wrap("CUT")
    if in_record:
        stub, cut = json.loads(stub)["output"], json.loads(cut)["output"]
    assert set(output.splitlines()) <= {"first line", ""}
    assert envelope.wrap(output) == text
    assert [found.strip() for found in envelope.instructions] == [notice]
    assert stub.replace(notice, "", 1).strip() == "STUB" != stub.strip()
    assert notice in cut and REMINDER in cut
    assert envelope.shifts_lines is not layout.endswith("{notice}\n")


@pytest.mark.parametrize(
    "counter",
    [
        "<total_tokens>1500 tokens left</total_tokens>",
        "<system-reminder>\n<total_tokens>1500 tokens left</total_tokens>\n</system-reminder>",
        "<system-reminder>Token usage: 10/200; 190 remaining</system-reminder>",
    ],
)
def test_a_stub_drops_counters(counter):
    assert unwrap(f"{BODY}\n{counter}")[1].wrap_stub("STUB") == "STUB"


PIECES = ["\n", " ", "x", "<system-reminder>", "</system-reminder>", "<feedback>", "</feedback>", REMINDER]


@settings(derandomize=True, database=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_mixture_of_marks_is_put_back_exactly(text):
    output, envelope = unwrap(text)
    assert envelope.wrap(output) == text
