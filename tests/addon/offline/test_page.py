from datetime import date
from itertools import pairwise

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.fakes.agent_logs import SECRET, START, Billed, claude_code, save

PROJECT = "<img src=x.png><script>document.title = 1</script>"
HEIGHTS_OF_BARS = """bars => bars.map(bar => [...bar.querySelectorAll("rect:not(.slot)")]
    .reduce((sum, part) => sum + part.getBoundingClientRect().height, 0))"""
BEYOND_THE_EDGE = """all => all.filter(one => one.getBoundingClientRect().right > innerWidth)
    .map(one => one.textContent)"""
DAYS = [Billed(0, written=40_000), Billed(86_400, written=80_000)]


def test_the_page_has_the_figures_and_charts_and_needs_and_gives_away_nothing(audit, home, program):
    result = audit(save("a", claude_code(DAYS, cwd=PROJECT)), "--html", sample=9)
    file, asked = home / "pxcache-audit.html", []
    assert SECRET not in file.read_text()
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.on("request", lambda request: asked.append(request.url))
        page.goto(file.as_uri())
        text = page.inner_text("body")
        heights = page.eval_on_selector_all(".chart .bar", HEIGHTS_OF_BARS)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert asked == [file.as_uri()]
    assert all(part in text for part in (PROJECT, "$0.45", "entry expired (idle for 1440 min)", "list prices"))
    assert f"${result['profiles']['max']['usd']:.2f}" in text
    first, second = heights
    assert first / second == pytest.approx(0.1515 / 0.3015, rel=0.01)
    assert second > 100


@pytest.fixture
def phone(home, program):
    """Opens the audit's page on a small screen."""
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:

        def visit():
            page = browser.new_page(viewport={"width": 360, "height": 740})
            page.goto((home / "pxcache-audit.html").as_uri())
            return page

        yield visit


def test_a_phone_shows_the_answer_at_once_and_nothing_beyond_its_edge(audit, phone):
    paused = [Billed(400 * number, written=50_000 + number) for number in range(6)]
    log = save("a", claude_code(paused, "0a1b2c3d-" * 4, "/home/user/" + "long_name_" * 9))
    opening = audit(log, "--html", sample=9)["opening"]
    page = phone()
    for text in opening["spent"], *opening["changes"], opening["saving"], opening["command"]:
        expect(page.get_by_text(text, exact=True)).to_be_in_viewport(ratio=1)
    page.click("summary")
    assert page.eval_on_selector_all("td, p, dd, text", BEYOND_THE_EDGE) == []
    expect(page.get_by_role("row").filter(has_text="balanced").first).to_contain_text("lose their earlier thinking")


@pytest.mark.parametrize(("days", "period"), [(3, "day"), (91, "day"), (200, "week"), (900, "month"), (9000, "year")])
def test_the_chart_holds_the_oldest_day_and_has_a_dated_axis(audit, phone, days, period):
    audit(save("a", claude_code([Billed(-days * 86_400, fresh=300_000, output=0), Billed(0, output=30_000)])), "--html")
    page = phone()
    expect(page.get_by_role("heading", name=f"By {period}")).to_be_visible()
    heights = page.eval_on_selector_all(".chart .bar", HEIGHTS_OF_BARS)
    assert heights[0] / heights[-1] == pytest.approx(0.90 / 0.45, rel=0.01)
    first = date.fromtimestamp(START - days * 86_400)
    labels = page.locator(".chart .bar text")
    assert labels.all_text_contents()[:2] == [f"{first:%b} {first.day}", str(first.year)]
    boxes = [label.bounding_box() for label in labels.all()[::2]]
    assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(boxes))


def test_a_page_without_prices(audit, home):
    audit(save("a", claude_code([Billed(0, fresh=9, model="my-own-model")])), "--html", "a.html", sample=9)
    assert "no known price (my-own-model)" in (home / "a.html").read_text()


def test_a_log_is_not_overwritten(pxcache):
    first, second = (save(name, claude_code(DAYS)) for name in ("a.jsonl", "b.jsonl"))
    assert "would overwrite a.jsonl" in pxcache("audit", "--html", first, second, status=2).output
    assert first.read_text() == second.read_text()
