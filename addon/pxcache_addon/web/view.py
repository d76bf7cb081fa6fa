"""Renders the page: the totals and the filter, around the tab that its address names."""

import math
import time
from dataclasses import dataclass
from functools import cache

import jinja2

from pxcache_addon.reporting import html, summary, words
from pxcache_addon.reporting.diff_text import with_visible_space
from pxcache_addon.reporting.figures import real_miss
from pxcache_addon.storage.history import History
from pxcache_addon.storage.history_view import Selection
from pxcache_addon.web import tabs
from pxcache_addon.web.failures import latest_failures
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import Query
from pxcache_addon.web.viewer import ROOT, Viewer
from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.diagnostics.causes import ADVICE
from pxcache_core.steps.settings import PROFILES

_LONGEST_QUOTA_S = 31 * 86_400  # any quota has been reset after this


@dataclass(frozen=True)
class Scene:
    """Who asks for what, and all that the page shows of the running proxy."""

    viewer: Viewer
    query: Query
    profile: str
    port: int
    is_reverse: bool = False
    refused: tuple[str, ...] = ()  # hosts for which a client broke off the TLS handshake
    tunnelled: tuple[str, ...] = ()  # hosts whose traffic passed undecrypted
    is_importing: bool = False  # the history is still taking in event logs
    problem: str | None = None  # why the history is not up to date

    @property
    def tab(self) -> str:
        return self.query.view if self.query.view in tabs.TABS else "conversations"


def render(scene: Scene, history: History, prompts: Prompts, tools: ToolCatalog | None = None) -> str:
    """Return the page's HTML. Raises BadQuery and HistoryError."""
    selection = scene.query.selection(scene.viewer)
    with history.reading(selection) as view:
        totals = view.total()
        failures = latest_failures(view) if totals.failed else None
    # A quota is one person's, and only the latest counts, whatever the filter.
    now = time.time()
    person = selection.tenant or scene.viewer.tenant or ""
    with history.reading(Selection(since=now - _LONGEST_QUOTA_S, tenant=person)) as view:
        quotas = view.quotas()
    is_blank = totals.first is None and not scene.query.request
    tab_values = {}
    if not is_blank:
        toolsets = (tools or ToolCatalog()).toolsets
        tab_values = tabs.TABS[scene.tab](tabs.Visit(scene.viewer, scene.query, selection, history, prompts, toolsets))
    return _render(
        scene,
        totals=totals,
        failures=failures,
        quotas=quotas,
        now=now,
        ends=[end if math.isfinite(end) else None for end in (selection.since, selection.until)],
        tags=selection.tags,
        is_blank=is_blank,
        **tab_values,
    )


def render_fault(scene: Scene, fault: str) -> str:
    """Return a page that says why there are no figures."""
    return _render(scene, fault=fault, failures=None, ends=[None, None], tags=())


def _render(scene: Scene, **values: object) -> str:
    return _templates().get_template("page.html").render(values, scene=scene, query=scene.query, viewer=scene.viewer)


@cache
def _templates() -> jinja2.Environment:
    templates = html.environment("pxcache_addon.web")
    templates.filters.update(
        blamed_break=summary.blamed_break,
        ending=summary.ending,
        kind_of=summary.kind_of,
        money=summary.money,
        place=summary.place,
        cause_phrase=words.cause_phrase,
        step_phrase=words.step_phrase,
        step_phrases=words.step_phrases,
        visible_space=with_visible_space,
        input_in_words=tabs.input_in_words,
        tag_name=lambda tag: tag.partition("=")[0],
    )
    templates.globals.update(root=ROOT, profiles=PROFILES, tabs=tabs.TABS, advice=ADVICE, words=words)
    templates.tests.update(missed=real_miss, blank=str.isspace, spaced=lambda text: with_visible_space(text) != text)
    return templates
