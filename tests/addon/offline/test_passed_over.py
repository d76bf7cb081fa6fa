"""Token counts that are not counted are always named, and nothing else is."""

import json
import sqlite3
from contextlib import closing

import pytest

from pxcache_addon.offline.passed_over import holds_usage
from tests.fakes.agent_logs import Billed, claude_code, codex, install, pi, save

ONE = [Billed(0, fresh=1000)]
USAGE = {"usage": {"input_tokens": 900, "output_tokens": 9}}
UNKNOWN = "holds token counts in a form that pxcache does not know; it was passed over"
GEMINI = [{"sessionId": "s", "projectHash": "f"}, {"id": "a", "type": "gemini", "tokens": {"input": 1000}}]


@pytest.mark.parametrize(
    ("value", "holds"),
    [
        (USAGE, True),
        ({"a": [{"promptTokenCount": 5}]}, True),
        ({"tokens": {"cache": {"read": 0}, "input": 0, "output": 7}}, True),
        ({"tokenUsage": {"prompt": 5}}, True),
        ({"tokens_input": 5}, True),
        ({"usage": {"input_tokens": 0, "cost": {"input": 0.5}}}, False),
        ({"text": json.dumps(USAGE)}, False),
        ({"max_output_tokens": 4096, "tokensBefore": 5, "input": 3}, False),
    ],
)
def test_what_holds_usage(value, holds):
    assert holds_usage(json.dumps(value)) is holds_usage(json.dumps(value, indent=2)) is holds


@pytest.mark.parametrize(
    ("entries", "unknown"),
    [
        (claude_code(ONE), {"type": "side-call", **USAGE}),
        (claude_code(ONE), {"type": "assistant", "message": {"id": "m", "usage": {"prompt_tokens": 900}}}),
        (codex(ONE), {"type": "side_call", "payload": USAGE}),
        (codex(ONE), {"type": "event_msg", "payload": {"type": "review_done", **USAGE}}),
        (pi(ONE), {"type": "custom", "data": {"usage": {"input": 900}}}),
        (pi(ONE), {"type": "usage", **USAGE}),
        (pi(ONE), pi(ONE)[-1] | {"type": "draft"}),
        (GEMINI, {"id": "b", "type": "router", "tokens": {"input": 900}}),
    ],
)
def test_an_unknown_entry_with_usage_is_named_by_both_commands(audit, pxcache, entries, unknown):
    log = save("a", [*entries, {"type": "note", "text": json.dumps(USAGE)}, unknown, unknown])
    remark = f"a, line {len(entries) + 2}: {UNKNOWN} with 1 more, and the rest read"
    result = audit(log)
    assert (result["recorded"]["fresh"], result["problems"]) == (1000, [remark])
    assert remark in " ".join(pxcache("replay", log, "--profile", "observe").stderr.split())


@pytest.mark.parametrize(
    ("script", "place"),
    [
        ("CREATE TABLE turn_v3 (data); INSERT INTO turn_v3 VALUES (:usage)", "table turn_v3"),
        ("CREATE TABLE bill (id, input_tokens); INSERT INTO bill VALUES (1, 900)", "table bill"),
        ("UPDATE session_message SET type = 'new', data = :usage WHERE type = 'idle' AND seq < 50", "message"),
    ],
)
def test_an_unknown_table_or_row_with_usage_is_named(audit, home, script, place):
    install("opencode2-upgraded", home)
    with closing(sqlite3.connect(next(home.rglob("*.db")), isolation_level=None)) as database:
        database.executescript("CREATE TABLE todo (text); INSERT INTO todo VALUES ('Count the input tokens')")
        database.executescript(script.replace(":usage", f"'{json.dumps(USAGE)}'"))
    [problem] = audit()["problems"]
    assert f", {place}" in problem and UNKNOWN in problem


def test_unknown_files_with_usage_are_named_but_not_a_tools_output(audit, home):
    project = home / ".claude/projects/shop"
    save(project / "one.jsonl", claude_code(ONE))
    save(project / "one/subagents/a.meta.json", [{"agentType": "general"}])
    save(project / "one/tool-results/a.json", [USAGE])
    assert audit()["problems"] == []
    for name in "two.json", "two.ndjson":
        save(project / name, [USAGE])
    assert audit()["problems"] == [f"{project / 'two.json'}: {UNKNOWN} with 1 more, and the rest read"]


def test_a_har_entry_whose_body_is_damaged_is_named(pxcache):
    def entry(path, text, status=200):
        request = {"method": "POST", "url": f"https://api.openai.com{path}", "postData": {"text": text}}
        return {"request": request, "response": {"status": status}}

    body = '{"model": "gpt-5.5", "input": "hi"}'
    entries = [entry("/v1/responses", body), entry("/login", "a=b"), entry("/v1/responses", "{", 400)]
    entries += [entry("/v1/responses", body[:-3]), entry("/v1/responses", None)]
    result = pxcache("replay", save("a.har", [{"log": {"entries": entries}}]), "--profile", "observe", "--json")
    assert json.loads(result.stdout)["requests"] == 1
    remark = "a.har, entry 4: the body of this LLM request is missing or is not valid JSON; it was passed over with 1"
    assert remark in " ".join(result.stderr.split())
