import json
import os
import time

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main
from pxcache_addon.storage.state import State
from tests.fakes.driver import Driver


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """An empty state folder, a working folder of its own, and none of the user's keys, addresses or colours."""
    for name in os.environ:
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY", "_COLOR", "TTY_COMPATIBLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PXCACHE_DIR", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    state = State()
    yield state
    state.ledger.close()


@pytest.fixture
def pxcache():
    def run(*arguments, status=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def pxcache_json(pxcache):
    return lambda *arguments, **how: json.loads(pxcache(*arguments, "--json", **how).stdout)


@pytest.fixture
def agent(state):
    """Makes a Driver that works on the state folder's ledger and writes its log, as a proxy would."""

    class Logging(Driver):
        def deliver(self, *arguments):
            sent = super().deliver(*arguments)
            state.log.write(sent.event)
            return sent

    def make(*arguments, **options):
        driver = Logging(*arguments, ledger=state.ledger, **options)
        driver.clock.advance(time.time() - 7200)
        return driver

    return make
