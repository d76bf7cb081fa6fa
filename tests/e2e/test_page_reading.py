"""What a newcomer does on the live page, on a large screen and on a phone, in real Chromium."""

import json
import re
from dataclasses import replace
from itertools import count

import pytest
from playwright.sync_api import expect

from tests.addon.web.story import task, trimmed
from tests.fakes import work
from tests.fakes.clients import Clients
from tests.fakes.conversation import TOOLS, Tool, render
from tests.fakes.driver import reply_to
from tests.fakes.provider import FakeProvider
from tests.fakes.proxy import Proxy
from tests.fakes.script import Status

LARGE = {"width": 1920, "height": 1080}
PHONE = {"width": 390, "height": 664}
SEEDS = count(0, 100)


@pytest.fixture(scope="module")
def running(tmp_path_factory, mitmproxy_ca):
    with (
        FakeProvider() as provider,
        Proxy(tmp_path_factory.mktemp("reading"), ca_folder=mitmproxy_ca, pxcache_budget=True) as proxy,
        Clients(provider, proxy) as clients,
    ):
        yield proxy, provider, clients


@pytest.fixture
def play(running):
    """`play(talk, 2, 4)` sends the third and the fourth request of a conversation, and returns the last one's id."""
    proxy, provider, clients = running

    def play(talk, start=0, stop=None, wire_format="anthropic"):
        logged = len(proxy.events())
        steps = talk.steps()[start:stop]
        for step in steps:
            provider.queue(reply_to(step, talk))
            clients.post(render(step, wire_format, markers=True))
        return proxy.events(logged + len(steps))[-1]["id"]

    return play


@pytest.fixture
def visit(running, page):
    def visit(query="", size=LARGE):
        page.set_viewport_size(size)
        page.goto(f"{running[0].url}/pxcache?{query}")

    return visit


def new_task(turns):
    seed = next(SEEDS)
    return task(f"Task {seed}", turns, seed)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


@pytest.mark.parametrize("height", [1080, 2160])  # on the taller screen, the page has no room to scroll
def test_a_miss_that_the_reader_has_scrolled_to_stays(height, play, visit, page):
    talk = new_task(6)
    play(talk, 0, 4)
    play(trimmed(talk, 2), 4, 5)
    visit(size=LARGE | {"height": height})
    page.hover("#conversations" if height == 1080 else "#miss")
    page.mouse.wheel(0, 200)
    page.wait_for_timeout(300)
    play(trimmed(talk, 2), 5)
    expect(page.locator("#request-title")).to_contain_text("of 7")
    assert page.locator("#request-title").inner_text() == "Request 5 of 7"
    expect(page.locator("#miss")).to_be_in_viewport(ratio=1)


def test_back_and_forward_keep_open_sections(play, visit, page):
    play(new_task(3))
    visit()
    page.click("#requests-title")
    page.click("#report-title")
    page.click("#tab-savings")
    expect(page.locator("#saving")).to_be_visible()
    page.go_back()
    expect(page.locator("#request")).to_be_visible()
    assert page.locator("details[open]").count() == 2

    page.click("#previous")
    expect(page.locator("#request-title")).to_contain_text("Request 3")
    page.click("#requests-title")
    page.wait_for_timeout(200)  # the browser tells of a toggle a moment later, though sooner than a hand moves
    page.go_back()
    expect(page.locator("#requests-scroll")).to_be_visible()
    page.go_forward()
    expect(page.locator("#requests-scroll")).to_be_hidden()
    page.reload()
    expect(page.locator("#report-text")).to_be_visible()


