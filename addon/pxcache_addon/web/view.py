"""Chooses what the page shows, and renders it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple
from urllib.parse import urlencode

import jinja2

from pxcache_addon import summary
from pxcache_addon.inert import inert_lines
from pxcache_addon.inspection import inspection
from pxcache_addon.web.changes import Change, Edit
from pxcache_addon.web.chart import chart, split
from pxcache_addon.web.door import ROOT
from pxcache_addon.web.store import Conversation, Overview, Request, Store
from pxcache_core.diagnose.causes import Cause
from pxcache_core.diagnose.diff import Match, Pair, signature
from pxcache_core.diagnose.event import Event, LayerReport
from pxcache_core.settings import PROFILES

_MOST_BARS = 80
_SHORTEST_FOLD = 3
_WORDING = ("counted", "dollars", "ending", "kind_of", "moment", "money", "percent", "place", "tokens")


@dataclass(frozen=True)
class Scene:
    """All that the page needs from the event loop."""

    overview: Overview
    revision: str
    profile: str
    started: float
    port: int
    is_reverse: bool
    refused: Sequence[str]
    tunnelled: Sequence[str]


class Row(NamedTuple):
    """A pair of the signatures, or a run of identical ones."""

    pairs: list[Pair]
    is_break: bool


class Changed(NamedTuple):
    edit: Edit
    layer: LayerReport | None
    change: Change | None  # None once it has had to make room
    is_new: bool


def render(store: Store, scene: Scene, query: Mapping[str, str]) -> str:
    """With no request named in `query`, the page follows the newest."""
    conversations, wanted = scene.overview.conversations, query.get("request", "")
    talk = _conversation(conversations, query)
    shown: dict[str, object] = {}
    if talk:
        ids = list(talk.requests)
        at = ids.index(wanted) if wanted in ids else len(ids) - 1
        shown = _window(store, talk, at) | _request(store, store.request(ids[at]), query.get("change", ""))
    is_gone = bool(wanted) and not (talk and wanted in talk.requests)
    page = _templates().get_template("page.html")
    return page.render(shown, scene=scene, talk=talk, is_pinned=bool(wanted) and not is_gone, is_gone=is_gone)


def _conversation(conversations: Sequence[Conversation], query: Mapping[str, str]) -> Conversation | None:
    request, wanted = query.get("request"), query.get("conversation")
    named = [talk for talk in conversations if talk.id == wanted or request in talk.requests]
    return next(iter(named or [talk for talk in conversations if talk.id] or conversations), None)


def _window(store: Store, talk: Conversation, at: int) -> dict[str, object]:
    """The stretch of the conversation that holds its request number `at`. Stretches are counted from the newest."""
    ids = list(talk.requests)
    end = len(ids) - (len(ids) - 1 - at) // _MOST_BARS * _MOST_BARS
    start, forgotten = max(end - _MOST_BARS, 0), talk.totals.requests - len(ids)
    numbers = {event_id: forgotten + place for place, event_id in enumerate(ids, 1)}
    return {
        "chart": chart({numbers[event.id]: event for event in store.events(ids[start:end])}),
        "numbers": numbers,
        "selected": ids[at],
        "previous": ids[at - 1] if at else "",
        "next": ids[at + 1] if at + 1 < len(ids) else "",
        "earlier": ids[start - 1] if start else "",
        "later": ids[end] if end < len(ids) else "",
    }


def _request(store: Store, request: Request | None, wanted: str) -> dict[str, object]:
    if request is None:
        return {"request": None}
    changes = _changes(store, request)
    return {
        "request": request,
        "rows": list(_rows(request)),
        "changes": changes,
        "opened": next((one for one in changes if one.edit.key.hex() == wanted), changes[0] if changes else None),
        "report": inspection(request.event, request.detail),
    }


def _rows(request: Request) -> Iterator[Row]:
    if request.layers is None or request.earlier is None:
        return
    found = request.event.divergence
    broken = (found.section, found.index) if found else None

    def likeness(pair: Pair) -> tuple[str, Match, bool]:
        return pair.section, pair.match, (pair.section, pair.index) == broken

    for (_, match, is_break), group in groupby(signature(request.earlier, request.layers), key=likeness):
        run = list(group)
        if match is Match.IDENTICAL and len(run) >= _SHORTEST_FOLD:
            yield Row(run, is_break)
        else:
            yield from (Row([pair], is_break) for pair in run)


def _changes(store: Store, request: Request) -> list[Changed]:
    """The new ones first, and otherwise the latest in the prompt first."""
    before = store.request(request.event.compared_with)
    old = {edit.key for edit in before.edits or ()} if before else set()
    origins = (layer.origin for layer in request.layers or () if layer.origin >= 0)
    layers: dict[int | None, LayerReport] = dict(zip(origins, request.event.layers, strict=False))
    knows_before = before is not None or not request.event.compared_with
    changes = [
        Changed(edit, layers.get(edit.origin), store.change(edit.key), knows_before and edit.key not in old)
        for edit in reversed(request.edits or ())
    ]
    return sorted(changes, key=lambda one: not one.is_new)


def _is_unplanned_miss(event: Event) -> bool:
    return event.miss is not None and not (event.epoch and event.miss.cause is Cause.EPOCH)


def _link(**query: str) -> str:
    return f"{ROOT}?{urlencode(query)}"


def _inert(value: object) -> object:
    """Escaping keeps text from being markup; this also shows the characters that would hide or reorder it."""
    return inert_lines(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pxcache_addon.web"),
        autoescape=True,
        finalize=_inert,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {name: getattr(summary, name) for name in _WORDING} | {"commas": "{:,}".format}
    templates.globals |= {"root": ROOT, "link": _link, "split": split, "profiles": PROFILES}
    templates.tests["unplanned_miss"] = _is_unplanned_miss
    return templates
