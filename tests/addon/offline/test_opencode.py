"""opencode's two generations of tables, its exports, and replies of several steps."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pxcache_addon.offline.recordings.reader import read_recording
from tests.fakes.agent_logs import SAMPLES, install, save

EXPORTS = SAMPLES / "exports"
BOTH = json.loads((SAMPLES / "opencode2-upgraded.json").read_text())


def sums(result):
    assert result["problems"] == []
    return {name: result["recorded"][name] for name in BOTH}


def changed(home, script):
    install("opencode2-upgraded", home)
    with closing(sqlite3.connect(next(home.rglob("*.db")), isolation_level=None)) as database:
        database.executescript(script)


@pytest.mark.parametrize(
    "script",
    [
        "DROP TABLE message; DROP TABLE part; DROP TABLE session",
        "DELETE FROM session_message WHERE id IN (SELECT id FROM message)",
        "DELETE FROM message WHERE rowid % 2",
    ],
)
def test_a_request_counts_once_in_whichever_tables_it_is(audit, home, script):
    changed(home, script)
    assert sums(audit()) == BOTH


@pytest.mark.parametrize("indent", [None, 2])
def test_exports_of_either_version_agree_with_the_provider(audit, indent):
    for version, billed in (
        ("opencode", json.loads((EXPORTS / "opencode.json").read_text())),
        ("opencode2-upgraded", BOTH),
    ):
        Path(version).mkdir()
        for export in (EXPORTS / version).iterdir():
            text = json.dumps(json.loads(gzip.decompress(export.read_bytes())), indent=indent)
            Path(version, export.stem).write_text(text)
        result = audit(version)
        assert (sums(result), list(result["by_project"])) == (billed, ["/home/user/project"])
        assert sum(1 for export in Path(version).iterdir() for _ in read_recording(export)) == billed["requests"]


def test_exports_add_nothing_to_their_database(audit, home):
    install("opencode2-upgraded", home)
    assert sums(audit(home, EXPORTS)) == BOTH


def test_a_compaction_of_opencode_2_is_billed_and_replaces_the_history(audit):
    model = {"id": "claude-sonnet-4-6", "providerID": "anthropic"}
    messages = [
        {"type": "user", "text": "first"},
        {"type": "assistant", "model": model, "content": [{"type": "text", "text": "yes"}], "tokens": {"input": 1000}},
        {"type": "compaction", "summary": "summary", "tokens": {"input": 2000}},
        {"type": "user", "text": "second"},
        {"type": "assistant", "model": model, "tokens": {"input": 500}},
    ]
    export = save("a.json", [{"info": {"id": "ses_1"}, "messages": messages}])
    assert audit(export)["recorded"]["usd"] == pytest.approx(3500 * 3 / 1e6)
    [message] = json.loads(list(read_recording(export))[-1].body)["messages"]
    assert [block["text"] for block in message["content"]] == ["summary", "second"]


def test_a_total_that_the_messages_do_not_explain_is_named(audit, home):
    changed(home, "UPDATE session_v2 SET cost = cost + 2 WHERE rowid = 1")
    [problem] = audit()["problems"]
    assert "own total is $2.00 above" in problem


STEPS = [{"input": 10, "output": 50, "cache": {"read": read, "write": 1000}} for read in (0, 1000, 2000)]
REPLY = {"role": "assistant", "modelID": "claude-sonnet-4-6", "time": {"created": 1.79e12}, "tokens": STEPS[-1]}
PARTS = [
    part
    for number, tokens in enumerate(STEPS)
    for part in (
        {"type": "step-start"},
        {"type": "tool", "tool": "bash", "callID": f"c{number}", "state": {"status": "completed", "output": "ok"}},
        {"type": "step-finish", "tokens": tokens},
    )
]
MESSAGES = {"msg_1": ({"role": "user"}, [{"type": "text", "text": "hi"}]), "msg_2": (REPLY, PARTS)}


def as_export():
    messages = [{"info": info, "parts": parts} for info, parts in MESSAGES.values()]
    return save("a.json", [{"info": {"id": "ses_1"}, "messages": messages}])


def as_folders():
    for name, (info, parts) in MESSAGES.items():
        save(f"storage/message/ses_1/{name}.json", [info])
        for number, part in enumerate(parts):
            save(f"storage/part/{name}/prt_{number}.json", [part])
    return "storage"


def as_database():
    with closing(sqlite3.connect("opencode.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE message (id, session_id, data)")
        database.execute("CREATE TABLE part (id, message_id, data)")
        database.execute("CREATE TABLE session_message (id, session_id, type, data)")
        database.execute("INSERT INTO session_message VALUES ('msg_2', 'ses_1', 'assistant', ?)", [json.dumps(REPLY)])
        for name, (info, parts) in MESSAGES.items():
            database.execute("INSERT INTO message VALUES (?, 'ses_1', ?)", [name, json.dumps(info)])
            rows = [(number, name, json.dumps(part)) for number, part in enumerate(parts)]
            database.executemany("INSERT INTO part VALUES (?, ?, ?)", rows)
    return "opencode.db"


@pytest.mark.parametrize("store", [as_export, as_folders, as_database])
def test_every_step_of_a_reply_is_a_request(audit, store):
    path = store()
    assert sums(audit(path)) == {"requests": 3, "fresh": 30, "read": 3000, "written": 3000}
    assert [len(json.loads(request.body)["messages"]) for request in read_recording(path)] == [1, 3, 5]
