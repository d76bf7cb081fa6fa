import json

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main

_FOLDER_VARIABLES = (
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "PI_CODING_AGENT_DIR", "PI_CODING_AGENT_SESSION_DIR"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "GEMINI_CLI_HOME", "OPENCODE_DB"),
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home, which is also the working folder, so that no test finds the user's own logs."""
    for name in (*_FOLDER_VARIABLES, "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in {"HOME": tmp_path, "USERPROFILE": tmp_path, "PXCACHE_DIR": tmp_path / "state"}.items():
        monkeypatch.setenv(name, str(folder))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def pxcache():
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def audit(pxcache):
    """Gives the JSON of an audit, by default without the profiles."""
    return lambda *arguments, sample=0: json.loads(pxcache("audit", *arguments, "--sample", sample, "--json").stdout)


@pytest.fixture
def replay(pxcache):
    return lambda *arguments: json.loads(pxcache("replay", *arguments, "--json").stdout)
