"""With no proxy running; tests/e2e/test_launch.py has the rest."""

import socket

import pytest

from pxcache_addon.launch import checkup
from tests.fakes.tunnel import Tunnel
from tests.fakes.work import WORDY, read, source


@pytest.fixture
def port(monkeypatch):
    """The default port, made one on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setattr(checkup, "DEFAULT_PORT", held.getsockname()[1])
        yield held.getsockname()[1]


@pytest.fixture
def doctor(pxcache_json, port):
    return lambda **how: {found["topic"]: found for found in pxcache_json("doctor", "--confdir", "mitmproxy", **how)}


def test_a_new_user_has_no_problem_and_nothing_is_created(doctor, tmp_path):
    assert {found["level"] for found in doctor().values()} == {"ok", "note"}
    assert list(tmp_path.iterdir()) == []


def test_a_shell_that_points_at_no_proxy_is_a_problem(doctor, port, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://ann:secret@127.0.0.1:{port}")
    found = doctor(status=1)
    assert found["proxy"]["text"] == f"no pxcache answers at http://127.0.0.1:{port}"
    assert "secret" not in str(found)


def test_a_proxy_that_run_would_refuse_is_a_problem(doctor, port, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
    assert doctor(status=1)["shell"]["text"].startswith("ALL_PROXY names a socks5 proxy")


def test_the_users_own_local_proxy_is_no_problem(doctor, monkeypatch):
    with Tunnel({}) as own:
        monkeypatch.setenv("HTTPS_PROXY", own.url)
        found = doctor()
    assert found["proxy"]["text"] == f"what listens at {own.url} is not pxcache"
    assert "bypass pxcache" in found["shell"]["text"]


@pytest.mark.parametrize(
    ("path", "topic", "words"),
    [
        ("state/ledger.sqlite3", "state", "damaged"),
        ("state/models.toml", "state", "models.toml"),
        ("state/events.jsonl", "traffic", "events.jsonl"),
        ("mitmproxy/mitmproxy-ca-cert.pem", "certificate", "cannot be read"),
    ],
)
def test_a_damaged_file_is_named(doctor, tmp_path, path, topic, words):
    (tmp_path / path).parent.mkdir()
    (tmp_path / path).write_text("[1]\n" * 100)
    found = doctor(status=1)[topic]
    assert found["level"] == "problem"
    assert words in found["text"]


@pytest.mark.parametrize(("profile", "level"), [("observe", "note"), ("balanced", "ok")])
def test_the_log_says_whether_anything_is_saved_and_why_not(doctor, agent, profile, level):
    agent("anthropic", profile, markers=True).play(read(read(WORDY, "a.py", source(1)), "a.py", source(1)))
    found = doctor()["savings"]
    assert found["level"] == level
    assert ("profile is observe" in "".join(found["advice"])) == (profile == "observe")


def test_a_store_is_checked_and_shown_without_its_password(doctor, store, postgres, monkeypatch):
    monkeypatch.setenv("PXCACHE_STORE", store)
    assert (working := doctor())["store"]["level"] == "ok"
    postgres.run("REVOKE ALL ON scopes FROM team", store)
    assert "permission denied" in (broken := doctor(status=1))["store"]["text"]
    assert "hunter" not in str([working, broken])
