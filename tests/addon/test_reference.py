"""The generated pages in docs/reference."""

import re
import runpy
from pathlib import Path

import pytest

from pxcache_addon.proxy.options import declarations
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.event import Event

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))["pages"]()


def test_the_committed_pages_are_current(pages):
    committed = {name: (ROOT / "docs" / "reference" / name).read_text(encoding="utf-8") for name in pages}
    assert committed == pages, "run scripts/write_reference.py"


def test_every_option_field_and_cause_is_listed(pages):
    assert [one.name for one in declarations() if f"`{one.name}`" not in pages["options.md"]] == []
    assert [name for name in Event.__struct_encode_fields__ if f"| `{name}` |" not in pages["events.md"]] == []
    rules = pages["causes.md"].partition("## What to do")[0]
    assert [cause for cause in Cause if f"| `{cause}` |" not in rules] == []


def test_every_field_of_an_event_is_explained(pages):
    assert re.findall(r"^\| `([^`]+)` .*\|  \|$", pages["events.md"], re.MULTILINE) == []


def test_thresholds_come_after_the_switches(pages):
    before, _, after = pages["options.md"].partition("## Thresholds")
    assert "`pxcache_mask`" in before
    assert "`pxcache_mask_min_chars`" in after
