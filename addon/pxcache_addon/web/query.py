"""What the page's address asks for, and the addresses of its links."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any
from urllib.parse import parse_qs, urlencode

from pxcache_addon.history.selection import Selection, parse_time
from pxcache_addon.reporting.tags import parse_filter
from pxcache_addon.web.access_guard import ROOT
from pxcache_addon.web.viewer import Viewer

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
    def of(cls, path: str) -> "Query":
        """Read the parameters of an address, passing over unknown ones."""
        given = parse_qs(path.partition("?")[2].encode(errors="replace").decode(), keep_blank_values=True)
        known: dict[str, Any] = {field.name: given[field.name][-1] for field in fields(cls) if field.name in given}
        page = known.pop("page", "")[:9]
        known["tag"] = ",".join(filter(str.strip, given.get("tag", ())))
        return cls(**known, page=min(max(int(page), 1), _LAST_PAGE) if page.isdecimal() else 1)

    @property
    def is_filtered(self) -> bool:
        return any((self.since, self.until, self.tag, self.tenant))

    def selection(self, viewer: Viewer) -> Selection:
        """Return the requests that pass the filter, among those that the viewer may see. Raises BadQuery."""
        since, until = _time("start", self.since, -math.inf), _time("end", self.until, math.inf)
        if since >= until:
            raise BadQuery("The time range must start before it ends.")
        try:
            tags = parse_filter(self.tag) if self.tag else ()
        except ValueError as error:
            raise BadQuery(f"The tag {self.tag!r} cannot be read: {error}.") from None
        return Selection(since, until, (self.tenant or None) if viewer.sees_everybody else viewer.tenant, tags)

    def link(self, **place: Any) -> str:
        """Return the address of another place, under the same filter."""
        return Query(self.since, self.until, self.tag, self.tenant).changed(**place)

    def refiltered(self, **changes: Any) -> str:
        """Return the address of the start of this tab, under another filter."""
        return self.link(**{"view": self.view, "by": self.by, "cause": self.cause} | changes)

    def changed(self, **changes: Any) -> str:
        """Return this address with some parameters changed."""
        query = replace(self, **changes)
        given = {field.name: value for field in fields(self) if (value := getattr(query, field.name)) != field.default}
        return f"{ROOT}?{urlencode(given, errors='replace')}" if given else ROOT


def _time(name: str, text: str, default: float) -> float:
    try:
        return parse_time(text) if text else default
    except ValueError as error:
        raise BadQuery(f"The {name} of the time range, {text!r}, cannot be read: {error}.") from None
