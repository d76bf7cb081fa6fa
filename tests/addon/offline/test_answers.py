"""What an audit tells its user. Claude Sonnet 4.6 costs $3 a million; a write $3.75, a read $0.30 and output $15."""

import csv
from datetime import date, datetime

import pytest

from pxcache_addon.cli import audit as audit_command
from pxcache_addon.offline.audit.opening import saving
from tests.fakes.agent_logs import START, Billed, claude_code, codex, save, transcript
from tests.fakes.driver import Driver
from tests.fakes.work import START as OPENING
from tests.fakes.work import busy, passes, run

DAY = 86_400
DAILY = [Billed(DAY * number, written=100_000 * (number + 1), output=0) for number in range(3)]


def day(number):
    return date.fromtimestamp(START + DAY * number).isoformat()


def expired(size):
    return [Billed(0, written=size, output=0), Billed(4000, written=size, output=0)]


@pytest.fixture
def logs():
    """Misses of five kinds, of which the dearest is nothing that the user can change."""
    compacted = claude_code([Billed(0, written=190_000), Billed(9, written=150_000)], "shorter")
    switched = claude_code([Billed(0, written=9000, model="claude-haiku-4-5"), Billed(9, written=9000)], "switched")
    efforts = [Billed(9 * at, fresh=4000, model="gpt-5.5", more={"effort": name}) for at, name in enumerate("ab")]
    paused = [Billed(at, fresh=20_000, model="gpt-5.5") for at in (0, 2 * DAY)]
    save("logs/a.jsonl", claude_code(expired(100_000)))
    save("logs/b.jsonl", compacted)
    save("logs/c.jsonl", switched)
    save("logs/d.jsonl", codex(efforts, "efforts"))
    save("logs/e.jsonl", codex(paused, "paused"))
    return "logs"


def test_it_opens_with_the_bill_and_the_three_dearest_causes_that_the_user_can_change(pxcache, audit, logs):
    lines = pxcache("audit", logs, "--sample", 0).stdout.splitlines()
    result = audit(logs)
    assert lines[0].startswith(f"Claude Code and Codex spent ${result['recorded']['usd']:.2f} at list prices, in 10 ")
    assert not result["misses"]["by_advice"][0]["can_change"]
    assert lines[2].startswith("  1. Entry expired in Claude Code: $0.34 in 1 miss (certain). /compact ")
    assert lines[3].startswith("  2. Entry expired in Codex: $0.09 in 1 miss (")
    assert "/new" in lines[3]
    assert lines[4].startswith("  3. Model changed in Claude Code: $0.03 in 1 miss (certain).")
    assert (lines[5], lines[-1]) == ("", "  pxcache run -- claude")
    assert [f"  {number}. {text}" for number, text in enumerate(result["opening"]["changes"], 1)] == lines[2:5]


