"""What differs between mitmproxy 11 and 12."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from mitmproxy import contentviews, http, version
from mitmproxy.flow import Flow

IS_11 = version.VERSION.startswith("11.")

_PREFERRED, _SHUNNED = 3, -2  # beyond the priorities of all built-in content views

# Whichever zstd binding this mitmproxy depends on.
zstd: Any = import_module(
    "zstandard" if IS_11 else f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd"
)


def zstd_decompressor() -> Any:
    return zstd.ZstdDecompressor().decompressobj() if IS_11 else zstd.ZstdDecompressor()


def add_content_view(
    title: str, text_of: Callable[[Flow | None], str], prefers: Callable[[Flow | None, http.Message | None], bool]
) -> None:
    """A view of a whole flow, chosen by itself for the messages that it `prefers`. It replaces one of the same name."""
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
