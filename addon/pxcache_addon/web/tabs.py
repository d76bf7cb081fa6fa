"""Asks the history for what each tab of the page shows. Each function returns the values for its tab's template."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from pxcache_addon.history.selection import Selection
from pxcache_addon.history.store import History
from pxcache_addon.history.view import Conversation, View
from pxcache_addon.reporting.figures import Figures as Totals
from pxcache_addon.reporting.proof_tables import holdout_table, shadow_table
from pxcache_addon.web.chart import MOST_DAYS, chart, daily_chart
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import Query
from pxcache_addon.web.request_card import request_card
from pxcache_addon.web.viewer import Viewer
from pxcache_core.diagnostics.event import Event

Values = dict[str, Any]

_ROWS = 25  # on one page of a list
_MOST_BARS = 80
_DEAREST_MISSES = 3  # beside the conversations
_GROUPINGS = ("day", "model", "conversation", "tag", "tenant")


@dataclass(frozen=True)
class Visit:
    """One viewer's request for the page, and where its answer comes from."""

    viewer: Viewer
    query: Query
    selection: Selection
    history: History
    prompts: Prompts

    @property
    def visible(self) -> Selection:
        """Return all the requests whose figures the viewer may see, whatever the filter."""
        return Query().selection(self.viewer)

    @property
    def offset(self) -> int:
        return (self.query.page - 1) * _ROWS


class Page(NamedTuple):
    """One page of a list."""

    rows: list[Any]
    offset: int
    has_more: bool

    @classmethod
    def of(cls, rows: list[Any], offset: int) -> "Page":
        """Take the rows from `offset` on, with one more than a page holds if there are as many."""
        return cls(rows[:_ROWS], offset, len(rows) > _ROWS)


def conversations(visit: Visit) -> Values:
    query = visit.query
    with visit.history.reading(visit.selection) as view:
        listed = Page.of(view.conversations(_ROWS + 1, visit.offset), visit.offset)
        dearest = view.misses(_DEAREST_MISSES)
    with visit.history.reading(visit.visible) as view:
        chosen = view.event(query.request) if query.request else None
    shown = _conversation(visit, chosen.conversation, chosen) if chosen else {}
    for name in (query.conversation, *sorted((talk.id for talk in listed.rows), key=lambda name: not name)):
        if not shown and name is not None:
            shown = _conversation(visit, name, None)
    talks = [*listed.rows, shown["talk"]] if shown else listed.rows
    titles = visit.prompts.titles((talk.tenant, talk.id) for talk in talks)
    is_gone = bool(query.request) and chosen is None
    return {"talk": None, "listed": listed, "dearest": dearest, "titles": titles, "is_gone": is_gone} | shown


def _conversation(visit: Visit, name: str, chosen: Event | None) -> Values:
    """Return the values for a whole conversation and its chosen or newest request; none if the viewer has no such."""
    among = visit.visible if name or chosen else visit.selection
    with visit.history.reading(replace(among, conversation=name)) as view:
        if not (count := view.count_events()):
            return {}
        at = view.count_events(before=chosen) if chosen else count - 1
        start = _first_bar(at, count)
        events = _numbered(view, max(start - 1, 0), min(start + _MOST_BARS + 1, count), count)  # and their neighbours
        event = events[at + 1]
        totals = view.total() if name else Totals()  # summing all that are in no conversation is slow, and says little
    with visit.history.reading(Selection(tenant=event.tenant)) as view:  # it may be in another conversation
        compared = view.event(event.compared_with) if event.compared_with else None
    return {
        "talk": Conversation(name, event.tenant if name else "", event.model, totals),
        "chart": chart({number: one for number, one in events.items() if start < number <= start + _MOST_BARS}),
        "card": request_card(visit.prompts, event, compared, visit.query.change),
        "is_pinned": chosen is not None,
        "number": at + 1,
        "count": count,
        "compared": compared,
        "numbers": {one.id: number for number, one in events.items()},
        "previous": events.get(at),
        "next": events.get(at + 2),
        "earlier": events.get(start),
        "later": events.get(start + _MOST_BARS + 1),
    }


def _numbered(view: View, start: int, end: int, count: int) -> dict[int, Event]:
    """Return a stretch of the view's `count` events by their numbers. It is sought from the newest, as most are."""
    return dict(enumerate(reversed(view.events(end - start, count - end)), start + 1))


def _first_bar(at: int, count: int) -> int:
    """Return where the chart that holds request `at` starts. Only the newest bars move as requests are added."""
    newest = max(count - _MOST_BARS, 0)
    return newest if at >= newest else at - at % _MOST_BARS


def misses(visit: Visit) -> Values:
    with visit.history.reading(visit.selection) as view:
        listed = Page.of(view.misses(_ROWS + 1, visit.offset, visit.query.cause or None), visit.offset)
    return {"listed": listed, "titles": visit.prompts.titles((one.tenant, one.conversation) for one in listed.rows)}


def spending(visit: Visit) -> Values:
    groupings = [by for by in _GROUPINGS if by != "tenant" or visit.viewer.sees_everybody]
    asked, _, tag_name = visit.query.by.partition(":")
    by = asked if asked in groupings else groupings[0]
    with visit.history.reading(visit.selection) as view:
        wanted = visit.offset + _ROWS + 1
        days = view.groups("day", max(MOST_DAYS, wanted) if by == "day" else MOST_DAYS)
        groups = days if by == "day" else view.groups(by, wanted, tag_name or None)
        listed = Page.of(list(islice(groups.items(), visit.offset, wanted)), visit.offset)
        openings = [view.event(name) for name, _ in listed.rows] if by == "conversation" else []
        unused = view.unused_tools()
    titles = visit.prompts.titles((event.tenant, event.conversation) for event in openings if event)
    return {
        "chart": daily_chart(days) if days else None,
        "groupings": groupings,
        "by": by,
        "tag_name": tag_name if by == "tag" else "",
        "listed": listed,
        "titles": {name: title for (_, name), title in titles.items()},
        "unused": unused,
    }


def savings(visit: Visit) -> Values:
    with visit.history.reading(visit.selection) as view:
        return {"holdout": holdout_table(view.holdout()), "shadow": shadow_table(view.shadow())}


TABS: dict[str, Callable[[Visit], Values]] = {tab.__name__: tab for tab in (conversations, misses, spending, savings)}
