import csv
import json
import re
from dataclasses import replace
from datetime import date

import pytest

from pxcache_core.diagnostics.event import Bill, Event
from tests.fakes.conversation import Conversation
from tests.fakes.work import START, busy, passes, run, source

TALK = busy(run(replace(START, system=source(0, 100)), "make all", passes("all", 400)), 3)


@pytest.fixture
def events(agent):
    driver = agent(markers=True, fold=False, append_changes=False)
    sent = driver.play(TALK)
    driver.clock.advance(3000)
    sent += driver.play(busy(TALK, 1))
    sent.append(driver.send(busy(replace(TALK, tools=TALK.tools[:3]), 6)))
    return [each.event for each in sent]


def test_the_figures_are_those_of_the_events(pxcache_json, events):
    report, bills = pxcache_json("report"), [event.bill for event in events]
    assert report["requests"] == len(events)
    assert report["saved"]["usd"] == pytest.approx(sum(bill.saved_usd for bill in bills))
    assert report["bill_ratio"] == pytest.approx(
        sum(b.billed_units for b in bills) / sum(b.direct_units for b in bills)
    )
    assert 0 < report["bill_ratio"] < 1
    assert report["by_model"]["claude-fable-5"]["billed"] == report["billed"]
    assert list(report["by_conversation"]) == [events[0].conversation]
    assert date.fromtimestamp(events[0].time).isoformat() in report["by_day"]
    assert list(report["by_cause"]) == ["tools removed", "entry expired"]
    assert [miss["id"] for miss in report["dearest_misses"]] == [events[-1].id, events[-2].id]


def test_the_saving_is_also_a_share_of_the_bill_with_its_output(pxcache, pxcache_json, events):
    output = sum(event.usage.output for event in events) * 50 / 1e6
    saved, direct = (sum(getattr(event.bill, name) for event in events) for name in ("saved_usd", "direct_usd"))
    report = pxcache_json("report")
    assert (report["output"]["usd"], report["whole_bill_usd"]) == pytest.approx((output, direct - saved + output))
    assert report["saved_share_of_whole"] == pytest.approx(saved / (direct + output))
    assert f"whole bill {saved / (direct + output):.0%} lower" in pxcache("report").stdout


def test_tools_and_servers_that_were_never_called_are_named_with_their_cost(pxcache, pxcache_json, agent):
    def with_servers(body):
        names = ("Bash", "Notebook", "mcp__jira__find", "mcp__jira__close")
        body["tools"] = [{"name": name, "description": source(1, 40), "input_schema": {}} for name in names]

    sent = agent("anthropic", "observe", markers=True, edit=with_servers).play(run(START, "make", "Done."))
    server, tool = pxcache_json("report")["unused_tools"]
    assert (server["name"], server["is_server"], server["requests"], tool["name"]) == ("jira", True, 2, "Notebook")
    size = sum(block.tokens for block in sent[0].blocks[2:4])
    assert server["usd"] == pytest.approx(size * (1.25 + 0.1) * 10 / 1e6, rel=0.1)  # written once, then read
    assert re.search(rf"MCP server jira \(2 tools\) .* 2 +\${server['usd']:.2f}", pxcache("report").stdout)


def with_tools(body):
    names = ("Bash", "Read", "Edit", "Write", "Artifact", "Workflow")
    body["tools"] = [{"name": name, "description": source(name, 40), "input_schema": {}} for name in names]


def test_the_lines_to_paste_spare_the_core_tools_and_the_users_own(pxcache, agent, state):
    agent("anthropic", "observe", markers=True, edit=with_tools).play(run(START, "make", "Done."))
    (state.folder / "tools.toml").write_text('[toolsets.mine]\ncore = ["Workflow"]')
    *_, option, _, setting = pxcache("report").stdout.splitlines()
    assert (option, setting) == ("  --set pxcache_omit_tools=Artifact", '  {"permissions": {"deny": ["Artifact"]}}')


def test_a_tool_that_is_left_out_by_now_is_not_suggested_again(pxcache_json, agent):
    def suggested():
        return {entry for unused in pxcache_json("report")["unused_tools"] for entry in unused["entries"]}

    agent("anthropic", "lossless", edit=with_tools).play(run(START, "make", "Done."))
    assert suggested() == {"Artifact", "Workflow"}
    later = agent("anthropic", "lossless", edit=with_tools, omit_tools=("Artifact",))
    later.play(run(Conversation().user("Another task."), "make", "Done."))
    assert suggested() == {"Workflow"}


