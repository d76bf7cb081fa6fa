"""The live page over a history, used as a reader would, in real Chromium. One proxy serves all the tests."""

import json
import re
import ssl
import time
from dataclasses import replace
from datetime import datetime
from itertools import count, islice

import httpx2
import msgspec
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from pxcache_addon.cli import report as report_command
from pxcache_addon.reporting.numbers import dollars
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.prompt.usage import Quota
from tests.addon.web.story import TRIMMED, dated, task, trimmed
from tests.fakes.conversation import render
from tests.fakes.driver import reply_to
from tests.fakes.provider import FakeProvider
from tests.fakes.proxy import Proxy
from tests.fakes.script import PATIENCE
from tests.fakes.traffic import DAY, START, traffic

NOW = time.time()
SEEDS = count(0, 100)
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the usual one loads every certificate authority
MARKUP = "<img id=planted src=x>"


def earlier_events():
    """Three weeks of a team's requests, as an earlier run logged them. None is near the start of a range."""
    events = list(traffic(600, days=20, turns=8, pause=300))
    for event in events:
        event.time += NOW - START - 22 * DAY
        event.time -= 7200 * (abs(NOW - 7 * DAY - event.time) < 3600)
    events[-1].tenant = ""
    events[-1].tags = {"odd": MARKUP}
    events[-1].quota = [Quota("5h", 0.42, NOW + 3600)]
    return events


EARLIER = earlier_events()


class Agent:
    """Works through a conversation of its own, a request at a time. The provider answers as the story goes on."""

    def __init__(self, proxy, provider, turns):
        self._proxy = proxy
        self._provider = provider
        seed = next(SEEDS)
        self._talk = task(f"Task {seed}", turns, seed)
        self._steps = iter(self._talk.steps())

    def send(self, times=1, edit=lambda step: dated(step, 11)):
        logged = len(self._proxy.events())
        with httpx2.Client(base_url=self._proxy.url, trust_env=False, verify=NO_TLS, timeout=PATIENCE) as client:
            for step in islice(self._steps, times):
                self._provider.queue(reply_to(step, self._talk))
                request = render(edit(step), "anthropic", markers=True)
                client.post(request.path, content=request.raw)
        return self._proxy.events(logged + times)[-1]


