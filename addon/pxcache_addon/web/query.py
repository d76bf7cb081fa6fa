"""What the page's address asks for, and the addresses of its links."""

import math
from dataclasses import dataclass, fields, replace
from datetime import date, timedelta
from typing import Any
from urllib.parse import urlencode

from werkzeug.datastructures import MultiDict

from pxcache_addon.reporting.tags import parse_filter
from pxcache_addon.storage.history_view import Selection, parse_time
from pxcache_addon.web.viewer import ROOT, Viewer

_LAST_PAGE = 100_000


class BadQuery(ValueError):
    """The address holds a filter that cannot be read. The message names it."""


@dataclass(frozen=True)
class Query:
    """Each field is a parameter of the address. The first four are the filter, which every link keeps."""

    since: str = ""
    until: str = ""
    tag: str = ""  # any number, with commas between
    tenant: str = ""
    view: str = ""  # the tab
    conversation: str | None = None  # "" holds the requests that belong to none
    request: str = ""
    change: str = ""
    cause: str = ""
    by: str = ""  # a grouping, or "tag:NAME" for the values of one tag
    page: int = 1  # of the tab's list

    @classmethod
    def of(cls, parameters: MultiDict[str, str]) -> "Query":
        """Take the parameters of an address, passing over unknown ones. The last of a name counts, but every tag."""
        known: dict[str, Any] = {}
        for field in fields(cls):
            if field.name in parameters:
                known[field.name] = parameters.getlist(field.name)[-1]
        known["tag"] = ",".join(tag for tag in parameters.getlist("tag") if tag.strip())
        known["page"] = min(max(parameters.get("page", 1, type=int), 1), _LAST_PAGE)
        return cls(**known)

    @property
    def is_filtered(self) -> bool:
        return any((self.since, self.until, self.tag, self.tenant))

    def selection(self, viewer: Viewer) -> Selection:
        """Return the requests that pass the filter, among those that the viewer may see. Raises BadQuery."""
        since = _time("start", self.since, -math.inf)
        until = _time("end", self.until, math.inf)
        if since >= until:
            raise BadQuery("The time range must start before it ends.")
        try:
            tags = parse_filter(self.tag) if self.tag else ()
        except ValueError as error:
            raise BadQuery(f"The tag {self.tag!r} cannot be read: {error}.") from None
        if viewer.sees_everybody:
            return Selection(since, until, self.tenant or None, tags)
        return Selection(since, until, viewer.tenant, tags)

    def link(self, **place: Any) -> str:
        """Return the address of another place, under the same filter."""
        return Query(self.since, self.until, self.tag, self.tenant).changed(**place)

    def link_to_day(self, day: str) -> str:
        """Return the address of the conversations of one day, which is an ISO date."""
        next_day = date.fromisoformat(day) + timedelta(days=1)
        return self.link(view="spending", by="conversation", since=day, until=str(next_day))

    def refiltered(self, **changes: Any) -> str:
        """Return the address of the start of this tab, under another filter."""
        return self.link(**{"view": self.view, "by": self.by, "cause": self.cause} | changes)

    def changed(self, **changes: Any) -> str:
        """Return this address with some parameters changed."""
        query = replace(self, **changes)
        given = {}
        for field in fields(query):
            value = getattr(query, field.name)
            if value != field.default:
                given[field.name] = value
        if not given:
            return ROOT
        return f"{ROOT}?{urlencode(given, errors='replace')}"


def _time(name: str, text: str, default: float) -> float:
    if not text:
        return default
    try:
        return parse_time(text)
    except ValueError as error:
        raise BadQuery(f"The {name} of the time range, {text!r}, cannot be read: {error}.") from None
