"""The live page, from a real mitmdump, in real Chromium."""

import base64
import http.client
import json
import re
import socket
import ssl
from contextlib import closing
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from pxcache_addon.reporting.numbers import dollars
from tests.addon.web.story import TRIMMED, task, trimmed
from tests.fakes import work
from tests.fakes.clients import Clients
from tests.fakes.conversation import Conversation, render
from tests.fakes.provider import FakeProvider
from tests.fakes.proxy import Proxy
from tests.fakes.script import PATIENCE


@pytest.fixture(scope="module")
def worked(tmp_path_factory, mitmproxy_ca):
    """A proxy that has seen six requests, with imaged output and a miss in the fifth. Tests only read from it."""
    with (
        FakeProvider() as provider,
        Proxy(tmp_path_factory.mktemp("worked"), ca_folder=mitmproxy_ca, pxcache_image_results=True) as proxy,
        Clients(provider, proxy) as clients,
    ):
        for number, step in enumerate(task("Fix the checkout test", 5).steps(), 1):
            clients.post(render(trimmed(step, 4) if number >= 5 else step, "anthropic", markers=True))
        proxy.wait_for_console("turn 6")
        yield proxy


def ask(proxy, path="/pxcache", method="GET", form=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=PATIENCE)) as connection:
        headers |= {"content-type": "application/x-www-form-urlencoded"} if form else {}
        connection.request(method, path, form and urlencode(form), headers)
        reply = connection.getresponse()
        reply.body = reply.read()
        return reply


def status(proxy):
    return json.loads(ask(proxy, "/pxcache/status").body)


@pytest.mark.parametrize("mode", ["regular", "upstream", "reverse"])
def test_the_page_fills_as_requests_pass_and_stays_out_of_the_traffic(mode, start_proxy, provider, connect, page):
    if mode != "regular":
        mode += f":{provider.url if mode == 'reverse' else start_proxy(script=None).url}"
    proxy = start_proxy(mode=mode, flow_detail=2)
    address = proxy.wait_for_console(r"explains each request at (\S+)")[1]
    assert address == f"{proxy.url}/pxcache"
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address)
    expect(page.locator(".empty")).to_contain_text(str(proxy.port))

    connect(proxy).post(render(work.START, "anthropic"))
    expect(page.locator("#conversation-title")).to_have_text("Fix the failing test.")
    expect(page.locator(".empty")).to_have_count(0)
    assert ask(proxy, "/favicon.ico", referer=address).status == 404
    assert ask(proxy, host=f"rebound.localhost:{proxy.port}").status == 403
    assert all(url.startswith(address) for url in asked)
    assert [seen.path for seen in provider.requests] == ["/v1/messages"]
    assert "GET" not in proxy.console

    proxy.stop()
    expect(page.locator("#pulse")).to_have_text("The proxy is not answering")


def test_the_totals_and_the_chart_agree_with_the_log(worked, page):
    events = worked.events(6)
    page.goto(f"{worked.url}/pxcache")
    read, whole = (sum(event["usage"][name] for event in events) for name in ("read", "input"))
    expect(page.locator("#net-saving")).to_contain_text(dollars(sum(event["bill"]["saved_usd"] for event in events)))
    expect(page.locator("#hit-rate .figure")).to_have_text(f"{read / whole:.0%}")
    assert [bar.locator(".miss").count() for bar in page.locator(".bar").all()] == [0, 0, 0, 0, 1, 0]
    expect(page.locator("#expiry time")).to_have_text(re.compile(r"in [0-5]:\d\d"))


def test_a_missed_request_shows_its_cause_its_break_and_its_changed_block(worked, page):
    page.goto(f"{worked.url}/pxcache")
    page.locator(".bar:has(.miss)").click()
    expect(page.locator("#miss")).to_contain_text("history edited")
    expect(page.locator("tr.break")).to_contain_text(re.compile(r"messages\[4\].*length change", re.DOTALL))
    expect(page.locator("#miss ins")).to_contain_text(TRIMMED)
    assert page.locator("#before pre").text_content() == trimmed(task("", 5), 4).turns[4].results[0].text
    picture = page.locator(".page img").first
    picture.scroll_into_view_if_needed()
    expect(picture).to_have_js_property("naturalWidth", int(picture.get_attribute("width")))
    page.go_back()
    expect(page.locator("#request-title")).to_contain_text("Request 6")


def test_the_keyboard_keeps_its_place_from_request_to_request(worked, page):
    page.goto(f"{worked.url}/pxcache")
    page.locator("#report-title").press("Enter")
    page.locator("#previous").focus()
    for number in (5, 4):
        page.keyboard.press("Enter")
        expect(page.locator("#request-title")).to_contain_text(f"Request {number}")
    expect(page.locator("#report-text")).to_be_visible()


def test_the_page_fits_a_narrow_window_and_follows_the_colour_scheme(worked, page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"{worked.url}/pxcache?request={worked.events(6)[4]['id']}")
    for opener in ("#requests-title", "#report-title", "#profile"):
        page.click(opener)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        red = re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]
        assert (int(red) < 128) is is_dark


