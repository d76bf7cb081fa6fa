"""The command as a process of its own, on a terminal, with enough work for several cores."""

import io
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.fakes.agent_logs import Billed, claude_code, save

PAUSED = [Billed(600 * number, written=2000 + 10 * number) for number in range(10)]


def test_workers_give_the_same_bills_as_one_process_and_move_the_progress_bar(audit):
    for number in range(40):
        save(f"logs/{number}.jsonl", claude_code(PAUSED, str(number)))
    screen, terminal = pty.openpty()
    command, shown = [sys.executable, "-m", "pxcache_addon.cli", "audit", "logs", "--json"], b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(terminal)
        with suppress(OSError), io.FileIO(screen) as output:  # Linux ends a terminal with an error
            while chunk := output.read(4096):
                shown += chunk
        profiles = json.load(run.stdout)["profiles"]
    assert b"Simulating" in shown and b"400/400" in shown
    for name, bill in audit("logs/0.jsonl", sample=99)["profiles"].items():
        assert profiles[name]["usd"] == pytest.approx(40 * bill["usd"])


def test_names_from_a_log_cannot_steer_the_terminal(pxcache):
    shown = pxcache("audit", save("a", claude_code(PAUSED, cwd="\x1b[2J[red]")), "--sample", 0).stdout
    assert r"\x1b[2J[red]" in shown and "\x1b" not in shown
