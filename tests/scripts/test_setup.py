"""How scripts/setup.sh picks a Python."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SETUP = Path(__file__).parents[2] / "scripts" / "setup.sh"


@pytest.fixture
def machine(tmp_path):
    """A PATH with a few tools and a broken pyenv shim, in a folder whose name has a space."""
    folder = tmp_path / "a machine"
    (folder / "bin").mkdir(parents=True)
    for tool in ("sort", "tail", "cut", "grep"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    write_program(folder / "bin/python3.19", "exit 127")
    return folder


def write_program(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


def install_python(path, minor, without=()):
    """The running Python, posing as version 3.`minor` at `path`."""
    pose = f"""
import collections, sys
sys.version_info = collections.namedtuple("Version", "major minor micro releaselevel")(3, {minor}, 0, "final")
sys.executable = {str(path)!r}
sys.modules.update(dict.fromkeys({without!r}))
_, _, probe, *sys.argv[1:] = sys.argv
exec(probe)"""
    write_program(path, f'exec {shlex.join([sys.executable, "-c", pose])} "$@"')


def run(machine, function, **env):
    return subprocess.run(
        [shutil.which("bash"), "-c", f'set -euo pipefail; root=$HOME; source "$0"; {function}', SETUP],
        env={"HOME": str(machine), "PATH": str(machine / "bin"), **env},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("wanted", "chosen"), [("", ".pyenv/versions/3.12.0/bin/python3"), ("3.11", "bin/python3")], ids=["newest", "named"]
)
def test_the_newest_python_that_works_is_chosen(machine, wanted, chosen):
    install_python(machine / "bin/python3", 11)
    install_python(machine / ".pyenv/versions/3.12.0/bin/python3", 12)
    install_python(machine / "bin/python3.13", 13, without=("ensurepip", "pip"))
    install_python(machine / "bin/python3.14", 14, without=("ssl",))
    assert run(machine, "newest_python", PXCACHE_PYTHON=wanted).stdout == f"{machine / chosen}\n"


def test_an_old_python_is_refused_with_what_is_needed(machine):
    install_python(machine / "bin/python3", 10)
    outcome = run(machine, "set_up_run_env")
    assert outcome.returncode == 1
    assert "found no working Python 3.11 or later" in outcome.stderr