@pytest.mark.parametrize(
    ("query", "links"),
    [("", "#conversations a"), ("view=spending&by=conversation", "#groups a")],
    ids=["list", "table"],
)
def test_the_focus_stays_on_a_link_whose_row_moves(query, links, play, visit, page):
    page.add_init_script("delete Element.prototype.moveBefore")  # as in the browsers that drop the focus on a move
    older, newer = new_task(9), new_task(2)
    play(older, 0, 1)
    play(newer)
    visit(query)
    both = re.compile(f"{older.turns[0].text}|{newer.turns[0].text}")
    page.locator(links, has_text=older.turns[0].text).focus()
    play(older, 1)
    expect(page.locator(links, has_text=both).first).to_contain_text(older.turns[0].text)
    assert older.turns[0].text in page.evaluate("document.activeElement.closest('a')?.textContent ?? ''")

    page.locator(links, has_text=newer.turns[0].text).focus()
    play(work.busy(newer, 12, 200), 3)
    expect(page.locator(links, has_text=both).first).to_contain_text(newer.turns[0].text)
    assert newer.turns[0].text in page.evaluate("document.activeElement.closest('a')?.textContent ?? ''")


def test_the_focus_stays_in_a_list_that_its_row_has_left(play, visit, page):
    def miss(sentences):
        talk = new_task(2).assistant("Done.").user(work.prose(next(SEEDS), sentences))
        play(talk, 0, 4)
        return play(trimmed(talk, 2), 3)

    for _ in range(3):
        miss(5)
    visit()
    page.locator("#dearest a").last.focus()
    expect(page.locator(f"#dearest-{miss(1500)}")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.locator("#dearest a").first).to_be_focused()


@pytest.mark.parametrize(
    ("tools", "name", "match", "marks"),
    [
        ((TOOLS[0], *TOOLS[2:]), "Edit", "removed", "del"),
        ((TOOLS[0], Tool("Fetch", "Get a page."), *TOOLS[1:]), "Fetch", "new", "ins"),
    ],
    ids=["removed", "added"],
)
@pytest.mark.parametrize(("wire_format", "kind"), [("anthropic", "harmless"), ("chat", "miss")])
def test_one_tool_in_the_middle_of_the_list_is_one_change(
    tools, name, match, marks, wire_format, kind, play, visit, page
):
    talk = new_task(3)
    play(talk, 0, 3, wire_format)
    visit(f"request={play(replace(talk, tools=tools), 3, None, wire_format)}")
    (verdict,) = page.locator("#miss, #harmless").all()
    assert verdict.get_attribute("id") == kind
    assert f"tools[1] (tool-{name}" in verdict.inner_text()
    assert verdict.locator("del, ins").evaluate_all("marks => marks.map(mark => mark.localName)") == [marks]
    (changed,) = page.locator(".signatures tbody tr:not(.identical)", has_text="tools[").all_inner_texts()
    assert re.search(rf"{name}.*{match}", changed, re.DOTALL)
    assert page.locator(".signatures .badge").count() == 1


@pytest.mark.parametrize("indent", [None, 2])
def test_of_a_cut_json_result_only_what_went_is_marked(indent, running, play, visit, page):
    orders = [
        {"id": f"order-{at}", "state": "paid", "lines": [at, 7], "note": "leave at the door"} for at in range(900)
    ]
    visit(f"request={play(work.run(new_task(0), 'curl shop/orders', json.dumps({'orders': orders}, indent=indent)))}")
    sent = set(re.findall(r"order-\d+", running[1].requests[-1].raw.decode()))
    marked = set(re.findall(r"order-\d+", "".join(texts(page, "#before del"))))
    assert 3 < len(sent) < 800
    assert marked == {order["id"] for order in orders} - sent
    assert "leave at the door" not in "".join(texts(page, "#after ins"))


@pytest.mark.parametrize(("space", "sign"), [("\n", "↵"), (" ", "·"), ("\t", "→")])
def test_white_space_that_causes_a_miss_is_shown(space, sign, play, visit, page):
    talk = new_task(3)
    play(talk, 0, 3)
    first = replace(talk.turns[0], text=talk.turns[0].text + space)
    visit(f"request={play(replace(talk, turns=(first, *talk.turns[1:])), 3)}")
    assert [text.strip() for text in texts(page, "#miss :is(del, ins)")] == [sign]
    assert page.locator("#miss ins").bounding_box()["width"] > 4


