"""The hand-written pages: their links, the options and paths that they name, and the recipe for the event log."""

import json
import pkgutil
import re
import tomllib
from pathlib import Path

import msgspec
import pytest

from pxcache_addon.proxy.options import declarations
from pxcache_addon.storage.event_log import EventLog
from tests.core.diagnostics.talks import opened, with_result, worked
from tests.fakes.driver import Driver

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / (path or page.name)).resolve(), anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for target, anchor in links(page):
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {target.name}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_every_option_that_is_named_exists():
    named = set()
    for page in MANUAL:
        named.update(re.findall(r"\bpxcache_[a-z_]*[a-z]\b", page.read_text(encoding="utf-8")))
    others = {"pxcache_core", "pxcache_addon", "pxcache_colours"}  # the last belongs to the example of a step
    assert named - {option.name for option in declarations()} == others


def test_every_source_file_that_is_named_exists():
    roots = [ROOT, ROOT / "core/pxcache_core", ROOT / "addon/pxcache_addon"]
    named = set()
    for page in MANUAL:
        named.update(re.findall(r"\b(?:[\w.]+/)+\w+\.py\b", prose(page)))
    assert {path for path in named if not any((root / path).exists() for root in roots)} == {"steps/colours.py"}


@pytest.mark.parametrize(
    "name",
    [
        "pxcache_addon.sqlite_ledger:SqliteLedger",
        "pxcache_core:MemoryLedger",
        "pxcache_core:diff",
        "pxcache_core:render",
        "pxcache_core:transform",
        "pxcache_core.rendering.cells:without_colours",
        "pxcache_core.steps.options:Options",
        "pxcache_core.steps.options:described",
        "pxcache_core.steps.step:Context",
        "pxcache_core.steps.step:NewBlock",
        "pxcache_core.steps.step:Step",
        "pxcache_core.store.records:Form",
        "pxcache_core.typeset.layout:lay_out",
        "pxcache_core.typeset.pages:draw",
        "pxcache_core.typeset.style:PageStyle",
    ],
)
def test_an_import_that_the_manual_shows_is_the_real_one(name):
    module = name.partition(":")[0]
    assert pkgutil.resolve_name(name).__module__.startswith(module)


def test_the_tables_of_packages_are_the_import_layers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    contracts = project["tool"]["importlinter"]["contracts"]
    layers = [layer.split(" | ") for contract in contracts for layer in contract.get("layers", [])]
    cells = re.findall(r"^\| `([\w`, ]+)` \|", prose(ROOT / "docs/architecture.md"), re.MULTILINE)
    assert [cell.split("`, `") for cell in cells] == layers


@pytest.fixture
def whole_events():
    page = (ROOT / "docs/reference/outputs.md").read_text(encoding="utf-8")
    [recipe] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(recipe, names)
    return names["whole_events"]


def test_the_recipe_gives_each_logged_event_all_its_layers(whole_events, tmp_path):
    talk = worked(opened(), 4, tokens=100)
    driver = Driver(markers=True)
    events = [sent.event for sent in driver.play(talk)]
    events.append(driver.send(with_result(talk, 4, str.upper)).event)
    log = EventLog(tmp_path)
    logged = [log.write(event) for event in events]

    assert all(event.base for event in logged[1:])
    assert [event["layers"] for event in whole_events(log.path)] == [
        json.loads(msgspec.json.encode(event.layers)) for event in events
    ]


def test_the_recipe_reads_a_log_of_version_1(whole_events):
    path = ROOT / "tests/samples/events-v1.jsonl"
    assert list(whole_events(path)) == [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
