"""Finding the logs, and adding up what they record."""

import gzip
import json
import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from pxcache_addon.storage.zstd_binding import zstd
from tests.fakes.agent_logs import SAMPLES, Billed, claude_code, codex, install, opencode_folders, pi, save

TWO = [Billed(0, written=10_000, fresh=10), Billed(60, read=10_000, written=1000, fresh=10)]
TWO_USD = (20 * 3 + 11_000 * 3.75 + 10_000 * 0.3 + 200 * 15) / 1e6
GPT = [Billed(0, fresh=10_000, model="gpt-5.5"), Billed(60, read=9984, fresh=1016, model="gpt-5.5")]
GPT_USD = (11_016 * 5 + 9984 * 0.5 + 200 * 30) / 1e6
AGENTS = ["claude-opus", "codex", "opencode", "pi"]


def entries_in(folder):
    return [json.loads(line) for log in folder.rglob("*.jsonl") for line in log.read_text().splitlines()]


def own_account(agent, home):
    """The output tokens and dollars, as the agent itself added them up. Codex knows no prices."""
    entries = entries_in(home)
    if agent == "claude-opus":
        (usage,) = [entry for entry in entries if entry["type"] == "cost-state"][-1]["modelUsage"].values()
        return usage["outputTokens"], usage["costUSD"]
    if agent == "pi":
        usages = [entry["message"]["usage"] for entry in entries if "usage" in entry.get("message", ())]
        return sum(usage["output"] for usage in usages), sum(usage["cost"]["total"] for usage in usages)
    if agent == "codex":
        output = sum(e["payload"]["usage"]["output_tokens"] for e in entries if e["type"] == "token_usage_record")
        billed = json.loads((SAMPLES / "codex.json").read_text())
        return output, (billed["read"] * 0.4 + billed["written"] * 10 + output * 40) / 1e6
    with closing(sqlite3.connect(next(home.rglob("*.db")))) as database:
        return database.execute("SELECT sum(tokens_output), sum(cost) FROM session").fetchone()


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("agent", AGENTS)
def test_a_real_agents_logs_are_found_and_agree_with_the_providers_account_and_its_own(audit, home, agent):
    install(agent, home)
    before, result = contents(home), audit()
    assert contents(home) == before
    billed, recorded = json.loads((SAMPLES / f"{agent}.json").read_text()), result["recorded"]
    assert {name: recorded[name] for name in billed} == billed
    assert (recorded["output"], recorded["usd"]) == pytest.approx(own_account(agent, home))
    assert (list(result["by_project"]), result["misses"]["requests"]) == (["/home/user/project"], 0)
    assert (result["problems"], result["subscription"]) == ([], False)


@pytest.mark.parametrize("agent", ["gemini", "gemini-early", "opencode2-upgraded", "pi-upkeep"])
def test_further_real_logs_agree_with_the_providers_account_and_can_be_played(audit, pxcache, home, agent):
    install(agent, home)
    save(home / ".pi/agent/settings.json", [{"sessionDir": "~/.pi/moved"}])
    result = audit()
    billed = json.loads((SAMPLES / f"{agent}.json").read_text())
    assert {name: result["recorded"][name] for name in billed} == billed
    assert (list(result["by_project"]), result["problems"]) == (["/home/user/project"], [])
    played = pxcache("replay", home, "--profile", "lossless", "--json")
    replayed = json.loads(played.stdout)
    assert (replayed["requests"], replayed["left_out"], played.stderr) == (billed["requests"], {}, "")
    assert replayed["profiles"]["observe"]["billed"]["usd"] == pytest.approx(result["recorded"]["input_usd"])
    assert 0.6 < replayed["profiles"]["lossless"]["bill_ratio"] < 1  # The agent read some files twice.


@pytest.mark.parametrize(
    ("variable", "place"),
    [
        ("CLAUDE_CONFIG_DIR", "projects/shop/one/subagents"),
        ("XDG_CONFIG_HOME", "claude/projects/shop"),
        ("CODEX_HOME", "archived_sessions"),
        ("GEMINI_CLI_HOME", ".gemini/tmp/shop/chats"),
        ("PI_CODING_AGENT_DIR", "sessions/shop"),
        ("PI_CODING_AGENT_SESSION_DIR", "."),
    ],
)
def test_a_moved_folder_is_found(audit, home, monkeypatch, variable, place):
    save(home / "moved" / place / "a.jsonl", claude_code(TWO))
    assert audit()["recorded"]["requests"] == 0
    monkeypatch.setenv(variable, str(home / "moved"))
    assert audit()["recorded"]["requests"] == 2


