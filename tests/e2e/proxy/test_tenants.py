"""Tenants whose conversations open alike, under one API key: nothing crosses in requests, pages or reports."""

import html
import json
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main
from tests.fakes.conversation import FORMATS, Conversation, render
from tests.fakes.renewing import cheap_to_renew, talks
from tests.fakes.rereading import reread
from tests.fakes.script import Reply
from tests.fakes.tenants import basic, direct, htpasswd, post, signed_in
from tests.fakes.work import WORDY, log, prose, run

TENANTS = [f"user{number:02}" for number in range(20)]
KEY = {"x-api-key": "made-up-key"}
ESSAY = prose("essay", 8)  # long enough to prove a parent
PRIVATE = re.compile(r"private_(user\d\d)")


@pytest.fixture(autouse=True)
def logins(proxy, tmp_path):
    proxy.set(proxyauth=htpasswd(tmp_path, [*TENANTS, "boss"]), pxcache_admins=["boss"], pxcache_keep_alive=0)
    yield
    proxy.set(proxyauth=None)


def requests_of(tenant, number):
    """The opening and the next request of a conversation. Only its system prompt and its results are the tenant's."""
    system = f"You are an agent.\n<env>\nWorking directory: /app\nBranch: private_{tenant}\n</env>"
    opening = Conversation(system=system).user(f"Fix bug {number}.")
    output = f"private_{tenant}\n{log(number, 40)}"
    later = run(run(opening.assistant(ESSAY).user("Go on."), "make", output), "make", output)
    return [render(talk, list(FORMATS)[number % len(FORMATS)]) for talk in (opening, later)]


def converse(proxy, provider, cleanup, tenants, conversations):
    """Returns, for each request, its tenant and the tenants whose words the provider got in it.

    In every second conversation, only one tenant's opening passes the proxy. The others hold its reply, which without
    tenants would prove that they continue it.
    """
    provider.script = lambda seen: Reply("Done." if seen.results else ESSAY)
    clients = {name: cleanup.enter_context(signed_in(proxy, name)) for name in tenants}
    found = []
    for number in range(conversations):
        openers = tenants if number % 2 else [tenants[number]]
        for turn, senders in enumerate([openers, tenants]):
            for name in senders:
                assert post(clients[name], requests_of(name, number)[turn], KEY, to=provider.url).status_code == 200
                found.append((name, set(PRIVATE.findall(provider.requests[-1].raw.decode()))))
    return found


def links(page, holding):
    return {html.unescape(url).partition("#")[0] for url in re.findall(rf'(?:href|src)="(/[^"]*{holding}[^"]*)"', page)}


def report(proxy, *arguments):
    return json.loads(CliRunner().invoke(main, ["report", "--json", "--dir", str(proxy.state_dir), *arguments]).stdout)


def test_without_tenants_this_traffic_does_cross(proxy, provider, cleanup):
    proxy.set(proxyauth=None)
    assert any(words != {name} for name, words in converse(proxy, provider, cleanup, TENANTS[:2], 1))


def test_200_conversations_of_20_tenants_stay_apart(proxy, provider, cleanup):
    sent = converse(proxy, provider, cleanup, TENANTS, 10)
    assert [(name, words) for name, words in sent if words != {name}] == []

    events = proxy.all_events()
    owners = {event["id"]: event["tenant"] for event in events}
    assert sorted(owners.values()) == sorted(name for name, _ in sent)
    assert len({event["conversation"] for event in events}) == 200
    for event in events:
        assert {owners[event[field]] for field in ("conversation", "compared_with") if event.get(field)} == {
            event["tenant"]
        }

    browser = cleanup.enter_context(direct(proxy))
    newest = {event["tenant"]: event["id"] for event in events}

    def page(viewer, url):
        return browser.get(url, headers={"authorization": basic(viewer)}).text

    for name, other in zip(TENANTS, TENANTS[1:] + TENANTS[:1], strict=True):
        own = page(name, f"/pxcache?request={newest[name]}")
        change = min(links(own, "change="))
        text = page(name, change)
        assert set(PRIVATE.findall(text)) == {name}
        shown = own + text + page(name, "/pxcache?view=spending&by=tenant")
        assert {owners[word] for word in re.findall(r"\b[0-9a-f]{10}\b", shown) if word in owners} == {name}
        assert set(re.findall(r"user\d\d", shown)) == {name}
        for viewer in (other, "boss"):
            assert name not in PRIVATE.findall(page(viewer, f"{change}&tenant={name}"))

        billed = sum(
            seen.usage.total for seen, (sender, _) in zip(provider.requests, sent, strict=True) if sender == name
        )
        figures = report(proxy, "--tenant", name)
        assert figures["billed"]["tokens"] == billed
        assert {owners[word] for word in re.findall(r"\b[0-9a-f]{10}\b", json.dumps(figures)) if word in owners} == {
            name
        }
    assert set(re.findall(r"user\d\d", page("boss", "/pxcache?view=spending&by=tenant"))) == set(TENANTS)


