"""What differs between mitmproxy 11 and 12."""

import importlib
from collections.abc import Callable
from typing import Any

from mitmproxy import contentviews, ctx, http, version
from mitmproxy.addons import proxyauth
from mitmproxy.flow import Flow
from mitmproxy.proxy import server

IS_11 = version.VERSION.startswith("11.")

# Priorities beyond those of all built-in content views.
_HIGHEST = 3
_LOWEST = -2


def set_default(name: str, value: object) -> None:
    """Change the default of one of mitmproxy's options, so that any value that the user sets still wins.

    mitmproxy has no public way to do this, nor to tell a user's value from a default that equals it.
    """
    ctx.options._options[name]._default = value


def set_idle_timeout(seconds: int) -> None:
    """Set how long a connection may be silent. mitmproxy 11 has a constant where 12 has an option."""
    if "tcp_timeout" in ctx.options:
        set_default("tcp_timeout", seconds)
    else:
        server.TCP_TIMEOUT = seconds  # type: ignore[attr-defined, unused-ignore]


def parse_htpasswd(text: str) -> Any:
    """Parse an htpasswd file with what `proxyauth` uses: passlib at first, later its own parser. Raises ValueError."""
    if hasattr(proxyauth, "htpasswd"):
        return proxyauth.htpasswd.HtpasswdFile(text)
    return importlib.import_module("passlib.apache").HtpasswdFile.from_string(text)


def add_content_view(
    title: str, text_of: Callable[[Flow | None], str], prefers: Callable[[Flow | None, http.Message | None], bool]
) -> None:
    """Add or replace a view of a whole flow, selected by default for the messages that it `prefers`."""
    views: Any = contentviews

    class View11:
        name = title

        def __call__(self, data: bytes, *, flow: Flow | None = None, **_: Any) -> tuple[str, Any]:
            return title, views.format_text(text_of(flow))

        def render_priority(self, data: bytes, **metadata: Any) -> float:
            return _HIGHEST if prefers(metadata.get("flow"), metadata.get("http_message")) else _LOWEST

    class View12:
        name = title
        syntax_highlight = "none"

        def prettify(self, data: bytes, metadata: Any) -> str:
            return text_of(metadata.flow)

        def render_priority(self, data: bytes, metadata: Any) -> float:
            return _HIGHEST if prefers(metadata.flow, metadata.http_message) else _LOWEST

    if not IS_11:
        views.add(View12())
        return
    if views.get(title):
        views.remove(views.get(title))
    views.add(View11())
