"""The figures of one client session. The status line imports this, so it imports nothing slow."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pxcache_addon.history.schema import FILE_NAME, MAIN, NANO, VERSION, Connection, session_key

if TYPE_CHECKING:
    from pxcache_addon.storage.store_url import StoreUrl

_LOCK_WAIT_S = 0.05
_MOST_SEARCHED = 1000  # of the latest events, for one of a certain kind

_SUMS = f"""
    SELECT sum(requests), sum(read_tokens), sum(input_tokens), sum(direct_requests), sum(direct_unpriced),
        sum(saved_measured_usd + saved_estimated_usd), sum(saved_measured_tokens + saved_estimated_tokens),
        sum(saved_estimated_requests)
    FROM history_events AS e CROSS JOIN {MAIN.requests} AS r
    WHERE e.session <> '' AND e.session = ? AND r.time = e.time AND r.id = e.id
"""
_LATEST = "SELECT event FROM history_events WHERE session <> '' AND session = ? {} ORDER BY time DESC LIMIT ?"


class Unavailable(Exception):
    """The history cannot be read, and the message says why."""


class LastMiss(NamedTuple):
    id: str
    time: float
    cause: str
    lost_tokens: int
    lost_usd: float | None


class SessionFigures(NamedTuple):
    """Sums over all of a session's requests, those of its sub-agents and its renewals included."""

    requests: int = 0
    hit_rate: float | None = None
    saved_usd: float | None = None  # None if no request has a price
    saved_tokens: int = 0
    unpriced: int = 0
    estimated: bool = False
    cache_expires: float | None = None  # of the conversation in which a person takes turns
    last_miss: LastMiss | None = None


def of_folder(folder: Path, session_id: str | None) -> SessionFigures:
    """Return a session's figures from a state folder's history, which is only read. Raises Unavailable."""
    path = folder / FILE_NAME
    try:
        if not path.exists():
            return SessionFigures()
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=_LOCK_WAIT_S)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise Unavailable(f"{path} is from a newer pxcache")
            return _figures(db, session_id) if version else SessionFigures()
    except (sqlite3.Error, OSError) as error:
        raise Unavailable(f"{path} cannot be read: {error}") from None


def of_store(store: "StoreUrl", session_id: str | None) -> SessionFigures:
    """Return a session's figures from a team's store, whose driver is slow to load. Raises Unavailable."""
    from pxcache_addon.history.postgres import PostgresHistory
    from pxcache_addon.history.store import HistoryError

    try:
        with closing(PostgresHistory(store)) as history, history.reader() as db:
            return _figures(db, session_id)
    except HistoryError as error:
        raise Unavailable(str(error)) from None


def _figures(db: Connection, session_id: str | None) -> SessionFigures:
    """Return the figures of the session to which its client gave this id, or of the latest session for None."""
    session = _latest_session(db) if session_id is None else session_key(session_id)
    sums = (int(value or 0) for value in db.execute(_SUMS, [session]).fetchone())
    requests, read, sent, billed, unpriced, saved, saved_tokens, estimated = sums
    return SessionFigures(
        requests=requests,
        hit_rate=read / sent if sent else None,
        saved_usd=saved / NANO if billed > unpriced else None,
        saved_tokens=saved_tokens,
        unpriced=unpriced,
        estimated=bool(estimated),
        cache_expires=_cache_expires(db, session),
        last_miss=_last_miss(db, session),
    )


def _latest_session(db: Connection) -> str:
    found = db.execute("SELECT session FROM history_events ORDER BY time DESC LIMIT ?", [_MOST_SEARCHED])
    return next((session for (session,) in found if session), "")


def _cache_expires(db: Connection, session: str) -> float | None:
    events = (json.loads(event) for (event,) in db.execute(_LATEST.format(""), [session, _MOST_SEARCHED]))
    return next((one["cache_expires"] for one in events if "cache_expires" in one and not one.get("subagent")), None)


def _last_miss(db: Connection, session: str) -> LastMiss | None:
    if not (found := db.execute(_LATEST.format("AND cause <> ''"), [session, 1]).fetchone()):
        return None
    event = json.loads(found[0])
    miss = event["miss"]
    return LastMiss(event["id"], event["time"], miss["cause"], miss["lost_tokens"], miss["lost_usd"])
