"""The status line of Claude Code. It runs after every message, so this imports nothing slow."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from pxcache_addon.history import session
from pxcache_addon.history.session import LastMiss, SessionFigures
from pxcache_addon.reporting.escaping import escape_control
from pxcache_addon.reporting.numbers import dollars, duration, percent, tokens
from pxcache_addon.storage.folder import state_folder

if TYPE_CHECKING:
    from pxcache_addon.storage.store_url import StoreUrl


def status_line(folder: Path | str | None, store: "StoreUrl | None" = None, *, as_json: bool = False) -> str:
    """Return the line for the session that standard input names, or else the reason why there is none."""
    try:
        named = _session_id()
        figures = session.of_store(store, named) if store else session.of_folder(state_folder(folder), named)
    except session.Unavailable as error:
        return json.dumps({"problem": str(error)}) if as_json else escape_control(f"pxcache: {error}")
    return _as_json(figures) if as_json else escape_control(_line(figures, time.time()))


def _line(figures: SessionFigures, now: float) -> str:
    if not figures.requests:
        return "pxcache: no request of this session yet"
    parts = _saving(figures), _expiry(figures.cache_expires, now), _miss(figures.last_miss, now)
    return " | ".join([f"pxcache: hit {percent(figures.hit_rate)}", *filter(None, parts)])


def _session_id() -> str | None:
    """Return the id that standard input names, or None if there is no input. Raises Unavailable."""
    if sys.stdin is None or sys.stdin.isatty() or not (given := sys.stdin.buffer.read()).strip():
        return None
    try:
        session_id = json.loads(given).get("session_id")
    except (ValueError, AttributeError, RecursionError):
        raise session.Unavailable("standard input is not a JSON object") from None
    return None if session_id is None else str(session_id)


def _saving(figures: SessionFigures) -> str:
    about = "~" * figures.estimated
    if figures.saved_usd is not None:
        return f"net saving {about}{dollars(figures.saved_usd)}{' + unknown' * bool(figures.unpriced)}"
    return f"net saving {about}{tokens(figures.saved_tokens)} tokens" if figures.unpriced else ""


def _expiry(expires: float | None, now: float) -> str:
    if expires is None:
        return ""
    return f"cache expires in {duration(expires - now)}" if expires > now else "cache expired"


def _miss(miss: LastMiss | None, now: float) -> str:
    if miss is None:
        return "no miss"
    lost = f"{tokens(miss.lost_tokens)} tokens" if miss.lost_usd is None else dollars(miss.lost_usd)
    return f"last miss {duration(now - miss.time)} ago: {miss.cause}, {lost}"


def _as_json(figures: SessionFigures) -> str:
    return json.dumps(figures._asdict() | {"last_miss": figures.last_miss and figures.last_miss._asdict()})
