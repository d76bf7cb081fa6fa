import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.fakes.agent_logs import Billed, claude_code, save
from tests.fakes.conversation import FORMATS, render
from tests.fakes.driver import Driver
from tests.fakes.work import START, busy, passes, run, source

TALK = busy(run(replace(START, system=source(0, 400)), "make all", passes("all", 400)), 5)


def record(name, wire_format="anthropic", talk=TALK, **options):
    Path(name).write_bytes(b"\n".join(render(step, wire_format, **options).raw for step in talk.steps()))
    return name


def conversation(name, pause):
    body, times = render(TALK, "anthropic").body, [pause * at for at in range(len(TALK.steps()))]
    Path(name).write_text(json.dumps({key: body[key] for key in ("system", "tools", "messages")} | {"times": times}))
    return name


@pytest.mark.parametrize("wire_format", FORMATS)
def test_the_hit_rate_is_that_of_an_independent_provider(pxcache_json, wire_format):
    model = "gemini-3.6-flash" if wire_format == "gemini" else ""
    options = {"markers": wire_format == "anthropic"}
    result = pxcache_json("replay", record("a", wire_format, **options), "--profile", "observe", "--model", model)
    bills = [sent.seen.usage for sent in Driver(wire_format, "observe", **options).play(TALK)]
    hit_rate = sum(bill.read for bill in bills) / sum(bill.total for bill in bills)
    assert hit_rate > 0.5
    assert result["profiles"]["observe"]["hit_rate"] == pytest.approx(hit_rate, abs=0.02)


def test_each_profile_is_priced_and_the_state_folder_is_not_touched(pxcache_json, state):
    profiles = pxcache_json("replay", record("a", markers=True))["profiles"]
    ratios = {name: figures["bill_ratio"] for name, figures in profiles.items()}
    assert ratios["max"] < ratios["balanced"] < ratios["lossless"] == ratios["observe"] == 1
    direct, cheapest = profiles["observe"], profiles["max"]
    assert cheapest["saved"]["usd"] == pytest.approx(direct["billed"]["usd"] - cheapest["billed"]["usd"])
    assert not state.folder.exists()


def test_requests_that_the_provider_would_have_refused_are_left_out(pxcache_json, state):
    fitting = busy(START, 1, lines=100)
    talk = busy(fitting, 3, lines=1000)
    alone = pxcache_json("replay", record("a", talk=fitting))
    state.folder.mkdir()
    (state.folder / "models.toml").write_text('[models."claude-fable-5"]\nwindow = 12_000')
    result = pxcache_json("replay", record("b", talk=talk))
    assert result["left_out"] == {"too large for the model, so the provider would have refused it": 3}
    assert result["profiles"]["observe"] == alone["profiles"]["observe"]
    assert result["profiles"]["lossless"]["saved"] == alone["profiles"]["lossless"]["saved"]


def test_a_client_without_breakpoints_is_told_so_and_what_they_would_save(pxcache, pxcache_json):
    assert pxcache_json("replay", record("a"), "--profile", "lossless")["profiles"]["lossless"]["bill_ratio"] < 0.6
    assert "no cache marker" in pxcache("replay", "a", "--profile", "lossless").stdout


def test_settings_change_the_profiles_but_not_the_direct_bill(pxcache_json):
    result = pxcache_json("replay", record("a"), "--profile", "lossless", "--set", "pxcache_breakpoints=off")
    assert result["profiles"]["lossless"]["bill_ratio"] == 1


@pytest.mark.parametrize(("pause", "is_warm"), [(200, True), (400, False)])
def test_entries_expire_by_the_recorded_times(pxcache_json, pause, is_warm):
    direct = pxcache_json("replay", conversation("a", pause), "--profile", "observe")["profiles"]["observe"]
    assert (direct["hit_rate"] > 0) is is_warm
    assert ("entry expired" not in direct["misses"]) is is_warm


def test_a_second_recording_of_the_same_hours_starts_cold(pxcache_json):
    once, twice = (pxcache_json("replay", *[conversation("a", 5)] * n, "--profile", "observe") for n in (1, 2))
    assert twice["profiles"]["observe"]["hit_rate"] == pytest.approx(once["profiles"]["observe"]["hit_rate"])


def test_single_requests_in_separate_files_are_one_conversation(pxcache_json):
    for at, step in enumerate(TALK.steps()):
        Path(str(at)).write_bytes(render(step, "anthropic", markers=True).raw)
    apart = pxcache_json("replay", *range(len(TALK.steps())), "--profile", "observe")
    assert apart == pxcache_json(
        "replay", "-", "--profile", "observe", stdin=Path(record("a", markers=True)).read_bytes()
    )


def test_a_missing_model_is_assumed_aloud_or_given(pxcache, pxcache_json):
    arguments = "replay", conversation("a", 5), "--profile", "lossless"
    assert "Taken to be claude-fable-5" in pxcache(*arguments).stdout
    unpriced = pxcache_json(*arguments, "--model", "local-llama")
    assert (unpriced["models"], unpriced["profiles"]["lossless"]["saved"]["usd"]) == (["local-llama"], None)


def test_requests_that_cannot_be_replayed_are_counted_with_their_reason(pxcache):
    Path("delta").write_bytes(render(TALK, "responses", previous_response_id="resp_1").raw)
    reason = "1 request left out: continues a stored response"
    assert reason in pxcache("replay", record("a", talk=START), "delta").stdout
    assert reason in pxcache("replay", "delta", status=2).output


@pytest.mark.parametrize("named", ["logs", "logs/a.jsonl"])
@pytest.mark.parametrize("line", [1, 3])
def test_a_damaged_line_of_a_log_is_passed_over_and_named(pxcache, named, line):
    log = save("logs/a.jsonl", claude_code([Billed(0, written=9000), Billed(9, read=9000)]))
    lines = log.read_text().splitlines()
    lines.insert(line - 1, '{"type": "user", "mess')
    log.write_text("\n".join(lines), "utf-16")
    result = pxcache("replay", named, "--profile", "observe", "--json")
    assert json.loads(result.stdout)["requests"] == 2
    assert f"logs/a.jsonl, line {line}: not valid JSON; it was passed over" in result.stderr


def test_a_bad_file_is_named(pxcache):
    Path("b").write_text('{"input": "hi"}\n{"name": "x"}\n')
    assert "b, line 2: expected a request body" in pxcache("replay", record("a"), "b", status=2).output


@pytest.mark.parametrize("data", [b"", b" \r\n", b"\xef\xbb\xbf", b"[]", gzip.compress(b"", mtime=0)])
def test_an_empty_file_among_others_is_named_and_passed_over(pxcache, pxcache_json, data):
    Path("empty").write_bytes(data)
    result = pxcache("replay", "empty", record("a"), "--profile", "observe", "--json")
    assert json.loads(result.stdout)["requests"] == len(TALK.steps())
    assert result.stderr.count("empty: the file is empty") == 1
    assert "found no LLM request" in pxcache("replay", "empty", status=2).output


def test_a_stray_file_in_a_folder_of_logs_is_named_and_passed_over(pxcache):
    save("logs/a.jsonl", claude_code([Billed(0, written=9000), Billed(9, read=9000)]))
    save("logs/empty.jsonl", [])
    save("logs/history.jsonl", [{"display": "hi"}])
    result = pxcache("replay", "logs", "--profile", "observe", "--json")
    assert json.loads(result.stdout)["requests"] == 2
    assert "history.jsonl: not a log of" in result.stderr
