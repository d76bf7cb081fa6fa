"""What a client labels its requests with: tags, and the id of its session. Both go into events, and decide nothing."""

from mitmproxy import http

from pxcache_addon.history.schema import session_key
from pxcache_addon.proxy import signals
from pxcache_addon.reporting.tags import read_tags
from pxcache_core.diagnostics.event import Event

TAGS = "pxcache_tags"  # the key in a flow's metadata of the header's text

_TAGS_HEADER = "x-pxcache-tags"
_SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "x-session-id")  # Claude Code, Codex, opencode


class Labels:
    """Takes the tags out of every request that the proxy can read, before any other part sees it."""

    name = "pxcache-labels"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if text := signals.take_header(flow.request, _TAGS_HEADER):
            flow.metadata[TAGS] = _decoded(text)


def label(event: Event, flow: http.HTTPFlow) -> None:
    """Give an event the tags and the session of the request that caused it."""
    event.tags, warnings = read_tags(flow.metadata.get(TAGS, ""))
    event.warnings = [*event.warnings, *warnings]
    session = next(filter(None, map(flow.request.headers.get, _SESSION_HEADERS)), "")
    event.session = session and session_key(session)


def _decoded(header: str) -> str:
    """Return a header's text. Clients send UTF-8 or Latin-1, and mitmproxy escapes the bytes that are not UTF-8."""
    raw = header.encode(errors="surrogateescape")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")