def test_the_recorded_figures_are_printed_before_the_simulation_starts(pxcache, logs, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(audit_command, "_simulate", interrupt)
    out = pxcache("audit", logs, status=1).stdout
    assert all(part in out for part in (" spent $", "  3. Model changed", "By session"))


def test_the_saving_is_a_range_that_ends_with_the_extra_steps(pxcache, audit):
    talk = busy(run(run(OPENING, "make all", passes("all")), "make test", passes("test")), 6)
    log = save("a.jsonl", transcript(Driver("anthropic", "observe", markers=True).play(talk)))
    bill = audit(log, sample=99)["profiles"]["balanced"]
    least = bill["saved_usd"] - bill["rereads_usd"]
    assert 0.01 < least < bill["saved_usd"] - 0.01
    assert f"an estimated ${least:.2f} to ${bill['saved_usd']:.2f}, which is" in pxcache("audit", log).stdout


@pytest.mark.parametrize(
    ("least", "most", "words"),
    [
        (1, 2.5, "an estimated $1.00 to $2.50, which is 10% to 25% of the bill. The lower"),
        (2, 2, "an estimated $2.00, which is 20% of the bill."),
        (-1, 2, "saved up to $2.00, or cost $1.00 more"),
        (-2, -1, "saved nothing here, and cost up to $2.00 more."),
        (0, 0, "saved nothing here."),
    ],
)
def test_a_loss_is_never_called_a_saving(least, most, words):
    assert words in saving(10, least, most)


def test_where_nothing_would_be_saved_the_next_command_only_watches(audit):
    opening = audit(save("a", codex([Billed(0, fresh=9000, model="gpt-5.5")])), sample=9)["opening"]
    assert opening["command"] == "pxcache run --profile observe -- codex"
    assert opening["avoidable"].startswith("No request missed")


@pytest.mark.parametrize(
    ("period", "written"),
    [
        (["--since", day(1)], 500_000),
        (["--until", day(2)], 300_000),
        (["--since", day(1), "--until", day(2)], 200_000),
        (["--until", datetime.fromtimestamp(START + DAY).isoformat()], 100_000),
        (["--since", "1m"], 0),
    ],
)
def test_a_period_includes_its_last_day(audit, period, written):
    assert audit(save("a", claude_code(DAILY)), *period)["recorded"]["written"] == written


def test_a_periods_first_miss_is_judged_against_the_request_before_it(audit):
    result = audit(save("a", claude_code(DAILY)), "--since", day(1), "--until", day(2), sample=9)
    assert result["misses"]["by_cause"]["entry expired"]["tokens"] == 100_000
    assert result["simulated"]["requests"] == 1
    assert result["profiles"]["observe"]["usd"] == pytest.approx(0.75)


def test_a_copy_with_a_later_time_brings_no_reply_into_the_period(audit):
    save("logs/a.jsonl", claude_code([Billed(0, written=9000)]))
    save("logs/b.jsonl", claude_code([Billed(DAY, written=9000), Billed(DAY + 9, read=9000, written=500)]))
    assert audit("logs", "--since", day(1))["recorded"]["written"] == 500


def test_an_empty_or_backward_period_is_named(pxcache):
    log = save("a", claude_code(DAILY))
    assert "no request in that time, and 3 outside it" in pxcache("audit", log, "--since", day(5)).stderr
    assert "earlier than" in pxcache("audit", log, "--since", day(2), "--until", day(1), status=2).stderr
    assert "7d" in pxcache("audit", log, "--until", "soon", status=2).stderr


def test_a_session_holds_the_requests_of_all_its_logs(pxcache, audit):
    save("logs/a.jsonl", claude_code(expired(100_000)))
    save("logs/b.jsonl", [entry | {"sessionId": "one"} for entry in claude_code(DAILY[:1], "its sub-agent")])
    for number in range(12):
        save(f"logs/{number}.jsonl", claude_code([Billed(60, written=1000 + number)], f"small-{number}", "/blog"))
    name, sums = next(iter(audit("logs")["by_session"].items()))
    assert (name, sums["requests"], sums["project"], sums["first"]) == ("one", 3, "/home/user/shop", START)
    assert sums["usd"] == pytest.approx(3 * 0.375)
    assert "small-0 " not in pxcache("audit", "logs", "--sample", 0).stdout
    assert "small-0 " in pxcache("audit", "logs", "--sample", 0, "--by", "session").stdout


def test_csv_keeps_names_as_text(pxcache):
    log = save("a", claude_code(DAILY, "12345", "=HYPERLINK(A1)"))
    [row] = csv.DictReader(pxcache("audit", log, "--csv", "--by", "session").stdout.splitlines())
    assert (row["name"], row["project"], row["usd"]) == ("'12345", "'=HYPERLINK(A1)", "2.250000")
    days = csv.DictReader(pxcache("audit", log, "--csv").stdout.splitlines())
    assert [(row["name"], row["written"]) for row in days] == [(day(at), f"{at + 1}00000") for at in (2, 1, 0)]
