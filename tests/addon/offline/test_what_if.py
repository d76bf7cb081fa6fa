"""Each profile's bill, from `audit` and from `replay`, against what the simulated provider bills for the real thing."""

import json
from dataclasses import replace
from itertools import accumulate

import pytest

from pxcache_core.prompt.jsonio import MAX_DEPTH
from tests.fakes.agent_logs import SAMPLES, Billed, claude_code, codex, install, opencode_folders, pi, save, transcript
from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.work import START, busy, passes, prose, read, run, source

# A head that the log leaves out, a file read twice, long output, and thinking whose text the log leaves out too.
_OPENING = read(replace(START, system=prose("rules", 900)), "a.py", source("a", 200), thinking=prose("plan", 40))
TALK = busy(run(read(_OPENING, "a.py", source("a", 200)), "make", passes("make", 400)), 8, thinks=True).assistant(
    "Done"
)
PAUSED = [Billed(0, written=9000), Billed(20, 9000, 50), Billed(420, 0, 9100), Billed(440, 9100, 50)]


def played(profile, model, *, lifetime="5m", pause=0):
    """Send the conversation through the engine to the provider, with a pause before the sixth request."""

    def mark(body):
        for block in body["system"][-1], body["messages"][-1]["content"][-1]:
            block["cache_control"] = {"type": "ephemeral", "ttl": lifetime}

    driver, sent = Driver("anthropic", profile, model=model, edit=mark), []
    for number, step in enumerate(TALK.steps()):
        driver.clock.advance(pause * (number == 5))
        sent.append(driver.send(step, reply_to(step, TALK)))
    return sent


def input_usd(sent, read_price):
    """The provider's own counts at Fable's list prices."""
    usages = [one.seen.usage for one in sent]
    written = [
        tokens * {300: 12.5, 3600: 20}[seconds] for u in usages for seconds, tokens in u.written_by_lifetime.items()
    ]
    return (sum(usage.fresh * 10 + usage.read * read_price for usage in usages) + sum(written)) / 1e6


@pytest.mark.parametrize(
    ("model", "read_price", "how"),
    [("claude-fable-5", 1, {}), (BOUND, 0.25, {"pause": 840}), (BOUND, 0.25, {"pause": 840, "lifetime": "1h"})],
)
def test_a_log_foretells_what_the_provider_bills_under_each_profile(audit, model, read_price, how):
    direct = played("observe", model, **how)
    output_usd = sum(one.seen.reply.tokens for one in direct) * 50 / 1e6
    result = audit(save("a", transcript(direct)), "--subscription", sample=99)  # the driver sends no renewals
    recorded_usd = input_usd(direct, read_price) + output_usd
    assert result["recorded"]["usd"] == pytest.approx(recorded_usd)
    assert result["profiles"]["observe"]["usd"] == pytest.approx(recorded_usd, rel=0.02)
    for profile in "lossless", "balanced":
        real_usd = input_usd(played(profile, model, **how), read_price) + output_usd
        assert real_usd < 0.95 * recorded_usd
        assert result["profiles"][profile]["usd"] == pytest.approx(real_usd, rel=0.03)


def test_a_logged_request_was_taken_whatever_the_table_says_of_the_window(audit, home):
    log = save("a", transcript(played("observe", "claude-fable-5")))
    usual = audit(log, "--subscription", sample=99)["profiles"]["lossless"]
    (home / "models.toml").write_text('[models."claude-fable-5"]\nwindow = 1000')
    assert audit(log, "--subscription", "--dir", home, sample=99)["profiles"]["lossless"] == usual


@pytest.mark.parametrize("agent", ["claude-opus", "codex", "opencode", "pi"])
def test_a_real_agents_log_is_rebuilt_and_observe_gives_its_bill(audit, home, agent):
    install(agent, home)
    result = audit(sample=99)
    usd = {name: bill["usd"] for name, bill in result["profiles"].items()}
    assert result["simulated"]["requests"] == json.loads((SAMPLES / f"{agent}.json").read_text())["requests"]
    assert "could not be rebuilt" not in " ".join(result["remarks"])
    assert usd["observe"] == pytest.approx(result["recorded"]["usd"], rel=0.02)
    assert usd["balanced"] < usd["lossless"] < 0.95 * usd["observe"]


