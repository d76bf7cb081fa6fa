import pytest

from pxcache_core.rendering.facts import fact_sheet, fragile_strings


def nothing_known(_):
    return False


@pytest.mark.parametrize(
    "fact",
    [
        "src/app/main.py",
        "/usr/local/bin",
        "../docs/ação.md",
        "C:\\Users\\me\\app.py",
        "setup.cfg",
        "9fceb02",
        "0xDEADBEEF",
        "123e4567-e89b-12d3-a456-426614174000",
        "req_8aK2x9Lm4",
        "PROJ-1234",
        "48213",
        "v1.22.3-rc1",
        "--dry-run",
        "MAX_RETRIES",
        "ENOENT",
        "__init__",
        "parseHeader",
        "HTTPError",
        "os.path.join",
        "https://example.com/a?b=1",
    ],
)
def test_finds(fact):
    assert fragile_strings(f"Then we saw ({fact}), and again {fact}.") == [fact]


@pytest.mark.parametrize(
    "text",
    [
        "Ordinary words and/or well-known ones, e.g. these... -----",
        "   120\tpass\n   121→pass\n122:pass\n123-pass\n 124 | pass",
        "",
    ],
)
def test_prose_and_gutters_are_not_facts(text):
    assert fragile_strings(text) == []


def test_what_surrounds_a_fact_is_left_out():
    text = 'lib/a.py:120:self.retry_count "x\\nnext_line" \x1b[31mbad_value\x1b[0m'
    assert set(fragile_strings(text)) == {"lib/a.py", "retry_count", "next_line", "bad_value"}


def test_defined_and_repeated_names_paths_and_hashes_outrank_noise():
    text = "4096 one_off used_twice used_twice\n  12\tdef render(page):\n lib/a.py 9fceb02"
    ranked = fragile_strings(text)
    assert set(ranked[:2]) == {"lib/a.py", "9fceb02"}
    assert set(ranked[2:4]) == {"render", "used_twice"}
    assert ranked[4:] == ["one_off", "4096"]


def test_a_long_listing_does_not_crowd_out_the_rest():
    assert fragile_strings("\n".join(f"lib/m{n}.py" for n in range(200)) + " load_all")[0] == "load_all"


def test_only_a_few_urls():
    assert len(fragile_strings(" ".join(f"https://example.com/{n}" for n in range(50)))) == 4


def test_the_sheet_skips_what_is_known_or_part_of_a_longer_fact():
    text = "load_all load_all load_all load_all_pages lib/a.py a.py old_name"
    assert fact_sheet(text, "old_name".__eq__, 100) == "lib/a.py load_all_pages"


@pytest.mark.parametrize(("budget", "sheet"), [(0, ""), (7, "a_b"), (8, "lib/a.py"), (12, "lib/a.py a_b")])
def test_the_sheet_keeps_to_its_budget(budget, sheet):
    assert fact_sheet("a_b lib/a.py", nothing_known, budget) == sheet


@pytest.mark.parametrize("unit", ["a", "a/", "1.", "a_", "\n ", " ", "http://", "c:\\", "\ndef ", "a:1", "\x1b["])
def test_a_long_run_of_anything_hides_no_fact(unit):
    assert "lib/a.py" in fact_sheet(unit * 200_000 + " lib/a.py", nothing_known, 100)