def test_the_tables_give_the_saving_each_miss_and_advice(pxcache, events):
    out = pxcache("report").stdout
    assert f"${sum(event.bill.saved_usd for event in events):.2f}" in out
    assert out.index(events[-1].id) < out.index(events[-2].id)
    assert "tools removed (Grep)" in out
    assert events[-1].miss.advice in out


def test_renewals_show_as_spent_recovered_and_net(pxcache, state):
    renewal = Bill("reported", "counted", 1000, 0, -1000, 100, 0, 0.25, 0, -0.25)
    resumed = Bill("reported", "estimated", 1000, 1000, 0, 100, 1250, 0.25, 3.25, 3, 1000, 3)
    for name, kind, bill in [("a", "keep_alive", renewal), ("b", "keep_alive", renewal), ("c", "turn", resumed)]:
        state.log.write(Event(id=name, time=1e9, kind=kind, host="h", bill=bill))
    assert re.search(r"renewals, net +\$2.50 .*\n +spent +\$0.50 .*\n +recovered +\$3.00 ", pxcache("report").stdout)


def test_options_narrow_the_report(pxcache, pxcache_json, events):
    assert pxcache_json("report", "--since", "90m")["requests"] == 2
    assert pxcache_json("report", "--since", "2001-02-03")["requests"] == len(events)
    assert "in that time" in pxcache("report", "--since", "1m").stdout
    assert "7d" in pxcache("report", "--since", "01/02/2026", status=2).output
    out = pxcache("report", "--by", "cause", "--top", "1").stdout
    assert "Dearest misses (1 of 2)" in out
    assert "By model" not in out


def test_a_model_without_a_price_is_unknown_and_not_free(pxcache, pxcache_json, agent):
    agent("chat", model="local-llama").play(TALK)
    assert pxcache_json("report")["saved"]["usd"] is None
    assert "$" not in pxcache("report").stdout
    agent(markers=True).play(busy(START.user("Another task."), 1))
    assert " + unknown" in pxcache("report").stdout


def test_a_request_passed_on_unread_is_counted_once(pxcache, state):
    state.log.write(Event(id="a", time=1e9, kind="skipped", host="h", skipped="too large"))
    assert "(1 passed on unread)" in pxcache("report").stdout


def test_an_empty_log_is_no_error(pxcache, pxcache_json):
    assert "No request has been logged" in pxcache("report").stdout
    assert pxcache_json("report")["bill_ratio"] is None


def test_a_log_saved_by_an_editor_or_torn_reads_the_same(pxcache_json, state, events):
    clean, text = pxcache_json("report"), state.log.path.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        saved = state.folder.with_name("saved.jsonl")
        saved.write_bytes((text.replace("\n", "\r\n\r\n") + text[:50]).encode(encoding))
        assert pxcache_json("report", saved) == clean


def test_a_line_that_is_not_text_spoils_only_itself_in_a_named_log(pxcache, pxcache_json, state, events):
    saved = state.folder.with_name("saved.jsonl")
    saved.write_bytes(b"caf\xe9\n" + state.log.path.read_bytes())
    assert pxcache_json("report", saved) == pxcache_json("report")
    assert "line 1: not a pxcache event" in pxcache("report", saved).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": "noon"}, "not a pxcache event"),
        ({"time": 1e18}, "event abc is not a date"),
        ({"version": 99}, "event abc is from a newer pxcache"),
    ],
)
def test_a_foreign_event_is_named_and_passed_over(pxcache, state, change, message):
    event = {"id": "abc", "time": 0, "kind": "turn", "host": "h"}
    state.folder.mkdir(exist_ok=True)
    state.log.path.write_text(json.dumps(event | change) + "\n")
    assert message in pxcache("report", state.log.path, status=2).stderr  # a file without any event is an error
    state.log.write(Event(**event | {"id": "good"}))
    for logs in ([], [state.log.path], [state.folder]):
        result = pxcache("report", "--json", *logs)
        assert json.loads(result.stdout)["requests"] == 1
        assert "events.jsonl, line 1: " in result.stderr
        assert message in result.stderr


