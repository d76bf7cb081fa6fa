import pytest
from playwright.sync_api import sync_playwright

from tests.fakes.agent_logs import SECRET, Billed, claude_code, save

PROJECT = "<img src=x.png><script>document.title = 1</script>"
HEIGHTS_OF_BARS = """bars => bars.map(bar => [...bar.querySelectorAll("rect:not(.slot)")]
    .reduce((sum, part) => sum + part.getBoundingClientRect().height, 0))"""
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


def test_a_page_without_prices(audit, home):
    audit(save("a", claude_code([Billed(0, fresh=9, model="my-own-model")])), "--html", "a.html", sample=9)
    assert "no known price (my-own-model)" in (home / "a.html").read_text()


def test_a_log_is_not_overwritten(pxcache):
    first, second = (save(name, claude_code(DAYS)) for name in ("a.jsonl", "b.jsonl"))
    assert "would overwrite a.jsonl" in pxcache("audit", "--html", first, second, status=2).output
    assert first.read_text() == second.read_text()
