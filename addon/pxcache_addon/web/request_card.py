"""Gathers what the page shows of one request: its breaks, its signatures and its changed blocks."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pxcache_addon.reporting.changes import Change, Edit
from pxcache_addon.reporting.inspection import inspection
from pxcache_addon.reporting.recent import Request
from pxcache_addon.reporting.summary import blamed_break
from pxcache_addon.web.highlight import Highlighted, highlight, highlight_excerpt
from pxcache_addon.web.prompts import Prompts
from pxcache_core.diagnostics.diagnoser import Detail
from pxcache_core.diagnostics.diff import Break, Excerpt, Match, Pair, signature
from pxcache_core.diagnostics.event import Event, LayerReport

_SHORTEST_FOLD = 3


class ShownBreak(NamedTuple):
    """A place where the client's request leaves its last one, with the text around it if that is known."""

    place: Break
    text: Highlighted | None = None
    is_inside: bool = False  # the text starts within its block


class Row(NamedTuple):
    """A row of the table that compares two requests: one pair, or a folded run of identical pairs."""

    pairs: list[Pair]
    is_blamed: bool
    is_first_change: bool


class Changed(NamedTuple):
    edit: Edit
    layer: LayerReport | None
    change: Change | None  # None once it has had to make room
    is_new: bool


class RequestCard(NamedTuple):
    event: Event
    is_private: bool  # it is another tenant's
    blamed: ShownBreak | None  # the change that cost the money
    harmless: ShownBreak | None  # the first change, if that is not the one to blame
    rows: list[Row]
    changes: list[Changed] | None  # None if they are not in this proxy's memory
    opened: Changed | None
    sides: Highlighted | None  # of the opened change
    report: str


def request_card(prompts: Prompts, event: Event, earlier: Event | None, wanted_change: str) -> RequestCard:
    """Return the card of a request from the history. `earlier` is the one that it was compared with."""
    known = prompts.request(event, earlier)
    request = known or Request(event, Detail(), None, None, None)
    changes = _changes(prompts, request, earlier)
    opened = next(
        (one for one in changes or () if one.edit.key.hex() == wanted_change), next(iter(changes or ()), None)
    )
    sides = highlight(opened.change.before, opened.change.after) if opened and opened.change else None
    report = inspection(request.event, request.detail)
    return RequestCard(event, known is None, *_breaks(request), list(_rows(request)), changes, opened, sides, report)


def _breaks(request: Request) -> tuple[ShownBreak | None, ShownBreak | None]:
    """Return the break that is blamed for the request's miss, and its first break if that is another."""

    def shown(place: Break | None, excerpt: Excerpt | None) -> ShownBreak | None:
        if place and excerpt:
            return ShownBreak(place, highlight_excerpt(excerpt), (place.offset or 0) > len(excerpt.before))
        return ShownBreak(place) if place else None

    blamed, first = blamed_break(request.event), shown(request.event.divergence, request.detail.excerpt)
    return (first, None) if first and first.place == blamed else (shown(blamed, request.detail.miss_excerpt), first)


def _rows(request: Request) -> Iterator[Row]:
    if not request.layers or request.earlier is None:
        return

    def is_at(found: Break | None, pair: Pair) -> bool:
        return found is not None and (found.section, found.index) == (pair.section, pair.index)

    def likeness(pair: Pair) -> tuple[str, Match, bool, bool]:
        return pair.section, pair.match, is_at(blamed_break(request.event), pair), is_at(request.event.divergence, pair)

    for (_, match, is_blamed, is_first), group in groupby(signature(request.earlier, request.layers), key=likeness):
        run = list(group)
        is_folded = match is Match.IDENTICAL and len(run) >= _SHORTEST_FOLD
        yield from (Row(pairs, is_blamed, is_first) for pairs in ([run] if is_folded else ([pair] for pair in run)))


def _changes(prompts: Prompts, request: Request, earlier: Event | None) -> list[Changed] | None:
    """Return what pxcache changed in a request: new changes first, and otherwise the latest in the prompt first."""
    if request.edits is None:
        return None
    event, before = request.event, prompts.in_memory(earlier) if earlier else None
    old = {edit.key for edit in before.edits or ()} if before else set()
    origins = (layer.origin for layer in request.layers or () if layer.origin >= 0)
    layers: dict[int | None, LayerReport] = dict(zip(origins, event.layers, strict=False))
    knows_before = before is not None or not event.compared_with
    changes = [
        Changed(
            edit, layers.get(edit.origin), prompts.change(event.tenant, edit.key), knows_before and edit.key not in old
        )
        for edit in reversed(request.edits)
    ]
    return sorted(changes, key=lambda one: not one.is_new)
