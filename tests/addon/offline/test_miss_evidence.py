"""The causes that only an agent's log shows. The entries have the shapes that the real agents write."""

from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from pxcache_addon.offline.audit.advice import advice_for
from pxcache_core.diagnostics.causes import Cause
from tests.fakes.agent_logs import SECRET, START, Billed, claude_code, codex, opencode_folders, pi, save

# The tools have 12,000 tokens, and the whole head 20,000.
WARM = [
    Billed(0, written=22_000, lifetime="1h"),
    Billed(10, 22_000, 18_000, lifetime="1h", in_loop=True),
    Billed(20, 40_000, 20_000, lifetime="1h", in_loop=True),
]
MIDNIGHT = (datetime.fromtimestamp(START) + timedelta(1)).replace(hour=0, minute=0, second=0).timestamp() - START


def missing(read, *before, at=60, size=61_000, reason=None, **fields):
    if reason:
        fields["says"] = {"diagnostics": {"cache_miss_reason": {"type": reason, "cache_missed_input_tokens": 9}}}
    return Billed(at, read, size - read, before=before, **{"lifetime": "1h"} | fields)


def user(content):
    return {"type": "user", "message": {"role": "user", "content": content}}


def command(name):
    return user(f"<command-name>/{name}</command-name>\n<command-args>{SECRET}</command-args>")


def attached(kind, **fields):
    return {"type": "attachment", "attachment": {"type": kind, **fields}}


def notice(subtype, **fields):
    return {"type": "system", "subtype": subtype, **fields}


LOADED = user([{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "WebFetch"}]}])
CONNECTED = attached("deferred_tools_delta", addedNames=["TaskGet", "mcp__wiki__find", "mcp__wiki__open"])
QUIT = {"type": "cost-state"}
DROPPED = {"input_transformations": [{"type": "thinking_dropped"}]}
CLEARED = {"context_management": {"applied_edits": [{"cleared_tool_uses": 4}]}}

CLAUDE = {
    "tools": (missing(0, reason="tools_changed"), "tools changed", "certain", ""),
    "system": (missing(12_000, reason="system_changed"), "system prompt changed", "certain", ""),
    "messages": (missing(12_000, reason="messages_changed"), "history edited", "certain", ""),
    "speed": (missing(0, reason="model_changed"), "model changed", "certain", "the model or its speed"),
    "no record": (missing(0, reason="previous_message_not_found"), "provider missed", "possible", "no record"),
    "no reason": (missing(31_000, reason="unavailable"), "unexplained", "unknown", ""),
    "no reason, and the head read": (missing(20_000, reason="unavailable"), "setting changed", "possible", ""),
    "nothing read": (missing(0), "system prompt or tools changed", "possible", "not even the tools"),
    "an effort that an update begins to log": (
        missing(31_000, more={"effort": "high", "version": "2.1.400"}),
        *("unexplained", "unknown", ""),
    ),
    "a future reason": (missing(31_000, reason="moon_changed"), "unexplained", "unknown", ""),
    "no reason after a command": (
        missing(20_000, command("config"), reason="unavailable"),
        *("setting changed", "possible", "just before: /config"),
    ),
    "a change after an expiry": (
        missing(0, at=4000, reason="tools_changed"),
        "entry expired",
        "certain",
        "66 min; the provider also reports tools changed",
    ),
    "a change after a recap renewed the entry": (
        missing(0, notice("away_summary", timestamp=START + 1000), at=4000, reason="tools_changed"),
        *("tools changed", "certain", ""),
    ),
    "all that came before": (
        missing(0, QUIT, command("mcp"), CONNECTED, LOADED, reason="tools_changed"),
        *("tools changed", "certain", "just before: a resume, /mcp, MCP server wiki connected, tool WebFetch loaded"),
    ),
    "a skill": (
        missing(0, user("<command-message>ship</command-message>\n<command-name>/ship</command-name>")),
        *("system prompt or tools changed", "possible", "just before: /ship"),
    ),
    "a quoted command": (
        missing(0, user("Why <command-name>/login</command-name>?")),
        "system prompt or tools changed",
        "possible",
        "not even",
    ),
    "a server": (missing(0, CONNECTED), "tools changed", "likely", "wiki connected"),
    "a server that left": (
        missing(0, attached("mcp_instructions_delta", removedNames=["wiki"])),
        *("tools changed", "likely", "wiki disconnected"),
    ),
    "a resume hook": (
        missing(0, attached("hook_success", hookName="SessionStart:resume")),
        *("system prompt or tools changed", "possible", "a resume"),
    ),
    "an effort that is not logged": (missing(12_000, command("effort")), "setting changed", "possible", "effort"),
    "a login": (missing(0, command("login")), "setting changed", "possible", "account"),
    "to the tools": (missing(12_000), "system prompt changed", "possible", "end of the tools"),
    "to the head": (missing(20_000), "history edited", "possible", "end of the system prompt"),
    "to an earlier request": (missing(40_000), "history edited", "possible", "earlier request"),
    "to no known place": (missing(31_000), "unexplained", "unknown", ""),
    "cleared results": (missing(20_000, notice("microcompact_boundary")), "history edited", "certain", "cleared"),
    "results cleared by the provider": (missing(22_000, says=CLEARED), "history edited", "certain", "cleared"),
    "thinking that was dropped": (missing(22_000, says=DROPPED), "earlier reasoning left out", "certain", "dropped"),
    "old thinking at a new prompt": (missing(22_000, size=55_000), "earlier reasoning left out", "likely", ""),
    "almost the lifetime": (missing(12_000, at=3590), "entry expired", "likely", "60 min"),
    "odd fields": (
        missing(
            31_000, attached("deferred_tools_delta", addedNames=7), says={"diagnostics": "x", "context_management": [1]}
        ),
        *("unexplained", "unknown", ""),
    ),
}


