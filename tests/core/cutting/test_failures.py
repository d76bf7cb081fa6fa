"""A failure in the middle of long output survives a cut, with the lines that belong to it."""

import gzip
import json
import random
import re
import string
from pathlib import Path

import pytest

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.cutting import result as budget
from pxcache_core.prompt.blocks import Block, Call, Kind

USE = ToolCatalog().use(Call("Bash", '{"command": "make test"}'))
SAMPLES = Path(__file__).parents[2] / "samples" / "output"


def cut(text):
    return budget.cut(text, Block(Kind.RESULT, "user", text), USE, budget.Budget(12_000, 4000, 4000), way_back="")


def words(rng, count):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 9))) for _ in range(count))


def request(rng, number):
    user, path = rng.choice(["ann", "bob", "cy", "di", "ed", "flo"]), rng.choice(["/a", "/b", "/c", "/d", "/e"])
    return f"2026-01-02 10:{number // 60:02}:{number % 60:02} INFO {user} GET {path} 200 in {rng.randint(1, 900)}ms"


ROUTINE = {
    "go test": lambda rng, n: f"=== RUN   Test{(name := words(rng, 1))}\n--- PASS: Test{name} (0.00s)",
    "requests": request,
    "progress": lambda rng, n: f"Downloading [{'=' * (n // 20):<40}] {n / 8:.1f}%",
    "sentences": lambda rng, n: f"  ✓ {words(rng, rng.randint(2, 7))} ({rng.randint(1, 90)} ms)",
    "warnings": lambda rng, n: f"src/a.c:{n}:5: Warnung: Variable »{words(rng, 1)}« wird nicht verwendet",
}
ALL_RARE = {
    "prose": lambda rng, n: words(rng, 8),
    "labels": lambda rng, n: f"{words(rng, 1)}: {words(rng, 6)}",
    "other errors": lambda rng, n: f"ERROR {words(rng, 6)}" if n % 2 else words(rng, 8),
}
FRAMES = "".join(f'  File "app/m{n}.py", line {n}, in step\n    step_{n}(order)\n' for n in range(8))
FAILURES = {
    "go": "    cart_test.go:88: got 41, want 42\n--- FAIL: TestTotal (0.00s)",
    "traceback": f"Traceback (most recent call last):\n{FRAMES}KeyError: 'sku'",
    "checksum": "ERROR: bad checksum",
    "conflict": "CONFLICT (content): Merge conflict in src/a.c",
    "german": "src/a.c:12:5: Fehler: »x« nicht deklariert\n   12 |     x = 1;\n      |     ^",
}
UNMARKED = ["yhteys katkesi kesken siirron", "接続が切断されました", "2026-01-02 10:05:00 INFO ann GET /a 503 in 3ms"]


def planted(line, failure, seed):
    rng = random.Random(seed)
    lines = [line(rng, number) for number in range(800)]
    lines.insert(rng.randint(200, 600), failure)
    return "\n".join(lines)


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("around", [*ROUTINE, *ALL_RARE])
def test_a_failure_survives_among_routine_lines_and_among_too_many_rare_ones(around, failure):
    kept = cut(planted((ROUTINE | ALL_RARE)[around], FAILURES[failure], around + failure))
    assert f"\n{FAILURES[failure]}\n" in kept
    assert len(kept) < (5000 if around in ROUTINE else 12_000)


@pytest.mark.parametrize("failure", UNMARKED)
def test_a_rare_line_survives_without_any_keyword(failure):
    assert failure in cut(planted(request, failure, 1))


def test_a_rare_line_amid_routine_ones_outranks_a_long_run_of_rare_ones():
    banner = planted(ALL_RARE["prose"], "", 2)
    assert UNMARKED[0] in cut(f"{banner}\n{planted(request, UNMARKED[0], 3)}\n{banner[::-1]}")


def test_a_failure_between_progress_frames_survives():
    kept = cut(planted(ROUTINE["progress"], "ERROR: bad checksum", 4).replace("\n", "\r"))
    assert ("\rERROR: bad checksum\r" in kept, len(kept) < 3000) == (True, True)


def test_many_failures_of_one_form_all_survive():
    lines = [f"--- {'PASS' if number % 30 else 'FAIL'}: TestCase{number} (0.00s)" for number in range(900)]
    assert {line for line in lines if "FAIL" in line} <= set(cut("\n".join(lines)).split("\n"))


def test_failures_that_do_not_fit_are_counted():
    text = planted(ALL_RARE["other errors"], "", 5)
    kept = cut(text)
    counted = sum(map(int, re.findall(r"failures among them: (\d+)", kept)))
    assert counted + kept.count("\nERROR ") == 400 > counted > 0


def test_output_that_is_all_different_keeps_its_ends_and_names_what_lay_between():
    text = planted(ALL_RARE["prose"], "there is more about it in src/cart/total.py too", 6)
    kept = cut(text).partition("\n")[2]
    assert kept.startswith(text[:3000]) and kept.endswith(text[-3000:]) and len(kept) < 8000
    assert re.search(r"left out: \d+ of no common form; some of their names, unordered: src/cart/total.py\]", kept)


def records(level):
    rng = random.Random(level)
    found = [{"time": f"10:00:{n % 60:02}", "level": "INFO", "message": words(rng, 4)} for n in range(500)]
    found[271]["level"] = level
    return found


@pytest.mark.parametrize("level", ["FATAL", "schwerwiegend"])
@pytest.mark.parametrize("indent", [None, 2])
def test_one_rare_record_survives_in_an_array(level, indent):
    assert records(level)[271] in json.loads(cut(json.dumps(records(level), indent=indent)))["result"]


def test_json_lines_stay_json_lines():
    found = records("schwerwiegend")
    found[100]["message"] = planted(request, FAILURES["checksum"], 7)
    kept = [json.loads(line) for line in cut("\n".join(map(json.dumps, found))).split("\n")]
    assert found[271] in kept
    assert any(FAILURES["checksum"] in record.get("message", "") for record in kept)


def test_a_record_in_json_that_follows_other_text_keeps_its_fields():
    found = records("FATAL")
    assert found[271]["message"] in cut(f"Exit code 1\n{json.dumps(found, indent=2)}")
    assert found[271]["message"] in cut(f"Exit code 1\n{json.dumps(found)}")


def test_a_failure_in_a_log_in_one_of_many_records_survives():
    jobs = [{"name": f"job {n}", "log": planted(request, "done", n)[:3000]} for n in range(30)]
    jobs[17]["log"] = planted(request, FAILURES["traceback"], 8)
    kept = json.loads(cut(json.dumps({"jobs": jobs})))["result"]["jobs"]
    assert any(FAILURES["traceback"] in job["log"] for job in kept if isinstance(job, dict))


@pytest.mark.parametrize(
    ("tool", "failure"),
    [
        ("pytest", r"(?s)\S+ FAILED |    def test_.*?AssertionError\n"),
        ("go", r".*got 41, want 42\n--- FAIL.*"),
        ("gcc", r".*In function.*\n.*error: .*\n.*\n.*\^~+"),
        ("cargo", r"(?s)thread '.*?right: 42"),
        ("npm", r"(?s)not ok .*?\n  \.\.\.\n"),
        ("git", r"CONFLICT.*"),
    ],
)
def test_the_failure_in_a_real_tool_s_output_survives(tool, failure):
    text = gzip.decompress((SAMPLES / f"{tool}.txt.gz").read_bytes()).decode()
    kept, parts = cut(text), re.findall(failure, text)
    assert parts and [part for part in parts if part not in kept] == []
    assert kept.endswith(text[-60:]) and len(kept) < 6000
