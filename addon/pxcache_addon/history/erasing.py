"""Takes old requests, or a tenant's, out of the history."""

from pxcache_addon.history.rows import key
from pxcache_addon.history.schema import EVERYONE, LAYOUTS, Connection, purged_scope, scope_of
from pxcache_addon.history.writing import take_turn

_ROWS_PER_SWEEP = 2000
_BY_TIME = ("history_events", *(layout.requests for layout in LAYOUTS))
_BY_LATEST = ("history_tools", *(layout.conversations for layout in LAYOUTS))
_PERIODS = tuple(layout.periods for layout in LAYOUTS)


def hide_before(db: Connection, since: float, scope: str = EVERYONE) -> None:
    """Take in no event of a scope that is older than `since`. Everyone's also leave all queries at once."""
    take_turn(db)
    db.execute(
        """INSERT INTO history_scopes AS held VALUES (?, ?, 0)
        ON CONFLICT (scope) DO UPDATE SET since = excluded.since WHERE held.since < excluded.since""",
        [scope, since],
    )


def newest_surplus(db: Connection, most_requests: int) -> float | None:
    """Return the time of the newest event that is not among the newest `most_requests`."""
    found = db.execute("SELECT time FROM history_events ORDER BY time DESC LIMIT 1 OFFSET ?", [most_requests])
    return next((time for (time,) in found.fetchall()), None)


def sweep(db: Connection) -> bool:
    """Delete a few of the hidden requests, or their sums once none is left. Return whether there is more to do."""
    take_turn(db)
    (since,) = db.execute("SELECT since FROM history_scopes WHERE scope = ?", [EVERYONE]).fetchone()
    oldest = "SELECT time FROM history_events WHERE time < ? ORDER BY time LIMIT ?"
    times = db.execute(oldest, [since, _ROWS_PER_SWEEP]).fetchall()
    for table in _BY_TIME if times else ():
        db.execute(f"DELETE FROM {table} WHERE time <= ?", times[-1])
    if len(times) == _ROWS_PER_SWEEP:
        return True
    if since:
        for table in _PERIODS:
            db.execute(f"DELETE FROM {table} WHERE start < ?", [since])
        for table in _BY_LATEST:
            db.execute(f"DELETE FROM {table} WHERE latest < ?", [since])
    return False


def erase_all(db: Connection, now: float) -> None:
    hide_before(db, now)
    for table in (*_BY_TIME, *_BY_LATEST, *_PERIODS):
        db.execute(f"DELETE FROM {table}")
    db.execute("DELETE FROM history_scopes WHERE scope <> ?", [EVERYONE])


def erase_tenant(db: Connection, tenant: str, now: float) -> None:
    """Delete a tenant's rows, and sum everyone's figures again from those of the others."""
    scope = scope_of(key(tenant))
    hide_before(db, now, purged_scope(key(tenant)))
    for table in (*_BY_TIME, *_BY_LATEST):
        db.execute(f"DELETE FROM {table} WHERE tenant = ?", [key(tenant)])
    for layout in LAYOUTS:
        db.execute(f"DELETE FROM {layout.periods} WHERE scope IN (?, ?)", [scope, EVERYONE])
        db.execute(
            f"""INSERT INTO {layout.periods}
            SELECT '{EVERYONE}', tag, span, start, model, part, name, min(earliest), max(latest), {layout.sums}
            FROM {layout.periods} GROUP BY tag, span, start, model, part, name"""
        )
