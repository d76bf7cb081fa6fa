import pytest

from pxcache_core.content import bucket_of, exit_status, unwrap
from tests.core.wire.samples import CODEX_OUTPUT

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
        (f"x = 1{REMINDER}\nmore", None),
        (CODEX_OUTPUT.replace("x = 1", "\\u00e9"), None),  # would be written back in another spelling
        (CODEX_OUTPUT[:-9], None),
        ('{"output": "a record of some other kind"}', None),
    ],
)
def test_output_is_taken_out_of_its_envelope_only_if_it_can_be_put_back_exactly(text, output):
    found, envelope = unwrap(text)
    assert (found, envelope.wrap(found)) == (output or text, text)
