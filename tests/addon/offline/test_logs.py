"""The history that each agent's log gives a request. Claude Code's is in test_transcript.py."""

import json

import pytest

from pxcache_addon.offline.recordings.reader import read_recording
from tests.fakes.agent_logs import SECRET, START, Billed, codex, opencode_folders, pi, save

THREE = [Billed(10 * number, fresh=1000 + number) for number in range(3)]


def outlines(path):
    """Each request as the texts of its messages."""
    bodies = (json.loads(request.body) for request in read_recording(path))
    histories = ([message["content"] for message in body.get("messages") or body["input"]] for body in bodies)
    return [
        " | ".join(" ".join(block["text"].replace(SECRET, "u") for block in content) for content in history)
        for history in histories
    ]


def test_a_codex_compaction_replaces_the_history(tmp_path):
    entries = codex(THREE)
    summary = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "summary"}]}
    entries.insert(9, {"type": "compacted", "payload": {"replacement_history": [summary]}})
    assert outlines(save(tmp_path / "a", entries)) == ["u", "u | Done | u", "summary | u"]


def test_a_pi_branch_leaves_out_the_other_one(tmp_path):
    entries = pi(THREE)
    entries[5] |= {"parentId": "2", "message": {"role": "user", "content": "again"}}
    assert outlines(save(tmp_path / "a", entries)) == ["u", "u | Done | u", "u | Done | again"]


def test_a_pi_compaction_keeps_the_newest_turns(tmp_path):
    entries = pi(THREE)
    entries[5]["parentId"] = "c"
    entries.insert(5, {"type": "compaction", "id": "c", "parentId": "4", "summary": "summary", "firstKeptEntryId": "3"})
    assert outlines(save(tmp_path / "a", entries))[-1] == "summary u | Done | u"


def test_a_reply_that_pi_aborted_is_billed_but_not_sent_back(tmp_path):
    entries = pi(THREE)
    entries[4]["message"]["stopReason"] = "aborted"
    assert outlines(save(tmp_path / "a", entries)) == ["u", "u | Done | u", "u | Done | u u"]


def test_pi_warms_its_cache_by_sending_the_last_request_again(tmp_path, audit):
    entries = pi([Billed(0, written=9000), Billed(500, read=1000, written=8100)])
    warming = {"type": "usage", "kind": "cache_warm", "id": "w", "parentId": "2", "timestamp": START + 270}
    entries[3]["parentId"] = "w"
    entries.insert(3, warming | {"usage": {"cacheRead": 9000, "output": 1}})
    assert outlines(save(tmp_path / "a", entries)) == ["u", "u", "u | Done | u"]
    result = audit("a")
    assert (result["recorded"]["read"], result["misses"]["requests"]) == (10_000, 1)
    assert "expired" not in json.dumps(result["misses"])


def test_a_pi_tool_that_called_a_model_is_billed(tmp_path, audit):
    result = {"role": "toolResult", "toolCallId": "c", "content": "ok", "usage": {"input": 2000, "output": 100}}
    entries = [*pi(THREE[:1]), {"type": "message", "id": "3", "parentId": "2", "message": result}]
    assert audit(save(tmp_path / "a", entries))["recorded"]["usd"] == pytest.approx((3000 * 3 + 200 * 15) / 1e6)


def test_an_opencode_summary_replaces_the_history(tmp_path):
    requests = [THREE[0], Billed(10, fresh=1001, more={"summary": True}), THREE[2]]
    assert outlines(opencode_folders(tmp_path, requests)) == [
        "u msg_0a",
        "u msg_0a | u msg_0b | u msg_1a",
        "u msg_1b u msg_2a",
    ]
