"""What differs between mitmproxy 11 and 12."""

import importlib
from collections.abc import Callable
from typing import Any

from mitmproxy import contentviews, ctx, http, version
from mitmproxy.addons import proxyauth
from mitmproxy.flow import Flow
from mitmproxy.proxy import server

IS_11 = version.VERSION.startswith("11.")

_PREFERRED, _SHUNNED = 3, -2  # beyond the priorities of all built-in content views


def set_default(name: str, value: object) -> None:
    """Change the default of one of mitmproxy's options, so that any value that the user sets still wins."""
    ctx.options._options[name]._default = value


def set_idle_timeout(seconds: int) -> None:
    if "tcp_timeout" in ctx.options:
        set_default("tcp_timeout", seconds)
    else:
        vars(server)["TCP_TIMEOUT"] = seconds


def parse_htpasswd(text: str) -> Any:
    """Parse an htpasswd file with what `proxyauth` uses: passlib at first, later its own parser. Raises ValueError."""
    if own := vars(proxyauth).get("htpasswd"):
        return own.HtpasswdFile(text)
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
            return _PREFERRED if prefers(metadata.get("flow"), metadata.get("http_message")) else _SHUNNED

    class View12:
        name, syntax_highlight = title, "none"

        def prettify(self, data: bytes, metadata: Any) -> str:
            return text_of(metadata.flow)

        def render_priority(self, data: bytes, metadata: Any) -> float:
            return _PREFERRED if prefers(metadata.flow, metadata.http_message) else _SHUNNED

    if IS_11 and (earlier := views.get(title)):
        views.remove(earlier)
    views.add(View11() if IS_11 else View12())