@pytest.mark.parametrize("named", ["{home}/moved/own.sqlite3", "own.db"])
def test_a_moved_database_is_found(audit, home, monkeypatch, named):
    install("opencode", home)
    data = home / ".local/share/opencode"
    (home / "moved").mkdir()
    (data / "opencode.db").rename(data / named.format(home=home))
    monkeypatch.setenv("OPENCODE_DB", named.format(home=home))
    result = audit()
    assert (result["recorded"]["requests"], result["problems"]) == (31, [])


@pytest.mark.parametrize("settings", [".pi/agent/settings.json", "shop/.pi/settings.json"])
@pytest.mark.parametrize("folder", ["~/shop/kept", "kept"])
def test_the_folder_in_pis_settings_is_found(audit, home, monkeypatch, settings, folder):
    save(home / "shop/kept/a.jsonl", pi(TWO))
    save(home / settings, [{"sessionDir": folder}])
    monkeypatch.chdir(home / "shop")
    assert audit()["recorded"]["usd"] == pytest.approx(TWO_USD)


@pytest.mark.parametrize(("place", "factor"), [("eu.", 1.1), ("us.", 1.1), ("global.", 1)])
@pytest.mark.parametrize("writer", [claude_code, pi])
def test_a_regional_bedrock_id_has_its_price(audit, writer, place, factor):
    requests = [replace(one, model=f"{place}anthropic.claude-sonnet-4-6") for one in TWO]
    assert audit(save("a", writer(requests)))["recorded"]["usd"] == pytest.approx(TWO_USD * factor)


def test_sums_by_day_project_and_model(audit, pxcache):
    save("logs/a.jsonl", claude_code(TWO))
    save("logs/b.jsonl", claude_code([Billed(86_400, written=1000, model="claude-fable-5")], "two", "/blog"))
    result, fable = audit("logs"), (1000 * 12.5 + 100 * 50) / 1e6
    usd = {by: {name: one["usd"] for name, one in result[f"by_{by}"].items()} for by in ("day", "project", "model")}
    assert usd["project"] == pytest.approx({"/home/user/shop": TWO_USD, "/blog": fable})
    assert usd["model"] == pytest.approx({"claude-sonnet-4-6": TWO_USD, "claude-fable-5": fable})
    assert list(usd["day"].values()) == pytest.approx([fable, TWO_USD])
    assert all(part in pxcache("audit", "logs", "--sample", 0).stdout for part in ("$0.06", "/blog", *usd["day"]))


