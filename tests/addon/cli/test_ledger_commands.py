import os
import re
import subprocess
import sys

import pytest

from tests.fakes.work import START, passes, run

ORIGINAL = f"\x1b[31mmarked-text caf\xe9\r\n{passes('big')}  "


@pytest.fixture
def block_id(agent):
    event = agent(keep_originals=True).send(run(START, "make all", ORIGINAL)).event
    return next(layer.id for layer in event.layers if layer.id)


def test_recover_gives_a_pipe_the_exact_bytes(pxcache, block_id):
    assert pxcache("recover", block_id).stdout_bytes == ORIGINAL.encode()


def test_recover_takes_the_hash_that_heads_a_cut(pxcache, agent):
    [result] = agent(keep_originals=True, logs=False, budget=True).send(run(START, "make all", ORIGINAL)).results
    assert pxcache("recover", re.search(r"SHA-256 (\w{64})", result)[1]).stdout_bytes == ORIGINAL.encode()


def test_recover_gives_a_terminal_no_control_codes(block_id):
    screen, terminal = pytest.importorskip("pty").openpty()
    with subprocess.Popen([sys.executable, "-m", "pxcache_addon.cli", "recover", block_id], stdout=terminal) as process:
        os.close(terminal)
        first = os.read(screen, 30)
        process.kill()
    os.close(screen)
    assert first.startswith(rb"\x1b[31mmarked-text")


def test_recover_names_the_option_that_keeps_originals(pxcache, state):
    assert "pxcache_keep_originals" in pxcache("recover", "0123456789ab", status=2).output
    assert not state.folder.exists()


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_purge_says_what_it_means_and_keeps_all_without_a_yes(pxcache, block_id, answer):
    assert "its cache is written again" in pxcache("purge", stdin=answer, status=1).output
    pxcache("recover", block_id)


@pytest.mark.parametrize(("options", "answer"), [([], "y\n"), (["--yes"], "")])
def test_purge_leaves_no_prompt_text_and_keeps_the_log(pxcache, state, block_id, options, answer):
    pxcache("purge", *options, stdin=answer)
    pxcache("recover", block_id, status=2)
    assert not any(b"marked-text" in path.read_bytes() for path in state.folder.iterdir())
    pxcache("inspect")


def test_purge_starts_no_ledger(pxcache, tmp_path):
    assert "no ledger" in pxcache("purge", "--dir", tmp_path / "other").stdout
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("arguments", [("purge", "--yes"), ("recover", "abc")])
def test_a_damaged_ledger_is_named_and_kept(pxcache, state, arguments):
    state.folder.mkdir()
    state.ledger.path.write_bytes(b"not a database" * 100)
    assert "is damaged" in pxcache(*arguments, status=2).output
    assert state.ledger.path.read_bytes() == b"not a database" * 100


@pytest.mark.parametrize("name", ["", "a\nb"])
def test_purge_takes_no_empty_name_for_all_tenants(pxcache, block_id, name):
    assert "needs a tenant's name" in pxcache("purge", "--tenant", name, "--yes", status=2).output
    pxcache("recover", block_id)


def test_purging_a_tenant_says_how_much_goes_and_keeps_it_without_a_yes(pxcache, state, agent):
    agent().send(run(START, "make all", ORIGINAL), tenant="alice")
    assert ": 1." in pxcache("purge", "--tenant", "alice", stdin="n\n", status=1).output
    assert "case-sensitive" in pxcache("purge", "--tenant", "Alice", stdin="n\n", status=1).output
    assert b"alice" in state.log.path.read_bytes()
