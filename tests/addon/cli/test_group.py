import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pxcache_addon.cli import COMMANDS, main
from pxcache_addon.storage.opening import history_of
from tests.fakes.work import START

PXCACHE = [sys.executable, "-m", "pxcache_addon.cli"]
HEAVY_MODULES = {"mitmproxy", "numpy", "PIL", "tiktoken", "sqlalchemy", "jinja2", "rich", "pxcache_core.steps"}


def test_help_lists_every_command_and_loads_none():
    listing = subprocess.run([sys.executable, "-X", "importtime", *PXCACHE[1:], "-h"], capture_output=True, text=True)
    assert all(f"\n  {name} " in listing.stdout for name in COMMANDS)
    assert "click" in listing.stderr
    assert not any(heavy in listing.stderr for heavy in ("pxcache_core", "rich", "mitmproxy"))


@pytest.mark.parametrize("arguments", [["report"], ["diff", "a", "a"], ["purge", "--yes"], ["serve", "--help"]])
def test_a_quick_command_loads_no_heavy_library(arguments, tmp_path, agent):
    agent().send(START)
    (tmp_path / "a").write_text('{"input": "hi"}')
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", *PXCACHE[1:], *arguments], capture_output=True, text=True
    )
    assert ended.returncode == 0
    loaded = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "click" in loaded
    assert loaded & HEAVY_MODULES == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(pxcache, name):
    assert pxcache(name, "--help").stdout.startswith(f"Usage: pxcache {name} ")


def test_version(pxcache):
    assert pxcache("--version").stdout.startswith("pxcache, version ")


@pytest.mark.parametrize("kind", [ValueError, KeyError, UnicodeError])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_bug_is_not_reported_as_the_users_mistake(pxcache, monkeypatch, name, kind):
    def faulty(**_):
        raise kind("a prompt's words")

    command = main.get_command(None, name)
    monkeypatch.setattr(command, "callback", faulty)
    monkeypatch.setattr(command, "params", [])
    shown = pxcache(name, status=70).output
    assert "a bug in pxcache" in shown
    assert f"in faulty\n{kind.__name__}\n" in shown
    assert "a prompt's words" not in shown


def test_an_argument_that_is_not_utf_8_is_the_users_mistake(pxcache, state):
    state.ledger.put(b"scope", {})
    assert "caf\\udce9 is not UTF-8" in pxcache("recover", "abc", "--tenant", "caf\udce9", status=2).output


def test_an_error_is_one_inert_line(pxcache):
    assert pxcache("diff", "a\x1b[2J.json", "b", status=2).output == "Error: a\\x1b[2J.json: no such file\n"


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize("command", [["diff", "a", "a"], ["report"], ["inspect"], ["statusline", "--dir=state"]])
def test_a_closed_pipe_is_quiet_and_is_not_taken_for_a_break_or_a_fault(tmp_path, agent, state, command, options):
    with closing(history_of(state)) as history:
        history.add([agent().send(START).event])
    (tmp_path / "a").write_text('{"input": "hi"}')
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([*PXCACHE, *command, *options], input=b"", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_a_full_disk_is_blamed_on_the_output_and_not_on_the_history(agent):
    agent().send(START)
    with Path("/dev/full").open("wb") as full:
        ended = subprocess.run([*PXCACHE, "report"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (2, "Error: the output cannot be written: No space left on device\n")


def test_a_terminal_without_unicode_gets_escapes():
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"\u8aad\u3080" in subprocess.check_output([*PXCACHE, "report", "--dir", "読む"], env=ascii_only)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("pxcache_mask_windows=3", "the nearest is pxcache_mask_window"),
        ("mask_window=few", "an integer: few"),
        ("mask_window=0", "mask_window must be"),
        ("mask=yes", "pxcache_mask"),
        ("context_pack=nowhere", "must be a folder"),
        ("profile=max", "does not take pxcache_profile"),
    ],
)
def test_a_bad_setting_is_named(pxcache, assignment, message):
    assert message in pxcache("replay", "-", "--set", assignment, status=2).output