def test_observe_keeps_misses_and_hits_that_no_model_of_the_cache_foresees(audit, home):
    odd = [Billed(0, 7000, 3000), Billed(9, 0, 11_000), Billed(9000, 11_000, 50), Billed(9009, 4000, 9000, 700)]
    gpt = [replace(one, model="gpt-5.5", fresh=one.written, written=0) for one in odd]
    logs = save("a", claude_code(odd)), save("b", pi(odd)), save("c", codex(gpt)), opencode_folders(home / "d", gpt)
    result = audit(*logs, sample=99)
    assert result["simulated"]["requests"] == 16
    assert result["profiles"]["observe"]["usd"] == pytest.approx(result["recorded"]["usd"], rel=0.02)


_PASSES = [{"type": "compaction", "input_tokens": 55_000}, {"type": "message", "input_tokens": 9000}]


@pytest.mark.parametrize("counts", [{}, {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}])
@pytest.mark.parametrize(
    ("more", "usd"), [({}, 0.072), ({"speed": "fast"}, 0.144), ({"iterations": _PASSES}, 0.512)], ids=str
)
def test_observe_keeps_tiers_and_passes_with_or_without_cache_counts(audit, counts, more, usd):
    entries = claude_code([Billed(at, model="claude-opus-5-5") for at in (0, 20)])
    for reply in entries[1::2]:
        reply["message"]["usage"] = {"input_tokens": 9000} | counts | more
    profiles = audit(save("a", entries), "--subscription", sample=9)["profiles"]
    assert profiles["observe"]["usd"] == pytest.approx(usd)
    assert profiles["lossless"]["usd"] == pytest.approx(usd, abs=0.07)  # markers can save at most one request's input


def test_observe_bills_a_gateways_model_in_full_where_the_log_has_no_cache_counts(audit):
    entries = claude_code([Billed(at, model="gpt-5.5") for at in (0, 20, 40)])
    for reply in entries[1::2]:
        reply["message"]["usage"] = {"input_tokens": 9000}
    result = audit(save("a", entries), sample=9)
    assert (result["profiles"]["observe"]["usd"], result["misses"]["requests"]) == (pytest.approx(0.135), 0)


def test_renewals_save_an_expiry_and_are_paid_for_but_not_on_a_subscription(audit):
    save("a", claude_code(PAUSED))
    result = audit("a", sample=9)
    bill = result["profiles"]["lossless"]
    assert bill["renewals_usd"] >= 9000 * 0.3 / 1e6
    assert bill["saved_usd"] == pytest.approx(result["misses"]["usd"] - bill["renewals_usd"], rel=0.02)
    subscribed = audit("a", "--subscription", sample=9)["profiles"]["lossless"]
    assert (subscribed["renewals_usd"], subscribed["saved_usd"]) == (0, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"says": {"diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}}},
        {"says": {"diagnostics": {"cache_miss_reason": {"type": "messages_changed"}}}},
        {"more": {"effort": "high"}},
        {"more": {"version": "2.1.400"}},
    ],
    ids=str,
)
def test_renewals_save_no_miss_that_a_change_would_have_caused_anyway(audit, change):
    requests = [*PAUSED[:2], replace(PAUSED[2], **change), replace(PAUSED[3], more=change.get("more", {}))]
    bill = audit(save("a", claude_code(requests)), sample=9)["profiles"]["lossless"]
    assert bill["saved_usd"] == pytest.approx(-bill["renewals_usd"])
    assert bill["renewals_usd"] > 0


def test_the_table_says_what_renewals_cost(audit, pxcache):
    log = save("a", claude_code([replace(one, read=20 * one.read, written=20 * one.written) for one in PAUSED]))
    usd = audit(log, sample=9)["profiles"]["lossless"]["renewals_usd"]
    assert f"${usd:.2f} under lossless" in " ".join(pxcache("audit", log).stdout.split())
    assert "during pauses:" not in " ".join(pxcache("audit", log, "--subscription").stdout.split())