def gpt(at, read, size, **fields):
    return Billed(at, read, fresh=size - read, model="gpt-5.5", **fields)


SANDBOX = {"sandbox_policy": {"type": "read-only"}}
TWO_TURNS = [
    gpt(0, 0, 14_000, more=SANDBOX),
    gpt(5, 13_952, 30_000, in_loop=True),
    gpt(30, 29_952, 31_000, more=SANDBOX),
    gpt(35, 30_976, 50_000, in_loop=True),
    gpt(40, 49_920, 80_000, in_loop=True),
]
CODEX = {
    "a smaller turn": (gpt(90, 30_976, 72_000), "earlier reasoning left out", "likely", ""),
    "a smaller turn after a pause": (gpt(4000, 30_976, 72_000), "earlier reasoning left out", "likely", ""),
    "a turn with a long prompt": (gpt(90, 30_976, 90_000), "earlier reasoning left out", "possible", ""),
    "a smaller turn that reads nothing": (gpt(90, 0, 72_000), "provider missed", "possible", "only added"),
    "the head in a loop": (gpt(45, 9600, 82_000, in_loop=True), "provider missed", "likely", ""),
    "an earlier request in a loop": (gpt(45, 49_920, 82_000, in_loop=True), "provider missed", "likely", ""),
    "a pause": (gpt(640, 2432, 82_000), "entry expired early", "likely", "idle for 10 min"),
    "a pause and a smaller turn": (gpt(640, 13_952, 72_000), "entry expired early", "likely", "idle for 10 min"),
    "a long pause": (gpt(4000, 13_952, 72_000), "entry expired", "certain", "idle for 66 min"),
    "an effort": (gpt(90, 0, 82_000, more={"effort": "high"}), "setting changed", "certain", "effort"),
    "an effort that voids nothing": (
        gpt(90, 30_976, 72_000, more={"effort": "high"}),
        "earlier reasoning left out",
        "likely",
        "",
    ),
    "a sandbox": (gpt(90, 0, 82_000, more={"sandbox_policy": {"type": "x"}}), "setting changed", "possible", "sandbox"),
}


def verdicts(result):
    misses = sorted(result["misses"]["dearest"], key=lambda miss: miss["time"])
    return [(miss["cause"], miss["certainty"]) for miss in misses]


@pytest.mark.parametrize(
    ("agent", "start", "case"),
    [pytest.param(claude_code, WARM, case, id=name) for name, case in CLAUDE.items()]
    + [pytest.param(codex, TWO_TURNS, case, id=f"Codex: {name}") for name, case in CODEX.items()],
)
def test_the_cause_and_how_sure_it_is(audit, agent, start, case):
    request, cause, certainty, detail = case
    result = audit(save("a", agent([*start, request])))
    assert (verdicts(result), result["problems"]) == ([(cause, certainty)], [])
    [miss] = result["misses"]["dearest"]
    assert detail in miss["detail"]
    assert SECRET not in str(result)


def test_what_came_before_an_earlier_request_is_not_named(audit):
    requests = [*WARM, missing(60_000, QUIT, command("mcp"), CONNECTED), missing(0, at=70, reason="tools_changed")]
    assert [miss["detail"] for miss in audit(save("a", claude_code(requests)))["misses"]["dearest"]] == [""]


def test_a_reason_may_come_with_a_replys_last_entry(audit):
    entries = claude_code([*WARM, missing(0)])
    late = claude_code([*WARM, missing(0, reason="tools_changed")])[-1]
    entries.append(late | {"uuid": "late", "parentUuid": entries[-1]["uuid"]})
    assert verdicts(audit(save("a", entries))) == [("tools changed", "certain")]


def test_thinking_that_was_dropped_before_explains_no_later_miss(audit):
    requests = [*WARM, missing(60_000, says=DROPPED), missing(31_000, at=70, size=62_000, says=DROPPED)]
    assert verdicts(audit(save("a", claude_code(requests)))) == [("unexplained", "unknown")]


@pytest.mark.parametrize(
    ("first_read", "read", "cause"),
    [(20_000, 18_000, "system prompt changed"), (12_000, 16_000, "history edited")],
)
@pytest.mark.parametrize("is_own", [True, False], ids=["in its own log", "in another log"])
def test_first_reads_show_where_the_head_ends(audit, first_read, read, cause, is_own):
    first = Billed(0, first_read, 22_000 - first_read, lifetime="1h")
    save("logs/a.jsonl", claude_code([WARM[0] if is_own else first], "other"))
    save("logs/b.jsonl", claude_code([first if is_own else WARM[0], *WARM[1:], missing(read)]))
    assert verdicts(audit("logs")) == [(cause, "likely")]


