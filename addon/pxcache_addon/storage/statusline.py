"""The status line of Claude Code: the figures of one session, in one line.

It runs after every message, so it imports nothing slow: loading `Figures` and the history's `View` would more than
double its time. It adds up the rows that `figures_of` gave, with a query of its own.
"""

import json
import sqlite3
import sys
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pxcache_addon.reporting.cause_names import PLAIN_CAUSES
from pxcache_addon.reporting.escaping import escape_control
from pxcache_addon.reporting.numbers import counted, dollars, duration, percent, roughly, tokens
from pxcache_addon.storage import migrations
from pxcache_addon.storage.folder import HISTORY_FILE, state_folder
from pxcache_addon.storage.sql import NANO, Sql

if TYPE_CHECKING:
    from pxcache_addon.storage.store_url import StoreUrl

_LOCK_WAIT_S = 0.05
_MOST_SEARCHED = 1000  # of the latest events, for one of a certain kind

_OF_SESSION = "session <> '' AND session = :session"
_SUMS = f"""
    SELECT sum(requests), sum(read_tokens), sum(input_tokens), sum(direct_requests), sum(direct_unpriced),
        sum(saved_measured_usd + saved_estimated_usd), sum(saved_measured_tokens + saved_estimated_tokens),
        sum(saved_estimated_requests), sum(failed)
    FROM history_events AS e CROSS JOIN history_figures AS f
    WHERE {_OF_SESSION} AND f.conversation = e.conversation AND f.time = e.time AND f.id = e.id AND f.part = ''
"""
_LATEST_EVENTS = f"SELECT event FROM history_events WHERE {_OF_SESSION} ORDER BY time DESC LIMIT {_MOST_SEARCHED}"
_LATEST_MISS = f"SELECT event FROM history_events WHERE {_OF_SESSION} AND cause <> '' ORDER BY time DESC LIMIT 1"
_LATEST_SESSIONS = f"SELECT session FROM history_events ORDER BY time DESC LIMIT {_MOST_SEARCHED}"


class _NoStatus(Exception):
    """The line cannot be made, and the message says why."""


class _LastMiss(NamedTuple):
    id: str
    time: float
    cause: str
    lost_tokens: int
    lost_usd: float | None


class _SessionStatus(NamedTuple):
    """Sums over all of a session's requests, those of its sub-agents and its renewals included."""

    requests: int = 0
    failed: int = 0
    hit_rate: float | None = None
    saved_usd: float | None = None  # None if no request has a price
    saved_tokens: int = 0
    unpriced: int = 0
    estimated: bool = False
    cache_expires: float | None = None  # of the conversation in which a person takes turns
    last_miss: _LastMiss | None = None


def session_key(session_id: str) -> str:
    """Return what an event holds for the id that a client gives its session."""
    return sha256(session_id.encode(errors="replace")).hexdigest()[:16]


def status_line(folder: Path | str | None, store: "StoreUrl | None" = None, *, as_json: bool = False) -> str:
    """Return the line for the session that standard input names, or else the reason why there is none."""
    try:
        status = _read_status(state_folder(folder), store, _session_id())
    except _NoStatus as error:
        if as_json:
            return json.dumps({"problem": str(error)})
        return escape_control(f"pxcache: {error}")
    if as_json:
        return json.dumps(status._asdict() | {"last_miss": status.last_miss and status.last_miss._asdict()})
    return escape_control(_line(status, time.time()))


