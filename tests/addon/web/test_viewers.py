"""What each viewer gets from each of the site's addresses. Each tenant's prompts hold a secret."""

import asyncio
import re
from types import SimpleNamespace

import pytest
from mitmproxy.test import taddons, tflow

from pxcache_addon.proxy.config import Config
from pxcache_addon.storage.history import HistoryError
from pxcache_addon.web.recent_texts import RecentTexts
from pxcache_addon.web.site import Site
from pxcache_addon.web.status import Status
from pxcache_addon.web.viewer import LOCAL_USER, Viewer
from tests.addon.web.shown import Watched
from tests.fakes import work
from tests.fakes.conversation import Conversation

ANN = Viewer("ann")
BO = Viewer("bo")
ADMINISTRATOR = Viewer("ann", is_administrator=True)


class Team:
    def __init__(self, folder):
        self.agent = Watched(markers=True, folder=folder, image_results=True)
        self.missed = {tenant: self._work(tenant) for tenant in ("ann", "bo")}
        self.site = self.another_site(self.agent.recent)

    def _work(self, tenant):
        self.agent.flags = {"tenant": tenant}
        opening = Conversation(system=work.WORDY.system).user(f"secret-of-{tenant}")
        first, second = (
            work.busy(work.run(work.busy(opening, 1), "make", f"{word} secret-of-{tenant}\n{work.log(1, 170)}"), turns)
            for word, turns in (("first", 1), ("second", 2))
        )
        self.agent.play(first)
        event = self.agent.send(second).event
        assert event.miss
        return event

    def another_site(self, recent, history=None):
        service = SimpleNamespace(
            config=Config(),
            engine=self.agent.engine,
            history=history or self.agent.history,
            recorder=SimpleNamespace(flush=lambda: None, is_importing=False, problem=""),
            events=SimpleNamespace(listen_on_loop=lambda listener: None),
        )
        status = Status(service)
        status.still_refused.add("refused.example")
        status.as_json = lambda: {"profile": "balanced"}
        return Site(service, status, recent)

    def ask(self, viewer, path, site=None, method="GET", **headers):
        flow = tflow.tflow()
        flow.request.path = path
        flow.request.method = method
        flow.request.headers.update(headers)
        with taddons.context():
            asyncio.run((site or self.site).serve(flow, viewer))
        return flow.response

    def all_pages(self, viewer, site=None):
        """Every tab, also asked for by Bo's name and by Bo's ids."""
        bo = self.missed["bo"]
        queries = ["", "view=misses", "view=savings", f"request={bo.id}", f"conversation={bo.conversation}"]
        queries += [f"view=spending&by={by}" for by in ("day", "model", "conversation", "tag", "tenant")]
        queries += [f"request={self.missed['ann'].id}"]
        replies = [self.ask(viewer, f"/pxcache?{one}{more}", site) for one in queries for more in ("", "&tenant=bo")]
        assert {reply.status_code for reply in replies} == {200}
        return "\n".join(reply.text for reply in replies)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    team = Team(tmp_path_factory.mktemp("team"))
    yield team
    team.agent.history.close()


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    ("viewer", "readable"), [(LOCAL_USER, {"ann", "bo"}), (ANN, {"ann"}), (BO, {"bo"}), (ADMINISTRATOR, {"ann"})]
)
def test_text_is_shown_only_to_its_tenant(team, viewer, readable, is_restarted):
    pages = team.all_pages(viewer, team.another_site(RecentTexts()) if is_restarted else None)
    assert set(re.findall(r"secret-of-(\w+)", pages)) == readable


def test_a_tenant_sees_no_figure_of_another_and_an_administrator_does(team):
    own = team.all_pages(ANN)
    everybody = team.all_pages(ADMINISTRATOR)
    assert set(re.findall(r"(\d+) requests</span> <span>since", own)) == {"5"}
    assert "10 requests</span> <span>since" in everybody
    for of_others in (f'id="miss-{team.missed["bo"].id}"', "refused.example", "Only its own tenant", "by-tenant"):
        assert (of_others in own, of_others in everybody) == (False, True)


def test_a_page_image_is_served_only_to_its_tenant(team):
    address = re.search(r'<img src="(/pxcache/pages/[^"]+)', team.ask(BO, "/pxcache").text)[1]
    assert [team.ask(one, address).status_code for one in (BO, LOCAL_USER, ANN, ADMINISTRATOR)] == [200, 200, 404, 404]
    assert team.ask(ANN, address.replace("=bo", "=ann")).status_code == 404


def test_the_status_is_for_administrators_and_the_profile_for_the_operator(team):
    assert [team.ask(one, "/pxcache/status").status_code for one in (ANN, ADMINISTRATOR)] == [403, 200]
    assert [team.ask(one, "/pxcache/profile", method="POST").status_code for one in (ANN, ADMINISTRATOR)] == [403, 403]


@pytest.mark.parametrize("path", ["/pxcache/metrics", "//pxcache/metrics", "/pxcache//health"])
def test_a_viewer_of_the_page_is_never_routed_to_health_or_metrics(team, path):
    assert team.ask(ANN, path).status_code == 404


def test_a_live_update_tells_nothing_of_another_tenants_request(team):
    held = {viewer: {"if-none-match": team.ask(viewer, "/pxcache").headers["etag"]} for viewer in (ANN, ADMINISTRATOR)}
    team.agent.send(work.START, tenant="cy")
    assert [team.ask(viewer, "/pxcache", **held[viewer]).status_code for viewer in held] == [304, 200]
    assert team.ask(BO, "/pxcache", **held[ANN]).status_code == 200
    team.agent.history.purge("cy")


def test_a_fault_of_the_history_is_explained_to_those_who_can_mend_it(team):
    def reading(*_):
        raise HistoryError("/srv/history.sqlite3 is damaged.")

    site = team.another_site(RecentTexts(), type("Broken", (), {"reading": reading})())
    replies = [team.ask(viewer, "/pxcache", site) for viewer in (LOCAL_USER, ANN)]
    assert [(reply.status_code, "is damaged" in reply.text) for reply in replies] == [(503, True), (503, False)]
