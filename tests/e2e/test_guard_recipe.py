"""The CI guard as a real process: the recipe in the docs, and its exit status."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes.proxy import MITMDUMP
from tests.fakes.script import PATIENCE

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "guard.md").read_text()
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture
def shell(tmp_path, mitmproxy_ca):
    """Runs a line with no key, and with a state folder that it must leave alone."""
    shutil.copytree(mitmproxy_ca, tmp_path / ".mitmproxy")
    (tools := tmp_path / "bin").mkdir()
    (tools / "pxcache").symlink_to(MITMDUMP.with_name("pxcache"))
    env = {"PATH": f"{tools}:{Path(sys.executable).parent}:{os.defpath}", "HOME": str(tmp_path)}
    env |= {"PXCACHE_DIR": str(tmp_path / "state"), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}

    def run(line):
        ended = subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, timeout=3 * PATIENCE)
        assert not (tmp_path / "state").exists()
        return ended.returncode, ended.stderr.decode()

    return run


def without_figures(text):
    return re.sub(r"id [0-9a-f]{10}|[\d.]+k tokens, \$[\d.]+", "", text)


def test_the_recipe_passes_and_then_fails_as_the_docs_show(shell, tmp_path):
    (tmp_path / "test_prompts.py").write_text(BLOCKS["python"])
    status, said = shell(BLOCKS["sh"])
    assert status == 0, said
    assert re.fullmatch(r"pxcache: passed \| 5 requests \| predicted cache hit 79(\.\d)?% \| 0 misses\n", said)

    [change] = re.findall(r"With `(system=.*?)`", PAGE)
    (tmp_path / "test_prompts.py").write_text(BLOCKS["python"].replace("system=RULES", change))
    status, said = shell(BLOCKS["sh"])
    assert (status, without_figures(said)) == (1, without_figures(BLOCKS["text"]))


def test_a_command_that_fails_keeps_its_status_and_learns_the_folder(shell):
    status, said = shell("pxcache run --dir kept --fail-on clock -- sh -c '[ $PXCACHE_DIR = $PWD/kept ] && exit 7'")
    assert (status, "FAILED: no LLM request was answered" in said) == (7, True)
