from dataclasses import replace

import pytest

from tests.fakes.agent_logs import Billed, claude_code, codex, opencode_folders, pi, save

FIRST, HOURLY = Billed(0, written=50_000), Billed(0, written=50_000, lifetime="1h")
HIT, COLD = Billed(60, read=50_000, written=500), Billed(60, written=50_500)
LATE = replace(COLD, at=840)
NOTHING_READ = ("system prompt or tools changed", "nothing was read, not even the tools")
CASES = {
    "a hit": ([FIRST, HIT], []),
    "a hit after the usual lifetime": ([FIRST, replace(HIT, at=840)], []),
    "a pause": ([FIRST, LATE], [("entry expired", "idle for 14 min")]),
    "a pause within an hour's lifetime": ([HOURLY, LATE], [NOTHING_READ]),
    "a lifetime that a reply without writes keeps": ([HOURLY, replace(HIT, written=0), LATE], [NOTHING_READ]),
    "a pause beyond an hour": ([HOURLY, replace(COLD, at=4200)], [("entry expired", "idle for 70 min")]),
    "another model": ([FIRST, replace(COLD, model="claude-opus-5")], [("model changed", "was claude-sonnet-4-6")]),
    "another effort": ([FIRST, replace(COLD, more={"effort": "high"})], [("setting changed", "effort")]),
    "an update": ([FIRST, replace(COLD, more={"version": "3"})], [("system prompt changed", "the agent was updated")]),
    "a shorter prompt": ([FIRST, replace(COLD, written=30_000)], [("history edited", "the prompt became shorter")]),
    "no markers": ([Billed(0, fresh=50_000), Billed(900, fresh=50_500)], [("no breakpoint", "")]),
    "a short prompt": (
        [Billed(0, fresh=900), Billed(60, fresh=950)],
        [("prefix too short", "the minimum is 1,024 tokens")],
    ),
}


def found(result):
    return [(miss["cause"], miss["detail"]) for miss in result["misses"]["dearest"]]


@pytest.mark.parametrize("case", CASES)
def test_the_cause(audit, case):
    requests, misses = CASES[case]
    assert found(audit(save("a", claude_code(requests)))) == misses


@pytest.mark.parametrize(("lifetime", "write_price"), [("5m", 3.75), ("1h", 6)])
def test_a_miss_costs_what_was_paid_above_reading(audit, lifetime, write_price):
    misses = audit(save("a", claude_code([FIRST, Billed(900, 8000, 42_500, lifetime=lifetime)])))["misses"]
    assert (misses["tokens"], misses["usd"]) == (42_000, pytest.approx(42_000 * (write_price - 0.3) / 1e6))
    assert misses["dearest"][0]["place"] == "a:4"


def test_every_agents_misses_are_found(audit, home):
    gpt = [Billed(at, fresh=50_000, model="gpt-5.5") for at in (0, 7200)]
    logs = save("a", pi([FIRST, LATE])), opencode_folders(home / "b", [FIRST, LATE]), save("c", codex(gpt))
    expired = audit(*logs)["misses"]["by_cause"]["entry expired"]
    assert (expired["requests"], expired["usd"]) == (3, pytest.approx(50_000 * (2 * 3.45 + 4.5) / 1e6))


def test_the_dearest_come_first_with_advice(audit, pxcache):
    save("a", claude_code([Billed(600 * number, written=10_000 * (number + 1)) for number in range(13)]))
    assert [miss["tokens"] for miss in audit("a")["misses"]["dearest"]] == list(range(120_000, 20_000, -10_000))
    assert "compact before a long break" in pxcache("audit", "a", "--sample", 0).stdout


def test_a_compaction(audit):
    entries = claude_code([FIRST, Billed(60, read=8000, written=3000)])
    entries.insert(2, {"type": "system", "subtype": "compact_boundary", "uuid": "x", "parentUuid": None})
    entries[3]["parentUuid"] = "x"
    assert found(audit(save("a", entries))) == [("history compacted", "")]


def test_a_sub_agent_in_the_same_file_is_another_conversation(audit):
    main, sub = claude_code([FIRST, HIT]), claude_code([Billed(30, written=9000)], "sub")
    assert found(audit(save("a", [*main[:2], *(entry | {"isSidechain": True} for entry in sub), *main[2:]]))) == []


@pytest.mark.parametrize(
    ("tools", "system", "miss"),
    [
        ("abc", "rules", ("tools added", "c")),
        ("b", "rules", ("tools removed", "a")),
        ("ba", "rules", ("tools reordered", "b")),
        ("ab", "other rules", ("system prompt changed", "")),
    ],
)
def test_a_logged_head_tells_what_changed(audit, tools, system, miss):
    entries = []
    for name, (names, text) in {"old": ("ab", "rules"), "new": (tools, system)}.items():
        shape = {"tools": [{"name": tool} for tool in names], "system": text}
        entries.append({"type": "api-request-shape", "sessionId": "one", "shapeHash": name, "shape": shape})
        entries.append({"type": "api-request", "id": name, "shapeHash": name})
    entries += claude_code([replace(FIRST, more={"requestRef": "old"}), replace(COLD, more={"requestRef": "new"})])
    assert found(audit(save("a", entries))) == [miss]