def test_prompt_text_is_inert(start_proxy, provider, connect, page):
    proxy = start_proxy(pxcache_image_results=True)
    clients = connect(proxy)
    markup = """"'></pre></title><img id=planted src=x><script>document.title="ran"</script>{{ 7 * 7 }}"""
    talk = Conversation().user(f"x{markup}\N{RIGHT-TO-LEFT OVERRIDE}")
    clients.post(render(work.busy(talk, 2), "anthropic", markers=True))
    for output in ("first\x1b[2J \ud83d", markup):
        step = work.run(work.busy(talk, 2), "make", f"{output}\n{work.log(1, 170)}")
        clients.post(render(work.busy(step, 1), "anthropic", markers=True))
    clients.post(render(Conversation().user("Another"), "anthropic", model=markup))
    page.goto(f"{proxy.url}/pxcache?request={proxy.events(4)[2]['id']}")
    expect(page.locator("#conversation-title")).to_have_text(f"x{markup}\\u202e")
    expect(page.locator("#before pre")).to_contain_text(markup)
    expect(page.locator(".excerpt del").first).to_contain_text("first\\x1b[2J")
    assert (page.title(), page.locator("#planted").count(), page.locator("script").count()) == ("pxcache", 0, 1)
    served = ask(proxy, page.locator(".page img").first.get_attribute("src")).body
    assert base64.b64encode(served) in provider.requests[2].raw


def test_the_profile_is_switched_from_the_page_by_keyboard(proxy, clients, page):
    page.goto(f"{proxy.url}/pxcache")
    page.locator("#profile").press("Enter")
    expect(page.locator("#profiles form")).to_contain_text("mid-conversation")
    for key in ("Tab", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#profile")).to_have_text("Profile lossless")
    expect(page.locator("#profile")).to_be_focused()
    clients.post(render(work.START, "chat"))
    assert proxy.events(1)[0]["profile"] == "lossless"


@pytest.mark.parametrize("origin", [None, "null", "http://site.example", "http://127.0.0.1:1"])
def test_no_other_site_can_switch_the_profile(worked, origin):
    headers = {"origin": origin} if origin else {}
    assert ask(worked, "/pxcache/profile", "POST", {"profile": "max"}, **headers).status == 403
    assert ask(worked, "/pxcache/profile?profile=max", **headers).status == 405
    assert status(worked)["profile"] == "balanced"


def test_an_unknown_profile_is_refused_with_the_known_ones(worked):
    reply = ask(worked, "/pxcache/profile", "POST", {"profile": "most"}, origin=worked.url)
    assert (reply.status, b"observe, lossless, balanced, max" in reply.body) == (400, True)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/", 303),
        ("/pxcache/", 200),
        ("/pxcache?request=%ff%00&change=z&conversation=none", 200),
        ("/pxcache?view=none&page=-1&by=%00&cause=%ff", 200),
        ("/pxcache?view=spending&by=tag:%00&page=99999999999999999999", 200),
        ("/pxcache?since=yesterday", 400),
        ("/pxcache/templates/page.html", 404),
        ("/pxcache/pages/00/1.png", 404),
        ("/pxcache/pages/0/0.png", 404),
        ("/pxcache/pages/zz/1.png", 404),
        ("/pxcache/page.css", 200),
        ("/pxcache/mitmweb.js", 404),
        ("/pxcache/profile", 405),
    ],
)
def test_every_address_is_answered_under_the_same_guards(worked, path, expected):
    reply = ask(worked, path)
    assert reply.status == expected
    assert reply.headers["content-security-policy"].startswith("default-src 'none'")
    assert reply.headers["cache-control"] == "no-store"


def test_an_address_with_bytes_that_a_browser_would_escape_is_answered(worked):
    with socket.create_connection(("127.0.0.1", worked.port), PATIENCE) as connection:
        connection.sendall(b"GET /pxcache?tenant=caf\xc3\xa9\xff HTTP/1.1\r\nHost: 127.0.0.1:%d\r\n\r\n" % worked.port)
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert "tenant café" in reply.read().decode()


def test_head_gives_the_length_and_no_body(worked):
    reply = ask(worked, "/pxcache/page.js", "HEAD")
    assert reply.body == b""
    assert int(reply.headers["content-length"]) == len(ask(worked, "/pxcache/page.js").body) > 0


def test_an_unchanged_page_is_not_sent_again(worked):
    assert ask(worked, **{"if-none-match": ask(worked).headers["etag"]}).status == 304


def test_the_status_names_the_events_and_the_hosts_that_went_unread(proxy, provider, clients, authority):
    def shake_hands(host):
        """As a client that trusts the provider, and not the proxy."""
        with socket.create_connection(("127.0.0.1", proxy.port), PATIENCE) as tunnel:
            tunnel.sendall(f"CONNECT {host}:{provider.port} HTTP/1.1\r\n\r\n".encode())
            tunnel.recv(4096)
            trust = ssl.create_default_context(cafile=authority.ca_file)
            trust.check_hostname = False
            trust.wrap_socket(tunnel, server_hostname=host).close()

    shake_hands("127.0.0.1")
    with pytest.raises(ssl.SSLError):
        shake_hands("localhost")
    proxy.wait_for_console("Client TLS handshake failed")
    waiting = ask(proxy).body
    assert b"broke off TLS for <b>localhost" in waiting
    assert b"<li><code>127.0.0.1" in waiting

    clients.post(render(work.START, "anthropic"))
    proxy.wait_for_console("turn 1")
    expected = {
        "profile": "balanced",
        "state_folder": str(proxy.state_dir),
        "process_id": proxy.process.pid,
        "events_by_kind": {"turn": 1},
        "last_event_time": proxy.events(1)[0]["time"],
        "certificate_refused_hosts": ["localhost"],
        "tunnelled_hosts": ["127.0.0.1"],
    }
    assert {name: status(proxy)[name] for name in expected} == expected
    assert b"broke off TLS" not in ask(proxy).body