def test_a_page_image_is_only_its_tenants(proxy, provider, cleanup, tmp_path):
    (folder := tmp_path / "drawing").mkdir()
    (folder / "models.toml").write_text("[hosts]\nlocalhost = { takes_images = true }\n")
    proxy.set(pxcache_dir=folder, pxcache_image_results="on")
    with signed_in(proxy, "user00") as client:
        post(client, render(run(WORDY, "pytest -x", log(1, 150)), "anthropic"), KEY, to=provider.url)
    browser = cleanup.enter_context(direct(proxy))
    own = {"authorization": basic("user00")}
    page = browser.get(f"/pxcache?request={proxy.all_events()[0]['id']}", headers=own).text
    image = min(url for change in links(page, "change=") for url in links(browser.get(change, headers=own).text, "png"))
    for url in (image, image.partition("?")[0] + "?tenant=user00"):
        statuses = [
            browser.get(url, headers={"authorization": basic(name)}).status_code
            for name in ("user00", "user01", "boss")
        ]
        assert statuses == [200, 404, 404]


def test_who_gets_the_page(proxy, cleanup):
    browser = cleanup.enter_context(direct(proxy))
    user = {"authorization": basic("user00")}
    for wrong in ({}, {"authorization": basic("user00", "wrong")}):
        refused = browser.get("/pxcache", headers=wrong)
        assert (refused.status_code, refused.headers["www-authenticate"][:5]) == (401, "Basic")
    assert browser.get("/pxcache", headers=user | {"host": "gateway.test"}).status_code == 200
    assert browser.get("/pxcache/status", headers=user).status_code == 403
    assert browser.get("/pxcache/status", headers={"authorization": basic("boss")}).status_code == 200
    assert (
        browser.post("/pxcache/profile", data={"profile": "max"}, headers=user | {"origin": proxy.url}).status_code
        == 403
    )
    with signed_in(proxy, "user00") as proxied:
        assert proxied.get(f"{proxy.url}/pxcache").status_code == 200
        assert proxied.get(f"http://127.1:{proxy.port}/pxcache").status_code == 401  # as under any site's name


def test_a_front_end_names_the_viewer(proxy, provider, cleanup):
    proxy.set(proxyauth=None, pxcache_tenant_header="X-Tenant", pxcache_front_ends=["127.0.0.2"])
    proxy.switch_mode(f"reverse:{provider.url}")
    cleanup.callback(proxy.switch_mode, "regular")
    with direct(proxy, "127.0.0.2") as front_end, direct(proxy) as other:
        asked = [(front_end, {"x-tenant": "boss"}), (front_end, {}), (other, {"x-tenant": "boss"})]
        assert [client.get("/pxcache", headers=headers).status_code for client, headers in asked] == [200, 403, 403]
    assert provider.requests == []


def test_equal_conversations_are_each_renewed_with_their_own_key(proxy, provider, tmp_path):
    proxy.set(pxcache_dir=cheap_to_renew(tmp_path / "short"), pxcache_keep_alive=1)
    for name in TENANTS[:2]:
        with signed_in(proxy, name) as client:
            for talk in talks("idle"):
                post(client, render(talk, "anthropic", markers=True), {"x-api-key": name}, to=provider.url)
    assert sorted(event["tenant"] for event in proxy.events(6) if event["kind"] == "keep_alive") == TENANTS[:2]
    assert sorted(seen.headers["x-api-key"] for seen in provider.requests[4:]) == TENANTS[:2]


def test_each_tenant_has_its_own_cap_on_shadow_checks(proxy, provider):
    def checks(name, events):
        earlier = len(proxy.all_events())
        with signed_in(proxy, name) as client:
            post(client, render(replace(reread(), system=f"Run {earlier}."), "chat"), KEY, to=provider.url)
        return [event for event in proxy.events(earlier + events)[earlier:] if event["kind"] == "shadow"]

    proxy.set(pxcache_shadow_percent="100")
    assert {event["tenant"] for event in checks("user00", 4)} == {"user00"}
    proxy.do("spend_on_shadow_checks", "user00", 100)
    assert [event["skipped"] for event in checks("user00", 2)] == ["the day's cap"]
    assert not any(event.get("skipped") for event in checks("user01", 4))