def _session_id() -> str | None:
    """Return the id that standard input names, or None if there is no input."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    given = sys.stdin.buffer.read()
    if not given.strip():
        return None
    try:
        session_id = json.loads(given).get("session_id")
    except (ValueError, AttributeError, RecursionError):
        raise _NoStatus("standard input is not a JSON object") from None
    return None if session_id is None else str(session_id)


def _read_status(folder: Path, store: "StoreUrl | None", session_id: str | None) -> _SessionStatus:
    if store:
        return _read_slowly(folder, store, session_id)
    path = folder / HISTORY_FILE
    try:
        if not path.exists():
            return _SessionStatus()
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=_LOCK_WAIT_S)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version == migrations.latest_version("history"):
                return _status_in(db, session_id)
    except (sqlite3.Error, OSError) as error:
        raise _NoStatus(f"{path} cannot be read: {error}") from None
    return _read_slowly(folder, None, session_id)


def _read_slowly(folder: Path, store: "StoreUrl | None", session_id: str | None) -> _SessionStatus:
    """Read a team's store, or a file of another version, which is migrated or refused."""
    from pxcache_addon.storage.history import HistoryError
    from pxcache_addon.storage.opening import history_of
    from pxcache_addon.storage.state import State

    try:
        with closing(history_of(State(folder, store))) as history, history.reader() as db:
            return _status_in(db, session_id)
    except HistoryError as error:
        raise _NoStatus(str(error)) from None


def _status_in(db: Sql, session_id: str | None) -> _SessionStatus:
    """Return the status of the session to which its client gave this id, or of the latest session for None."""
    if session_id is None:
        session = next((session for (session,) in db.execute(_LATEST_SESSIONS) if session), "")
    else:
        session = session_key(session_id)
    sums = [int(value or 0) for value in db.execute(_SUMS, {"session": session}).fetchone()]
    requests, read, sent, billed, unpriced, saved, saved_tokens, estimated, failed = sums
    return _SessionStatus(
        requests=requests,
        failed=failed,
        hit_rate=read / sent if sent else None,
        saved_usd=saved / NANO if billed > unpriced else None,
        saved_tokens=saved_tokens,
        unpriced=unpriced,
        estimated=bool(estimated),
        cache_expires=_cache_expires(db, session),
        last_miss=_last_miss(db, session),
    )


def _cache_expires(db: Sql, session: str) -> float | None:
    for (stored,) in db.execute(_LATEST_EVENTS, {"session": session}):
        event = json.loads(stored)
        if "cache_expires" in event and not event.get("subagent"):
            return float(event["cache_expires"])
    return None


def _last_miss(db: Sql, session: str) -> _LastMiss | None:
    found = db.execute(_LATEST_MISS, {"session": session}).fetchone()
    if found is None:
        return None
    event = json.loads(found[0])
    miss = event["miss"]
    return _LastMiss(event["id"], event["time"], miss["cause"], miss["lost_tokens"], miss["lost_usd"])


def _line(status: _SessionStatus, now: float) -> str:
    if not status.requests:
        return "pxcache: no request of this session yet"
    failures = f"{status.failed:,} of {counted(status.requests, 'request')} failed"
    if status.failed and status.hit_rate is None:
        return f"pxcache: {failures}"
    parts = [f"pxcache: hit {percent(status.hit_rate)}"]
    if status.saved_usd is not None or status.unpriced:
        parts.append(_saving(status))
    if status.cache_expires is not None:
        parts.append(_expiry(status.cache_expires - now))
    parts.append(_miss(status.last_miss, now))
    if status.failed:
        parts.append(failures)
    return " | ".join(parts)


def _saving(status: _SessionStatus) -> str:
    if status.saved_usd is None:
        saved = f"{tokens(status.saved_tokens)} tokens"
    elif status.unpriced:
        saved = f"{dollars(status.saved_usd)} + unknown"
    else:
        saved = dollars(status.saved_usd)
    return f"net saving {roughly(saved) if status.estimated else saved}"


def _expiry(seconds: float) -> str:
    if seconds <= 0:
        return "cache expired"
    return f"cache expires in {duration(seconds)}"


def _miss(miss: _LastMiss | None, now: float) -> str:
    if miss is None:
        return "no miss"
    lost = f"{tokens(miss.lost_tokens)} tokens" if miss.lost_usd is None else dollars(miss.lost_usd)
    return f"last miss {duration(now - miss.time)} ago: {PLAIN_CAUSES.get(miss.cause, miss.cause)}, {lost}"
