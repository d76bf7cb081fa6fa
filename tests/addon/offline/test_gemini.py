"""Gemini CLI's chats: their forms, their edits of the history, and their prices."""

import json
from pathlib import Path

import pytest

from pxcache_addon.offline.recordings.reader import read_recording
from tests.fakes.agent_logs import SAMPLES, install, save

HEADER = {"sessionId": "one", "projectHash": "f00", "startTime": "2026-09-22T12:00:00Z"}


def user(name):
    return {"id": name, "type": "user", "content": [{"text": name}]}


def reply(name, model="gemini-3.1-pro-preview", at="2026-09-22T12:00:00Z", **tokens):
    counts = {"input": 1000, "output": 100} | tokens
    return {"id": name, "type": "gemini", "timestamp": at, "content": name, "model": model, "tokens": counts}


def histories(path):
    return [json.loads(request.body)["messages"] for request in read_recording(path)]


def outline(messages):
    return " ".join(block["text"] for message in messages for block in message["content"])


CHAT = [user("q1"), reply("a1"), user("q2"), reply("a2")]
FORMS = {
    "a document": json.dumps(HEADER | {"messages": CHAT}, indent=2),
    "a document on one line": json.dumps(HEADER | {"messages": CHAT}),
    "a document with sorted keys": json.dumps(HEADER | {"messages": CHAT}, indent=1, sort_keys=True),
    "lines": "\n".join(map(json.dumps, [HEADER, *CHAT])),
    "counts that come later": "\n".join(map(json.dumps, [HEADER, *CHAT[:3], CHAT[3] | {"tokens": None}, CHAT[3]])),
    "a history that is set again": "\n".join(map(json.dumps, [HEADER, *CHAT[:2], {"$set": {"messages": CHAT}}])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_requests_and_a_migrated_copy_adds_none(audit, home, form):
    chats = home / ".gemini/tmp/f00/chats"
    chats.mkdir(parents=True)
    (chats / "session-1.json").write_text(FORMS[form])
    assert list(map(outline, histories(chats / "session-1.json"))) == ["q1", "q1 a1 q2"]
    alone = audit()
    assert (alone["recorded"]["fresh"], alone["problems"], list(alone["by_project"])) == (2000, [], ["f00"])
    save(chats / "session-1.jsonl", [HEADER, *CHAT])
    assert audit()["recorded"] == alone["recorded"]


@pytest.mark.parametrize(
    ("edits", "history"),
    [
        ([{"$rewindTo": "q2"}], "q1 a1 q3"),
        ([{"$set": {"messages": [user("summary"), *CHAT[2:]]}}], "summary q2 a2 q3"),
        ([user("s"), {"$patch": {"removeIds": ["q1", "a1"], "orderIds": ["s", "q2", "a2"]}}], "s q2 a2 q3"),
        ([{"$patch": {"updates": [{"id": "q1", "content": "cut"}]}}], "cut a1 q2 a2 q3"),
        ([{"$patch": {"id": "a2", "content": [{"text": "hm", "thought": True}, "cut"]}}], "q1 a1 q2 cut q3"),
        ([{"id": "i", "type": "info", "content": "Saved."}, {"$set": {"summary": "A chat"}}], "q1 a1 q2 a2 q3"),
    ],
)
def test_an_edit_changes_the_history_and_not_the_bill(audit, edits, history):
    log = save("a", [HEADER, *CHAT, *edits, user("q3"), reply("a3")])
    assert list(map(outline, histories(log))) == ["q1", "q1 a1 q2", history]
    assert audit(log)["recorded"]["fresh"] == 3000


@pytest.mark.parametrize(
    ("answer", "usd"),
    [
        (reply("a", input=10_000, cached=8000, thoughts=400, tool=500), 2500 * 2 + 8000 * 0.2 + 500 * 12),
        (reply("a", input=300_000), 300_000 * 4 + 100 * 18),
        (reply("a", "gemini-2.5-pro"), 1000 * 1.25 + 100 * 10),
        (reply("a", "gemini-2.5-pro", "2026-12-02T00:00:00Z"), 1000 * 0.75 + 100 * 3.75),
        (reply("a", "gemini-3.7-flash", "2027-01-02T00:00:00Z"), 1000 * 1.5 + 100 * 7.5),
    ],
)
def test_prices(audit, answer, usd):
    assert audit(save("a", [HEADER, user("q"), answer]))["recorded"]["usd"] == pytest.approx(usd / 1e6)


@pytest.mark.parametrize("agent", ["gemini", "gemini-early"])
def test_every_call_in_a_real_chat_has_its_result_once(home, agent):
    install(agent, home)
    [log] = Path(home, ".gemini").rglob("session-*")
    requests = histories(log)
    assert len(requests) >= json.loads((SAMPLES / f"{agent}.json").read_text())["requests"] - 4
    for messages in requests:
        blocks = [block for message in messages for block in message["content"]]
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        assert [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"] == calls
    assert "def " in requests[2][-1]["content"][0]["content"]