@pytest.mark.parametrize(
    ("usage", "usd"),
    [
        ({"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}, 0.008),
        ({"input_tokens": 1000, "speed": "fast"}, 0.008),
        ({"iterations": [{"type": kind, "input_tokens": 1000} for kind in ("compaction", "message")]}, 0.008),
    ],
)
def test_lifetimes_tiers_and_passes_have_their_prices(audit, usage, usd):
    entries = claude_code([Billed(0, output=0, model="claude-opus-5-5")])
    entries[-1]["message"]["usage"] |= usage
    assert audit(save("a", entries))["recorded"]["usd"] == pytest.approx(usd)


def test_a_model_without_a_price_is_named_until_the_user_gives_one(audit, home):
    save("a", claude_code([*TWO, Billed(90, fresh=1000, output=0, model="my-own-model")]))
    result = audit("a")
    assert result["recorded"]["usd"] == pytest.approx(TWO_USD)
    assert "1 request with no known price (my-own-model)" in " ".join(result["remarks"])
    (home / "state").mkdir()
    (home / "state" / "models.toml").write_text('[models."my-own-model"]\nprice = 1000')
    assert audit("a")["recorded"]["usd"] == pytest.approx(TWO_USD + 1)


@pytest.mark.parametrize(("entries", "usd"), [(claude_code(TWO), TWO_USD), (pi(TWO), TWO_USD), (codex(GPT), GPT_USD)])
def test_a_reply_counts_once_however_it_is_repeated(audit, entries, usd):
    save("logs/a.jsonl", [*entries, entries[-1]])
    save("logs/fork.jsonl", entries)
    recorded = audit("logs", "logs/a.jsonl")["recorded"]
    assert (recorded["requests"], recorded["usd"]) == (2, pytest.approx(usd))


@pytest.mark.parametrize("order", [(1, 100), (100, 1)])
@pytest.mark.parametrize("files", ["aa", "ab"])
def test_the_largest_copy_of_a_reply_counts(audit, order, files):
    for name, output in zip(files, order, strict=True):
        with Path(name).open("a") as log:
            log.writelines(json.dumps(entry) + "\n" for entry in claude_code([Billed(0, fresh=1000, output=output)]))
    recorded = audit(*files)["recorded"]
    assert (recorded["fresh"], recorded["output"], recorded["usd"]) == (1000, 100, pytest.approx(0.0045))


def test_replies_that_a_gateway_only_numbers_are_told_apart(audit):
    for name, billed in zip("ab", TWO, strict=True):
        entries = claude_code([billed], name)
        entries[-1]["message"]["id"] = "msg_1"
        save(name, entries)
    assert audit("a", "b")["recorded"]["usd"] == pytest.approx(TWO_USD)


def test_replies_without_an_id_are_told_apart_by_their_times(audit):
    for name, at in zip("ab", (0, 60), strict=True):
        entries = claude_code([Billed(at, fresh=1000)], name)
        del entries[-1]["message"]["id"], entries[-1]["uuid"]
        save(name, entries)
    assert audit("a", "b")["recorded"]["fresh"] == 2000


def test_a_log_that_names_no_project_belongs_to_that_of_its_folder(audit, home):
    save(home / ".claude/projects/-srv-blog/one/subagents/a.jsonl", claude_code(TWO, cwd=None))
    assert list(audit()["by_project"]) == ["-srv-blog"]


def test_a_codex_fork_that_only_names_its_parent_repeats_nothing(audit):
    fork = codex(GPT, "two")
    fork[0]["payload"]["forked_from_id"] = "one"
    assert audit(save("a", codex(GPT[:1])), save("b", fork))["recorded"]["usd"] == pytest.approx(GPT_USD)


def test_codex_replies_of_one_size_are_told_apart_without_running_totals(audit):
    entries = codex([Billed(at, fresh=fresh, model="gpt-5.5") for at, fresh in ((0, 900), (60, 200), (120, 900))])
    for entry in entries:
        entry["payload"].get("info", {}).pop("total_token_usage", None)
    assert audit(save("a", entries))["recorded"]["fresh"] == 2000


@pytest.mark.parametrize("columns", ["id, data", "id, session_id, data"])
def test_a_copy_of_opencodes_messages_alone_is_read(audit, columns):
    data = {"role": "assistant", "modelID": "claude-sonnet-4-6", "tokens": {"input": 1000, "output": 100}}
    row = {"id": "msg_1", "session_id": "ses_1", "data": json.dumps(data)}
    with closing(sqlite3.connect("opencode.db", isolation_level=None)) as copy:
        copy.execute(f"CREATE TABLE message ({columns})")
        copy.execute(f"INSERT INTO message VALUES (:{columns.replace(' ', ':')})", row)
    result = audit("opencode.db", sample=9)
    assert (result["recorded"]["usd"], result["problems"]) == (pytest.approx(0.0045), [])
    assert "could not be rebuilt" not in " ".join(result["remarks"])


def test_an_old_codex_log_has_only_running_totals(audit):
    entries = codex(GPT)
    for entry in entries:
        entry["payload"].get("info", {}).pop("last_token_usage", None)
    assert audit(save("a", entries))["recorded"]["usd"] == pytest.approx(GPT_USD)


def test_opencodes_old_folders(audit, home):
    opencode_folders(home / ".local" / "share" / "opencode", TWO)
    assert audit()["recorded"]["usd"] == pytest.approx(TWO_USD)


def test_a_database_in_use_is_read_with_its_newest_rows_and_left_as_it_was(audit, home):
    install("opencode", home)
    with closing(sqlite3.connect(next(home.rglob("*.db")), isolation_level=None)) as running:
        running.execute("PRAGMA journal_mode = wal")
        running.execute("DELETE FROM message WHERE session_id IN (SELECT id FROM session WHERE parent_id NOT NULL)")
        before = {path: state for path, state in contents(home).items() if not path.name.endswith("-shm")}
        assert audit()["recorded"]["requests"] == 27
        assert before.items() <= contents(home).items()


@pytest.mark.parametrize(
    "entries",
    [
        [{"type": "api-request-route", "credential": "oauth", "sessionId": "one"}, *claude_code(TWO)],
        codex(GPT, limits={"primary": {"used_percent": 3}}),
    ],
)
def test_a_subscriber_is_told_that_dollars_are_list_prices(pxcache, entries):
    assert "list prices, and not what you were charged" in pxcache("audit", save("a", entries), "--sample", 0).stdout


FORMS = {
    "torn last line": ("a.jsonl", lambda data: data + data[:40]),
    "zeros after a power cut": ("a.jsonl", lambda data: data + bytes(500)),
    "unknown entries": ("a.jsonl", lambda data: b'{"type": "new", "message": "hi"}\n{"a": 1}\n\n' + data),
    "Windows": ("a.jsonl", lambda data: data.decode().replace("\n", "\r\n").encode("utf-8-sig")),
    "UTF-16": ("a.jsonl", lambda data: data.decode().encode("utf-16")),
    "UTF-16 without a mark": ("a.jsonl", lambda data: data.decode().encode("utf-16-be")),
    "UTF-32": ("a.jsonl", lambda data: data.decode().encode("utf-32")),
    "half a character": ("a.jsonl", lambda data: data.replace(b"private", rb"\ud83d").replace(b"shop", rb"\ud83d")),
    "bytes that are not text": ("a.jsonl", lambda data: data.replace(b"private", b"\xff")),
    "gzip": ("a.jsonl.gz", gzip.compress),
    "zstd": ("a.jsonl.zst", zstd.compress),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("writer", [claude_code, pi])
def test_ordinary_forms_of_a_log_read_like_a_clean_one(audit, home, form, writer):
    name, change = FORMS[form]
    (home / name).write_bytes(change(save("clean", writer(TWO)).read_bytes()))
    save("empty.jsonl", [])
    result = audit(home)
    assert (result["recorded"]["usd"], result["problems"]) == (pytest.approx(TWO_USD), [])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("b.jsonl", b"\x89PNG\0\0\x01\x02" * 50, "b.jsonl: not a log of"),
        ("b.jsonl", b"notes\n", "b.jsonl: not a log of"),
        ("b.jsonl.gz", gzip.compress(b"{}" * 99, mtime=0)[:-9], "b.jsonl.gz: the gzip data is cut off"),
        ("b.jsonl.zst", b"notes", "b.jsonl.zst: the zstd data is damaged"),
        ("opencode.db", b"SQLite format 3\0" + b"x" * 999, "opencode.db: cannot be read as opencode's database"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_are_read(pxcache, home, name, data, message):
    save("a.jsonl", claude_code(TWO))
    (home / name).write_bytes(data)
    result = pxcache("audit", home, "--json", "--sample", 0)
    assert json.loads(result.stdout)["recorded"]["usd"] == pytest.approx(TWO_USD)
    assert message in result.stderr
    assert message in pxcache("audit", name, status=2).output


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ('{"type": "user", "mess', "not valid JSON"),
        ("[1]", "Expected `object`"),
        (json.dumps(claude_code([Billed(0, -5)], "x")[1]), ">= 0 - at `$.cache_read_input_tokens`"),
    ],
)
def test_a_damaged_line_is_named_and_the_rest_are_read(audit, damage, message):
    lines = list(map(json.dumps, claude_code(TWO)))
    Path("a").write_text("\n".join([*lines[:2], damage, *lines[2:]]))
    result = audit("a")
    assert result["recorded"]["usd"] == pytest.approx(TWO_USD)
    assert result["problems"][0].startswith("a, line 3: ") and message in result["problems"][0]


def test_a_whole_last_line_that_is_not_json_is_not_taken_for_a_torn_one(audit):
    Path("a").write_text(save("a", claude_code(TWO)).read_text().removesuffix("}\n") + ",}\n")
    assert audit("a")["problems"][0].startswith("a, line 4: not valid JSON")


def test_no_logs_is_no_fault_but_a_missing_path_or_a_pipe_is(pxcache, audit, home):
    assert str(home / ".codex" / "sessions") in pxcache("audit").stderr
    assert audit(sample=9)["profiles"]["balanced"]["usd"] == 0
    assert "nowhere: No such file" in pxcache("audit", "nowhere", status=2).output
    os.mkfifo("pipe")
    assert all("a pipe cannot be" in pxcache("audit", name, status=2).output for name in ("pipe", "-"))