@pytest.fixture
def team(state):
    """Logs requests that cost $1, $2, $4 and $8, so that each sum names its requests."""
    labels = [
        ("ann", {"feature": "search", "customer": "42"}),
        ("ann", {"feature": "chat"}),
        ("[red]bo\x1b[2J", {"feature": "search", "customer": "[bold]7\x07"}),
        ("", {}),
    ]
    for number, (tenant, tags) in enumerate(labels):
        bill = Bill("reported", "unchanged", 1, 1, 0, 1, 1, 2**number, 2**number, 0)
        event = Event(id=str(number), time=1e9, kind="turn", host="h", tenant=tenant, tags=tags, bill=bill)
        state.log.write(event)


@pytest.mark.parametrize(
    ("by", "only", "billed"),
    [
        ("tenant", [], {"": 8, "[red]bo\x1b[2J": 4, "ann": 3}),
        ("tenant", ["--tag", "feature = search"], {"[red]bo\x1b[2J": 4, "ann": 1}),
        ("tenant", ["--tag", "feature=search", "--tag", "customer=42"], {"ann": 1}),
        ("tenant", ["--tag", "feature=search,feature=chat"], {}),
        ("tenant", ["--tenant", ""], {"": 8}),
        ("tag", [], {"feature=search": 5, "customer=[bold]7\x07": 4, "feature=chat": 2, "customer=42": 1}),
        ("tag:feature", ["--tenant", "ann"], {"feature=chat": 2, "feature=search": 1}),
        ("tag:feat", [], {}),
    ],
)
def test_tenants_and_tags_group_and_filter(pxcache_json, team, by, only, billed):
    groups = pxcache_json("report", "--by", by, *only)[f"by_{by}"]
    assert [(key, totals["billed"]["usd"]) for key, totals in groups.items()] == list(billed.items())


def test_tenants_and_tags_stay_text_in_the_tables(pxcache, team):
    out = pxcache("report", "--top", "2").stdout
    assert re.search(r"By tenant \(2 of 3\)\n.*\n.*\n +\(none\) .*\n +\[red\]bo\\x1b\[2J .* \$4.00 ", out)
    assert re.search(r"By tag \(2 of 4\)\n.*\n.*\n +feature=search .*\n +customer=\[bold\]7\\x07 ", out)
    assert "No request has the tag team." in pxcache("report", "--by", "tag:team").stdout
    assert "for the tenant 'cy' with a=1." in pxcache("report", "--tenant", "cy", "--tag", "a=1").stdout
    assert "tag:NAME" in pxcache("report", "--by", "customer", status=2).output
    assert "feature=search" in pxcache("report", "--tag", "search", status=2).output


def test_the_dearest_of_very_many_tags_come_first(pxcache, state):
    for number in range(150):
        bill = Bill("reported", "unchanged", 1, 1, 0, 1, 1, number, number, 0)
        event = Event(id=str(number), time=1e9, kind="turn", host="h", tags={"job": str(number)}, bill=bill)
        state.log.write(event)
    out = pxcache("report", "--by", "tag", "--top", "2").stdout
    assert "By tag (2 of 150)" in out
    assert re.findall(r"job=(\d+) +1 .*?\$(\d+)\.00", out) == [("149", "149"), ("148", "148")]


def test_csv_has_every_row_of_each_view(pxcache, team, state):
    state.log.write(Event(id="x", time=1e9, kind="turn", host="h", tenant="=cmd|x"))
    text = pxcache("report", "--csv", "--by", "tenant", "--by", "tag:feature", "--top", "1").stdout
    assert [(row["by"], row["name"], float(row["input_usd"])) for row in csv.DictReader(text.splitlines())] == [
        ("tenant", "", 8),
        ("tenant", r"[red]bo\x1b[2J", 4),
        ("tenant", "ann", 3),
        ("tenant", "'=cmd|x", 0),
        ("tag:feature", "feature=search", 5),
        ("tag:feature", "feature=chat", 2),
    ]
    [day] = csv.DictReader(pxcache("report", "--csv").stdout.splitlines())
    assert (day["name"], day["requests"], day["usd"]) == (str(date.fromtimestamp(1e9)), "5", "15.000000")
    assert "either" in pxcache("report", "--csv", "--json", status=2).stderr


def test_csv_by_cause_has_what_the_misses_lost(pxcache, events):
    rows = csv.DictReader(pxcache("report", "--csv", "--by", "cause").stdout.splitlines())
    lost = {event.miss.cause: event.miss.lost_usd for event in events if event.miss}
    assert {row["name"]: float(row["lost_usd"]) for row in rows} == pytest.approx(lost, abs=1e-6)
