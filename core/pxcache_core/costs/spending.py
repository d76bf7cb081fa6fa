"""Where the ledger keeps each day's spending, and a tenant's spending on shadow checks."""

import math
import threading

from pxcache_core.store.session import CachedLedger, Session, Table

_TOTALS = Table(b"$", float, immutable=True)  # by day and entry number: the day's total after that entry
_DAY_S = 86_400


def day_of(at: float) -> int:
    """Return the number of the day (UTC) that a time is in."""
    return int(at // _DAY_S)


def day_scope(at: float) -> bytes:
    """Return the scope of what was spent on that day. A purge keeps today's, or it would grant a new allowance."""
    return b"spending of day %d" % day_of(at)


class Spending:
    """Each entry is stored under the next free number, so two processes cannot both take the last dollar."""

    def __init__(self, ledger: CachedLedger, tenant: str = "") -> None:
        self.ledger, self._tenant = ledger, tenant
        self._last = (0, 0, 0.0)  # the day, the number of entries seen, and their total
        self._lock = threading.Lock()

    def add(self, usd: float, at: float, cap: float = math.inf) -> bool:
        """Add to the total of the day (UTC) of `at`. Return false if that would pass `cap`, or cannot be stored."""
        day = day_of(at)
        with self._lock:
            _, entries, total = self._last if self._last[0] == day else (day, 0, 0.0)
            while True:
                session, key = Session(self.ledger, self._tenant), b"%d/%d" % (day, entries)
                if (stored := session.get(_TOTALS, key)) is not None:
                    self._last = _, entries, total = day, entries + 1, stored
                elif session.fault or total + usd > cap:
                    return False
                elif session.add(day_scope(at), _TOTALS.record(key, total + usd)):
                    return True
                elif session.fault:
                    return False
