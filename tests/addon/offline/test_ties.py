"""Logs that belong together: a fork and its parent, and a session and its sub-agents."""

import os

import pytest

from tests.fakes.agent_logs import START, Billed, claude_code, codex, install, save

DAY = 86_400


def written_at(path, at):
    os.utime(path, (START + at, START + at))


@pytest.mark.parametrize("fork_written", [DAY + 40, DAY + 400])
def test_a_codex_fork_leaves_its_parent_the_replies_that_it_copied(audit, fork_written):
    first = Billed(0, fresh=50_000, model="gpt-5.5")
    second = Billed(DAY, fresh=51_000, model="gpt-5.5")
    own = Billed(DAY + 30, 50_944, fresh=1056, model="gpt-5.5")
    fork = codex([first, second, own], "parent")
    copied_at = fork[-1]["timestamp"]
    opening = {"type": "session_meta", "payload": {"id": "fork", "forked_from_id": "parent"}}
    written_at(save("logs/fork.jsonl", [entry | {"timestamp": copied_at} for entry in (opening, *fork)]), fork_written)
    written_at(save("logs/parent.jsonl", codex([first, second], "parent")), DAY + 100)
    result = audit("logs")
    assert {name: sums["requests"] for name, sums in result["by_session"].items()} == {"parent": 2, "fork": 1}
    assert [sums["requests"] for sums in result["by_day"].values()] == [2, 1]
    assert list(result["misses"]["by_cause"]) == ["entry expired"]


@pytest.mark.parametrize("sign", ["forkedFrom", "no request entries"])
def test_a_claude_code_fork_does_so_too(audit, sign):
    parent = claude_code([Billed(0, written=9000), Billed(10, 9000, 50), Billed(99, 9050, 50)], "parent")
    own = claude_code([Billed(20, 9050, 70)], "fork")
    own[0]["parentUuid"] = parent[3]["uuid"]
    copies = [entry | {"sessionId": "fork"} for entry in parent[:4]]
    if sign == "forkedFrom":
        copies = [entry | {"forkedFrom": {"sessionId": "parent"}} for entry in copies]
    else:
        copies.append({"type": "api-request", "id": "own", "timestamp": own[0]["timestamp"]})
        own[1]["requestRef"] = "own"
    written_at(save("logs/fork.jsonl", copies + own), 20)
    written_at(save("logs/parent.jsonl", parent), 99)
    assert {name: sums["requests"] for name, sums in audit("logs")["by_session"].items()} == {"parent": 3, "fork": 1}


def test_the_audit_says_when_a_sub_agents_log_is_missing(audit, home):
    install("claude-opus", home)
    [session] = (home / ".claude" / "projects").glob("*/*.jsonl")
    whole = audit()
    alone = audit(session)
    assert alone["recorded"]["usd"] < whole["recorded"]["usd"]
    assert whole["problems"] == []
    [problem] = alone["problems"]
    assert problem.startswith(f"{session}: what sub-agents spent is left out")


def test_a_resume_of_gemini_cli_is_not_blamed_on_the_provider(audit, home):
    install("gemini", home)
    dearest = audit()["misses"]["dearest"][0]
    assert "a resume" in dearest["detail"]
    assert dearest["cause"] != "provider missed"