def test_failures_are_at_the_top_and_no_saving_is_shown_for_them(proxy, provider, clients, page):
    for status in (401, 401, 429):
        provider.queue(Status(status, headers={"retry-after": "1"}))
        clients.post(render(work.START, "anthropic", markers=True))
    events = proxy.events(3)
    for tab in ("savings", "spending", "misses", ""):
        page.goto(f"{proxy.url}/pxcache?view={tab}")
        assert not re.search(r"\$0|0 misses|unknown", page.locator("main").inner_text()), tab
        expect(page.locator("#failures")).to_be_in_viewport(ratio=1)
    assert re.search(r"(?s)All 3 requests failed.*429.*limit.*2 requests.*401.*key", page.inner_text("#failures"))
    page.locator("#failures a", has_text="401").click()
    expect(page.locator("#facts")).to_contain_text(events[1]["id"])

    clients.post(render(work.START, "anthropic", markers=True))
    expect(page.locator("#earlier-failures")).to_contain_text("3 of the latest 4 requests failed")
    expect(page.locator("#bill")).to_contain_text("3 failed")


@pytest.mark.parametrize(
    ("query", "link", "result"),
    [
        ("", "#conversations a >> nth=1", "#chart"),
        ("", ".bar >> nth=1", "#request-title"),
        ("", "#tab-spending", "#days .chart"),
        ("view=misses", "#causes a >> nth=1", "#misses li >> nth=0"),
    ],
    ids=["conversation", "bar", "tab", "cause"],
)
def test_on_a_phone_the_result_of_a_tap_comes_into_view(query, link, result, play, visit, page):
    for talk in (new_task(3), new_task(3)):
        play(talk, 0, 3)
        play(trimmed(talk, 2), 3)
    visit(query, PHONE)
    page.locator(link).evaluate("link => link.scrollIntoView({ block: 'end' })")
    with page.expect_response(re.compile(r"(conversation|request|cause|view)=")):
        page.locator(link).click()
    expect(page.locator(result)).to_be_in_viewport(ratio=1, timeout=10_000)


def test_on_a_phone_every_figure_of_a_table_is_in_view_with_its_heading(play, visit, page):
    play(new_task(2))
    visit("view=spending&by=conversation", PHONE)
    assert page.locator("#groups").evaluate("box => box.scrollWidth - box.clientWidth") == 0
    heading = "cell => getComputedStyle(cell, '::before').content"
    assert page.locator("#groups td.n").nth(3).evaluate(heading) == '"% saved"'


def test_no_tab_shows_the_codes_own_terms_or_fractions_of_a_cent(start_proxy, provider, connect, page):
    proxy = start_proxy(pxcache_fold_window=2, pxcache_expected_turns=500, pxcache_epoch_min_tokens=3000)
    clients = connect(proxy)
    talk = work.busy(new_task(0), 10, 60)
    for step in talk.steps():
        provider.queue(reply_to(step, talk))
        clients.post(render(step, "anthropic", markers=True))
    shortened = next(event["id"] for event in proxy.events(11) if event["epoch"])
    terms = r"(?i)\b(epochs?|fresh|direct|signatures?|share|measured|fold|breakpoints)\b|\$\d+\.\d{3}"
    for query in ("view=misses", "view=spending", "view=savings", f"request={shortened}"):
        page.goto(f"{proxy.url}/pxcache?{query}")
        page.locator("details").evaluate_all("sections => sections.forEach(section => section.open = true)")
        assert re.findall(terms, page.inner_text("body")) == [], query
    expect(page.locator("#epoch")).to_contain_text("Old turns shortened")
    expect(page.locator(".choice", has_text="lossless")).to_contain_text("gives up nothing")
