"""Renders the page: the totals and the filter, around the tab that its address names."""

import math
import time
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache

import jinja2

from pxcache_addon.history.selection import Selection
from pxcache_addon.history.store import History
from pxcache_addon.reporting import summary
from pxcache_addon.reporting.escaping import escape_control_lines
from pxcache_addon.reporting.figures import real_miss
from pxcache_addon.web.access_guard import ROOT
from pxcache_addon.web.chart import split
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import Query
from pxcache_addon.web.tabs import TABS, Visit
from pxcache_addon.web.viewer import Viewer
from pxcache_core.diagnostics.causes import ADVICE
from pxcache_core.steps.settings import PROFILES

_LONGEST_QUOTA_S = 31 * 86_400  # any quota has been reset after this
_WORDING = ("blamed_break", "counted", "dollars", "ending", "kind_of", "moment", "money", "percent", "place", "tokens")


@dataclass(frozen=True)
class Scene:
    """Who asks for what, and all that the page shows of the running proxy."""

    viewer: Viewer
    query: Query
    profile: str
    port: int
    is_reverse: bool = False
    refused: tuple[str, ...] = ()
    tunnelled: tuple[str, ...] = ()
    is_importing: bool = False  # the history is still taking in event logs
    problem: str = ""  # in keeping it up to date

    @property
    def tab(self) -> str:
        return self.query.view if self.query.view in TABS else next(iter(TABS))


def render(scene: Scene, history: History, prompts: Prompts) -> str:
    """Return the page's HTML. Raises BadQuery and HistoryError."""
    viewer, selection = scene.viewer, scene.query.selection(scene.viewer)
    with history.reading(selection) as view:
        totals = view.total()
    # A quota is one person's, and only the latest counts, whatever the filter.
    now, person = time.time(), selection.tenant or viewer.tenant or ""
    with history.reading(Selection(since=now - _LONGEST_QUOTA_S, tenant=person)) as view:
        quotas = view.quotas()
    is_blank = totals.first is None and not scene.query.request
    return _render(
        scene,
        totals=totals,
        quotas=quotas,
        now=now,
        ends=[end if math.isfinite(end) else None for end in (selection.since, selection.until)],
        tags=selection.tags,
        is_blank=is_blank,
        **{} if is_blank else TABS[scene.tab](Visit(viewer, scene.query, selection, history, prompts)),
    )


def render_fault(scene: Scene, fault: str) -> str:
    """Return a page that says why there are no figures."""
    return _render(scene, fault=fault, ends=[None, None], tags=())


def _render(scene: Scene, **values: object) -> str:
    return _templates().get_template("page.html").render(values, scene=scene, query=scene.query, viewer=scene.viewer)


def _day_range(day: str) -> dict[str, str]:
    return {"since": day, "until": str(date.fromisoformat(day) + timedelta(1))}


def _escaped(value: object) -> object:
    """Return text with those characters made visible that would hide or reorder it. Jinja escapes the markup."""
    return escape_control_lines(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pxcache_addon.web"),
        autoescape=True,
        finalize=_escaped,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {name: getattr(summary, name) for name in _WORDING} | {"commas": "{:,}".format}
    templates.filters["tag_name"] = lambda tag: tag.partition("=")[0]
    templates.globals |= {"root": ROOT, "profiles": PROFILES, "tabs": TABS, "advice": ADVICE}
    templates.globals |= {"split": split, "day_range": _day_range}
    templates.tests["missed"] = real_miss
    return templates