@pytest.fixture(scope="module")
def provider():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, mitmproxy_ca, provider):
    folder = tmp_path_factory.mktemp("page")
    proxy = Proxy(folder, ca_folder=mitmproxy_ca, mode=f"reverse:{provider.url}", pxcache_image_results=True)
    proxy.state_dir.mkdir()
    (proxy.state_dir / "events.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(EARLIER))
    with proxy:
        yield proxy


@pytest.fixture(scope="module")
def window(browser):
    """Each test opens a tab in this one, since a window is slow to open."""
    with browser.new_context() as context:
        context.new_page()  # Chromium closes a window with its last tab.
        yield context


@pytest.fixture
def visit(proxy, page):
    return lambda query="": page.goto(f"{proxy.url}/pxcache?{query}")


@pytest.fixture
def watch(page, visit):
    """Opens the page, with a fifth of its usual wait between updates."""
    page.add_init_script("{ const usual = setTimeout; setTimeout = (then, ms) => usual(then, ms / 5); }")
    return visit


@pytest.fixture
def missed(proxy, provider):
    """The event of a request in which the client moved its clock line on, and also edited a result."""
    agent = Agent(proxy, provider, 4)
    agent.send(4)
    return agent.send(edit=lambda step: dated(trimmed(step, 4), 12))


def report(proxy, *arguments):
    return json.loads(
        CliRunner().invoke(report_command.command, ["--json", "--dir", str(proxy.state_dir), *arguments]).stdout
    )


def expect_totals(page, reported):
    expect(page.locator("#bill")).to_contain_text(f"{reported['requests']:,} requests")
    figures = (reported["saved"]["usd"], reported["whole_bill_usd"], None, reported["misses"]["usd"])
    shown = [text.rstrip("*") for text in page.locator("#totals .figure").all_text_contents()]
    assert shown == [f"{reported['hit_rate']:.0%}" if usd is None else dollars(usd) for usd in figures]


def top_of(page, selector):
    return round(page.locator(selector).bounding_box()["y"])


def test_the_page_and_the_report_agree_in_each_range_and_filter(proxy, page, visit):
    visit()
    expect_totals(page, report(proxy))
    page.click("#range-7d")
    expect_totals(page, report(proxy, "--since", "7d"))

    page.click("#filter")
    page.fill("#tag", "feature=search")
    page.fill("#tenant", "ann")
    page.keyboard.press("Enter")
    expect_totals(page, report(proxy, "--since", "7d", "--tag", "feature=search", "--tenant", "ann"))

    since, until = (f"{datetime.fromtimestamp(NOW - days * DAY):%Y-%m-%dT%H:%M}" for days in (15, 4))
    page.click("#filter")
    page.fill("#since", since)
    page.fill("#until", until)
    page.click("#apply-filter")
    expect(page.locator("#without-range")).to_be_visible()
    page.click("#without-tag-1")
    expect_totals(page, report(proxy, "--since", since, "--until", until, "--tenant", "ann"))
    page.reload()
    expect(page.locator("#since")).to_have_value(since)


def test_a_filter_that_cannot_work_is_explained_and_can_be_removed(page, visit):
    for query, words in {
        "since=yesterday": "'yesterday', cannot be read: give a date",
        "since=1d&until=2d": "must start before it ends",
        "tag=search": "give a name and a value",
        "tenant=nobody": "No request passes this filter",
    }.items():
        visit(query)
        expect(page.locator("main")).to_contain_text(words)
        page.click(".chip")
        expect(page.locator("#totals")).to_be_visible()


def test_the_count_of_misses_leads_to_them_dearest_first_and_each_to_its_place(page, visit):
    lost = [event for event in EARLIER if event.miss and event.miss.cause is not Cause.EPOCH]
    lost.sort(key=lambda event: (event.miss.lost_usd or 0, event.miss.lost_tokens), reverse=True)
    visit("until=1d")
    expect(page.locator("#miss-count")).to_have_text(f"{len(lost)} misses")
    page.click("#miss-count")
    expect(page.locator("#epochs")).to_contain_text(
        f"{sum(bool(event.miss) for event in EARLIER) - len(lost)} shortenings"
    )
    ids = "links => links.map(link => link.id)"
    assert page.eval_on_selector_all("#misses a", ids) == [f"miss-{event.id}" for event in lost[:25]]
    page.click("#page-on")
    page.click(f"#miss-{lost[25].id}")
    expect(page.locator("#facts")).to_contain_text(lost[25].id)
    expect(page.locator("#miss")).to_be_in_viewport(ratio=1)
    expect(page.locator("#request")).to_be_focused()

    page.go_back()
    expect(page.locator(f"#miss-{lost[25].id}")).to_be_focused()
    expect(page.locator(f"#miss-{lost[25].id}")).to_be_in_viewport()
    page.click("#cause-entry-expired")
    expect(page.locator("#advice")).to_contain_text("use a longer lifetime")
    expired = [f"miss-{event.id}" for event in lost if event.miss.cause is Cause.EXPIRED]
    assert page.eval_on_selector_all("#misses a", ids) == expired[:25]


def test_spending_is_grouped_by_tag_and_tenant_and_names_unused_tools(proxy, page, visit):
    reported = report(proxy, "--until", "1d")
    visit("view=spending&until=1d")
    expect(page.locator(".quota")).to_contain_text("42% used, resets", use_inner_text=True)
    expect(page.locator(".quota time")).to_contain_text(f"{datetime.fromtimestamp(NOW + 3600):%H:%M}")
    expect(page.locator("#unused")).to_contain_text("github server, 2 tools")
    expect(page.locator("#unused")).to_contain_text("--set pxcache_omit_tools=mcp__github")
    for by, name in (("tenant", "bo"), ("model", "gpt-5.5"), ("tag", "feature=chat")):
        page.click(f"#by-{by}")
        group = reported[f"by_{by}"][name]
        row = page.locator("#groups tr", has_text=name)
        for figure in ("billed", "output", "saved"):
            expect(row).to_contain_text(dollars(group[figure]["usd"]))
    expect(page.locator("#groups")).to_contain_text(MARKUP)
    page.locator("#tag-names").get_by_text("feature").click()
    expect(page.locator("#groups tbody tr")).to_have_count(2)
    page.locator("#groups").get_by_text("feature=chat").click()
    expect_totals(page, reported["by_tag"]["feature=chat"])


def test_renewals_rereads_and_the_holdout_are_shown(proxy, page, visit):
    reported = report(proxy)
    visit()
    page.click("#itemised")
    for usd in (
        *(reported["renewals"][side]["usd"] for side in ("spent", "recovered")),
        reported["renewals"]["net_usd"],
    ):
        expect(page.locator("#renewals")).to_contain_text(dollars(usd))
    for usd in (reported["rereads"]["usd"], reported["saved_after_rereads_usd"]):
        expect(page.locator("#rereads")).to_contain_text(dollars(usd))
    groups = reported["holdout"]["conversations"]
    requests = reported["holdout"]["per_typed_turn"]["requests"]
    expect(page.locator("#holdout")).to_contain_text(
        f"{groups['treated']} conversations treated, {groups['held_out']} held"
    )
    expect(page.locator("#holdout tr", has_text="requests")).to_contain_text(f"{requests['held_out']['value']:.2f}")
    visit(f"request={next(event.id for event in EARLIER if event.kind == 'keep_alive')}")
    expect(page.locator("#renewal")).to_be_visible()


def test_the_break_that_cost_the_money_is_shown_and_survives_a_restart(proxy, page, visit, missed):
    def expect_the_edit_to_be_blamed():
        expect(page.locator("#miss")).to_contain_text("history edited at messages[4]")
        expect(page.locator("#miss ins")).to_contain_text(TRIMMED)
        expect(page.locator("tr.break")).to_contain_text("messages[4]")
        expect(page.locator("#harmless")).to_contain_text("Not the cause: the client also changed system[0]")
        assert [page.locator(f"#harmless {tag}").text_content() for tag in ("del", "ins")] == ["11", "12"]

    visit(f"request={missed['id']}")
    expect_the_edit_to_be_blamed()
    page.locator(".changes a", has_text="kept as first sent").click()
    expect(page.locator("#before del")).to_have_text("12")
    expect(page.locator("#after ins")).to_have_text("11")
    totals = page.locator("#totals").inner_text()

    proxy.restart()
    expect(page.locator("#request")).to_contain_text("kept only in the memory")
    page.reload()
    expect_the_edit_to_be_blamed()
    assert page.locator("#totals").inner_text() == totals
    assert b"careful coding agent" not in b"".join(path.read_bytes() for path in proxy.state_dir.glob("history*"))


def test_an_update_leaves_a_request_that_is_being_read_as_it_is(proxy, provider, page, watch):
    agent = Agent(proxy, provider, 5)
    agent.send(2)
    watch()
    agent.send()
    expect(page.locator("#request-title")).to_have_text("Request 3 of 3")
    page.click("#report-title")
    page.locator("#before .side").focus()
    page.locator("#before .side").evaluate("box => box.scrollTop = 700")
    top = top_of(page, "#before")

    agent.send(edit=lambda step: replace(step, system=f"{step.system} Plan only."))
    Agent(proxy, provider, 0).send()
    expect(page.locator("#conversations li").first).to_contain_text("1 request")
    expect(page.locator("#request-title")).to_have_text("Request 3 of 4")
    expect(page.locator("#before .side")).to_be_focused()
    expect(page.locator("#report-text")).to_be_visible()
    assert (top_of(page, "#before"), page.locator("#before .side").evaluate("box => box.scrollTop")) == (top, 700)

    page.click("#follow")
    expect(page.locator("#request-title")).to_have_text("Request 4 of 4")
    agent.send()
    expect(page.locator("#request-title")).to_have_text("Request 5 of 5")


def test_the_page_follows_the_newest_without_scrolling_until_the_reader_scrolls_into_it(proxy, provider, page, watch):
    agent = Agent(proxy, provider, 3)
    agent.send()
    watch()
    page.evaluate("scrollTo(0, 60)")
    top = top_of(page, "#chart")
    agent.send(2)  # the second brings a changed block, and a taller card
    expect(page.locator("#request-title")).to_have_text("Request 3 of 3")
    assert top_of(page, "#chart") == top

    page.locator("#changes-title").evaluate("title => title.scrollIntoView()")
    expect(page).to_have_url(re.compile("request="))
    top = top_of(page, "#changes-title")
    agent.send()
    expect(page.locator("#request-title")).to_have_text("Request 3 of 4")
    assert top_of(page, "#changes-title") == top


def test_an_update_moves_no_row_under_the_reader_and_keeps_what_they_typed(proxy, provider, page, watch):
    page.set_viewport_size({"width": 390, "height": 700})
    agent = Agent(proxy, provider, 16)
    fifth = f"#request-{agent.send(5, lambda step: step)['id']}"
    agent.send(10, lambda step: step)
    watch()
    page.click("#requests-title")
    page.locator(fifth).focus()
    page.locator("#conversations").evaluate("box => box.scrollTop = 300")
    older = f"#{page.locator('#conversations a').nth(5).get_attribute('id')}"
    tops = [top_of(page, fifth), top_of(page, older) - top_of(page, "#conversations")]

    agent.send(edit=lambda step: step)
    Agent(proxy, provider, 0).send()
    expect(page.locator("#conversations li").first).to_contain_text("1 request")
    expect(page.locator("#requests tbody tr")).to_have_count(16)
    expect(page.locator(fifth)).to_be_focused()
    assert [top_of(page, fifth), top_of(page, older) - top_of(page, "#conversations")] == pytest.approx(tops, abs=1)

    page.click("#filter")
    page.locator("#tag").press_sequentially("feat")
    agent.send(edit=lambda step: step)
    expect(page.locator("#requests tbody tr")).to_have_count(17)
    page.keyboard.type("ure")
    expect(page.locator("#tag")).to_have_value("feature")


def test_the_keyboard_alone_reaches_the_dearest_miss(proxy, page, visit):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab does not reach {selector}")

    visit()
    tab_to("#tab-misses")
    expect(page.locator("#misses")).to_be_visible()
    tab_to("#misses a")
    expect(page.locator("#facts")).to_contain_text(report(proxy)["dearest_misses"][0]["id"])
    tab_to("#report-title")
    expect(page.locator("#report-text")).to_contain_text("Miss:")


# The lowest contrast of any text against the colours behind it, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = colours => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const pixel = [...canvas.getImageData(0, 0, 1, 1).data];
    const [r, g, b] = pixel.map(c => c <= 10 ? c / 3294 : (c / 269 + 0.0521) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = one => one ? [...behind(one.parentElement), getComputedStyle(one).backgroundColor] : [];
  const texts = [...document.querySelectorAll("*")].filter(one => one.offsetParent && one.firstChild?.data?.trim());
  return Math.min(...texts.map(one => {
    const ratio = luminance(behind(one)) / luminance([...behind(one), getComputedStyle(one).color]);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def test_every_tab_fits_a_phone_and_is_legible_in_both_themes(page, visit, missed):
    page.set_viewport_size({"width": 320, "height": 640})
    for query in (f"request={missed['id']}", "view=misses", "view=spending&by=conversation", "view=savings"):
        visit(query)
        page.click("#filter")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, query
        assert page.locator("#filters form").bounding_box()["x"] >= 0
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (query, scheme)