def test_another_projects_reads_show_nothing(audit):
    save("logs/a.jsonl", claude_code([Billed(0, 20_000, 2000)], "other", "/blog"))
    save("logs/b.jsonl", claude_code([*WARM, missing(12_000)]))
    assert verdicts(audit("logs")) == [("system prompt changed", "possible")]


def test_an_hours_entry_outlasts_the_five_minute_ones_behind_it(audit):
    requests = [*WARM[:2], replace(WARM[2], lifetime="5m"), missing(40_000, at=900, lifetime="5m")]
    assert verdicts(audit(save("a", claude_code(requests)))) == [("entry expired", "likely")]


def test_the_pause_lasts_until_a_failed_request_is_sent_again(audit):
    entries = claude_code([Billed(0, written=22_000), Billed(200, written=23_000)])
    entries.insert(3, notice("api_error", uuid="x", parentUuid=entries[2]["uuid"], timestamp=START + 400))
    entries[4]["parentUuid"] = "x"
    assert verdicts(audit(save("a", entries))) == [("entry expired", "certain")]


def test_a_new_day_changes_the_date_in_the_prompt(audit):
    requests = [Billed(MIDNIGHT - 30, written=22_000), Billed(MIDNIGHT + 30, written=23_000)]
    assert verdicts(audit(save("a", claude_code(requests)))) == [("clock, date or id changed", "likely")]


def requested(name, **fields):
    return {"type": "api-request", "id": name, "shapeHash": "same", "keep": 0, "tail": ["x", "y"]} | fields


@pytest.mark.parametrize(
    ("attempts", "read", "verdict"),
    [
        ([requested("new", base="old", keep=2)], 20_000, ("provider missed", "possible")),
        ([requested("new", base="old", keep=1)], 20_000, ("history edited", "likely")),
        (
            [requested("404", base="old", keep=2), requested("new", base="404", keep=4, thread={"type": "create"})],
            *(20_000, ("provider missed", "possible")),
        ),
        ([requested("529", base="old"), requested("new", base="529", keep=2)], 20_000, ("history edited", "likely")),
        ([requested("new")], 12_000, ("history edited", "possible")),
        ([LOADED, requested("new", base="old", keep=2)], 0, ("tools changed", "likely")),
        ([requested("new")], 0, ("provider missed", "possible")),
        ([requested("new", params={"thinking": {"type": "disabled"}})], 20_000, ("setting changed", "certain")),
    ],
)
def test_logged_requests_tell_a_change_from_the_providers_own_miss(audit, attempts, read, verdict):
    shape = {"type": "api-request-shape", "shapeHash": "same", "shape": {"tools": [], "system": "rules"}}
    old = requested("old", params={"thinking": {"type": "adaptive"}})
    last_hit = replace(WARM[2], before=(shape, old), more={"requestRef": "old"})
    requests = [*WARM[:2], last_hit, missing(read, *attempts, more={"requestRef": "new"})]
    assert verdicts(audit(save("a", claude_code(requests)))) == [verdict]


@pytest.mark.parametrize("case", ["a smaller turn", "the head in a loop", "a pause"])
def test_pi_and_opencode_show_the_same_causes_on_openai(audit, home, case):
    request, cause, certainty, _ = CODEX[case]
    requests = [*TWO_TURNS, request]
    for log in save("a", pi(requests)), opencode_folders(home / "b", requests):
        assert verdicts(audit(log)) == [(cause, certainty)]


def test_codex_leaves_its_default_effort_out(audit):
    requests = [gpt(0, 0, 14_000, more={"effort": "high"}), gpt(10, 0, 15_000)]
    assert verdicts(audit(save("a", codex(requests)))) == [("setting changed", "certain")]


def test_a_codex_rollback_is_the_users_edit(audit):
    entries = codex([*TWO_TURNS, gpt(90, 29_952, 40_000)])
    entries.insert(-4, {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}})
    assert verdicts(audit(save("a", entries))) == [("history edited", "certain")]


@pytest.mark.parametrize("agent", ["Claude Code", "Codex", "opencode", "pi", "Gemini CLI"])
def test_an_agents_user_gets_advice_that_such_a_user_can_follow(agent):
    for cause in Cause.NO_BREAKPOINT, Cause.HISTORY_EDITED, Cause.TOOLS_ADDED, Cause.SYSTEM, Cause.CLOCK:
        assert not {"marker", "block", "deferred", "Append"} & set(advice_for(cause, agent).text.split())
    for cause in Cause.REASONING_DROPPED, Cause.PROVIDER_MISSED, Cause.HISTORY_COMPACTED, Cause.TOO_SHORT:
        text, can_change = advice_for(cause, agent)
        assert (text.startswith("Nothing to do"), can_change) == (True, False)
    assert advice_for(Cause.MODEL, agent).can_change
