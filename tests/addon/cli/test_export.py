import base64
import subprocess
from pathlib import Path

import pytest

from pxcache_addon.files.reading import read_text
from tests.fakes.driver import Driver
from tests.fakes.work import START, log, run

TEXT = log("export", 700)


def pages(folder="pxcache-export"):
    return [path.read_bytes() for path in sorted(Path(folder).glob("*.png"))]


def plant(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


@pytest.mark.parametrize(
    ("wire_format", "model", "columns"),
    [("anthropic", "claude-fable-5", 1), ("responses", "gpt-5.6-sol", 1), ("gemini", "gemini-3.6-flash", 2)],
)
def test_the_pages_are_those_that_the_proxy_sends(pxcache, wire_format, model, columns):
    driver = Driver(wire_format, "max", model=model, budget=False, page_columns=columns)
    blocks = driver.send(run(START, "make all", TEXT)).exchange.blocks
    Path("a.log").write_text(TEXT)
    pxcache("export", "a.log", "--model", model, "--set", f"page_columns={columns}")
    assert len(pages()) > 1
    assert pages() == [base64.b64decode(image.data) for block in blocks for image in block.images]


def test_standard_input_is_drawn_like_a_file_however_it_was_saved(pxcache):
    Path("a.log").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    pxcache("export", "a.log", "-o", "one")
    pxcache("export", "-o", "other", stdin=TEXT)
    assert pages("one") == pages("other") != []


def test_the_fact_sheet_and_both_costs_are_given(pxcache, pxcache_json):
    text = f"{TEXT}\nFailed in src/orders/refund_policy.py \x07"
    summary = pxcache_json("export", stdin=text)
    assert "src/orders/refund_policy.py" in read_text(summary["fact_sheet"])
    assert 0 < summary["image"]["usd"] < summary["text"]["usd"] / 3
    assert summary["missing_glyphs"] == {"U+0007": 1}
    assert f"{summary['image']['tokens']:,} tokens" in pxcache("export", stdin=text).stdout
    assert "more than text" in pxcache("export", stdin="Hello").stdout


def test_a_folder_is_taken_without_secrets_links_binaries_or_the_export_itself(pxcache, pxcache_json):
    plant({"w/b.py": b"b = 1", "w/a/c.md": b"c", "w/server.pem": b"key", "w/x.bin": b"\x89\0\1", "w/.hidden/d": b"d"})
    Path("w/link").symlink_to("server.pem")
    said = pxcache("export", "w", "-o", "w/out").output
    assert all(f"Left out w/{name}" in said for name in ("server.pem", "x.bin", "link"))
    assert pxcache_json("export", "w", "-o", "w/out")["files"] == ["w/a/c.md", "w/b.py"]


def test_what_git_ignores_is_left_out(pxcache_json, program):
    plant({"w/.gitignore": b"*.log", "w/src/a.py": b"a = 1", "w/src/a.log": b"noise"})
    subprocess.run([program("git"), "init", "-q", "w"], check=True)
    assert pxcache_json("export", "w/src")["files"] == ["w/src/a.py"]


def test_a_tracked_file_is_taken_even_if_an_ignore_rule_matches_it(pxcache_json, program):
    plant({"w/.gitignore": b"build/", "w/build/kept.py": b"a = 1", "w/build/made.py": b"b = 1"})
    subprocess.run([program("git"), "init", "-q", "w"], check=True)
    subprocess.run([program("git"), "-C", "w", "add", "--force", "build/kept.py"], check=True)
    assert pxcache_json("export", "w")["files"] == ["w/.gitignore", "w/build/kept.py"]


def test_a_nested_repository_is_not_left_out_in_silence(pxcache, program):
    plant({"w/a.py": b"a = 1", "w/lib/b.py": b"b = 1"})
    for folder in ("w", "w/lib"):
        subprocess.run([program("git"), "init", "-q", folder], check=True)
    assert "Left out w/lib: a repository of its own" in pxcache("export", "w").output


def test_an_earlier_export_is_replaced_and_no_other_file(pxcache):
    pxcache("export", stdin=TEXT)
    plant({"pxcache-export/notes.txt": b"mine", "scans/page-001.png": b"mine"})
    pxcache("export", stdin="Hello")
    assert sorted(path.name for path in Path("pxcache-export").iterdir()) == [
        "fact-sheet.txt",
        "notes.txt",
        "page-001.png",
    ]
    assert "would be lost" in pxcache("export", "-o", "scans", stdin="Hello", status=2).output
    assert pages("scans") == [b"mine"]


def test_the_users_model_table_is_used(pxcache_json, state):
    plant({state.folder / "models.toml": b"[models.mine]\nvision = { width = 200, height = 100 }"})
    assert pxcache_json("export", "--model", "mine", stdin=TEXT[:900])["pages"][0]["width"] <= 200


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ([], " \n", "there is no text to draw"),
        (["nowhere.txt"], "", "nowhere.txt: no such file"),
        (["--model", "deepseek-v4-pro"], "Hello", "no image rules for 'deepseek-v4-pro'"),
    ],
)
def test_a_failure_writes_nothing(pxcache, arguments, text, message):
    assert message in pxcache("export", *arguments, stdin=text, status=2).output
    assert not Path("pxcache-export").exists()