def test_bedrock_gets_no_renewals_and_is_told_of_signing(audit):
    requests = [replace(one, model="eu.anthropic.claude-sonnet-4-6") for one in PAUSED]
    result = audit(save("a", claude_code(requests)), sample=9)
    assert result["profiles"]["lossless"]["saved_usd"] == 0
    assert "pxcache_aws_resign" in " ".join(result["remarks"])
    assert "pxcache_aws_resign" not in " ".join(audit(save("b", claude_code(PAUSED)), sample=9)["remarks"])


def test_a_copied_log_saves_nothing_twice(audit, replay):
    for name in "logs/a.jsonl", "logs/b.jsonl":
        save(name, claude_code(PAUSED))
    assert audit("logs", sample=99)["profiles"] == audit("logs/a.jsonl", sample=99)["profiles"]
    assert replay("logs", "--profile", "lossless") == replay("logs/a.jsonl", "--profile", "lossless")


def test_a_sample_is_announced_and_stands_for_the_whole(audit, pxcache):
    for number in range(6):
        save(f"logs/{number}.jsonl", claude_code(PAUSED, str(number)))
    sampled, one = audit("logs", sample=16), audit("logs/0.jsonl", sample=16)
    assert sampled["simulated"] == {"requests": 16, "logs": 4, "sampled": True}
    assert sampled["profiles"]["max"]["usd"] == pytest.approx(6 * one["profiles"]["max"]["usd"])
    assert "a sample: 4 requests (17%)" in pxcache("audit", "logs", "--sample", 4).stdout


def test_no_log_is_cut_short(audit):
    entries = claude_code(PAUSED)
    entries[0]["message"]["content"] = [{"type": "document", "source": {"type": "base64", "data": "A" * 3_200_000}}]
    result = audit(save("a", entries), sample=2)
    assert result["simulated"] == {"requests": 4, "logs": 1, "sampled": False}
    assert result["profiles"] == audit("a", sample=99)["profiles"]


def test_5000_requests_need_no_sample(pxcache, monkeypatch):
    monkeypatch.setattr("pxcache_addon.cli.audit._simulate", lambda picks, *_: simulated.extend(picks) or {})
    simulated = []
    for number in range(10):
        save(f"logs/{number}.jsonl", claude_code([Billed(at, 9000, 50) for at in range(500)], f"s{number}-"))
    pxcache("audit", "logs", "--json")
    assert [pick.share.requests for pick in simulated] == [500] * 10


def _with_threads(entries):
    for number, reply in enumerate(entries[1::2]):
        reply["requestRef"] = f"request {number}"
        params = {"betas": ["claude-code-20250219", "message-threads-2026-08-12"]}
        yield {"type": "api-request", "sessionId": "one", "id": reply["requestRef"], "params": params}
    yield from entries


def test_a_thread_is_renewed_but_cannot_move_to_1_hour_entries(replay):
    times = accumulate([400] * 60 + [2500] * 140)
    pauses = [Billed(at, written=20_000 + 50 * number) for number, at in enumerate(times)]
    whole = replay(save("a", claude_code(pauses)), "--profile", "lossless")["profiles"]["lossless"]
    thread = replay(save("b", _with_threads(claude_code(pauses))), "--profile", "lossless")["profiles"]["lossless"]
    assert thread["renewals"]["requests"] > 30
    assert 2 * whole["bill_ratio"] < thread["bill_ratio"] < 0.8


def test_a_subscriptions_new_tool_is_appended_only_under_a_beta_that_its_client_sends(audit):
    def saved_share(betas):
        requests = [Billed(0, 0, 50_000), Billed(9, 50_000, 50), Billed(19, 0, 50_200), Billed(29, 50_200, 50)]
        entries = claude_code([replace(one, model="claude-opus-5-5") for one in requests])
        described = [{"type": "api-request-route", "credential": "oauth", "sessionId": "one"}]
        for number, reply in enumerate(entries[1::2]):
            tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("Bash", "New")[: 1 + number // 2]]
            ids = {"id": str(number), "shapeHash": str(number)}
            described.append({"type": "api-request-shape", "shape": {"tools": tools}} | ids)
            described.append({"type": "api-request", "params": {"betas": betas}} | ids)
            reply["requestRef"] = str(number)
            reply["message"]["content"] = [{"type": "text", "text": prose(number, 10)}]  # which proves the parent
        return audit(save("a", described + entries), sample=9)["profiles"]["lossless"]["saved_share"]

    assert saved_share([]) == pytest.approx(0, abs=0.01)
    assert saved_share(["inline-tools-2026-09-15"]) > 0.4


def test_a_log_with_1_hour_entries_is_taken_for_a_subscriptions_and_gets_no_renewals(audit):
    def renewals_usd(*opening):
        hourly = [Billed(at * 5000, written=90_000 + 50 * at, lifetime="1h") for at in range(8)]
        result = audit(save("a", [*opening, *claude_code(hourly)]), sample=9)
        return result["subscription"], result["profiles"]["balanced"]["renewals_usd"] > 0

    assert renewals_usd() == (True, False)
    assert renewals_usd({"type": "api-request-route", "credential": "key", "sessionId": "one"}) == (False, True)


def test_a_request_that_cannot_be_rebuilt_keeps_its_cost_and_is_mentioned(audit):
    entries = claude_code(PAUSED)
    too_deep = json.loads("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    entries[-2]["message"]["content"] = [{"type": "text", "text": "Go on.", "citations": too_deep}]
    result = audit(save("a", entries), sample=9)
    assert "1 request could not be rebuilt" in " ".join(result["remarks"])
    assert result["profiles"]["observe"]["usd"] == pytest.approx(result["recorded"]["usd"], rel=0.02)


def test_replay_counts_the_head_that_the_log_leaves_out(replay):
    direct = played("observe", "claude-fable-5")
    entries = [{"type": "api-request-route", "credential": "oauth", "sessionId": "one"}, *transcript(direct)]
    profiles = replay(save("a", entries), "--profile", "balanced")["profiles"]
    real = input_usd(played("balanced", "claude-fable-5"), 1) / input_usd(direct, 1)
    assert profiles["observe"]["billed"]["usd"] == pytest.approx(input_usd(direct, 1), rel=0.02)
    assert profiles["balanced"]["bill_ratio"] == pytest.approx(real, abs=0.02)


@pytest.mark.parametrize(("lifetime", "misses"), [("1h", []), ("5m", ["entry expired"])])
def test_replay_and_audit_find_an_expiry_after_14_minutes_only_where_there_was_one(replay, audit, lifetime, misses):
    save("a", transcript(played("observe", "claude-fable-5", lifetime=lifetime, pause=840)))
    replayed, audited = replay("a", "--profile", "observe")["profiles"]["observe"]["misses"], audit("a")["misses"]
    assert list(replayed) == list(audited["by_cause"]) == misses
    assert sum(lost["usd"] for lost in replayed.values()) == pytest.approx(audited["usd"], rel=0.02)


def test_replay_takes_a_reported_hit_on_a_few_logged_words_for_a_hit(replay):
    save("a", claude_code([Billed(0, written=20_000), Billed(9, 20_000, 20), Billed(19, 20_020, 20)]))
    direct = replay("a", "--profile", "observe")["profiles"]["observe"]
    assert (direct["misses"], direct["hit_rate"]) == ({}, pytest.approx(40_020 / 60_060))


def test_filler_makes_the_first_request_as_large_as_the_provider_counted_it(replay):
    entries = claude_code([Billed(0, written=20_000)])
    entries[0]["message"]["content"] = [{"type": "text", "text": text} for text in ("Read this.", prose("task", 600))]
    # Another model's name sets the recorded usage aside, so the rebuilt request is counted.
    direct = replay(save("a", entries), "--profile", "observe", "--model", "claude-sonnet-4-5")["profiles"]["observe"]
    assert direct["billed"]["tokens"] == pytest.approx(20_000, rel=0.02)
